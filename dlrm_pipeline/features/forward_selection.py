"""Ranking candidate inputs by how much each would add to a logistic regression, by a score test.

A design is float32 [inputs, rows].
"""

import numpy as np


def log_loss(predicted: np.ndarray | float, labels: np.ndarray, weights: np.ndarray) -> float:
    """Summed over the rows."""
    return float(-(weights * np.log(np.where(labels > 0, predicted, 1 - predicted))).sum())


def logistic_regression(design: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The fitted probabilities, by a few damped Newton steps with a small ridge penalty."""
    rate = ((weights * labels).sum() + 0.5) / (weights.sum() + 1)
    logits = np.full(len(labels), np.log(rate / (1 - rate)))
    for damping in (0.5, 0.7, 1, 1, 1):
        predicted = np.clip(1 / (1 + np.exp(-logits)), 1e-4, 1 - 1e-4)
        hessian = (design * (weights * predicted * (1 - predicted)).astype(np.float32)) @ design.T + np.eye(len(design))
        step = np.linalg.solve(hessian, design @ (weights * (labels - predicted)).astype(np.float32))
        logits = np.clip(logits + damping * (step.astype(np.float32) @ design), -30, 30)
    return np.clip(1 / (1 + np.exp(-logits)), 1e-4, 1 - 1e-4)


def select_forward(
    design: np.ndarray, fixed: int, predicted: np.ndarray, labels: np.ndarray, weights: np.ndarray, width: int
) -> dict[int, float]:
    """Each candidate, in the order chosen, with its gain in nats.

    A candidate is `width` inputs, after the `fixed` ones that gave `predicted`. The design is overwritten.
    """
    gradient = (design @ (weights * (labels - predicted)).astype(np.float32)).astype(np.float64)
    design *= np.sqrt(weights * predicted * (1 - predicted)).astype(np.float32)
    hessian = (design @ design.T).astype(np.float64) + np.eye(len(design))

    def gain(rows: slice) -> float:
        return float(gradient[rows] @ np.linalg.solve(hessian[rows, rows], gradient[rows]) / 2)

    def include(rows: slice) -> None:
        """Leave in the gradient and the Hessian only what these rows cannot explain."""
        projection = np.linalg.solve(hessian[rows, rows], hessian[rows]).T
        gradient[:] -= projection @ gradient[rows]
        hessian[:] -= projection @ hessian[rows]

    include(slice(fixed))
    waiting = {index: slice(start, start + width) for index, start in enumerate(range(fixed, len(design), width))}
    ranked = {}
    while waiting:
        gains = {index: gain(rows) for index, rows in waiting.items()}
        best = max(gains, key=gains.__getitem__)
        ranked[best] = gains[best]
        include(waiting.pop(best))
    return ranked
