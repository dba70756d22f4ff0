"""A raw table, and wrappers around forests to fit on it."""

import numpy as np
import pandas as pd
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import (
    FixedThresholdClassifier,
    GridSearchCV,
    TunedThresholdClassifierCV,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    OneHotEncoder,
    StandardScaler,
)

import mumi_gpu
from mumi_gpu import MUMIForestClassifier
from tests.helpers import blobs

VALUES, Y = blobs(420, 4, 2)
RAW = pd.DataFrame(VALUES).add_prefix("x").assign(kind=["b", "m", "y"] * 140)
RAW.loc[[6, 7], "kind"] = "atlantis"  # the rows of person c-3
IDS = np.array([f"c-{row // 2}" for row in range(420)])
TRAIN = slice(400)


def _table(rows):
    return {"X": RAW.iloc[rows], "y": Y[rows], "ids": IDS[rows]}


def _forest():
    return RandomForestClassifier(6, random_state=0)


def _pipeline(last=None, encoder=None, *more_steps):
    encoder = OneHotEncoder(handle_unknown="ignore") if encoder is None else encoder
    columns = make_column_transformer((encoder, ["kind"]), remainder=StandardScaler())
    return make_pipeline(columns, *more_steps, _forest() if last is None else last)


def _fitted(estimator):
    return estimator.fit(RAW[TRAIN], Y[TRAIN])


def _adopted(estimator):
    return mumi_gpu.adopt(_fitted(estimator), **_table(TRAIN))


def _search(estimator):
    return GridSearchCV(estimator, {"randomforestclassifier__max_depth": [8, None]}, cv=2)


WRAPPERS = {
    "pipeline": _pipeline,
    "search": lambda: _search(_pipeline()),
    "calibrated": lambda: CalibratedClassifierCV(_pipeline(), cv=3),
    "calibrated last": lambda: _pipeline(CalibratedClassifierCV(_forest(), cv=3)),
    "tuned": lambda: TunedThresholdClassifierCV(_pipeline(), cv=2),
    "tuned search": lambda: TunedThresholdClassifierCV(_search(_pipeline()), cv=2),
    "fixed": lambda: FixedThresholdClassifier(_fitted(_pipeline()), threshold=0.3),
    "fixed frozen": lambda: FixedThresholdClassifier(FrozenEstimator(_fitted(_pipeline()))),
    "frozen": lambda: FrozenEstimator(_fitted(_pipeline())),
    "built with ours": lambda: _pipeline(MUMIForestClassifier(6, random_state=0)),
    "exact": lambda: _pipeline(MUMIForestClassifier(6, method="exact")),
    "calibrated ours": lambda: CalibratedClassifierCV(
        _pipeline(MUMIForestClassifier(6, random_state=0)), cv=3
    ),
}
