"""Keep ``class_weight="balanced"`` true while classes grow and shrink.

A class's weight is in every count of every tree, so it changes only when all trees are regrown.
"""

import numpy as np

from mumi_gpu._model import Model

# The trees are regrown once one class has grown by this factor against another.
_MOST_DRIFT = 1.1


def has_drifted(model: Model) -> bool:
    balanced_for = model.tree_params.sampling.balanced_for
    if balanced_for is None:
        return False
    sizes = model.rows.class_weights()
    counted = balanced_for > 0
    growth = sizes[counted] / balanced_for[counted]
    return bool(growth.max() > _MOST_DRIFT * growth.min() or sizes[~counted].any())


def rebalanced(model: Model) -> Model:
    """Give each class the share of a tree's weight that it had at training.

    The shares are equal, but for sample weights under some trainers.
    """
    sampling = model.tree_params.sampling
    sizes = model.rows.class_weights()
    assert sampling.balanced_for is not None
    old_levels = sampling.rates * sampling.draw_weights
    masses = old_levels * sampling.balanced_for
    is_new = sampling.balanced_for == 0
    masses[is_new] = masses[masses > 0].mean() if masses.any() else 1
    masses *= sizes > 0
    masses *= sampling.balanced_level * sizes.sum() / masses.sum()
    levels = np.divide(masses, sizes, out=old_levels.copy(), where=masses > 0)
    if sampling.weights_draw and (sampling.draw_weights == 1).all():
        sampling = sampling._replace(rates=levels)
    else:
        draw_weights = sampling.draw_weights.copy()
        np.divide(levels, sampling.rates, out=draw_weights, where=sampling.rates > 0)
        sampling = sampling._replace(draw_weights=draw_weights)
    return model.with_sampling(sampling._replace(balanced_for=sizes * 1.0))
