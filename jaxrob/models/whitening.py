"""Columns that a solver can tell apart, in place of ones like a date or the powers of a year."""

import numpy as np
from numpy.typing import NDArray

from jaxrob.formulas.aliasing import triangle_of

# A column is whitened if less than this share of it lies outside the earlier ones. The others stay
# as they are, since the search for a minimum reads zeros and outliers from them.
_NEARLY_DEPENDENT = 0.02
_FAR = 20.0  # in median absolute deviations; a row beyond that counts for less
_SAMPLED_ROWS = 4096  # enough for a median


def whitening(x: NDArray) -> NDArray | None:
    """An upper triangular T such that ``x @ T`` is well conditioned, or None if ``x`` is."""
    shares = _shares(x)
    weighted = x if shares.min() == 1 else x * shares[:, None]
    triangle = triangle_of(weighted)
    lengths, left = np.linalg.norm(triangle, axis=0), np.diag(triangle)
    is_dependent = left < _NEARLY_DEPENDENT * lengths
    if not is_dependent.any():
        return None
    transform = np.where(is_dependent, np.linalg.inv(triangle), np.diag(1 / lengths))
    return transform * np.sqrt(len(x))


def _shares(x: NDArray) -> NDArray:
    """One mistyped date must not hide that the others lie far from zero, nor set their centre."""
    shares = np.ones(len(x))
    for column in x.T:
        some = column[:: len(x) // _SAMPLED_ROWS | 1]
        middle = np.median(some)
        reach = _FAR * np.median(np.abs(some - middle))
        if reach > 0 and max(column.max() - middle, middle - column.min()) > reach:
            shares = np.minimum(shares, reach / np.maximum(np.abs(column - middle), reach))
    return shares
