"""How often the audit passes and fails models whose past is known."""

import argparse
import copy
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from tqdm.auto import tqdm

from bench import datasets
from bench.forgetting import SETS
from mumi_gpu import MUMIForestClassifier
from mumi_gpu._audit.audit import Auditor
from mumi_gpu._audit.rows import Rows
from mumi_gpu.kernels import Array

DEPTHS = (8, None)
SIZES = (30, 300)
METHODS = {"default": "auto", "exact": "exact"}


class Case(NamedTuple):
    """A request for the first `size` rows."""

    X: Array
    y: Array
    held_out: Rows
    depth: int | None
    size: int
    seed: int

    def rows(self, part: slice) -> Rows:
        return Rows(self.X[part], self.y[part])

    def forest(self, method: str) -> MUMIForestClassifier:
        return MUMIForestClassifier(
            max_depth=self.depth, method=method, n_jobs=1, random_state=self.seed
        )

    def verdict(self, model: Any, forgotten: Rows, retained: Rows | None = None) -> str:
        return _verdict(Auditor(forgotten, self.held_out, retained, random_state=self.seed), model)


class Result(NamedTuple):
    rows_are: str  # what became of them in truth: "kept", "masked" or "gone"
    model: str
    library: str
    verdict: str


def _verdict(auditor: Auditor, model: Any) -> str:
    try:
        return auditor.report(model).verdict
    except ValueError:  # true duplicates can look like rows in the wrong set
        return "refused"


def as_trained(case: Case) -> Iterator[Result]:
    """Audit the rows with their values of training. One library's models share references."""
    forgotten = case.rows(slice(case.size))
    retained = case.rows(slice(case.size, None))
    kinds = {
        "scikit-learn": RandomForestClassifier,
        "ours": partial(MUMIForestClassifier, n_jobs=1),
    }
    for library, kind in kinds.items():
        auditor = Auditor(forgotten, case.held_out, retained, random_state=case.seed)
        untouched = kind(max_depth=case.depth, random_state=case.seed).fit(case.X, case.y)
        yield Result("kept", "untouched", library, _verdict(auditor, untouched))
        retrained = kind(max_depth=case.depth, random_state=case.seed + 1).fit(*retained[:2])
        yield Result("gone", "retrained", library, _verdict(auditor, retrained))
        if library != "ours":
            continue
        for rows_are, name, method in (("gone", "default", "auto"), ("masked", "local", "local")):
            model = copy.deepcopy(untouched).set_params(method=method)
            model.unlearn(*forgotten[:2])
            yield Result(rows_are, name, library, _verdict(auditor, model))


def rounded(case: Case) -> Iterator[Result]:
    """Audit the rows as a text file would give them, with four decimals."""
    # In standard units even a table of integers has decimals to lose.
    scaler = StandardScaler().fit(case.X)
    held_out = case.held_out._replace(X=scaler.transform(case.held_out.X))
    case = case._replace(X=scaler.transform(case.X), held_out=held_out)
    rows = case.rows(slice(case.size))
    given = rows._replace(X=rows.X.round(4))
    for name, method in METHODS.items():
        model = case.forest(method).fit(case.X, case.y)
        yield Result("kept", f"{name}, rounded rows", "ours", case.verdict(model, given))
        model.unlearn(*rows[:2])
        yield Result("gone", f"{name}, rounded rows", "ours", case.verdict(model, given))


def through_steps(case: Case) -> Iterator[Result]:
    """Audit one raw row of a pipeline that computes in float32, after another row has gone."""
    pipeline = make_pipeline(StandardScaler(), PCA(), case.forest("exact"))
    pipeline.fit(case.X, case.y, mumiforestclassifier__ids=range(len(case.y)))
    pipeline[-1].unlearn(ids=[1])
    row = case.rows(slice(1))
    yield Result("kept", "exact, one row through PCA", "ours", case.verdict(pipeline, row))
    pipeline[-1].unlearn(ids=[0])
    yield Result("gone", "exact, one row through PCA", "ours", case.verdict(pipeline, row))


def among_duplicates(case: Case) -> Iterator[Result]:
    """Repeat half of the rows, and audit a request when three fifths of it are done, and all."""
    n_rows = len(case.y)
    order = np.random.default_rng(case.seed).permutation(np.r_[:n_rows, : n_rows // 2])
    case = case._replace(X=case.X[order], y=case.y[order])
    forgotten = case.rows(slice(case.size))
    retained = case.rows(slice(case.size, None))
    n_first = case.size * 3 // 5
    for name, method in METHODS.items():
        model = case.forest(method).fit(case.X, case.y)
        auditor = Auditor(forgotten, case.held_out, retained, random_state=case.seed)
        for rows_are, part in (("kept", slice(n_first)), ("gone", slice(n_first, case.size))):
            model.unlearn(*case.rows(part)[:2])
            yield Result(rows_are, f"{name}, duplicates", "ours", _verdict(auditor, model))


KINDS = {kind.__name__: kind for kind in (as_trained, rounded, through_steps, among_duplicates)}


def verdicts(
    data: datasets.Split,
    n_rows: int,
    depth: int | None,
    size: int,
    seed: int,
    kinds: Iterable[str] = KINDS,
) -> list[dict[str, Any]]:
    """Audit one request in every way."""
    order = np.random.default_rng(seed).permutation(len(data.y_train))[:n_rows]
    held_out = Rows(data.X_test, data.y_test)
    case = Case(data.X_train[order], data.y_train[order], held_out, depth, size, seed)
    cell = {"depth": str(depth), "rows": size}
    return [cell | result._asdict() for kind in kinds for result in KINDS[kind](case)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--sets", nargs="+", choices=datasets.NAMES, default=SETS)
    parser.add_argument("--rows", type=int, default=2000, help="to train on, and held out")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    args = parser.parse_args()
    found = []
    for name in tqdm(args.sets):
        X, y, X_test, y_test = datasets.load(name, args.data, 40_000)
        data = datasets.Split(X, y, X_test[: args.rows], y_test[: args.rows])
        cells = enumerate(product(DEPTHS, SIZES, range(args.seeds)))
        jobs = (
            delayed(verdicts)(data, args.rows, depth, size, 2 * seed, args.kinds)
            for seed, (depth, size, _) in cells
        )
        found += [row | {"set": name} for rows in Parallel(-1)(jobs) for row in rows]
    table = pd.DataFrame(found)
    for details in (["library"], ["library", "depth", "rows"], ["set"]):
        keys = [table[key] for key in ("rows_are", "model", *details)]
        print(pd.crosstab(keys, table["verdict"]).to_string(), end="\n\n")
    if n_false := ((table["rows_are"] != "gone") & (table["verdict"] == "pass")).sum():
        raise SystemExit(f"{n_false} audits passed a model that had not removed the rows.")


if __name__ == "__main__":
    main()
