"""The demo, the benchmarks that CI can run, and every example in the docs."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from bench import calibrate, datasets, gpu, paper
from bench.measures import metric_for
from mumi_gpu import __main__ as demo
from mumi_gpu._methods.local import out_of_bag
from mumi_gpu._sample_data import make_collisions

ROOT = Path(__file__).parents[1]
PAGES = [
    page
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))
    if "```python" in page.read_text()
]


def test_the_demo(capsys, tmp_path):
    demo.main(["--rows", "2500", "--forget", "200", "--plot", str(tmp_path / "audit.png")])
    verdicts = re.findall(
        r"^(do nothing|local|regrow|retrain) .* ms .* (\w+)$", capsys.readouterr().out, re.M
    )
    assert verdicts == [
        ("do nothing", "fail"),
        ("local", "fail"),
        ("regrow", "pass"),
        ("retrain", "pass"),
    ]
    assert (tmp_path / "audit.png").read_bytes().startswith(b"\x89PNG")


def test_the_paper_benchmark_reads_the_publishers_file_and_resumes(capsys, monkeypatch, tmp_path):
    X, y = make_collisions(1000, 0)
    np.savetxt(tmp_path / "HIGGS.csv.gz", np.c_[y, X], "%.18e", ",")
    data = datasets.load("higgs", tmp_path)
    assert sorted(np.r_[data.X_train, data.X_test][:, 27]) == sorted(X[:, 27])
    assert (len(data.y_train), data.y_train.sum() + data.y_test.sum()) == (800, y.sum())

    command = f"--data {tmp_path} --out {tmp_path} --sets higgs --sizes 100 0.1%"
    command += " --trees 12 -k 5 --device cpu"
    paper.main(command.split())
    first = capsys.readouterr().out
    assert re.findall(r"^Table (\d)", first, re.M) == [*"33365557"]
    published = re.search(r"X_t\) after unlearning 100 rows\n(.*)\n.*\nhiggs +(\S+) +(\S+)", first)
    assert published[1].split()[1:5] == ["paper's", "retrain", "paper's", "MUMI"]
    assert published.groups()[1:] == ("0.744", "0.743")
    monkeypatch.setattr(paper.Experiment, "run", lambda *_: pytest.fail("a finished job ran again"))
    paper.main(command.split())
    assert first.endswith(capsys.readouterr().out)


def test_the_default_weights_come_from_a_seeded_command():
    weights = calibrate.fit_defaults(3)
    assert weights.shape == out_of_bag.DEFAULTS.shape
    np.testing.assert_array_equal(weights, calibrate.fit_defaults(3))


def test_tables_are_encoded_as_in_dare(tmp_path):
    table = {
        "ID": 1,
        "Name": "x",
        "Team": "y",
        "Age": ["20", "NA", "31", "40", "22", "25"],
        "Height": 170,
        "Weight": 60,
    }
    table |= {"Year": [1992, 1996] * 3, "Medal": ["NA", "Gold", "Gold", "NA", "Bronze", "NA"]}
    pd.DataFrame(table).to_csv(tmp_path / "olympics.csv.gz", index=False)
    data = datasets.load("olympics", tmp_path)
    rows = np.r_[np.c_[data.X_train, data.y_train], np.c_[data.X_test, data.y_test]]
    assert sorted(rows[:, [0, 3, 5]].tolist()) == [
        [20, 1, 0],
        [22, 1, 1],
        [25, 0, 0],
        [31, 1, 1],
        [40, 0, 0],
    ]
    assert [metric_for(np.arange(1000) < n) for n in (9, 10, 200, 201)] == [
        "AP",
        "AUC",
        "AUC",
        "accuracy",
    ]


def test_the_gpu_benchmark_runs_every_kernel_and_the_main_job(emulated, tmp_path):
    X, y = make_collisions(1500, 0)
    np.savetxt(tmp_path / "HIGGS.csv.gz", np.c_[y, X], "%.9g", ",")
    options = "--rows 300 --trees 8 --repeats 3 --no-peers"
    gpu.main(f"--data {tmp_path} --out {tmp_path / 'gpu.md'} {options}".split())
    sources = "".join(path.read_text() for path in ROOT.glob("mumi_gpu/kernels/cuda/*.cu"))
    assert set(emulated.launches) - {"plain_vote"} == set(emulated.emulator.kernel_names(sources))
    report = (tmp_path / "gpu.md").read_text()
    for expected in (
        "1,200 Higgs rows",
        "audit fail",
        "after 240 rows: 8 subtrees regrown",
        "cuML is not installed",
        "nvForest | skipped",
        "a plain kernel",
        "local, 2",
        "global, 2",
        "regrow, 2",
    ):
        assert expected in report


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, monkeypatch, tmp_path):
    """A page's examples run in order, after the README's, whose names they may use."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    names = {}
    for path in dict.fromkeys([ROOT / "README.md", page]):
        for example in re.findall(r"```python\n(.*?)```", path.read_text(), re.S):
            exec(compile(example, path.name, "exec"), names)
    assert names["model"].n_forgotten_ > 0
