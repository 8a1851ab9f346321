"""The integral behind DAStau, tabulated once for each size of block.

An effect is linearised as ẽ = e − p·ψ(e)/λ − s·z, for independent standard normal vectors e and z.
Along each eigenvector its classical variance is q = 1 − p, and s makes its variance t. DAStau wants
the T that gives the scale equation for ẽ mean zero. A residual is an effect of size 1.

log(T/t) is a smooth function of the direction's own q and s, and a symmetric one of the other
directions' q. A polynomial fitted to it stands in for an integral at every level and every sweep.
"""

import functools
from dataclasses import dataclass
from itertools import combinations_with_replacement

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxrob.mixed.bounds import Bounds
from jaxrob.numerics.arrays import AnyArray
from jaxrob.numerics.compiling import compiled
from jaxrob.numerics.matrices import matmul
from jaxrob.numerics.quadrature import normal_points, normal_rule, sobol

_DEGREE = 11


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TauTable:
    """The polynomial for one `Bounds`."""

    coefficients: AnyArray  # (what else it depends on, power of the own position)
    variance: float  # g

    def __call__(self, q: Array, t: Array) -> Array:
        """T, from q and t along the last axis."""
        position, context, _ = _features(self.variance, jnp.clip(q, 0.0, 1.0), t)
        coefficients = matmul(context, self.coefficients)
        log_ratio = coefficients[..., _DEGREE]
        for power in reversed(range(_DEGREE)):
            log_ratio = log_ratio * position + coefficients[..., power]
        return t * jnp.exp(log_ratio)


def _features(g: float, q: AnyArray, t: AnyArray) -> tuple[AnyArray, AnyArray, list[int]]:
    """q stretched onto [−1, 1]; what else the ratio depends on; and the degrees that uses up."""
    xp, size = q.__array_namespace__(), q.shape[-1]
    usual, low = g - 1 + (2 - g) * q, (g - 1) ** 0.5  # t, when every term has the same g
    position = 2 * (xp.sqrt(usual) - low) / (1 - low) - 1
    context, degrees = [xp.ones_like(q), t / usual - 1], [0, _DEGREE - 2]
    if size > 1:
        powers = [position**power for power in range(1, _DEGREE + 1)]
        others = [(sum(p[..., j : j + 1] for j in range(size)) - p) / (size - 1) for p in powers]
        pairs = list(combinations_with_replacement(range(3), 2)) if size > 2 else []
        context += others + [others[i] * others[j] for i, j in pairs]
        degrees += list(range(1, _DEGREE + 1)) + [i + j + 6 for i, j in pairs]
    return position, xp.stack(context, axis=-1), degrees


@functools.lru_cache(maxsize=32)
def tau_table(bounds: Bounds) -> TauTable:
    """Integrate at scattered values of q and s, and fit the polynomial to them."""
    size, g = bounds.size, bounds.variance
    spread = sobol(2 * size + 1, 64 if size == 1 else 512).T
    # Let whole blocks be weak or strong together, and crowd the ends as Chebyshev points do.
    share = spread[:, :size] ** np.exp((3 * spread[:, -1:] - 1.5) * (size > 2))
    low = (g - 1) ** 0.5
    q = ((low + (1 - low) * np.sin(np.pi / 2 * share) ** 2) ** 2 - (g - 1)) / (2 - g)
    # The noise comes from other terms, whose g may differ a little.
    noise = (g + 0.1 * (spread[:, size:-1] - 0.5)) * q * (1 - q)
    t = 2 * q - 1 + g * (1 - q) ** 2 + noise
    log_ratios = np.asarray(_integrate(bounds, q, noise, *_points(size))).ravel()

    position, context, degrees = _features(g, q, t)
    used = np.add.outer(degrees, np.arange(_DEGREE + 1)) <= _DEGREE
    columns = (context[..., None] * position[..., None, None] ** np.arange(_DEGREE + 1))[:, :, used]
    weights = np.ravel(0.05 + q) if size > 1 else np.ones(q.size)
    coefficients = np.zeros(used.shape)
    coefficients[used] = np.linalg.lstsq(
        columns.reshape(q.size, -1) * weights[:, None], log_ratios * weights
    )[0]
    return TauTable(coefficients, g)


def _points(size: int) -> tuple[NDArray, NDArray]:
    if size > 1:
        return normal_points(2 * size, 8192)
    (e, e_mass), (z, z_mass) = normal_rule(200, 7.0), normal_rule(61, 6.0)
    half = slice(100, None)  # ψ is odd
    points = np.stack(np.meshgrid(e[half], z, indexing="ij")).reshape(2, -1)
    return points, 2 * np.outer(e_mass[half], z_mass).ravel()


@compiled()
def _integrate(bounds: Bounds, q: Array, noise: Array, points: Array, mass: Array) -> Array:
    e, z = points[: bounds.size], points[bounds.size :]
    bounded = e * bounds.weight(sum(e**2)) / bounds.slope

    def log_ratio(at: tuple[Array, Array]) -> Array:
        squares = (e - (1 - at[0][:, None]) * bounded - jnp.sqrt(at[1][:, None]) * z) ** 2
        squares /= (squares @ mass)[:, None]

        def improve(_: int, logs: Array) -> Array:
            scaled = squares * jnp.exp(-logs)[:, None]
            above, below = bounds.scale_weights(sum(scaled), bounds.kappas[-1], bounds.size)
            return logs + bounds.gain * jnp.log(scaled @ (above * mass) / (below @ mass))

        return jax.lax.fori_loop(0, 24 if bounds.size == 1 else 10, improve, jnp.zeros(bounds.size))

    return jax.lax.map(log_ratio, (q, noise))
