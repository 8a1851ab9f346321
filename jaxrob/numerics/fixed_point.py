"""Fixed points of a slow iteration in a few unknowns, accelerated by Broyden's method."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

Carry = TypeVar("Carry")


class Move(NamedTuple):
    """What the plain iteration would do from a point."""

    step: Array
    reach: Array  # how far acceleration may move each unknown, if the plain step is shorter
    done: Array


class _State(NamedTuple, Generic[Carry]):
    point: Array
    taken: Array
    move: Move
    gain: Array  # the estimate of minus the inverse Jacobian of the plain step
    radius: Array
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
    identity = jnp.eye(start.size)

    def advance(state: _State[Carry]) -> _State[Carry]:
        before, taken = state.move.step, state.taken
        point = state.point + taken
        first = state.sweeps == 0
        move, carry = sweep(point, state.carry, jnp.where(first, 1.0, jnp.linalg.norm(before)))
        step = move.step
        size, size_before, length = (jnp.sqrt(jnp.sum(v * v)) for v in (step, before, taken))

        predicted = jnp.sum(state.gain * (before - step), axis=1)
        agreement = jnp.sum(taken * predicted)
        # A secant across a long step, or one that finds no attraction, says nothing useful.
        informative = (agreement > 1e-3 * length**2) & (length < 1.0)
        direction = jnp.sum(taken[:, None] * state.gain, axis=0)
        update = jnp.outer(taken - predicted, direction) / jnp.where(informative, agreement, 1.0)
        gain = state.gain + update
        proposal = jnp.sum(gain * step, axis=1)
        trusted = informative & (jnp.sum(proposal * step) > 0)

        turn = jnp.sum(step * before)
        overshot = (turn < 0) & (size > 0.7 * size_before)
        regrowth = jnp.where(state.sweeps < 25, 2.0, 1.1)  # late on, slow enough to break a cycle
        radius = jnp.where(overshot, length / 2, regrowth * state.radius)
        # Where the iteration creeps on in one direction, lengthen its steps.
        creeping = (turn > 0.9 * size * size_before) & (size > 0.7 * size_before)
        stretch = jnp.where(creeping, jnp.maximum(2 * length / size, 1.0), 1.0)
        proposal = jnp.where(trusted, proposal, stretch * step)
        room = jnp.min(jnp.maximum(size, move.reach) / jnp.abs(proposal))
        proposal *= jnp.minimum(jnp.minimum(room, 1.0), radius / jnp.sqrt(jnp.sum(proposal**2)))
        gain = jnp.where(trusted, gain, identity)
        return _State(point, proposal, move, gain, radius, state.sweeps + 1, carry)

    zero, infinity = jnp.zeros_like(start), jnp.array(jnp.inf, dtype=start.dtype)
    idle = Move(zero, zero, jnp.array(False))
    final = jax.lax.while_loop(
        lambda state: ~state.move.done & (state.sweeps < max_sweeps),
        advance,
        _State(start, zero, idle, identity, infinity, jnp.array(0), carry),
    )
    return final.point, final.carry, final.sweeps
