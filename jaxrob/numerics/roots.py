"""Roots of smooth, nearly linear functions on the host, for constants that are found once."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray


def secant(function: Callable[[NDArray], NDArray], first: NDArray, second: NDArray) -> NDArray:
    """The root of each element. Importing SciPy's solvers would take longer than a fit."""
    before, value = function(first), function(second)
    for _ in range(50):
        moving = np.abs(second - first) > 1e-11
        if not moving.any():
            return second
        step = value * (second - first) / np.where(moving, before - value, np.inf)
        first, before, second = second, value, second + step
        value = function(second)
    raise ArithmeticError("The secant method did not converge.")
