"""The profile of an interest, followed continuously from the estimate, and its adjusted root."""

import functools
from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrob.inference.information import information
from jaxrob.inference.interest import Interest, differentiable, hold, stretch
from jaxrob.inference.kernel import Solved
from jaxrob.inference.objective import Objective
from jaxrob.numerics.compiling import compiled
from jaxrob.numerics.matrices import inverse
from jaxrob.numerics.select import choose, first_that_holds

_FARTHEST = 1e9  # in standard errors
_MAX_STEPS = 300
CERTAIN = 39.0  # a root from which the normal tail rounds to zero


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


class Along(NamedTuple):
    """What is measured along the profile."""

    kind: str  # "root" or "score"
    at_estimate: bool  # whether K and J stay at the estimate


class _State(NamedTuple):
    near: Walk
    shortfall: Array  # of the near end from the level, as false position weighs it
    far: Array  # a distance that is known to be past the level
    excess: Array  # over the level there
    crossed: Array  # whether the last step was past it
    caution: Array  # shortens the steps after a failure
    steps: Array


def size_of(
    objective: Objective, solved: Solved, interest: Interest, along: Along, eta: Array, value: Array
) -> Array:
    """|q| at the minimum ``eta`` for a scalar interest, where the loss is ``value``."""
    space = objective.space
    if along.at_estimate:
        where, matrices = solved.eta, solved.information
    else:
        where, matrices = eta, information(objective, space.constrain(eta), solved.shares)
    naive, sandwich = (spread[0, 0] for spread in interest.spreads(space, where, matrices))
    if along.kind == "score":
        slope = objective.gradient(eta) / stretch(space, eta)
        return jnp.abs(interest.slopes(space, where)[0] @ matrices.naive @ slope) / jnp.sqrt(
            sandwich
        )
    return jnp.sqrt(2 * jnp.maximum(value - solved.value, 1e-300) * naive / sandwich)


def _setting_out(solved: Solved) -> Walk:
    ending = first_that_holds({Ending.ARRIVED: solved.converged}, Ending.LOST)
    return Walk(jnp.zeros(()), solved.eta, solved.value, jnp.zeros(()), ending, jnp.array(True))


def _walk(
    objective: Objective,
    solved: Solved,
    interest: Interest,
    start: Walk,
    direction: Array,
    goal: Array,
    level: Array | float,
    root: Callable[[Array, Array], Array] | None,
) -> Walk:
    """Move ψ along ``direction`` as far as ``goal``, or until ``root`` first reaches ``level``."""
    origin = interest(objective.space, solved.eta)

    def advance(state: _State) -> _State:
        near, bracketed = state.near, jnp.isfinite(state.far)
        gap = state.far - near.distance
        inside = gap * state.shortfall / (state.shortfall + state.excess)
        # Where the profile has been as good as a parabola, take long strides.
        regular = jnp.abs(2 * (near.value - solved.value) / (bend * near.distance**2) - 1) < 0.05
        aimed = (level / near.root - 1) * near.distance * 1.001
        stride = jnp.where(regular, jnp.minimum(4 * near.distance, aimed), 0.25 * near.distance)
        stride = jnp.where(regular & (stride == aimed), stride, jnp.maximum(stride, 0.5))
        distance = jnp.minimum(
            near.distance + state.caution * jnp.where(bracketed, inside, stride), goal
        )
        target = origin + distance * direction
        eta, value, reached, converged = hold(objective, solved, interest, near.eta, target)
        size = root(eta, value) if root else jnp.ones(())
        excess = size - level

        good = reached & converged & jnp.isfinite(size)
        on_level = (jnp.abs(excess) < 1e-9) | (gap < 1e-9 * (1 + near.distance))
        on_level |= (level == CERTAIN) & (excess > 0)
        crossed = good & (excess > 0) & ~on_level
        moved, stalled = good & ~crossed, ~good & (state.caution < 1e-7)
        endings = {
            Ending.ARRIVED: good & ~crossed & (on_level | (distance >= goal)),
            Ending.LEVELS_OFF: moved & (distance >= _FARTHEST) & jnp.isinf(goal),
            Ending.AT_EDGE: stalled & ~reached,
            Ending.LOST: stalled | (state.steps >= _MAX_STEPS),
        }
        ending = first_that_holds(endings, Ending.WALKING)
        slack = 1e-6 * jnp.abs(near.value - solved.value) + 1e-12 * jnp.abs(value)
        here = Walk(
            distance, eta, value, size, ending, near.monotone & (value >= near.value - slack)
        )
        # Anderson and Björck's rule: take weight off an end that has stayed twice.
        progress = 1 - excess / jnp.where(crossed, state.excess, -state.shortfall)
        stayed = jnp.where(
            bracketed & good & (crossed == state.crossed),
            jnp.where(progress > 0, progress, 0.5),
            1.0,
        )
        return _State(
            choose(moved, here, near)._replace(ending=ending),
            jnp.where(moved, -excess, state.shortfall * stayed),
            jnp.where(crossed, distance, state.far),
            jnp.where(crossed, excess, state.excess * stayed),
            crossed,
            jnp.where(good, jnp.minimum(1.0, 2 * state.caution), state.caution / 4),
            state.steps + 1,
        )

    naive = interest.spreads(objective.space, solved.eta, solved.information)[0]
    bend, one = direction @ inverse(naive) @ direction, jnp.ones(())
    goes_on = (start.ending == int(Ending.ARRIVED)) & (start.distance < goal) & (start.root < level)
    start = start._replace(ending=jnp.where(goes_on, int(Ending.WALKING), start.ending))
    first = _State(
        start, level - start.root, one * jnp.inf, one, jnp.array(False), one, jnp.array(0)
    )
    return jax.lax.while_loop(lambda s: s.near.ending == int(Ending.WALKING), advance, first).near


