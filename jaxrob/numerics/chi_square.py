"""The upper tail of a weighted sum of χ²₁ variables."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxrob.numerics.arrays import TINY
from jaxrob.numerics.compiling import compiled
from jaxrob.numerics.roots import bisect

_LARGEST = 1e13  # times the largest weight; beyond it the log tail just falls by a half per unit
# Bisection on a logarithmic scale, over all that x can need. Any point near the saddle will do.
_SADDLE_SEARCH = (-250.0, 35.0, 18)
# The midpoint rule along the contour, out to where the integrand is lost in rounding.
_STEP = 1 / 12
_PLACES = (np.arange(72) + 0.5) * _STEP
# A hyperbola that leaves the saddle point upwards, in units of its width, and bends to the right.
_CONTOUR = 1j * np.sinh(_PLACES) + (np.cosh(_PLACES) - 1) / 2
_TANGENT = 1j * np.cosh(_PLACES) + np.sinh(_PLACES) / 2


@compiled()
def weighted_chi2_logsf(x: ArrayLike, weights: ArrayLike) -> Array:
    """log P(Σ wⱼZⱼ² > x) for independent standard normals, and weights that are not negative.

    It inverts the moment generating function along a contour through the saddle point, where
    nothing cancels, so its relative accuracy holds in both tails.

    >>> print(f"{weighted_chi2_logsf(100.0, [2.0, 2.0]):.6f}")
    -25.000000
    """
    one = jnp.vectorize(_logsf, signature="(),(d)->()")
    return one(jnp.asarray(x, float), jnp.atleast_1d(jnp.asarray(weights, float)))


def _logsf(given: Array, weights: Array) -> Array:
    largest = jnp.max(weights)
    x = jnp.clip(given / largest, TINY, _LARGEST)
    weights = weights / largest
    # The smaller tail: the contour passes to the right of the pole at zero for the upper one.
    is_upper = x > jnp.sum(weights)
    centre, width = _saddle(*jax.lax.stop_gradient((x, weights)), is_upper)
    offsets = width * _CONTOUR
    room = 1 - 2 * weights * centre
    exponents = -jnp.sum(jnp.log(1 - 2 * (weights / room)[:, None] * offsets), axis=0) / 2
    integrand = jnp.exp(exponents - offsets * x) * _TANGENT / (1 + offsets / centre)
    area = jnp.sum(integrand.imag) * _STEP * width / (np.pi * jnp.abs(centre))
    tail = jnp.log(area) - jnp.sum(jnp.log(room)) / 2 - centre * x
    beyond = jnp.maximum(given / largest - _LARGEST, 0.0) / 2
    result = jnp.where(is_upper, tail - beyond, jnp.log1p(-jnp.exp(tail)))
    return jnp.where(jnp.min(weights) < 0, jnp.nan, jnp.where(given <= 0, 0.0, result))


def _saddle(x: Array, weights: Array, is_upper: Array) -> tuple[Array, Array]:
    """The minimum of K(z) − zx − log|z| on one side of zero, and its curvature to the power −½."""

    def place(u: Array) -> Array:
        return jnp.where(is_upper, jax.nn.sigmoid(u) / 2, -jnp.exp(-u))

    def slopes(z: Array) -> Array:
        return weights / (1 - 2 * weights * z)

    def is_falling(u: Array) -> Array:
        return jnp.sum(slopes(place(u))) < x + 1 / place(u)

    z = place(bisect(is_falling, *_SADDLE_SEARCH))
    return z, jax.lax.rsqrt(2 * jnp.sum(slopes(z) ** 2) + z**-2)
