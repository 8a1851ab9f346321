"""Fixed points of a slow iteration in a few unknowns.

Broyden's method accelerates it. Along a curved ridge, where two unknowns can hardly be told apart,
its secants keep going stale. So an iteration that is still going after many sweeps measures its
whole Jacobian before each step, and leaps to where the linearised iteration would get.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrob.numerics.select import choose

# Nearly every iteration that Broyden's method suits ends within these sweeps.
_SECANT_SWEEPS = 35
_MORE_FOR_EACH_UNKNOWN = 5

# Broyden's method.
_LONGEST_SECANT = 1.0  # the unknowns are logarithms, and over more than this the map is not linear
_LEAST_ATTRACTION = 1e-3  # the update divides by the secant's slope, so that must not vanish
_STALLED = 0.7  # a plain step that keeps this share of the last one's length makes no headway
_STRAIGHT = 0.9  # the cosine above which two plain steps point the same way
_EARLY_SWEEPS = 25  # after an overshoot, the longest step grows back quickly up to here...
_EARLY_REGROWTH = 2.0
_LATE_REGROWTH = 1.1  # ...and later slowly enough to break a cycle

# Leaps from a measured Jacobian.
_PROBE = 1e-6  # the move that measures a derivative; a longer one would blur a ridge's slight bend
_LONGEST_LEAP = 0.5  # a curved ridge has turned away by then
_LEAP_REGROWTH = 1.5  # less than the halving after a leap that was too long, so no cycle lasts
_TURNS_BACK = -0.5  # the cosine below which a leap undoes the last one
_DAMPING = 0.25  # of the linearised iteration, so that it settles where the plain one overshoots
_DOUBLINGS = 36  # a leap stands for up to 2³⁶ damped sweeps


class Move(NamedTuple):
    """What the plain iteration would do from a point."""

    step: Array
    reach: Array  # how far acceleration may move each unknown, if the plain step is shorter
    done: Array


class _Plan(NamedTuple):
    """Where to sweep next, and what has been learnt on the way."""

    point: Array  # the last that was swept, other than a probe
    step: Array  # the plain step there
    taken: Array  # from there to the next point
    slopes: Array  # Broyden's estimate of minus the inverse Jacobian; later, the Jacobian
    radius: Array  # the longest move that is trusted
    last_leap: Array


class _State[Carry](NamedTuple):
    plan: _Plan
    swept: Array
    done: Array
    sweeps: Array
    carry: Carry


def fixed_point[Carry](
    sweep: Callable[[Array, Carry, Array], tuple[Move, Carry]],
    start: Array,
    carry: Carry,
    *,
    max_sweeps: int,
) -> tuple[Array, Carry, Array]:
    """Follow ``sweep(point, carry, last step's size)`` until it is done.

    Steps never oppose the plain iteration, so only a fixed point that attracts it is found.
    Returns the last point that was swept, its carry, and the number of sweeps.
    """

    def advance(state: _State[Carry]) -> _State[Carry]:
        plan = state.plan
        sweeps = state.sweeps
        point = plan.point + plan.taken
        is_late = sweeps >= _secant_sweeps(start)
        # A Jacobian needs sweeps that are as exact as they can be.
        last_size = jnp.where(sweeps == 0, 1.0, jnp.where(is_late, 0.0, _length(plan.step)))
        move, carry = sweep(point, state.carry, last_size)
        plan = jax.lax.cond(is_late, _by_jacobian, _by_secant, plan, move, sweeps)
        return _State(plan, point, move.done, sweeps + 1, carry)

    zero = jnp.zeros_like(start)
    infinity = jnp.array(jnp.inf, dtype=start.dtype)
    plan = _Plan(start, zero, zero, jnp.eye(start.size), infinity, zero)
    final = jax.lax.while_loop(
        lambda state: ~state.done & (state.sweeps < max_sweeps),
        advance,
        _State(plan, start, jnp.array(False), jnp.array(0), carry),
    )
    return final.swept, final.carry, final.sweeps


def _by_secant(plan: _Plan, move: Move, sweeps: Array) -> _Plan:
    step = move.step
    size = _length(step)
    last_size = _length(plan.step)
    travelled = _length(plan.taken)

    slopes, is_informative = _broyden_update(plan, step)
    accelerated = jnp.sum(slopes * step, axis=1)
    is_trusted = is_informative & (jnp.sum(accelerated * step) > 0)

    # An iteration that makes no headway either swings to and fro, or creeps on in one direction.
    alignment = jnp.sum(step * plan.step)
    is_stalled = size > _STALLED * last_size
    swings = is_stalled & (alignment < 0)
    creeps = is_stalled & (alignment > _STRAIGHT * size * last_size)
    regrowth = jnp.where(sweeps < _EARLY_SWEEPS, _EARLY_REGROWTH, _LATE_REGROWTH)
    radius = jnp.where(swings, travelled / 2, regrowth * plan.radius)
    stretch = jnp.where(creeps, jnp.maximum(2 * travelled / size, 1.0), 1.0)

    proposal = jnp.where(is_trusted, accelerated, stretch * step)
    room = jnp.min(jnp.maximum(size, move.reach) / jnp.abs(proposal))
    proposal *= jnp.minimum(jnp.minimum(room, 1.0), radius / _length(proposal))
    slopes = jnp.where(is_trusted, slopes, jnp.eye(len(step)))
    return _Plan(plan.point + plan.taken, step, proposal, slopes, radius, plan.last_leap)


def _broyden_update(plan: _Plan, step: Array) -> tuple[Array, Array]:
    """The slopes that explain how the plain step has changed, and whether that says anything."""
    travelled = _length(plan.taken)
    predicted = jnp.sum(plan.slopes * (plan.step - step), axis=1)
    agreement = jnp.sum(plan.taken * predicted)
    is_informative = (agreement > _LEAST_ATTRACTION * travelled**2) & (travelled < _LONGEST_SECANT)
    direction = jnp.sum(plan.taken[:, None] * plan.slopes, axis=0)
    update = jnp.outer(plan.taken - predicted, direction)
    return plan.slopes + update / jnp.where(is_informative, agreement, 1.0), is_informative


def _by_jacobian(plan: _Plan, move: Move, sweeps: Array) -> _Plan:
    """Each round sweeps a point, then a probe in each unknown, and then leaps."""
    count = len(plan.point)
    places = jnp.arange(count)
    probes_done = (sweeps - _secant_sweeps(plan.point)) % (count + 1)
    is_base = probes_done == 0
    point = jnp.where(is_base, plan.point + plan.taken, plan.point)
    step = jnp.where(is_base, move.step, plan.step)
    jacobian = jnp.where(
        places == probes_done - 1, (move.step - step)[:, None] / _PROBE, plan.slopes
    )
    radius = jnp.where(sweeps == _secant_sweeps(point), _LONGEST_LEAP, plan.radius)
    probing = _Plan(point, step, _PROBE * (places == probes_done), jacobian, radius, plan.last_leap)

    leap = _run_ahead(jacobian, step, jnp.minimum(radius, move.reach))
    # A leap that undoes the last one shows that they are too long.
    last_length = _length(plan.last_leap)
    turns_back = jnp.sum(leap * plan.last_leap) < _TURNS_BACK * _length(leap) * last_length
    radius = jnp.where(turns_back, last_length / 2, _LEAP_REGROWTH * radius)
    radius = jnp.minimum(radius, _LONGEST_LEAP)
    leap = _run_ahead(jacobian, step, jnp.minimum(radius, move.reach))
    leaping = probing._replace(taken=leap, radius=radius, last_leap=leap)
    return choose(probes_done == count, leaping, probing)


def _run_ahead(jacobian: Array, step: Array, limits: Array) -> Array:
    """How far the linearised iteration moves, before any unknown passes its limit."""

    def double(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        moved, power = state
        further = moved + power @ moved
        return choose(jnp.all(jnp.abs(further) <= limits), (further, power @ power), state)

    first = jnp.clip(_DAMPING * step, -limits, limits)
    power = jnp.eye(len(step)) + _DAMPING * jacobian
    return jax.lax.fori_loop(0, _DOUBLINGS, double, (first, power))[0]


def _secant_sweeps(point: Array) -> int:
    return _SECANT_SWEEPS + _MORE_FOR_EACH_UNKNOWN * point.size


def _length(vector: Array) -> Array:
    return jnp.sqrt(jnp.sum(vector * vector))
