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
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxrob.mixed.kernels.bounds import Bounds
from jaxrob.numerics.arrays import Values, for_kernel, namespace
from jaxrob.numerics.compiling import compiled
from jaxrob.numerics.matrices import matmul
from jaxrob.numerics.quadrature import normal_points, normal_rule, sobol

_DEGREE = 11  # of the polynomial, whose error is then below that of the integrals
_PAIRED_POWERS = 3  # of the other directions, whose products are terms too
_G_RANGE = 0.1  # over which other terms' g may differ from this one's
_LEAST_WEIGHT = 0.05  # of a direction with no variance, whose T hardly matters, in the fit
# By whether the effect is a scalar: the places at which to integrate, and the steps towards T.
_PLACES = {True: 64, False: 512}
_STEPS = {True: 24, False: 10}
# A scalar's integral is on a grid, fine in e where ψ has corners. A block's is on Sobol points.
_GRID_OF_E = (200, 7.0)
_GRID_OF_Z = (61, 6.0)
_SOBOL_POINTS = 8192


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TauTable:
    """The polynomial for one `Bounds`."""

    coefficients: Array  # (what else it depends on, power of the own position)
    variance: float  # g

    def __call__(self, q: Array, t: Array) -> Array:
        """T, from q and t along the last axis."""
        position, context, _ = _features(self.variance, jnp.clip(q, 0.0, 1.0), t)
        coefficients = matmul(context, self.coefficients)
        log_ratio = coefficients[..., _DEGREE]
        for power in reversed(range(_DEGREE)):
            log_ratio = log_ratio * position + coefficients[..., power]
        return t * jnp.exp(log_ratio)


def _features(g: float, q: Values, t: Values) -> tuple[Values, Values, list[int]]:
    """q stretched onto [−1, 1]; what else the ratio depends on; and the degrees that uses up."""
    xp = namespace(q)
    size = q.shape[-1]
    usual = g - 1 + (2 - g) * q  # t, when every term has the same g
    low = (g - 1) ** 0.5  # its root at q = 0
    position = 2 * (xp.sqrt(usual) - low) / (1 - low) - 1
    # t is never far from the usual one, so a quadratic in the position will do for that gap.
    context = [xp.ones_like(q), t / usual - 1]
    degrees = [0, _DEGREE - 2]
    if size > 1:
        powers = [position**power for power in range(1, _DEGREE + 1)]
        others = [(sum(p[..., j : j + 1] for j in range(size)) - p) / (size - 1) for p in powers]
        pairs = list(combinations_with_replacement(range(_PAIRED_POWERS), 2)) if size > 2 else []
        context += others + [others[i] * others[j] for i, j in pairs]
        degrees += list(range(1, _DEGREE + 1)) + [i + j + 6 for i, j in pairs]
    return position, xp.stack(context, axis=-1), degrees


@functools.lru_cache(maxsize=32)
def tau_table(bounds: Bounds) -> TauTable:
    """Integrate at scattered values of q and s, and fit the polynomial to them."""
    size = bounds.size
    g = bounds.variance
    spread = sobol(2 * size + 1, _PLACES[size == 1]).T
    # Let whole blocks be weak or strong together, and crowd the ends as Chebyshev points do.
    strength = spread[:, :size] ** np.exp((3 * spread[:, -1:] - 1.5) * (size > 2))
    low = (g - 1) ** 0.5
    q = ((low + (1 - low) * np.sin(np.pi / 2 * strength) ** 2) ** 2 - (g - 1)) / (2 - g)
    # The noise comes from other terms, whose g may differ a little.
    noise = (g + _G_RANGE * (spread[:, size:-1] - 0.5)) * q * (1 - q)
    t = 2 * q - 1 + g * (1 - q) ** 2 + noise
    log_ratios = np.asarray(_integrate(bounds, q, noise, *_points(size))).ravel()

    position, context, degrees = _features(g, q, t)
    used = np.add.outer(degrees, np.arange(_DEGREE + 1)) <= _DEGREE
    columns = (context[..., None] * position[..., None, None] ** np.arange(_DEGREE + 1))[:, :, used]
    weights = np.ravel(_LEAST_WEIGHT + q) if size > 1 else np.ones(q.size)
    coefficients = np.zeros(used.shape)
    coefficients[used] = np.linalg.lstsq(
        columns.reshape(q.size, -1) * weights[:, None], log_ratios * weights
    )[0]
    return TauTable(for_kernel(coefficients), g)


def _points(size: int) -> tuple[NDArray, NDArray]:
    if size > 1:
        return normal_points(2 * size, _SOBOL_POINTS)
    e, e_mass = normal_rule(*_GRID_OF_E)
    z, z_mass = normal_rule(*_GRID_OF_Z)
    half = slice(len(e) // 2, None)  # ψ is odd
    points = np.stack(np.meshgrid(e[half], z, indexing="ij")).reshape(2, -1)
    return points, 2 * np.outer(e_mass[half], z_mass).ravel()


@compiled()
def _integrate(bounds: Bounds, q: Array, noise: Array, points: Array, mass: Array) -> Array:
    e, z = jnp.split(points, 2)
    bounded = e * bounds.weight(jnp.sum(e**2, axis=0)) / bounds.slope

    def log_ratio(at: tuple[Array, Array]) -> Array:
        own_q, own_noise = at
        squares = (e - (1 - own_q[:, None]) * bounded - jnp.sqrt(own_noise[:, None]) * z) ** 2
        squares /= (squares @ mass)[:, None]

        def improve(_: int, logs: Array) -> Array:
            scaled = squares * jnp.exp(-logs)[:, None]
            above, below = bounds.scale_weights(
                cast(Array, sum(scaled)), bounds.kappas[-1], bounds.size
            )
            return logs + bounds.gain * jnp.log(scaled @ (above * mass) / (below @ mass))

        return jax.lax.fori_loop(0, _STEPS[bounds.size == 1], improve, jnp.zeros(bounds.size))

    return jax.lax.map(log_ratio, (q, noise))
