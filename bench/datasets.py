"""The paper's datasets, prepared and split as in DaRE (Brophy and Lowd, 2021)."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.datasets import make_classification

from mumi_gpu._sample_data import make_collisions


class Split(NamedTuple):
    X_train: NDArray[np.float32]
    y_train: NDArray[Any]
    X_test: NDArray[np.float32]
    y_test: NDArray[Any]


def _expand_dates(table: pd.DataFrame) -> pd.DataFrame:
    for column in ("ScheduledDay", "AppointmentDay"):
        moments = pd.to_datetime(table.pop(column)).dt
        for part in ("day", "month", "year", "hour"):
            table[f"{column}_{part}"] = getattr(moments, part)
    return table


def _drop_incomplete(table: pd.DataFrame) -> pd.DataFrame:
    measures = ["Age", "Height", "Weight"]
    table[measures] = table[measures].apply(pd.to_numeric, errors="coerce")
    return table.dropna()


def _fill_gaps(table: pd.DataFrame) -> pd.DataFrame:
    table = table.apply(pd.to_numeric, errors="coerce")
    return table.fillna(table.mean())


@dataclass(frozen=True)
class Source:
    """How one CSV file becomes a dataset. Column lists are separated by spaces."""

    label: str
    negative: object = 0  # None keeps every class
    drop: str = ""
    numeric: str | None = None  # None means each column that holds numbers
    n_train: int | None = None  # None means a random 80%
    prepare: Callable[[pd.DataFrame], pd.DataFrame] = pd.DataFrame


SOURCES = {
    "surgical": Source(
        "complication",
        numeric="bmi Age ccsComplicationRate ccsMort30Rate complication_rsi hour mortality_rsi",
    ),
    "vaccine": Source("seasonal_vaccine", drop="respondent_id", numeric=""),
    "adult": Source("label", "<=50K", drop="education-num", n_train=32_561),
    "bank_marketing": Source("y", "no"),
    "flight_delays": Source("dep_delayed_15min", "N"),
    "diabetes": Source(
        "readmitted",
        "NO",
        drop="encounter_id patient_nbr weight diag_1 diag_2 diag_3",
        numeric="time_in_hospital num_lab_procedures num_medications number_outpatient "
        "number_emergency number_inpatient number_diagnoses",
    ),
    "no_show": Source("No-show", "No", drop="PatientId AppointmentID", prepare=_expand_dates),
    "olympics": Source(
        "Medal", "NA", drop="ID Name Team", numeric="Age Height Weight", prepare=_drop_incomplete
    ),
    "census": Source(
        "label",
        "- 50000.",
        drop="industry_code occupation_code n_persons_employer veterans_admin veterans_benfits",
        numeric="age wage_per_hour capital_gain capital_loss dividends weight",
        n_train=199_523,
    ),
    "credit_card": Source("Class", drop="Time"),
    "ctr": Source("label", drop=" ".join(f"C{i}" for i in range(1, 27)), prepare=_fill_gaps),
    "higgs": Source("label"),
    "letter": Source("letter", None),
}
NAMES = [*SOURCES, "synthetic"]


def locate(name: str, folder: Path) -> Path:
    """Return the file that `load` reads. The publisher's full Higgs file wins over a sample."""
    if name == "higgs" and (folder / "HIGGS.csv.gz").exists():
        return folder / "HIGGS.csv.gz"
    return folder / f"{name}.csv.gz"


def available(folder: Path) -> list[str]:
    return [name for name in NAMES if name == "synthetic" or locate(name, folder).exists()]


def load(name: str, folder: Path, max_rows: int | None = None) -> Split:
    """Read and encode a dataset, keeping at most `max_rows` random rows in each part."""
    if name == "synthetic":
        X, y = make_classification(
            1_000_000, 40, n_informative=5, n_redundant=5, flip_y=0.05, random_state=1
        )
        return _split(X, y, None, max_rows)
    path = locate(name, folder)
    source = SOURCES[name]
    if path.name == "HIGGS.csv.gz":
        values = pd.read_csv(path, header=None, dtype=np.float32).to_numpy()
        return _split(values[:, 1:], values[:, 0].astype(int), None, max_rows)
    # "NA", "None" and empty fields are categories in these tables.
    table = pd.read_csv(path, keep_default_na=False, low_memory=False)
    table = source.prepare(table.drop(columns=source.drop.split()))
    labels = table.pop(source.label)
    y = (
        labels.to_numpy(str)
        if source.negative is None
        else (labels != source.negative).to_numpy(int)
    )
    categorical = (
        None if source.numeric is None else table.columns.difference(source.numeric.split())
    )
    X = pd.get_dummies(table, columns=categorical).to_numpy(np.float32)
    return _split(X, y, source.n_train, max_rows)


def higgs_shaped(n_rows: int, n_test: int = 10_000) -> Split:
    """Generate 28 features that are about as hard to classify as Higgs."""
    return Split(*make_collisions(n_rows, seed=0), *make_collisions(n_test, seed=1))


def _split(X: NDArray[Any], y: NDArray[Any], n_train: int | None, max_rows: int | None) -> Split:
    rng = np.random.RandomState(1)
    train = (
        rng.choice(len(y), int(0.8 * len(y)), False)
        if n_train is None
        else rng.permutation(n_train)
    )
    test = rng.permutation(np.setdiff1d(np.arange(len(y)), train))
    train = train[:max_rows]
    test = test[:max_rows]
    return Split(
        X[train].astype(np.float32, copy=False),
        y[train],
        X[test].astype(np.float32, copy=False),
        y[test],
    )
