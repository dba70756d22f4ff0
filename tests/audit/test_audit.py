import json

import matplotlib
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import mumi_gpu
from mumi_gpu import audit as loud_audit
from mumi_gpu._audit import statistics
from mumi_gpu._audit.statistics import Sample
from mumi_gpu._sample_data import make_collisions
from tests.helpers import adopt, fit, without_rows

A, b = make_classification(3000, 10, weights=[0.85], flip_y=0.2, random_state=0)
(X, y), HELD_OUT = (A[:1500], b[:1500]), (A[1500:], b[1500:])
FORGOTTEN, RETAINED = (X[:200], y[:200]), (X[200:], y[200:])


def audit(*args, **options):
    return loud_audit(*args, progress=False, **options)


def forest(n_trees=30, **params):
    return RandomForestClassifier(n_trees, random_state=0, **params)


def test_it_fails_doing_nothing_and_overshooting_and_passes_retraining():
    flipped = np.concatenate([1 - y[:200], y[200:]])
    models = [forest().fit(*rows) for rows in ((X, y), (X, flipped), RETAINED)]
    idle, overshot, retrained = (
        audit(model, FORGOTTEN, HELD_OUT, retained=RETAINED) for model in models
    )
    assert [report.verdict for report in (idle, overshot, retrained)] == ["fail", "fail", "pass"]
    assert "still knows them" in str(idle)
    assert "stand out downwards" in str(overshot)
    assert overshot.bias < -0.1 < 0.1 < idle.bias
    assert idle.measures["bias"].control == pytest.approx(idle.bias, abs=0.03)
    assert retrained.distance == pytest.approx(1, abs=0.2)
    alone = [audit(model, FORGOTTEN, HELD_OUT) for model in models]
    assert [report.verdict for report in alone] == ["fail", "fail", "inconclusive"]
    assert "Pass retained=" in alone[2].reason


def test_a_shallow_forest_that_forgot_nothing_does_not_pass():
    model = forest(15, max_depth=8).fit(X, y)
    for rows in np.arange(180).reshape(6, 30):
        retained = np.delete(X, rows, axis=0), np.delete(y, rows)
        assert not audit(model, (X[rows], y[rows]), HELD_OUT, retained=retained).passed


def test_a_model_that_no_row_shows_in_cannot_pass():
    model = LogisticRegression().fit(*RETAINED)
    report = audit(model, (X[:5], y[:5]), HELD_OUT, retained=RETAINED)
    assert report.verdict == "inconclusive"
    assert "method='exact'" in report.reason
    assert "small leaves" not in report.measures


@pytest.mark.slow
def test_the_trees_tell_masking_from_removal():
    verdicts = {}
    for method in ("local", "regrow"):
        model = fit(X, y, n_estimators=60, method=method)
        model.unlearn(*FORGOTTEN)
        verdicts[method] = audit(model, FORGOTTEN, HELD_OUT)
        exported = audit(model.to_sklearn(), FORGOTTEN, HELD_OUT, retained=RETAINED)
        assert exported.measures["small leaves"].fails == (method == "local")
    assert (verdicts["local"].verdict, verdicts["regrow"].verdict) == ("fail", "pass")
    assert verdicts["local"].reason == "its predictions hide the rows, and its trees do not"


def test_a_model_that_lists_the_rows_fails_whatever_it_predicts():
    model = fit(X, y, max_depth=1, ids=range(1500))
    model.unlearn(ids=range(199))
    for each, retained in ((model, None), (without_rows(model), RETAINED)):
        report = audit(each, FORGOTTEN, HELD_OUT, retained=retained)
        assert report.reason == "1 of these rows are still among the model's"
    assert not audit(without_rows(model), FORGOTTEN, HELD_OUT).passed
    assert "1 rows with these ids" in audit(model, FORGOTTEN, HELD_OUT, ids=range(200)).reason


