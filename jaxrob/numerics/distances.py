"""Distances from the bulk of a cloud of points, which outliers cannot mask."""

import numpy as np
from numpy.typing import NDArray

_MOST_STEPS = 50


def robust_squared_distances(points: NDArray) -> NDArray:
    """Squared Mahalanobis distances from a reweighted minimum covariance determinant estimate.

    It concentrates on three quarters of the rows, from two deterministic starts, so neither the
    order of the rows nor the units of the columns matter. Each column needs a positive MAD.
    """
    from scipy.special import chdtr, chdtri

    size = points.shape[1]
    points = points - np.median(points, axis=0)
    points /= np.median(np.abs(points), axis=0)
    lengths = np.sum(points**2, axis=1)
    # The principal axes of the directions alone show a point that is odd only in combination.
    signs = points / np.sqrt(np.maximum(lengths, 1e-100))[:, None]
    turned = points @ np.linalg.eigh(signs.T @ signs)[1]
    turned -= np.median(turned, axis=0)
    across = np.sum((turned / np.maximum(np.median(np.abs(turned), axis=0), 1e-6)) ** 2, axis=1)
    squared, _ = min(
        (_concentrate(points, start) for start in (lengths, across)), key=lambda r: r[1]
    )

    limit = chdtri(size, 0.025)
    inliers = squared * chdtri(size, 0.5) <= limit * np.median(squared)
    return _from_subset(points, inliers)[0] * chdtr(size + 2, limit) / 0.975


def _concentrate(points: NDArray, squared: NDArray) -> tuple[NDArray, float]:
    volume = np.inf
    for _ in range(_MOST_STEPS):
        before = volume
        squared, volume = _from_subset(points, squared <= np.quantile(squared, 0.75) * (1 + 1e-9))
        if volume > before - 1e-6:
            break
    return squared, volume


def _from_subset(points: NDArray, subset: NDArray) -> tuple[NDArray, float]:
    """Distances from the subset's mean and covariance, and the log of that one's determinant."""
    centred = points - points[subset].mean(axis=0)
    values, vectors = np.linalg.eigh(centred[subset].T @ centred[subset] / subset.sum())
    # Discrete columns can put a whole subset on a plane.
    values = np.maximum(values, 1e-6 * values[-1])
    return (centred @ vectors) ** 2 @ (1 / values), float(np.sum(np.log(values)))
