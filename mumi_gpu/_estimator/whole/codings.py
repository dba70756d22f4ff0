"""Follow an encoder's categories through later steps, to the columns that a forest holds."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from sklearn import preprocessing
from sklearn.compose import ColumnTransformer
from sklearn.feature_selection import SelectorMixin
from sklearn.impute import SimpleImputer
from sklearn.pipeline import Pipeline

from mumi_gpu._estimator.whole.wrappers import unwrap
from mumi_gpu.kernels import HostArray

OFF = -1  # in place of a category: the value that a one-hot column has for all others
_SCALERS = (
    preprocessing.StandardScaler,
    preprocessing.MinMaxScaler,
    preprocessing.MaxAbsScaler,
    preprocessing.RobustScaler,
)


class Coding(NamedTuple):
    """How one of an encoder's features shows in a table.

    A row has ``categories[i]`` if it has ``values[i]`` in ``columns[i]``. It has the `dropped`
    category, which has no column, if all its columns are `OFF`.
    """

    encoder: Any
    feature: int
    categories: HostArray  # places in the encoder's ``categories_``, or `OFF`
    columns: HostArray
    values: HostArray
    dropped: int | None = None
    pipeline: Any = None  # the one that has the encoder among its steps

    def moved(self, places: HostArray) -> Self:
        """Give each column its place in another table, or with -1 leave it out."""
        columns = places[self.columns]
        kept = columns >= 0
        return self._replace(
            categories=self.categories[kept],
            columns=columns[kept],
            values=self.values[kept],
            dropped=self.dropped if kept.all() else None,
        )

    def only(self, places: HostArray) -> Self:
        """Leave out the columns that are not needed to find these categories."""
        has_dropped = self.dropped is not None and self.dropped in places
        kept = np.isin(self.categories, np.append(places, OFF) if has_dropped else places)
        return self._replace(
            categories=self.categories[kept],
            columns=self.columns[kept],
            values=self.values[kept],
            dropped=self.dropped if has_dropped else None,
        )

    def shown(self) -> HostArray:
        """Return the categories whose rows can be told from the table."""
        own = self.categories[self.categories != OFF]
        return own if self.dropped is None else np.append(own, self.dropped)


def codings_at_forests(
    estimator: Any, codings: tuple[Coding, ...] = ()
) -> Iterator[tuple[Any, tuple[Coding, ...]]]:
    """Yield each forest with the codings of its table. A step that we do not know loses them."""
    wrapper = unwrap(estimator)
    if wrapper is None:
        yield estimator, codings
        return
    for _, step in wrapper.steps:
        codings = tuple(_through(step, list(codings)))
    codings = tuple(
        each._replace(pipeline=estimator) if each.pipeline is None else each for each in codings
    )
    for member in wrapper.members:
        yield from codings_at_forests(member, codings)


def _through(step: Any, codings: list[Coding]) -> list[Coding]:
    if isinstance(step, str | None):
        return [] if step == "drop" else codings
    if isinstance(step, preprocessing.FunctionTransformer) and step.func is None:
        return codings
    if isinstance(step, Pipeline):
        for _, inner in step.steps:
            codings = _through(inner, codings)
        return codings
    if isinstance(step, ColumnTransformer) and not step.transformer_weights:
        return list(_through_columns(step, codings))
    if isinstance(step, preprocessing.OneHotEncoder | preprocessing.OrdinalEncoder):
        return list(_codings_of(step))
    if not codings:
        return []
    if isinstance(step, _SCALERS):
        return _scaled(step, codings)
    if isinstance(step, SimpleImputer) and not pd.isna(step.statistics_).any():
        return codings
    if isinstance(step, SelectorMixin):
        return _selected(codings, step.get_support(indices=True), step.n_features_in_)
    return []


def _through_columns(step: Any, codings: list[Coding]) -> Iterator[Coding]:
    for name, part, _ in step.transformers_:
        output = step.output_indices_[name]
        if output.stop == output.start:
            continue
        given = []
        if codings:  # no public attribute has the positions of a part's columns
            given = _selected(
                codings, step._transformer_to_input_indices[name], step.n_features_in_
            )
        for coding in _through(part, given):
            yield coding._replace(columns=coding.columns + output.start)


def _selected(codings: list[Coding], chosen: Any, n_columns: int) -> list[Coding]:
    places = np.full(n_columns, -1)
    places[chosen] = np.arange(len(chosen))
    moved = (coding.moved(places) for coding in codings)
    return [coding for coding in moved if len(coding.columns)]


def _scaled(scaler: Any, codings: list[Coding]) -> list[Coding]:
    """A scaler takes each column alone, so a row that has one value everywhere shows them all."""
    values = np.unique(np.concatenate([coding.values for coding in codings]))
    probes = values[:, None].repeat(scaler.n_features_in_, axis=1)
    names = getattr(scaler, "feature_names_in_", None)
    scaled = np.asarray(
        scaler.transform(probes if names is None else pd.DataFrame(probes, None, names))
    )
    return [
        coding._replace(values=scaled[values.searchsorted(coding.values), coding.columns])
        for coding in codings
    ]


def _codings_of(encoder: Any) -> Iterator[Coding]:
    """Infrequent categories share a code or a column, and so do not show."""
    n_features = len(encoder.categories_)
    infrequent = getattr(encoder, "infrequent_categories_", [None] * n_features)
    drop_places = getattr(encoder, "drop_idx_", None)
    first = 0
    for feature, categories in enumerate(encoder.categories_):
        grouped = infrequent[feature]
        is_frequent = np.ones(len(categories), bool)
        if grouped is not None:
            is_frequent = ~pd.Index(categories).isin(grouped)
        frequent = np.flatnonzero(is_frequent)
        if isinstance(encoder, preprocessing.OrdinalEncoder):
            codes = np.arange(len(frequent), dtype=np.float64)
            yield Coding(encoder, feature, frequent, np.full(len(frequent), feature), codes)
            continue

        dropped = None if drop_places is None else drop_places[feature]
        shown = frequent if dropped is None else frequent[frequent != dropped]
        width = len(frequent) + (grouped is not None) - (dropped is not None)
        columns = first + np.arange(width)
        first += width
        yield Coding(
            encoder,
            feature,
            categories=np.append(shown, np.full(width, OFF)),
            columns=np.append(columns[: len(shown)], columns),
            values=np.append(np.ones(len(shown)), np.zeros(width)),
            dropped=dropped if dropped is not None and is_frequent[dropped] else None,
        )
