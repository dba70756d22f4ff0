"""The demo, the benchmarks that CI can run, and every example in the docs."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from bench import calibrate, datasets, gpu_checks, paper, steps
from bench.machine_code import all_variants
from bench.measures import metric_for
from mumi_gpu import __main__ as demo
from mumi_gpu._masking.local import out_of_bag
from mumi_gpu._sample_data import make_collisions
from mumi_gpu.kernels.devices.launching import kernel_source

pytestmark = pytest.mark.slow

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


def test_the_gpu_checks_reach_every_kernel(emulated):
    for check in gpu_checks.KERNEL_CHECKS.values():
        assert list(check())
    sources = (kernel_source(file, **macros) for file, macros in all_variants())
    kernels = {name for source in sources for name in emulated.emulator.kernel_names(source)}
    assert set(emulated.launches) == kernels


def test_the_gpu_benchmark_runs_the_main_job(emulated, tmp_path):
    X, y = make_collisions(1000, 0)
    np.savetxt(tmp_path / "HIGGS.csv.gz", np.c_[y, X], "%.9g", ",")
    options = f"--data {tmp_path} --out {tmp_path / 'gpu.md'} --rows 300 --trees 8 --repeats 3"
    # The kernel checks have their own test. The command forks, so it gets a fresh process.
    program = (
        "import runpy; from bench import gpu_checks; gpu_checks.KERNEL_CHECKS.clear(); "
        "runpy.run_module('tests.harness', run_name='__main__')"
    )
    command = [sys.executable, "-c", program, "bench.gpu", *options.split(), "--minutes", "30"]
    subprocess.run(command, cwd=ROOT, check=True)
    sections = dict(part.split("\n", 1) for part in (tmp_path / "gpu.md").read_text().split("## "))
    for method in ("'auto'", "'exact'"):
        job = sections[f"The main job on 800 Higgs rows, method={method}"]
        assert re.search(r"audit 160 rows that it still has .* fail,", job)
        assert re.search(r"unlearn 156 rows.* 8 subtrees regrown", job)
        assert "| learn 1 row |" in job
        size = f"300 x 28, 8 trees of depth 20, method={method}"
        assert "| remove 2 rows |" in sections[f"GPU, {size}"]
        assert "| remove 2 rows |" in sections[f"CPU, {size}"]
        assert "a plain kernel" in sections[f"Prediction, {size}"]
    assert "equal the GPU's" in sections[f"CPU, {size}"]


@pytest.mark.filterwarnings("ignore:.*fork.*")
@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_benchmark_goes_on_after_a_step_that_fails_dies_or_hangs(tmp_path):
    path = tmp_path / "report.md"

    def step(title, then, share=0.5):
        def lines():
            yield f"{title} began"
            then()
            yield f"{title} ended"

        return steps.Step(title, lines, share)

    def wait_for_own_line():
        while "reads began" not in path.read_text():
            time.sleep(0.01)

    report = steps.Report(path, seconds=100)
    report.run(step("fails", lambda: 1 / 0))
    report.run(step("dies", lambda: os._exit(7)))
    report.run(step("hangs", lambda: time.sleep(1000), share=0.02))
    assert report.run(step("reads", wait_for_own_line))
    assert report.unfinished == ["fails", "dies", "hangs"]
    text = path.read_text()
    assert re.findall(r"(\w+) ended", text) == ["reads"]
    for expected in ("hangs began", "ZeroDivisionError", "exit code 7", "not finished after 2 s"):
        assert expected in text
    assert not steps.Report(path, seconds=0).run(step("late", print))


@pytest.mark.filterwarnings("ignore:.*fork.*")
@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_steps_that_all_hang_leave_time_for_the_last(tmp_path):
    hanging = [steps.Step(f"hangs {n}", lambda: time.sleep(1000), share=0.5) for n in range(3)]
    report = steps.Report(tmp_path / "report.md", seconds=4)
    report.run_all([*hanging, steps.Step("ends", lambda: ["done"], share=1)])
    assert report.unfinished == [step.title for step in hanging]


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
