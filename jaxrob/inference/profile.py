"""The profile of an interest, followed continuously from the estimate, and its adjusted root."""

import functools
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrob.inference.information import information
from jaxrob.inference.interest import Interest, differentiable, hold
from jaxrob.inference.kernel import Solved
from jaxrob.inference.objective import Objective
from jaxrob.numerics.matrices import inverse
from jaxrob.numerics.select import choose, first_that_holds

_FARTHEST = 1e9  # in standard errors
_MAX_STEPS = 300


class Ending(IntEnum):
    """Why a walk along the profile stopped."""

    ARRIVED = 0
    WALKING = 1
    LEVELS_OFF = 2  # the root stays below the level however far out
    AT_EDGE = 3  # ψ can go no further
    LOST = 4  # there is no minimum to follow


class Walk(NamedTuple):
    """The last point reached."""

    distance: Array  # from the estimate, in standard errors
    eta: Array
    value: Array
    root: Array  # |q|
    ending: Array
    monotone: Array


class _State(NamedTuple):
    near: Walk
    shortfall: Array  # of the near end from the level, as false position weighs it
    far: Array  # a distance that is known to be past the level
    excess: Array  # over the level there
    crossed: Array  # whether the last step was past it
    caution: Array  # shortens the steps after a failure
    steps: Array


def _root(
    objective: Objective,
    solved: Solved,
    interest: Interest,
    eta: Array,
    value: Array,
    at_estimate: bool,
) -> Array:
    """|q| = √(2(S(θ̃_ψ) − S(θ̃))/ν), for a scalar interest."""
    space = objective.space
    if at_estimate:
        naive, sandwich = interest.spreads(space, solved.eta, solved.information)
    else:
        matrices = information(objective, space.constrain(eta), solved.shares)
        naive, sandwich = interest.spreads(space, eta, matrices)
    return jnp.sqrt(2 * jnp.maximum(value - solved.value, 0.0) * naive[0, 0] / sandwich[0, 0])


def _walk(
    objective: Objective,
    solved: Solved,
    interest: Interest,
    direction: Array,
    goal: Array,
    level: Array | float,
    root: Callable[[Array, Array], Array],
) -> Walk:
    """Move ψ along ``direction`` as far as ``goal``, or until ``root`` first reaches ``level``."""
    origin = interest(objective.space, solved.eta)

    def advance(state: _State) -> _State:
        near, bracketed = state.near, jnp.isfinite(state.far)
        gap = state.far - near.distance
        inside = gap * state.shortfall / (state.shortfall + state.excess)
        stride = jnp.where(bracketed, inside, jnp.maximum(0.5, 0.25 * near.distance))
        distance = jnp.minimum(near.distance + state.caution * stride, goal)
        target = origin + distance * direction
        eta, value, reached, converged = hold(objective, solved, interest, near.eta, target)
        size = root(eta, value)
        excess = size - level

        good = reached & converged & jnp.isfinite(size)
        on_level = (jnp.abs(excess) < 1e-9) | (gap < 1e-9 * (1 + near.distance))
        crossed = good & (excess > 0) & ~on_level
        moved, stalled = good & ~crossed, ~good & (state.caution < 1e-7)
        endings = {
            Ending.ARRIVED: good & (on_level | (distance >= goal)),
            Ending.LEVELS_OFF: moved & (distance >= _FARTHEST) & jnp.isinf(goal),
            Ending.AT_EDGE: stalled & ~reached,
            Ending.LOST: stalled | (state.steps >= _MAX_STEPS),
        }
        ending = first_that_holds(endings, Ending.WALKING)
        slack = 1e-6 * jnp.abs(near.value - solved.value) + 1e-12 * jnp.abs(value)
        here = Walk(
            distance, eta, value, size, ending, near.monotone & (value >= near.value - slack)
        )
        # The Illinois rule: halve the weight of an end that has stayed twice.
        stayed = jnp.where(bracketed & (crossed == state.crossed), 0.5, 1.0)
        return _State(
            choose(moved, here, near)._replace(ending=ending),
            jnp.where(moved, -excess, state.shortfall * stayed),
            jnp.where(crossed, distance, state.far),
            jnp.where(crossed, excess, state.excess * stayed),
            crossed,
            jnp.where(good, jnp.minimum(1.0, 2 * state.caution), state.caution / 4),
            state.steps + 1,
        )

    zero, one = jnp.zeros(()), jnp.ones(())
    ending = first_that_holds({Ending.WALKING: solved.converged}, Ending.LOST)
    start = Walk(zero, solved.eta, solved.value, zero, ending, jnp.array(True))
    first = _State(start, one * level, one * jnp.inf, one, jnp.array(False), one, jnp.array(0))
    return jax.lax.while_loop(lambda s: s.near.ending == int(Ending.WALKING), advance, first).near


