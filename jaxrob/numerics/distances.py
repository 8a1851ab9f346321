"""Distances from the bulk of a cloud of points, which outliers cannot mask."""

import numpy as np
from numpy.typing import NDArray
lazy from scipy.special import chdtr, chdtri

from jaxrob.numerics.arrays import TINY

_MOST_STEPS = 50  # of concentration, which usually settles in under ten
_SUBSET = 0.75  # of the rows; the customary trade between breakdown and efficiency
OUTLYING = 0.025  # the customary tail of χ² beyond which a row is left out of the final estimate
_NEGLIGIBLE = 1e-6  # of a spread or a volume; discrete columns can put a whole subset on a plane


def robust_squared_distances(points: NDArray, sampled: NDArray | slice = slice(None)) -> NDArray:
    """Squared Mahalanobis distances from a reweighted minimum covariance determinant estimate.

    It concentrates on three quarters of the rows, from two deterministic starts, so neither the
    order of the rows nor the units of the columns matter. Only the ``sampled`` rows are
    searched, and each column needs a positive MAD in those.
    """
    size = points.shape[1]
    everywhere = points - np.median(points[sampled], axis=0)
    everywhere /= np.median(np.abs(everywhere[sampled]), axis=0)
    points = everywhere[sampled]
    lengths = np.sum(points**2, axis=1)
    # The principal axes of the directions alone show a point that is odd only in combination.
    signs = points / np.sqrt(np.maximum(lengths, TINY))[:, None]
    turned = points @ np.linalg.eigh(signs.T @ signs)[1]
    turned -= np.median(turned, axis=0)
    spreads = np.maximum(np.median(np.abs(turned), axis=0), _NEGLIGIBLE)
    across = np.sum((turned / spreads) ** 2, axis=1)
    candidates = [_concentrate(points, start) for start in (lengths, across)]
    squared, _ = min(candidates, key=lambda candidate: candidate[1])

    limit = chdtri(size, OUTLYING)
    inliers = squared * chdtri(size, 0.5) <= limit * np.median(squared)
    # The covariance of normal rows within that limit is too small by this factor.
    shrinkage = chdtr(size + 2, limit) / (1 - OUTLYING)
    return _from_subset(everywhere, points[inliers])[0] * shrinkage


def _concentrate(points: NDArray, squared: NDArray) -> tuple[NDArray, float]:
    volume = np.inf
    for _ in range(_MOST_STEPS):
        before = volume
        # The margin keeps tied rows together, whatever their rounding.
        nearest = squared <= np.quantile(squared, _SUBSET) * (1 + 1e-9)
        squared, volume = _from_subset(points, points[nearest])
        if volume > before - _NEGLIGIBLE:
            break
    return squared, volume


def _from_subset(points: NDArray, subset: NDArray) -> tuple[NDArray, float]:
    """Distances from the subset's mean and covariance, and the log of that one's determinant."""
    mean = subset.mean(axis=0)
    values, vectors = np.linalg.eigh((subset - mean).T @ (subset - mean) / len(subset))
    values = np.maximum(values, _NEGLIGIBLE * values[-1])
    return ((points - mean) @ vectors) ** 2 @ (1 / values), float(np.sum(np.log(values)))
