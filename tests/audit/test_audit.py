import matplotlib
import numpy as np
import pytest
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from mumi_gpu import audit
from mumi_gpu._sample_data import make_collisions
from tests.helpers import fit

X, y = make_collisions(1500, 0)
FORGOTTEN, RETAINED, HELD_OUT = (X[:150], y[:150]), (X[150:], y[150:]), make_collisions(1500, 1)


@pytest.mark.parametrize("retained", [None, RETAINED], ids=["alone", "with references"])
def test_it_fails_doing_nothing_and_overshooting_and_passes_retraining(retained):
    flipped = np.concatenate([1 - y[:150], y[150:]])
    idle, overshot, retrained = (
        audit(fit(*rows, n_estimators=50), FORGOTTEN, HELD_OUT, retained=retained, progress=False)
        for rows in ((X, y), (X, flipped), RETAINED)
    )
    assert [report.verdict for report in (idle, overshot, retrained)] == ["fail", "fail", "pass"]
    assert "still knows them" in str(idle)
    assert "stand out downwards" in str(overshot)
    if retained is not None:
        assert overshot.bias < -0.2 < 0.2 < idle.bias
        assert retrained.distance == pytest.approx(1, abs=0.2)


def test_the_auc_is_sklearns_within_a_class_and_its_interval_is_honest():
    model = RandomForestClassifier(30, random_state=0).fit(X, y)
    reports = []
    for seed in range(30):
        rows, labels = make_collisions(200, 100 + seed)
        one_class = rows[labels == 1], labels[labels == 1]
        reports.append(audit(model, one_class, held_out := make_collisions(1500, 200 + seed)))
    # One class alone is no evidence of membership, however easy that class is.
    assert sum(report.passed for report in reports) >= 29
    measures = [report.measures["membership AUC"] for report in reports]
    assert np.std([m.value for m in measures]) == pytest.approx(measures[0].margin / 2.576, rel=0.4)
    last = reports[-1]
    ours, theirs = last.forgotten_confidence, last.held_out_confidence[held_out[1] == 1]
    expected = roc_auc_score([1] * len(ours) + [0] * len(theirs), np.r_[ours, theirs])
    assert last.membership_auc == pytest.approx(expected)


def test_a_few_rows_cannot_pass():
    report = audit(fit(*RETAINED), (X[:2], y[:2]), HELD_OUT)
    assert (report.verdict, report.passed) == ("inconclusive", False)


def test_table_frame_and_plot_for_a_pipeline(capsys):
    matplotlib.use("Agg")
    pipeline = make_pipeline(StandardScaler(), fit(X, y)).fit(X, y)
    report = audit(pipeline, FORGOTTEN, HELD_OUT, retained=RETAINED)
    assert "reference forests" in capsys.readouterr().err
    frame = report.to_frame()
    assert frame.loc["accuracy, held out", "value"] == pipeline.score(*HELD_OUT)
    assert frame.loc["bias", "low"] < report.bias < frame.loc["bias", "high"]
    assert all(name in str(report) for name in frame.index)
    assert [text.get_text() for text in report.plot().get_legend().texts] == [
        "held out",
        "forgotten",
    ]


def test_references_use_the_models_sample_weights():
    weights = np.where(y == 1, 6.0, 1.0)
    model = fit(X, y, n_estimators=40, max_depth=3, voting="soft").fit(
        X, y, weights * (1 + (X[:, 1] > 0))
    )
    model.unlearn(*FORGOTTEN, retained=RETAINED)
    assert audit(model, FORGOTTEN, HELD_OUT, retained=RETAINED, progress=False).distance < 1.6
