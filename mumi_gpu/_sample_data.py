"""Generated rows for the demo and the benchmarks."""

import numpy as np
from numpy.typing import NDArray


def make_collisions(n_rows: int, seed: int) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """Draw 28 features and a noisy binary label, on which a forest scores about 0.7."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n_rows, 28), dtype=np.float32)
    signal = (
        0.9 * (0.8 - np.abs(X[:, 25] + 0.4))
        + 0.6 * (X[:, 27] - X[:, 26]) * np.tanh(X[:, 5])
        + 0.5 * X[:, 0] * X[:, 3]
        + 0.5 * (X[:, 22] + X[:, 24] - X[:, 27])
        + 0.2 * X[:, 6:14].sum(axis=1)
    )
    # Momenta and masses have long right tails.
    for column in (0, 3, 5, 9, 13, 17, *range(21, 28)):
        X[:, column] = np.exp(0.5 * X[:, column])
    return X, (signal + 0.8 * rng.logistic(size=n_rows) > 0).astype(np.int64)
