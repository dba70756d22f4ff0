import pytest

from bench import audit, datasets

pytestmark = pytest.mark.slow


def test_the_benchmarks_harder_kinds_pass_only_once_the_rows_are_gone():
    data = datasets.higgs_shaped(300, 300)
    kinds = ["rounded", "through_steps", "among_duplicates"]
    found = audit.verdicts(data, 300, depth=None, size=60, seed=0, kinds=kinds)
    assert len(found) == 10
    for result in found:
        assert (result["verdict"] == "pass") == (result["rows_are"] == "gone"), result
