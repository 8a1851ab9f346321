"""Where a function of one number peaks, and how far it reaches, from its values alone.

Each ``height`` takes an array, and is −∞ where the function is not defined.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrob.numerics.arrays import AnyArray
from jaxrob.numerics.roots import bisect

type Height = Callable[[Array], Array]

SIDES = np.array([-1.0, 1.0])
_ZOOM = np.linspace(0, 1, 9)  # each round keeps two of these cells, so it gains two bits
_ZOOMS = 24  # which place a peak to rounding


def peaks(height: Height, grid: AnyArray, count: int) -> Array:
    """The ``count`` highest on an increasing ``grid``. The first stands in for any it lacks."""
    grid = jnp.asarray(grid)
    heights = height(grid)
    beside = jnp.pad(heights, 1, constant_values=-jnp.inf)
    heights = jnp.where((heights > beside[:-2]) & (heights >= beside[2:]), heights, -jnp.inf)
    places = [jnp.argmax(heights)]
    for _ in range(count - 1):
        heights = jnp.where(jnp.arange(len(grid)) == places[-1], -jnp.inf, heights)
        places.append(jnp.where(jnp.isfinite(heights).any(), jnp.argmax(heights), places[0]))
    chosen = jnp.stack(places)

    def zoom(_: int, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        # The best point so far is always among them, so a narrow support is never lost.
        best, low, high = (part[:, None] for part in state)
        points = best + (best - low) * np.minimum(2 * _ZOOM - 1, 0)
        points += (high - best) * np.maximum(2 * _ZOOM - 1, 0)
        return _around(points, jnp.argmax(height(points), axis=1))

    first = _around(jnp.broadcast_to(grid, (count, len(grid))), chosen)
    return jax.lax.fori_loop(0, _ZOOMS, zoom, first)[0]


def _around(points: Array, places: Array) -> tuple[Array, Array, Array]:
    """In each row, the point at that place and its two neighbours."""
    near = jnp.clip(places[:, None] + np.array([0, -1, 1]), 0, points.shape[1] - 1)
    best, low, high = jnp.take_along_axis(points, near, axis=1).T
    return best, low, high


def reaches(height: Height, starts: Array, floors: AnyArray, rungs: AnyArray, steps: int) -> Array:
    """For each start and side, how far the height stays above its floor; ∞ if past all the rungs.

    The ``rungs`` are increasing distances, and ``steps`` of bisection go between two of them.
    """
    floors = jnp.broadcast_to(floors, starts.shape)[:, None, None]
    rungs = jnp.broadcast_to(rungs, (len(starts), 2, np.shape(rungs)[-1]))

    def is_above(distances: Array) -> Array:
        return height(starts[:, None, None] + SIDES[:, None] * distances) > floors

    has_fallen = ~is_above(rungs)
    far = jnp.min(jnp.where(has_fallen, rungs, rungs[..., -1:]), axis=-1, keepdims=True)
    near = jnp.max(jnp.where(rungs < far, rungs, 0.0), axis=-1, keepdims=True)
    return jnp.where(has_fallen.any(axis=-1), bisect(is_above, near, far, steps)[..., 0], jnp.inf)
