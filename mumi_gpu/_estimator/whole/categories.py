"""Erase a category from its encoder when the last row that had it has gone.

Later steps and the forest depend on the encoder's width, so a blank takes the category's place. No
input equals the blank, so the category is unknown from then on.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from sklearn.frozen import FrozenEstimator

from mumi_gpu._data.store import RowStore
from mumi_gpu._estimator.whole import steps
from mumi_gpu._estimator.whole.codings import OFF, Coding, codings_at_forests
from mumi_gpu._estimator.whole.wrappers import forests_in, wrappers_in
from mumi_gpu._forest.journal import Journal
from mumi_gpu.kernels import HostArray
from mumi_gpu.kernels.core.keys import decode

_FIRST_BLOCK = 512  # rows, among which nearly every category has one
_MOST_BLOCK_VALUES = 1 << 22


class Categories:
    """The encoders in an estimator, and the columns that show their categories."""

    def __init__(self, estimator: Any) -> None:
        self._codings = [
            (forest, coding)
            for forest, codings in codings_at_forests(estimator)
            for coding in codings
        ]

    def __bool__(self) -> bool:
        return bool(self._codings)

    def cleaned_encoders(self) -> list[Any]:
        """Return the encoders from which every category can be erased."""
        shown: dict[tuple[Any, int], set[int]] = defaultdict(set)
        for _, coding in self._codings:
            shown[coding.encoder, coding.feature].update(coding.shown().tolist())
        return [
            encoder
            for encoder in dict.fromkeys(coding.encoder for _, coding in self._codings)
            if not _learns_categories(encoder)
            or all(
                _can_be_blanked(categories)
                and shown[encoder, feature].issuperset(np.flatnonzero(~pd.isna(categories)))
                for feature, categories in enumerate(encoder.categories_)
            )
        ]

    def erase_unused(self, left: dict[Any, HostArray | None], journal: Journal) -> None:
        """`left` has the rows that have left each forest, or None where they are not known."""
        doubted: dict[tuple[Any, int], set[int]] = defaultdict(set)
        for forest, coding in self._codings:
            if forest in left and _learns_categories(coding.encoder):
                rows = left[forest]
                found = coding.shown() if rows is None else _categories_in(rows, coding)
                doubted[coding.encoder, coding.feature].update(found.tolist())
        for forest in dict.fromkeys(forest for forest, _ in self._codings):
            if forest._model.store is None:
                return  # it cannot show that nobody else has a category
            own = [coding for other, coding in self._codings if other is forest]
            _strike_out_those_in_use(doubted, own, forest._model.store)
        for _, coding in self._codings:
            if unused := doubted.pop((coding.encoder, coding.feature), None):
                _erase(coding, sorted(unused), journal)


def _learns_categories(encoder: Any) -> bool:
    return isinstance(encoder.categories, str)


def _categories_in(rows: HostArray, coding: Coding) -> HostArray:
    matches = np.isclose(rows[:, coding.columns], coding.values, rtol=1e-6, atol=1e-6)
    is_off = coding.categories == OFF
    found = coding.categories[matches.any(axis=0) & ~is_off]
    if coding.dropped is not None and matches[:, is_off].all(axis=1).any():
        return np.append(found, coding.dropped)
    return found


def _strike_out_those_in_use(
    doubted: dict[tuple[Any, int], set[int]], codings: list[Coding], store: RowStore
) -> None:
    """Read the remaining rows in growing blocks, until no category is in doubt."""
    first = 0
    size = _FIRST_BLOCK
    while first < store.n_used:
        codings = [coding for coding in codings if doubted[coding.encoder, coding.feature]]
        if not codings:
            return
        numbers = first + np.flatnonzero(store.host_labels()[first : first + size] >= 0)
        rows = decode(store.device.to_host(store.source.take(numbers).single))
        for coding in codings:
            doubted[coding.encoder, coding.feature] -= set(_categories_in(rows, coding).tolist())
        first += size
        size = max(_FIRST_BLOCK, min(4 * size, _MOST_BLOCK_VALUES // store.source.shape[1]))


def _can_be_blanked(categories: HostArray) -> bool:
    if categories.dtype.kind in "iu":  # a blank lies between two integers
        return bool(np.abs(categories).max() < 2**52)
    return categories.dtype.kind in "OUSfb"


def _with_blanks(categories: HostArray, places: list[int]) -> HostArray:
    """Numbers must stay sorted, so their blank is the next float after the one before."""
    if categories.dtype.kind in "OUS":
        blanked = categories.astype(object)
        blanked[places] = [f"forgotten_{place}" for place in places]
        return blanked
    blanked = categories.astype(categories.dtype if categories.dtype.kind == "f" else np.float64)
    for place in places:
        before = blanked[place - 1] if place else np.finfo(blanked.dtype).min
        blanked[place] = np.nextafter(before, blanked.dtype.type(np.inf))
    return blanked


def _erase(coding: Coding, places: list[int], journal: Journal) -> None:
    encoder = coding.encoder
    old = encoder.categories_[coding.feature]
    places = [place for place in places if not pd.isna(old[place])]
    if not places or not _can_be_blanked(old):
        return
    old_names = encoder.get_feature_names_out()
    categories = list(encoder.categories_)
    categories[coding.feature] = _with_blanks(old, places)
    journal.assign(encoder, "categories_", categories)
    pairs = zip(old_names, encoder.get_feature_names_out(), strict=True)
    if renamed := {old_name: name for old_name, name in pairs if name != old_name}:
        for part in _parts_of(coding.pipeline):
            _rename_features(part, renamed, journal)


def _parts_of(pipeline: Any) -> Iterator[Any]:
    """Yield every estimator in a pipeline, those that only hold others too."""

    def with_children(step: Any) -> Iterator[Any]:
        step = step.estimator if isinstance(step, FrozenEstimator) else step
        yield step
        for _, child in steps.children_of(step) or ():
            yield from with_children(child)

    for wrapper in wrappers_in(pipeline):
        yield wrapper.estimator
        for _, step in wrapper.steps:
            yield from with_children(step)
    yield from forests_in(pipeline)


def _rename_features(part: Any, renamed: dict[str, str], journal: Journal) -> None:
    """A ``ColumnTransformer`` puts the names of its parts before those of their features."""

    def new_name(name: str) -> str:
        for old, new in renamed.items():
            if name == old or name.endswith(f"__{old}"):
                return name.removesuffix(old) + new
        return name

    for attribute, names in list(vars(part).items()):
        if "feature_names" in attribute and isinstance(names, np.ndarray | list):
            new_names = [new_name(name) for name in names]
            is_list = isinstance(names, list)
            journal.assign(part, attribute, new_names if is_list else np.array(new_names, object))
