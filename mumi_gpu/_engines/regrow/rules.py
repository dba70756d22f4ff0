"""The forest's own rules of growth, as they are for the rows that it has now."""

from typing import NamedTuple, Self

from mumi_gpu._forest.pruning import Limits
from mumi_gpu._model import Model
from mumi_gpu.kernels.grow import SplitRule


class Rules(NamedTuple):
    split: SplitRule
    limits: Limits

    @classmethod
    def of(cls, model: Model) -> Self:
        params = model.tree_params
        store = model.rows
        levels = params.sampling.rates * params.sampling.draw_weights
        tree_weight = float(levels @ store.class_weights())
        rule = params.shares.applied_to(params.rule, int(store.class_rows.sum()), tree_weight)
        leaf_price = params.shares.ccp_alpha * tree_weight
        return cls(rule, Limits(params.max_leaves, leaf_price, rule.entropy))

    @property
    def prune(self) -> bool:
        return self.limits.most_leaves > 0 or self.limits.leaf_price > 0

    @property
    def stop_by_gain(self) -> bool:
        """Whether a node can be a leaf only because the best split that was tried is weak."""
        return self.prune or self.split.min_gain > 0
