"""Where a function of one number peaks, and how far it reaches, from its values alone.

Each ``height`` takes an array, and is −∞ where the function is not defined.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrob.numerics.arrays import AnyArray, PyTree
from jaxrob.numerics.compiling import tracing_once
from jaxrob.numerics.roots import bisect
from jaxrob.numerics.select import only_if
from jaxrob.numerics.tracing import Traced, trace

type Height = Callable[[Array], Array]

SIDES = np.array([-1.0, 1.0])
_ZOOM = np.linspace(-1, 1, 9)  # each round keeps two of these cells, so it gains two bits
_ZOOMS = 24  # which place a peak to rounding
_LEVEL = 1e-10  # heights that differ by less need no closer look


class _Zoom(NamedTuple):
    best: Array
    low: Array
    high: Array
    rounds_left: Array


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

    def zoom(state: _Zoom) -> _Zoom:
        # The best point so far is always among them, so a narrow support is never lost.
        best, low, high = (part[:, None] for part in state[:3])
        points = best + (best - low) * np.minimum(_ZOOM, 0) + (high - best) * np.maximum(_ZOOM, 0)
        heights = height(points)
        is_level = jnp.all(jnp.ptp(heights, axis=1) < _LEVEL)
        rounds = jnp.where(is_level, 0, state.rounds_left - 1)
        return _Zoom(*_around(points, jnp.argmax(heights, axis=1)), rounds)

    first = _Zoom(*_around(jnp.broadcast_to(grid, (count, len(grid))), chosen), jnp.array(_ZOOMS))
    return jax.lax.while_loop(lambda state: state.rounds_left > 0, zoom, first).best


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
    found = only_if(has_fallen.any(), lambda: bisect(is_above, near, far, steps), far)
    return jnp.where(has_fallen.any(axis=-1), found[..., 0], jnp.inf)


def found_by(
    search: Callable[..., PyTree],
    function: Callable[[Array], Array],
    *arrays: PyTree,
    **settings: Any,
) -> Any:
    """``search(height, *arrays, **settings)``, for a function of one number.

    It has no derivative, and its trace is shared by all the searches of that function.
    """
    traced, _ = trace(function, jax.ShapeDtypeStruct((), float))
    with tracing_once():
        return _searched(search, tuple(settings.items()), *jax.lax.stop_gradient((traced, arrays)))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _searched(
    search: Callable[..., PyTree], settings: Any, function: Traced, arrays: PyTree
) -> Any:
    def height(places: Array) -> Array:
        return jax.vmap(function)(places.ravel()).reshape(places.shape)

    return search(height, *arrays, **dict(settings))
