"""Fixed points of a slow iteration in a few unknowns.

Broyden's method accelerates it. Along a curved ridge, where two unknowns can hardly be told apart,
its secants keep going stale. So an iteration that is still going after many sweeps measures its
whole Jacobian before each step, and leaps to where the linearised iteration would get.
"""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxrob.numerics.select import choose

Carry = TypeVar("Carry")

# Nearly every iteration that Broyden's method suits ends within these sweeps.
_SECANT_SWEEPS, _MORE_FOR_EACH_UNKNOWN = 35, 5
_PROBE = 1e-6  # the move that measures a derivative; a longer one would blur a ridge's slight bend
_LONGEST_LEAP = 0.5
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
    radius: Array
    last_leap: Array


class _State(NamedTuple, Generic[Carry]):
    plan: _Plan
    swept: Array
    done: Array
    sweeps: Array
    carry: Carry


def fixed_point(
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
        plan, sweeps = state.plan, state.sweeps
        point, is_late = plan.point + plan.taken, sweeps >= _secant_sweeps(start)
        # A Jacobian needs sweeps that are as exact as they can be.
        last_size = jnp.where(sweeps == 0, 1.0, jnp.where(is_late, 0.0, _length(plan.step)))
        move, carry = sweep(point, state.carry, last_size)
        plan = jax.lax.cond(is_late, _by_jacobian, _by_secant, plan, move, sweeps)
        return _State(plan, point, move.done, sweeps + 1, carry)

    zero, infinity = jnp.zeros_like(start), jnp.array(jnp.inf, dtype=start.dtype)
    plan = _Plan(start, zero, zero, jnp.eye(start.size), infinity, zero)
    final = jax.lax.while_loop(
        lambda state: ~state.done & (state.sweeps < max_sweeps),
        advance,
        _State(plan, start, jnp.array(False), jnp.array(0), carry),
    )
    return final.swept, final.carry, final.sweeps


def _by_secant(plan: _Plan, move: Move, sweeps: Array) -> _Plan:
    before, taken, step = plan.step, plan.taken, move.step
    size, size_before, length = _length(step), _length(before), _length(taken)

    predicted = jnp.sum(plan.slopes * (before - step), axis=1)
    agreement = jnp.sum(taken * predicted)
    # A secant across a long step, or one that finds no attraction, says nothing useful.
    informative = (agreement > 1e-3 * length**2) & (length < 1.0)
    direction = jnp.sum(taken[:, None] * plan.slopes, axis=0)
    update = jnp.outer(taken - predicted, direction) / jnp.where(informative, agreement, 1.0)
    gain = plan.slopes + update
    proposal = jnp.sum(gain * step, axis=1)
    trusted = informative & (jnp.sum(proposal * step) > 0)

    turn = jnp.sum(step * before)
    overshot = (turn < 0) & (size > 0.7 * size_before)
    regrowth = jnp.where(sweeps < 25, 2.0, 1.1)  # late on, slow enough to break a cycle
    radius = jnp.where(overshot, length / 2, regrowth * plan.radius)
    # Where the iteration creeps on in one direction, lengthen its steps.
    creeping = (turn > 0.9 * size * size_before) & (size > 0.7 * size_before)
    stretch = jnp.where(creeping, jnp.maximum(2 * length / size, 1.0), 1.0)
    proposal = jnp.where(trusted, proposal, stretch * step)
    room = jnp.min(jnp.maximum(size, move.reach) / jnp.abs(proposal))
    proposal *= jnp.minimum(jnp.minimum(room, 1.0), radius / _length(proposal))
    gain = jnp.where(trusted, gain, jnp.eye(len(step)))
    return _Plan(plan.point + taken, step, proposal, gain, radius, plan.last_leap)


def _by_jacobian(plan: _Plan, move: Move, sweeps: Array) -> _Plan:
    """Each round sweeps a point, then a probe in each unknown, and then leaps."""
    count, places = len(plan.point), jnp.arange(len(plan.point))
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
    turns_back = jnp.sum(leap * plan.last_leap) < -0.5 * _length(leap) * _length(plan.last_leap)
    radius = jnp.where(turns_back, _length(plan.last_leap) / 2, 1.5 * radius)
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
