"""Finds out whether a user's function has kinks or jumps that matter.

Its operations only show that it may: Huber's loss has a `where`, yet a smooth slope. So it is
followed along short segments, and the roughest part of each is magnified again and again. A kink's
fourth differences shrink only as fast as their spacing does, and a jump's not at all.
"""

from enum import Enum, auto
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrob.inference.kernels.kernel import Solved
from jaxrob.inference.kernels.units import Function, Units
from jaxrob.numerics.arrays import TINY, PyTree, for_kernel
from jaxrob.numerics.compiling import compiled
from jaxrob.numerics.fingerprints import has_any_of
from jaxrob.numerics.tracing import Traced
from jaxrob.parameters import Space

# Operations that choose, or that can make an absolute value.
_SUSPECT = frozenset(
    """abs argmax argmin ceil clamp cond cummax cummin floor ge gt le lt max min reduce_max
    reduce_min rem round select_n sign sort sqrt top_k""".split()  # noqa: SIM905
)
_FEWEST_SEGMENTS = 256
_MOST_SEGMENTS = 4096
_NUMBERS_AT_ONCE = 2**15  # in the units of all the segments, unless that leaves under...
_FEWEST_IF_LARGE = 16
_MAGNIFIED = 48  # segments
_FIRST_GRID = np.linspace(-1, 1, 9)
_GRID = np.linspace(-1, 1, 33)  # each round keeps four of its cells
_FINEST = 4e-6  # cell, in half segments; any finer would show only rounding
_REACH = 3.0  # a segment's, in standard errors times the fourth root of the number of units
_STEP = 1e-6  # in η, for dθ/dη
_LONGEST_BOUNDED = 1.0  # on a log or logit scale

_WALL = 30.0  # a segment that rises so many times as much as most runs into a penalty or a guard
_STANDS_OUT = 100.0  # from the other differences in the last grid, as rounding does not
_LEAST_KINK = 2e-4  # as a change of slope, relative to a segment's rise
_LEAST_JUMP = 6e-3  # and as a change of value
_FEWEST_KINKS = 2  # since one may be a chance meeting with a singularity
_FEWEST_JUMPS = 5


class Roughness(Enum):
    """What a function does at its worst."""

    SMOOTH = auto()
    KINKED = auto()
    JUMPING = auto()


class _Segments(NamedTuple):
    units: Array  # the unit of each
    moves: Array  # of η, from its middle to one end
    others: Array | None = None  # if the response moves: the unit whose response it goes to


class _Course(NamedTuple):
    """A function, and the η that its segments pass through."""

    function: Function
    units: Units
    space: Space
    eta: Array

    def along(self, segments: _Segments, places: Array) -> Array:
        """Its values, at places from −1 to 1 along each segment."""
        response = self.units.response

        def unit_at(index: Array) -> PyTree:
            return jax.tree.map(lambda column: column[index], self.units.values)

        def at(segment: _Segments, place: Array) -> Array:
            unit = unit_at(segment.units)
            if segment.others is not None:
                way = unit_at(segment.others)[response] - unit[response]
                unit = unit | {response: unit[response] + way * (1 + place) / 2}
            theta = self.space.constrain(self.eta + place * segment.moves)
            return jnp.ravel(self.function(theta, unit))

        return jax.vmap(jax.vmap(at, (None, 0)))(segments, places)


def may_be_rough(function: Function) -> bool:
    """Whether any user's code in it has an operation that could make it so."""
    parts = jax.tree.leaves(function, is_leaf=lambda part: isinstance(part, Traced))
    return any(isinstance(p, Traced) and has_any_of(p.program.jaxpr, _SUSPECT) for p in parts)


def roughness_in_theta(function: Function, units: Units, space: Space, solved: Solved) -> Roughness:
    """Around an estimate, or on many scales around the end of a fit that failed."""
    generator = np.random.default_rng(0)
    chosen = _some_units(units, generator)
    moves = generator.normal(size=(len(chosen), space.size)) / np.sqrt(space.size)
    eta = np.asarray(solved.eta)
    if solved.converged:
        change = np.abs(space.constrain(eta + _STEP) - solved.theta) + TINY
        stretch = np.where(space.bounded, change / _STEP, 1.0)
        errors = np.sqrt(np.diag(solved.covariance)) + TINY
        values, vectors = np.linalg.eigh(solved.covariance / errors / errors[:, None])
        moves = moves @ (vectors * np.sqrt(np.abs(values))).T * errors / stretch
        moves *= _REACH * units.counted_on_host() ** 0.25
    else:
        moves *= (1 + np.abs(eta)) * 10 ** generator.uniform(-3, 3, (len(chosen), 1))
    longest = np.max(np.abs(moves) * space.bounded, axis=1, keepdims=True)
    moves /= np.maximum(longest / _LONGEST_BOUNDED, 1.0)
    return _roughness(function, units, space, eta, _Segments(chosen, for_kernel(moves)))