def test_a_refit_settles_one_row_of_an_exact_model():
    rows, labels = np.vstack([X, X[:900]]), np.append(y, y[:900])
    model = fit(rows, labels, method="exact", ids=range(2400), n_estimators=3)
    lone, copied = (X[1000], y[1000]), (X[0], y[0])
    assert not audit(model, lone, HELD_OUT).passed
    model.unlearn(ids=[0, 1000])
    report = audit(model, lone, HELD_OUT)
    assert (report.verdict, report.fingerprint) == ("pass", model.fingerprint_)
    assert (
        0
        <= report.to_frame().loc["membership AUC", "low"]
        <= report.to_frame().loc["membership AUC", "high"]
        <= 1
    )
    assert audit(model, copied, HELD_OUT).verdict == "inconclusive"
    assert audit(model, copied, HELD_OUT, ids=[0]).passed
    retained = np.delete(rows, [0, 1000], axis=0), np.delete(labels, [0, 1000])
    assert audit(without_rows(model), lone, HELD_OUT).verdict == "inconclusive"
    assert audit(without_rows(model), lone, HELD_OUT, retained=retained).passed
    model._model.forest.counts[model._model.forest.read(0)[1][-1]] *= 2
    assert audit(model, lone, HELD_OUT).verdict == "fail"


@pytest.mark.parametrize("table", [np.float32, pd.DataFrame, pl.DataFrame, sparse.csr_matrix])
def test_rows_in_the_wrong_set_are_refused(table):
    model, forgotten, held_out, retained = (
        forest(3).fit(table(RETAINED[0]), RETAINED[1]),
        *((table(rows), labels) for rows, labels in (FORGOTTEN, HELD_OUT, RETAINED)),
    )
    assert audit(model, forgotten, held_out, retained=retained).verdict != "fail"
    for wrong in (retained, forgotten):
        with pytest.raises(ValueError, match="held_out are training rows"):
            audit(model, forgotten, wrong, retained=retained)
    with pytest.raises(ValueError, match="held_out are training rows"):
        audit(adopt(model, *retained), forgotten, retained)
    with pytest.raises(ValueError, match="retained still has 3 of"):
        audit(model, forgotten, held_out, retained=(table(X[197:]), y[197:]))


def test_intervals_hold_their_level_when_rows_come_in_groups():
    rng, misses = np.random.default_rng(0), np.zeros((2, 2))
    for _ in range(400):
        groups = np.arange(160) // 8, np.arange(800) // 8
        values = [rng.normal(size=100)[own] + 0.3 * rng.normal(size=len(own)) for own in groups]
        for grouped in (0, 1):
            samples = [
                Sample(own, group % 2, group if grouped else np.arange(len(own)))
                for own, group in zip(values, groups, strict=True)
            ]
            (auc, margin), (gap, gap_margin) = (
                statistics.matched_auc(*samples),
                statistics.excess(*samples),
            )
            misses[grouped] += abs(auc - 0.5) > margin, abs(gap) > gap_margin
    assert misses[0].min() > 80
    assert misses[1].max() <= 10


def test_ids_widen_the_intervals_of_people_with_similar_rows():
    rng, people = np.random.default_rng(0), np.arange(200) // 8
    forgotten = X[people] + 0.02 * rng.normal(size=(200, 10)), y[people]
    model = forest().fit(*RETAINED)
    alone, grouped = (
        audit(model, forgotten, HELD_OUT, retained=RETAINED, ids=ids) for ids in (None, people)
    )
    assert grouped.verdict != "fail"
    assert all(
        grouped.measures[name].margin > 1.5 * alone.measures[name].margin for name in alone.measures
    )