@functools.partial(jax.jit, static_argnames="at_estimate")
def follow(
    objective: Objective,
    solved: Solved,
    interest: Interest,
    value: Array,
    level: Array,
    at_estimate: bool,
) -> tuple[Array, Array, Walk]:
    """Go towards ψ = ``value`` until it, or |q| = ``level``, is reached. Returns ψ and q there.

    Intervals and p-values both come from here, so they share one compiled program.
    """
    space = objective.space
    estimate, target = interest(space, solved.eta)[0], interest.target(space, value)
    error = jnp.sqrt(interest.spreads(space, solved.eta, solved.information)[1][0])
    side, goal = jnp.sign(target - estimate), jnp.abs(target - estimate) / error[0]
    outside = jnp.isinf(target) & jnp.isinf(level)
    root = functools.partial(_root, objective, solved, interest, at_estimate=at_estimate)
    walk = _walk(
        objective, solved, interest, side * error, jnp.where(outside, 0.0, goal), level, root
    )
    return (
        estimate + side * error[0] * walk.distance,
        -side * _beyond(outside, walk, walk.root),
        walk,
    )


def minimum_at(objective: Objective, solved: Solved, interest: Interest, target: Array) -> Walk:
    """The minimum at ψ = ``target``, with its derivatives."""

    def travel(objective: Objective, solved: Solved, interest: Interest, target: Array) -> Walk:
        gap = target - interest(objective.space, solved.eta)
        sandwich = interest.spreads(objective.space, solved.eta, solved.information)[1]
        goal = jnp.maximum(jnp.sqrt(gap @ inverse(sandwich) @ gap), 1e-100)
        return _walk(
            objective, solved, interest, gap / goal, goal, jnp.inf, lambda *_: jnp.zeros(())
        )

    walk = travel(*jax.lax.stop_gradient((objective, solved, interest, target)))
    eta = differentiable(objective, interest, walk.eta, target)
    return walk._replace(eta=eta, value=jnp.sum(objective.terms(eta)))


@functools.partial(jax.jit, static_argnames="at_estimate")
def pvalue(
    objective: Objective, solved: Solved, interest: Interest, value: Array, at_estimate: bool
) -> Array:
    """The two-sided p-value of ψ = ``value``, with its derivatives; NaN if the profile is lost."""
    target = interest.target(objective.space, value)[None]
    outside = jnp.isinf(target[0])
    target = jnp.where(outside, interest(objective.space, solved.eta), target)
    walk = minimum_at(objective, solved, interest, target)
    root = _beyond(
        outside, walk, _root(objective, solved, interest, walk.eta, walk.value, at_estimate)
    )
    return jnp.where(walk.ending == int(Ending.LOST), jnp.nan, jax.lax.erfc(root / 2**0.5))


def _beyond(outside: Array, walk: Walk, root: Array) -> Array:
    """The root is infinite at a value that ψ cannot take."""
    return jnp.where(outside | (walk.ending == int(Ending.AT_EDGE)), jnp.inf, root)
