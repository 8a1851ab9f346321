"""Columns that a solver can tell apart, in place of ones like a date or the powers of a year."""

import numpy as np
from numpy.typing import NDArray

from jaxrob.formulas.aliasing import triangle_of

# A column is whitened if less than this share of it lies outside the earlier ones. The others stay
# as they are, since the search for a minimum reads zeros and outliers from them.
_NEARLY_DEPENDENT = 0.02
_FAR = 20.0  # in median absolute deviations; a row beyond that counts for less
_SAMPLED_ROWS = 256  # enough for a median


def whitening(x: NDArray, triangle: NDArray) -> NDArray | None:
    """An upper triangular T such that ``x @ T`` is well conditioned, or None if ``x`` is.

    ``triangle`` is the R of its QR factorisation.
    """
    weights = _row_weights(x)
    if weights.min() < 1:
        triangle = triangle_of(x * weights[:, None])
    lengths = np.linalg.norm(triangle, axis=0)
    left = np.diag(triangle)
    is_dependent = left < _NEARLY_DEPENDENT * lengths
    if not is_dependent.any():
        return None
    transform = np.where(is_dependent, np.linalg.inv(triangle), np.diag(1 / lengths))
    return transform * np.sqrt(len(x))


def _row_weights(x: NDArray) -> NDArray:
    """One mistyped date must not hide that the others lie far from zero, nor set their centre."""
    some = x[:: len(x) // _SAMPLED_ROWS | 1]
    middles = np.median(some, axis=0)
    reaches = _FAR * np.median(np.abs(some - middles), axis=0)
    farthest = np.maximum(x.max(axis=0) - middles, middles - x.min(axis=0))
    weights = np.ones(len(x))
    for j in np.flatnonzero((reaches > 0) & (farthest > reaches)):
        deviations = x[:, j] - middles[j]
        distances = np.maximum(np.abs(deviations), reaches[j])
        weights = np.minimum(weights, reaches[j] / distances)
    return weights
