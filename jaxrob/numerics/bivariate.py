"""The bivariate normal cdf, with relative accuracy in both tails and for any correlation.

The line from the origin through the corner (h, k) cuts the quadrant into two wedges. Owen (1956)
takes each from a half plane, which cancels in the tails. Here each wedge is found directly, as a
mantissa times exp(−d²/2), where d is its distance from the origin.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import erfcx
from jax.typing import ArrayLike
from numpy.polynomial import laguerre, legendre

from jaxrob.numerics.arrays import TINY
from jaxrob.numerics.compiling import tracing_once

_LOG_TWO_PI = np.log(2 * np.pi)
_FARTHEST = 1e10  # stands in for an infinite argument, which would give ∞ − ∞
_NEAR = 3.0  # the longer side of a corner up to which Owen's T is used
_LEGENDRE = [part[9:] for part in legendre.leggauss(18)]  # half a rule, for an even function
_LAGUERRE = [part[:12] for part in laguerre.laggauss(14)]  # the last masses are below 1e-11


def bivariate_normal_cdf(h: ArrayLike, k: ArrayLike, rho: ArrayLike) -> Array:
    """Φ₂ = P(X ≤ h, Y ≤ k) for standard normals with correlation ``rho``. Arguments broadcast.

    >>> print(f"{bivariate_normal_cdf(0.0, 0.0, 0.5):.6f}")
    0.333333
    """
    return _broadcast(_cdf, h, k, rho)


def bivariate_normal_logcdf(h: ArrayLike, k: ArrayLike, rho: ArrayLike) -> Array:
    """log Φ₂, which stays accurate where Φ₂ underflows and where it rounds to 1."""
    return _broadcast(_logcdf, h, k, rho)


def _broadcast(function: jax.custom_jvp, *arguments: ArrayLike) -> Array:
    with tracing_once():
        return _elementwise(function, *arguments)


# The settings that compile faster would make this three times slower.
@jax.jit(static_argnums=0)
def _elementwise(function: jax.custom_jvp, *arguments: ArrayLike) -> Array:
    return function(*jnp.broadcast_arrays(*(jnp.asarray(a, float) for a in arguments)))


@jax.custom_jvp
def _cdf(h: Array, k: Array, rho: Array) -> Array:
    exponent, mantissa, is_complement = _parts(h, k, rho)
    return is_complement + mantissa * jnp.exp(exponent)


@jax.custom_jvp
def _logcdf(h: Array, k: Array, rho: Array) -> Array:
    exponent, mantissa, is_complement = _parts(h, k, rho)
    lower = exponent + jnp.log(jnp.maximum(mantissa, 0.0))
    lower = jnp.where(jnp.minimum(h, k) == -jnp.inf, -jnp.inf, lower)
    return jnp.where(is_complement, jnp.log1p(mantissa * jnp.exp(exponent)), lower)


@_cdf.defjvp
def _cdf_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    return _cdf(*primals), _change(primals, tangents, jnp.zeros(()))


@_logcdf.defjvp
def _logcdf_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    value = _logcdf(*primals)
    return value, _change(primals, tangents, value)


def _change(primals: tuple[Array, ...], tangents: tuple[Array, ...], log_unit: Array) -> Array:
    """The change in Φ₂, over exp(``log_unit``)."""
    h, k = (jnp.clip(x, -_FARTHEST, _FARTHEST) for x in primals[:2])
    rho = primals[2]
    root = jnp.sqrt((1 - rho) * (1 + rho))
    given_h = (k - rho * h) / root  # k in the standard units of Y, given X = h
    given_k = (h - rho * k) / root
    heights = -(jnp.stack([h, k]) ** 2 + _LOG_TWO_PI) / 2 - log_unit
    in_h, in_k = _times_cdf(heights, jnp.stack([given_h, given_k]))
    in_rho = jnp.exp(-(h**2 + given_h**2) / 2 - _LOG_TWO_PI - log_unit) / root
    return in_h * tangents[0] + in_k * tangents[1] + in_rho * tangents[2]


@jax.custom_jvp
def _times_cdf(exponent: Array, x: Array) -> Array:
    """exp(``exponent``)·Φ(x), where one factor may overflow and the other underflow."""
    tail = _tail(jnp.abs(x)) * jnp.exp(exponent - x**2 / 2)
    return jnp.where(x < 0, tail, jnp.exp(exponent) - tail)


@_times_cdf.defjvp
def _times_cdf_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    exponent, x = primals
    value = _times_cdf(exponent, x)
    return value, value * tangents[0] + jnp.exp(exponent - (x**2 + _LOG_TWO_PI) / 2) * tangents[1]


def _tail(x: Array) -> Array:
    """Φ(−x)·exp(x²/2)."""
    return erfcx(x / np.sqrt(2)) / 2


def _parts(h: Array, k: Array, rho: Array) -> tuple[Array, Array, Array]:
    """Φ₂ is the third, plus the second times the exponential of the first."""
    # A corner on an axis moves just off it, so that each wedge has a side.
    h, k = (jnp.where(jnp.abs(x) < TINY, -TINY, jnp.clip(x, -_FARTHEST, _FARTHEST)) for x in (h, k))
    root = jnp.sqrt((1 - rho) * (1 + rho)) + TINY
    exponent_h, wedge_h = _wedge(jnp.abs(h), (rho * h - k) / root)
    exponent_k, wedge_k = _wedge(jnp.abs(k), (rho * k - h) / root)
    wedge_h *= -jnp.sign(h)
    wedge_k *= -jnp.sign(k)
    # Add them at the larger exponent.
    shrink = jnp.exp(-jnp.abs(exponent_h - exponent_k))
    mantissa = jnp.where(
        exponent_h > exponent_k, wedge_h + shrink * wedge_k, shrink * wedge_h + wedge_k
    )
    return jnp.maximum(exponent_h, exponent_k), mantissa, (h > 0) & (k > 0)


def _wedge(h: Array, s: Array) -> tuple[Array, Array]:
    """P(X > h, Y > X·s/h) for independent standard normals, as an exponent and a mantissa."""
    short = jnp.minimum(h, jnp.abs(s))
    long = jnp.maximum(h, jnp.abs(s))
    short_tail = _tail(short)
    long_tail = _tail(long)
    slope = short / long
    square = short**2 + long**2
    # The narrower of the two wedges at the corner (short, long), over exp(−square/2).
    owen = sum(
        mass * jnp.exp(short**2 * ((1 - node**2) / 2)) / (1 + (slope * node) ** 2)
        for node, mass in zip(*_LEGENDRE, strict=True)
    )
    near = owen * slope / (2 * np.pi) - (jnp.exp(short**2 / 2) / 2 - short_tail) * long_tail
    far = sum(
        mass / ((square + 2 * node) * jnp.sqrt(long**2 + 2 * node))
        for node, mass in zip(*_LAGUERRE, strict=True)
    )
    narrow = jnp.where(long < _NEAR, near, far * short / (2 * np.pi))
    is_narrow = h <= jnp.abs(s)
    mantissa = jnp.where(is_narrow, narrow, short_tail * long_tail - narrow)
    rest = jnp.where(is_narrow, short_tail, long_tail) - jnp.exp(-(s**2) / 2) * mantissa
    return -(h**2 + jnp.maximum(s, 0.0) ** 2) / 2, jnp.where(s < 0, rest, mantissa)
