"""No model passes while it or its references have the rows, in whatever form they are given."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.datasets import load_breast_cancer, make_classification
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from mumi_gpu import MUMIForestClassifier
from mumi_gpu._audit.copies import Copies
from mumi_gpu._audit.rows import Rows
from tests.audit.test_audit import audit
from tests.helpers import fit, fit_regressor, without, without_rows

pytestmark = pytest.mark.slow

A, b = make_classification(2000, 8, flip_y=0.3, random_state=0)
X, y = A[:1200], b[:1200]
HELD_OUT = A[1200:], b[1200:]
RETAINED = X[200:], y[200:]
METHODS = pytest.mark.parametrize("method", ["auto", "exact"])
CHANGES = {
    "four decimals": lambda X: X.round(4),
    "one decimal": lambda X: X.round(1),
    "three digits": lambda X: np.char.mod("%.3g", X).astype(float),
    "float16": lambda X: X.astype(np.float16).astype(float),
    "noise": lambda X: X + np.random.default_rng(0).normal(0, 0.005, X.shape),
}


def pipeline_of(method, *steps):
    forest = MUMIForestClassifier(12, method=method, device="cpu", random_state=0)
    return make_pipeline(*steps, forest)


@METHODS
@pytest.mark.parametrize("change", CHANGES)
def test_changed_rows_fail_until_they_are_removed(method, change):
    model = fit(X, y, method=method)
    forgotten = CHANGES[change](X[:200]), y[:200]
    report = audit(model, forgotten, HELD_OUT)
    assert report.verdict == "fail"
    assert "near copies" in report.reason
    model.unlearn(X[:199], y[:199])
    assert not audit(model, forgotten, HELD_OUT).passed
    model.unlearn(X[199], y[199])
    assert audit(model, forgotten, HELD_OUT).passed


@METHODS
def test_rows_that_are_changed_a_good_deal_cannot_pass(method):
    noisy = X[:200] + np.random.default_rng(0).normal(0, 0.25, (200, 8))
    model = fit(X, y, method=method, max_depth=3)
    assert not audit(model, (noisy, y[:200]), HELD_OUT).passed


@METHODS
@pytest.mark.parametrize("factor", [np.nan, 100])
def test_a_column_that_is_lost_or_in_other_units_gives_no_pass(method, factor):
    altered = X[:400] * np.r_[factor, np.ones(7)]
    assert not audit(fit(X, y, method=method), (altered, y[:400]), HELD_OUT).passed


@METHODS
def test_a_regressors_targets_may_be_rounded_too(method):
    targets = A[:, 0] * A[:, 1] + np.random.default_rng(0).normal(size=len(A))
    model = fit_regressor(X, targets[:1200], method=method)
    rows = (X[:200], targets[:200].round(2)), (A[1200:], targets[1200:])
    assert audit(model, *rows).verdict == "fail"
    model.unlearn(X[:200], targets[:200])
    assert audit(model, *rows).passed


@METHODS
def test_ids_that_name_nobody_do_not_excuse_the_rows(method):
    table, labels = np.vstack([X, X[-50:]]), np.append(y, y[-50:])
    model = fit(table, labels, method=method, ids=range(1250))
    report = audit(model, (X[:200], y[:200]), HELD_OUT, ids=range(5000, 5200))
    assert report.verdict == "fail"


@pytest.mark.parametrize("kind", ["scikit-learn", "auto", "exact"])
def test_references_with_the_originals_of_rounded_rows_give_no_pass(kind):
    if kind == "scikit-learn":
        model = RandomForestClassifier(12, random_state=0).fit(X, y)
    else:
        model = without_rows(fit(X, y, method=kind))
    report = audit(model, (X[:200].round(4), y[:200]), HELD_OUT, retained=(X, y))
    assert report.verdict == "inconclusive"
    assert report.reason.startswith("retained has more copies or near copies")


@pytest.mark.parametrize("whiten", [False, True])
def test_one_raw_row_through_float32_steps(whiten):
    raw = X.astype(np.float32)
    pipeline = pipeline_of("exact", StandardScaler(), PCA(whiten=whiten))
    pipeline.fit(raw, y, mumiforestclassifier__ids=range(1200))
    for row in range(3):
        assert not audit(pipeline, (X[row], y[row]), HELD_OUT).passed
    pipeline[-1].unlearn(ids=[0])
    report = audit(pipeline, (X[0], y[0]), HELD_OUT)
    assert report.passed
    assert "Only the forest was refitted" in report.reason
    assert "same trees" not in report.reason


@pytest.mark.parametrize("decimals", [2, 9])
def test_another_rows_removal_does_not_clear_a_row_of_a_pipeline(decimals):
    pipeline = pipeline_of("exact", StandardScaler(), PCA())
    pipeline.fit(X.astype(np.float32), y, mumiforestclassifier__ids=range(1200))
    pipeline[-1].unlearn(ids=[0])
    for row in range(1, 4):
        assert not audit(pipeline, (X[row].round(decimals), y[row]), HELD_OUT).passed


def _with_duplicates():
    """Two rows in three have a twin, and those that are audited are like any others."""
    order = np.random.default_rng(0).permutation(np.r_[:1200, :600])
    return X[order], y[order]


@METHODS
def test_duplicates_do_not_hide_rows_that_were_not_removed(method):
    table, labels = _with_duplicates()
    model = fit(table, labels, method=method)
    rows = (table[:100], labels[:100]), HELD_OUT
    retained = table[100:], labels[100:]
    model.unlearn(table[:60], labels[:60])
    assert not audit(model, *rows).passed
    report = audit(model, *rows, retained=retained)
    assert report.reason == "40 of these rows are still among the model's"
    # A hash cannot tell which of the rows are the 40 that it has too many.
    assert not audit(without_rows(model), *rows, retained=retained).passed
    model.unlearn(table[60:100], labels[60:100])
    assert audit(model, *rows, retained=retained).passed
    report = audit(model, *rows)
    assert report.verdict == "inconclusive"
    assert "or pass retained=" in report.reason


@METHODS
def test_a_removal_from_a_table_of_categories_passes(method):
    categories = pd.DataFrame(np.digitize(A, [-0.7, 0.7])).add_prefix("x").astype(str)
    pipeline = pipeline_of(method, OneHotEncoder(sparse_output=False))
    pipeline.fit(categories[:1200], y, mumiforestclassifier__ids=range(1200))
    rows = (categories[:200], y[:200]), (categories[1200:], b[1200:])
    evidence = {"retained": (categories[200:1200], y[200:])}, {"ids": range(200)}
    assert [audit(pipeline, *rows, **each).verdict for each in evidence] == ["fail", "fail"]
    pipeline[-1].unlearn(ids=range(200))
    assert [audit(pipeline, *rows, **each).verdict for each in evidence] == ["pass", "pass"]


def test_an_exact_audit_reads_retained():
    model = fit(X, y, method="exact")
    model.unlearn(X[:200], y[:200])
    rows = (X[:200], y[:200]), HELD_OUT
    assert audit(model, *rows, retained=(X[200:].round(3), y[200:])).passed
    other = make_classification(1000, 8, random_state=1)
    for wrong in ((X[201:], y[201:]), other):
        for each in (model, without_rows(model)):
            assert not audit(each, *rows, retained=wrong).passed


class NearestLabel(TransformerMixin, BaseEstimator):
    """A step that adds the label of the nearest training row, and so remembers each one."""

    def fit(self, X, y):
        self.neighbours_ = KNeighborsClassifier(1).fit(X, y)
        return self

    def transform(self, X):
        return np.c_[X, self.neighbours_.predict(X)]


@METHODS
def test_a_step_that_remembers_the_rows_is_not_hidden(method):
    pipeline = pipeline_of(method, NearestLabel()).fit(X, y, mumiforestclassifier__ids=range(1200))
    pipeline[-1].unlearn(ids=range(200))
    rows = (X[:200], y[:200]), HELD_OUT
    assert not audit(pipeline, *rows).passed
    assert audit(pipeline, *rows, retained=RETAINED).verdict == "fail"
    assert audit(pipeline.fit(*RETAINED), *rows, retained=RETAINED).passed


def test_hard_rows_pass_once_they_are_known_to_be_gone():
    teacher = RandomForestClassifier(30, random_state=1).fit(*HELD_OUT)
    hard = np.argsort(teacher.predict_proba(X)[np.arange(1200), y])[:200]
    model = fit(X, y, method="exact")
    model.unlearn(X[hard], y[hard])
    report = audit(model, (X[hard], y[hard]), HELD_OUT)
    assert report.membership_auc < 0.3
    assert report.passed
    # A model with no record of the request may just as well have them with other values.
    retained = without(X, y, hard)
    retrained = fit(*retained, method="exact")
    assert "no record" in audit(retrained, (X[hard], y[hard]), HELD_OUT).reason
    assert audit(retrained, (X[hard], y[hard]), HELD_OUT, retained=retained).passed


@METHODS
def test_other_labels_do_not_hide_the_rows_and_a_correction_passes(method):
    model = fit(X, y, method=method, ids=range(1200))
    model.unlearn(ids=range(900, 1200))
    for rows in (slice(0, 200), slice(0, 1)):
        assert "differ in the label" in audit(model, (X[rows], 1 - y[rows]), HELD_OUT).reason
    model.unlearn(ids=[0])
    model.learn(X[0], 1 - y[0], ids=[5000])
    verdict = audit(model, (X[0], y[0]), HELD_OUT, ids=[0]).verdict
    assert verdict == ("pass" if method == "exact" else "inconclusive")


def test_one_row_is_found_though_rounding_erases_its_small_columns():
    table, labels = load_breast_cancer(return_X_y=True)
    held_out = table[450:], labels[450:]
    model = fit(table[:450], labels[:450], method="exact", n_estimators=3)
    model.unlearn(table[10:20], labels[10:20])
    for row in range(20):
        report = audit(model, (table[row].round(2), labels[row]), held_out)
        assert report.passed == (row >= 10)


def test_a_loaded_exact_model_needs_no_record_beside_ids_and_retained():
    table = (A > 0) * 1.0
    model = fit(table[:1200], y, method="exact", ids=range(1200))
    model.unlearn(ids=[0])
    retained = table[1:1200], y[1:]
    loaded = without_rows(model).attach(*retained, ids=range(1, 1200))
    rows = (table[0], y[0]), (table[1200:], b[1200:])
    assert "both ids= and retained=" in audit(loaded, *rows, ids=[0]).reason
    assert audit(loaded, *rows, ids=[0], retained=retained).passed


def test_ids_that_name_nobody_give_no_pass_where_every_row_has_copies():
    table = A[:, :4] > 0
    model = fit(table[:1200], y, method="exact", ids=range(1200))
    rows = (table[:20], y[:20]), (table[1200:], b[1200:])
    assert not audit(model, *rows, ids=range(5000, 5020)).passed
    model.unlearn(ids=range(20))
    assert audit(model, *rows, ids=range(20)).passed


@pytest.mark.parametrize("seed", range(4))
def test_rounding_across_an_exact_forests_thresholds_is_no_failure(seed):
    # Rounded, these values lie above the thresholds that are equal to them.
    table = np.c_[(A[:, :7] > 0) + 2 / 3, A[:, 7]]
    model = fit(table[:1200], y, method="exact", random_state=seed)
    model.unlearn(table[:200], y[:200])
    rows = (table[:200].round(4), y[:200]), (table[1200:], b[1200:])
    for each in (model, without_rows(model)):
        report = audit(each, *rows)
        assert report.verdict != "fail"
        assert not (report.passed and any(measure.fails for measure in report.measures.values()))
    assert report.measures["membership AUC"].fails


def _mixed(table):
    frame = pd.DataFrame(table * [1, 1, 1, 1, 1, 1, 1, 1e4]).add_prefix("x")
    frame["x0"] = frame["x0"].mask(frame["x0"] > 1)
    return frame.assign(town=np.where(table[:, 1] > 0, "Ely", "Rye"), same=0.1)


TABLES = {
    "text, gaps and other units": _mixed,
    "Polars": pl.DataFrame,
    "sparse": sparse.csr_matrix,
    "wide and sparse": lambda table: sparse.csr_array(np.pad(table, ((0, 0), (0, 300)))),
}


@pytest.mark.parametrize("kind", TABLES)
def test_near_copies_are_found_in_any_table(kind):
    table = TABLES[kind]
    rounded = Rows(table(X[:50].round(3)), y[:50])
    assert Copies.of(rounded, Rows(table(X), y)).are_certain
    assert Copies.of(rounded, Rows(table(X[49:]), y[49:])).are_suspect
    assert Copies.of(rounded, Rows(table(X[50:]), y[50:])) == (50, 0, False, False)


@pytest.mark.parametrize(("n_columns", "decimals"), [(1, 6), (2, 2), (4, 0), (8, 6)])
def test_unseen_rows_are_seldom_taken_for_copies(n_columns, decimals):
    found = []
    for seed in range(25):
        rng = np.random.default_rng(seed)
        table = rng.normal(size=(600, n_columns)).round(decimals)
        labels = rng.integers(2, size=600)
        found.append(Copies.of(Rows(table[:60], labels[:60]), Rows(table[60:], labels[60:])))
    assert not any(each.are_certain for each in found)
    assert sum(each.are_suspect for each in found) <= 2
