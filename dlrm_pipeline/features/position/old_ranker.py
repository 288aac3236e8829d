"""What the slots of a log reveal of the ranker that chose them."""

from typing import Any

import numpy as np
import scipy.optimize

_RANK, _PENALTY, _ITERATIONS = 8, 10.0, 40


def explained_share(one_hot: Any, slots: np.ndarray) -> float:
    """The share of the slots' variance that a column's ids explain, beyond what so many ids would by chance."""
    (rows, ids), centred = one_hot.shape, slots - slots.mean()
    between = ((one_hot.T @ centred) ** 2 / (one_hot.T @ np.ones(rows)).clip(min=1e-9)).sum()
    return float(between / (centred @ centred or 1) - (ids - 1) / rows)


def pair_preferences(features: Any, slots: np.ndarray) -> np.ndarray:
    """The part of each row's slot that pairs of its values explain, such as an item that suits a user.

    It is the second-order term of a factorization machine. `features` is a sparse matrix with a row for each slot.
    """
    target, squares = (slots - slots.mean()) / (slots.std() or 1), features.multiply(features).tocsr()

    def terms(flat: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each feature's vector, each row's sum of those, and the rows' second-order terms."""
        vectors = flat[features.shape[1] :].reshape(-1, _RANK)
        sums = features @ vectors
        return vectors, sums, ((sums**2).sum(1) - squares @ (vectors**2).sum(1)) / 2

    def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        vectors, sums, pairs = terms(flat)
        errors = features @ flat[: features.shape[1]] + pairs - target
        of_vectors = features.T @ (errors[:, None] * sums) - (squares.T @ errors)[:, None] * vectors
        gradient = np.concatenate([features.T @ errors, of_vectors.ravel()]) + _PENALTY * flat
        return (errors @ errors + _PENALTY * flat @ flat) / 2, gradient

    start = np.random.default_rng(0).normal(0, 0.03, features.shape[1] * (1 + _RANK))
    found = scipy.optimize.minimize(
        loss_and_gradient, start, jac=True, method="L-BFGS-B", options={"maxiter": _ITERATIONS}
    )
    return terms(found.x)[2]
