"""Erase a category from its encoder when the last row that had it has gone.

Later steps and the forest depend on the encoder's width, so a blank takes the category's place. No
input equals the blank, so the category is unknown from then on.
"""

from collections import defaultdict
from typing import Any

import numpy as np
import pandas as pd

from mumi_gpu._data.store import RowStore
from mumi_gpu._estimator.whole import steps
from mumi_gpu._estimator.whole.codings import OFF, Coding, codings_at_forests
from mumi_gpu._estimator.whole.renaming import FeatureNames
from mumi_gpu._forest.journal import Journal
from mumi_gpu.kernels import HostArray
from mumi_gpu.kernels.core.keys import decode

_FIRST_BLOCK = 512  # rows, among which nearly every category has one
_MOST_BLOCK_VALUES = 1 << 22


type _Source = tuple[str, int]
"""An encoder's path and one of its features, which the folds of a calibrated classifier share."""


class Categories:
    """The encoders in an estimator, and the columns that show their categories."""

    def __init__(self, estimator: Any) -> None:
        self._estimator = estimator
        self._codings = [
            (forest, coding)
            for forest, codings in codings_at_forests(estimator)
            for coding in codings
        ]
        self._forests = list(dict.fromkeys(forest for forest, _ in self._codings))
        # Without its rows, a forest cannot show that nobody else has a category.
        self.can_erase = bool(self._codings) and all(each.holds_rows_ for each in self._forests)

    def cleaned_encoders(self) -> list[Any]:
        """Return the encoders from which every category can be erased."""
        shown: dict[tuple[Any, int], set[int]] = defaultdict(set)
        for _, coding in self._codings if self.can_erase else ():
            shown[coding.encoder, coding.feature].update(_told_apart(coding).tolist())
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
        paths = {id(step.fitted): step.path for step in steps.steps_in(self._estimator)}
        codings = [
            (forest, (paths[id(coding.encoder)], coding.feature), coding)
            for forest, coding in self._codings
            if _learns_categories(coding.encoder)
        ]
        doubted: dict[_Source, set[Any]] = defaultdict(set)
        for forest, source, coding in codings:
            if forest in left:
                rows = left[forest]
                places = coding.shown() if rows is None else _places_in(rows, coding)
                doubted[source] |= _values_at(places, coding)
        for _, source, coding in codings:
            if doubted[source]:  # a category that does not show in some forest may be in use there
                hidden = np.setdiff1d(_places_of(doubted[source], coding), coding.shown())
                doubted[source] -= _values_at(hidden, coding)
        for forest in self._forests:
            own = [
                (doubted[source], coding) for other, source, coding in codings if other is forest
            ]
            _strike_out_those_in_use(own, forest._model.rows)
        for _, source, coding in codings:
            if doubted[source]:
                _erase(coding, _places_of(doubted[source], coding), journal)


def _learns_categories(encoder: Any) -> bool:
    return isinstance(encoder.categories, str)


def _told_apart(coding: Coding) -> HostArray:
    """An encoder that ignores unknown categories gives them the code of the one that it drops."""
    ignores_unknown = getattr(coding.encoder, "handle_unknown", "error") != "error"
    return (coding._replace(dropped=None) if ignores_unknown else coding).shown()


def _values_at(places: HostArray, coding: Coding) -> set[Any]:
    values = coding.encoder.categories_[coding.feature][places]
    return set(values[~pd.isna(values)].tolist())


def _places_of(values: set[Any], coding: Coding) -> HostArray:
    return np.flatnonzero(pd.Index(coding.encoder.categories_[coding.feature]).isin(values))


def _places_in(rows: HostArray, coding: Coding) -> HostArray:
    """Return the places of the categories that some of the rows have."""
    matches = np.isclose(rows[:, coding.columns], coding.values, rtol=1e-6, atol=1e-6)
    is_off = coding.categories == OFF
    found = coding.categories[matches.any(axis=0) & ~is_off]
    if coding.dropped is not None and matches[:, is_off].all(axis=1).any():
        return np.append(found, coding.dropped)
    return found


def _strike_out_those_in_use(doubts: list[tuple[set[Any], Coding]], store: RowStore) -> None:
    """Read the remaining rows in growing blocks, until no category is in doubt."""
    first = 0
    size = _FIRST_BLOCK
    while first < store.n_used and any(doubted for doubted, _ in doubts):
        numbers = first + np.flatnonzero(store.host_labels()[first : first + size] >= 0)
        rows = decode(store.device.to_host(store.source.take(numbers).single))
        for doubted, coding in doubts:
            if doubted:
                sought = coding.only(_places_of(doubted, coding))
                doubted.difference_update(_values_at(_places_in(rows, sought), coding))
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


def _erase(coding: Coding, places: HostArray, journal: Journal) -> None:
    encoder = coding.encoder
    old = encoder.categories_[coding.feature]
    if not _can_be_blanked(old):
        return
    new = _with_blanks(old, places.tolist())
    if (new[places] == old[places]).all():  # they are blanks already
        return
    names = FeatureNames(coding.pipeline)
    categories = list(encoder.categories_)
    categories[coding.feature] = new
    journal.assign(encoder, "categories_", categories)
    names.update(journal)
