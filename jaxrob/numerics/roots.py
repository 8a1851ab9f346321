"""Roots of functions of one number."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpy.typing import NDArray

_SECANT_STEPS = 50  # a nearly linear function needs under ten
_SECANT_TOLERANCE = 1e-11  # for roots near 1, whose functions are long sums


def secant(function: Callable[[NDArray], NDArray], first: NDArray, second: NDArray) -> NDArray:
    """The root of each nearly linear element, on the host. SciPy takes too long to import."""
    before = function(first)
    value = function(second)
    for _ in range(_SECANT_STEPS):
        moving = np.abs(second - first) > _SECANT_TOLERANCE
        if not moving.any():
            return second
        step = value * (second - first) / np.where(moving, before - value, np.inf)
        first = second
        before = value
        second = second + step
        value = function(second)
    raise ArithmeticError("The secant method did not converge.")


def bisect(
    is_below: Callable[[Array], Array], low: ArrayLike, high: ArrayLike, steps: int
) -> Array:
    """Where ``is_below`` turns false between ``low`` and ``high``, inside a compiled program."""

    def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        below = is_below(middle)
        return jnp.where(below, middle, ends[0]), jnp.where(below, ends[1], middle)

    ends = jax.lax.fori_loop(0, steps, halve, (jnp.asarray(low, float), jnp.asarray(high, float)))
    return (ends[0] + ends[1]) / 2