def roughness_in_response(
    function: Function, units: Units, space: Space, solved: Solved
) -> Roughness:
    """On the way from each response to another."""
    generator = np.random.default_rng(0)
    chosen = _some_units(units, generator)
    still = for_kernel(np.zeros((len(chosen), space.size)))
    segments = _Segments(chosen, still, for_kernel(generator.permutation(chosen)))
    return _roughness(function, units, space, np.asarray(solved.eta), segments)


def _some_units(units: Units, generator: np.random.Generator) -> Array:
    weights = np.asarray(units.weights)
    numbers = sum(leaf.size // len(leaf) for leaf in jax.tree.leaves(units.data))
    count = np.clip(len(weights), _FEWEST_SEGMENTS, _MOST_SEGMENTS)
    count = max(min(count, _NUMBERS_AT_ONCE // numbers), _FEWEST_IF_LARGE)
    return for_kernel(np.resize(generator.permutation(np.flatnonzero(weights)), count))


def _roughness(
    function: Function, units: Units, space: Space, eta: np.ndarray, segments: _Segments
) -> Roughness:
    course = _Course(function, units, space.unnamed, for_kernel(eta))
    rises, bumps = jax.device_get(_first_look(course, segments))
    is_usable = np.isfinite(rises) & (rises > 0)
    if not is_usable.any():
        return Roughness.SMOOTH
    usual = np.median(rises[is_usable])
    scales = np.where(is_usable & (rises < _WALL * usual), np.maximum(rises, usual), np.inf)
    roughest = np.argsort(-np.where(is_usable, bumps, 0.0) / scales)[:_MAGNIFIED]
    segments = jax.tree.map(lambda part: part[roughest], segments)

    bumps, cell = jax.device_get(_magnified(course, segments, for_kernel(scales[roughest])))
    sizes = bumps.max(axis=1)
    is_real = np.isfinite(sizes) & (sizes > _STANDS_OUT * np.median(bumps, axis=1))
    if np.sum(is_real & (sizes > _LEAST_JUMP)) >= _FEWEST_JUMPS:
        return Roughness.JUMPING
    is_kinked = np.sum(is_real & (sizes > _LEAST_KINK * cell)) >= _FEWEST_KINKS
    return Roughness.KINKED if is_kinked else Roughness.SMOOTH


@compiled()
def _first_look(course: _Course, segments: _Segments) -> tuple[Array, Array]:
    """How far each segment rises, and its largest bump."""
    values = course.along(segments, jnp.tile(_FIRST_GRID, (len(segments.units), 1)))
    return jnp.ptp(values, axis=1).max(axis=-1), _bumps(values).max(axis=1)


@compiled()
def _magnified(course: _Course, segments: _Segments, scales: Array) -> tuple[Array, Array]:
    """The bumps in each segment's last grid, over its scale; and the width of a cell there."""

    def magnify(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        _, cell, middles = state
        places = middles[:, None] + 2 * cell * _GRID
        bumps = _bumps(course.along(segments, places)) / scales[:, None]
        middles = jnp.take_along_axis(places, bumps.argmax(axis=1)[:, None] + 2, axis=1)[:, 0]
        return bumps, places[0, 1] - places[0, 0], middles

    def is_unsure(state: tuple[Array, Array, Array]) -> Array:
        bumps, cell, _ = state
        return (cell > _FINEST) & (jnp.sum(bumps.max(axis=1) > _LEAST_KINK * cell) >= _FEWEST_KINKS)

    first = jnp.ones((len(scales), len(_GRID) - 4)), jnp.array(0.5), jnp.zeros(len(scales))
    return jax.lax.while_loop(is_unsure, magnify, first)[:2]


def _bumps(values: Array) -> Array:
    return jnp.abs(jnp.diff(values, 4, axis=1)).max(axis=-1)
