"""Roots of functions of one number."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray


def secant(function: Callable[[NDArray], NDArray], first: NDArray, second: NDArray) -> NDArray:
    """The root of each nearly linear element, on the host. SciPy takes too long to import."""
    before, value = function(first), function(second)
    for _ in range(50):
        moving = np.abs(second - first) > 1e-11
        if not moving.any():
            return second
        step = value * (second - first) / np.where(moving, before - value, np.inf)
        first, before, second = second, value, second + step
        value = function(second)
    raise ArithmeticError("The secant method did not converge.")


def bisect(is_below: Callable[[Array], Array], low: Any, high: Any, steps: int) -> Array:
    """Where ``is_below`` turns false between ``low`` and ``high``, inside a compiled program."""

    def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        below = is_below(middle)
        return jnp.where(below, middle, ends[0]), jnp.where(below, ends[1], middle)

    ends = jax.lax.fori_loop(0, steps, halve, (jnp.asarray(low, float), jnp.asarray(high, float)))
    return (ends[0] + ends[1]) / 2