def test_the_auc_is_sklearns_within_a_class_and_its_interval_is_honest():
    model = forest().fit(*make_collisions(1500, 0))
    reports = []
    for seed in range(30):
        rows, labels = make_collisions(200, 100 + seed)
        one_class = rows[labels == 1], labels[labels == 1]
        reports.append(audit(model, one_class, held_out := make_collisions(1500, 200 + seed)))
    # One class alone is no evidence of membership, however easy that class is.
    assert sum(report.verdict == "fail" for report in reports) <= 1
    measures = [report.measures["membership AUC"] for report in reports]
    assert np.std([m.value for m in measures]) == pytest.approx(measures[0].margin / 2.576, rel=0.4)
    last = reports[-1]
    ours, theirs = last.forgotten_confidence, last.held_out_confidence[held_out[1] == 1]
    expected = roc_auc_score([1] * len(ours) + [0] * len(theirs), np.r_[ours, theirs])
    assert last.membership_auc == pytest.approx(expected)


@pytest.mark.parametrize("n_rows", [1, 2])
def test_a_few_rows_cannot_pass(n_rows):
    report = audit(fit(*RETAINED), (X[:n_rows], y[:n_rows]), HELD_OUT)
    assert (report.verdict, report.passed) == ("inconclusive", False)
    auc = json.loads(report.to_json(), parse_constant=pytest.fail)["measures"]["membership AUC"]
    assert 0 <= auc["low"] <= auc["value"] <= auc["high"] <= 1


def test_table_frame_json_and_plot_for_a_pipeline_of_raw_columns(capsys):
    matplotlib.use("Agg")
    table = pd.DataFrame(A).add_prefix("x").assign(town=np.where(A[:, 0] > 0, "Ely", "Rye"))
    encoder = make_column_transformer((OneHotEncoder(), ["town"]), remainder="passthrough")
    trained = make_pipeline(encoder, forest()).fit(table[:1500], y)
    pipeline = mumi_gpu.adopt(trained, table[:1500], y, ids=range(1500), random_state=0)
    pipeline[-1].unlearn(ids=range(200))
    rows = (table[:200], y[:200]), (table[1500:], b[1500:])
    assert audit(pipeline, *rows, retained=(table[200:1500], y[200:])).passed
    report = loud_audit(pipeline, *rows)
    assert "reference forests" in capsys.readouterr().err
    frame, record = report.to_frame(), json.loads(report.to_json())
    assert (record["verdict"], record["fingerprint"]) == ("pass", pipeline[-1].fingerprint_)
    assert record["measures"]["bias"]["value"] == pytest.approx(report.bias)
    assert frame.loc["accuracy, held out", "value"] == pipeline.score(*rows[1])
    assert frame.loc["bias", "low"] < report.bias < frame.loc["bias", "high"]
    assert all(name in str(report) for name in frame.index)
    assert [text.get_text() for text in report.plot().get_legend().texts] == [
        "held out",
        "forgotten",
    ]


@pytest.mark.parametrize("by_row", [False, True])
def test_references_use_the_models_sample_weights(by_row):
    weights = np.where(y == 1, 6.0, 1.0) * (1 + by_row * (X[:, 1] > 0))
    plain = make_pipeline(StandardScaler(), forest(max_depth=3))
    plain.fit(X, y, randomforestclassifier__sample_weight=weights)
    pipeline = mumi_gpu.adopt(plain, X, y, sample_weight=weights, ids=range(1500), random_state=0)
    pipeline[-1].unlearn(ids=range(200))
    for retained in (RETAINED, None):
        assert audit(pipeline, FORGOTTEN, HELD_OUT, retained=retained).distance < 1.6
    given = {"retained": RETAINED, "sample_weight": weights[200:]}
    assert audit(plain, FORGOTTEN, HELD_OUT, **given).distance < 1.6
    assert (
        audit(plain, FORGOTTEN, HELD_OUT, **given | {"sample_weight": np.ones(1300)}).distance > 3
    )
    if hasattr(plain[-1], "_sample_weight"):
        with pytest.raises(ValueError, match="Pass sample_weight="):
            audit(plain, FORGOTTEN, HELD_OUT, retained=RETAINED)