@compiled("along")
def follow(
    objective: Objective,
    solved: Solved,
    interest: Interest,
    values: Array,
    count: Array,
    level: Array,
    along: Along,
) -> tuple[Array, Array, Walk]:
    """Go to each of ``count`` values of ψ, or until |q| = ``level``. Returns ψ and q at each.

    A walk resumes from the last one if that lies on its way. Intervals, p-values and curves all
    come from here, so they share one compiled program.
    """
    space, first = objective.space, _setting_out(solved)
    estimate = interest(space, solved.eta)[0]
    error = jnp.sqrt(interest.spreads(space, solved.eta, solved.information)[1][0])
    root = functools.partial(size_of, objective, solved, interest, along)

    def visit(i: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        last_side, last, results = carry
        target = interest.target(space, values[i])
        side, goal = jnp.sign(target - estimate), jnp.abs(target - estimate) / error[0]
        outside = jnp.isinf(target) & ((level == CERTAIN) | jnp.isinf(level))
        start = choose((side == last_side) & (last.distance <= goal) & ~outside, last, first)
        goal = jnp.where(outside, 0.0, goal)
        walk = _walk(objective, solved, interest, start, side * error, goal, level, root)
        here = estimate + side * error[0] * walk.distance, -side * _beyond(outside, walk, walk.root)
        return (
            side,
            walk,
            jax.tree.map(lambda all_, new: all_.at[i].set(new), results, (*here, walk)),
        )

    zero = jnp.zeros(())
    empty = jax.tree.map(lambda a: jnp.zeros((len(values), *a.shape), a.dtype), (zero, zero, first))
    return jax.lax.fori_loop(0, count, visit, (zero, first, empty))[2]


def minimum_at(objective: Objective, solved: Solved, interest: Interest, target: Array) -> Walk:
    """The minimum at ψ = ``target``, with its derivatives."""

    def travel(objective: Objective, solved: Solved, interest: Interest, target: Array) -> Walk:
        gap = target - interest(objective.space, solved.eta)
        sandwich = interest.spreads(objective.space, solved.eta, solved.information)[1]
        goal = jnp.maximum(jnp.sqrt(gap @ inverse(sandwich) @ gap), 1e-100)
        return _walk(
            objective, solved, interest, _setting_out(solved), gap / goal, goal, jnp.inf, None
        )

    if interest.function is None and len(target) == len(solved.eta):
        walk, eta = _setting_out(solved), solved.eta.at[interest.positions].set(target)
    else:
        walk = travel(*jax.lax.stop_gradient((objective, solved, interest, target)))
        eta = differentiable(objective, interest, walk.eta, target)
    return walk._replace(eta=eta, value=jnp.sum(objective.terms(eta)))


@compiled("along")
def signed_root(
    objective: Objective, solved: Solved, interest: Interest, value: Array, along: Along
) -> Array:
    """q at ψ = ``value``, with its derivatives; NaN if the profile is lost."""
    estimate, target = (
        interest(objective.space, solved.eta),
        interest.target(objective.space, value),
    )
    outside = jnp.isinf(target)
    walk = minimum_at(objective, solved, interest, jnp.where(outside, estimate, target))
    size = _beyond(outside, walk, size_of(objective, solved, interest, along, walk.eta, walk.value))
    return jnp.where(
        walk.ending == int(Ending.LOST), jnp.nan, jnp.sign(estimate[0] - target) * size
    )


def _beyond(outside: Array, walk: Walk, root: Array) -> Array:
    """The root is infinite at a value that ψ cannot take."""
    return jnp.where(outside | (walk.ending == int(Ending.AT_EDGE)), jnp.inf, root)
