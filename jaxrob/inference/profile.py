"""The profile of an interest, followed continuously from the estimate, and its adjusted root.

A robust loss can fall again beyond a ridge, towards a rival minimum. The root at ψ is therefore
the largest on the way there, so that p-values never rise again and agree with the intervals.
"""

import functools
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrob.inference.information import information
from jaxrob.inference.interest import Interest, differentiable, hold, stretch
from jaxrob.inference.kernel import Solved
from jaxrob.inference.objective import Objective
from jaxrob.numerics.arrays import AnyArray
from jaxrob.numerics.compiling import compiled
from jaxrob.numerics.matrices import inverse, scaled_inverse
from jaxrob.numerics.select import choose, first_that_holds

_FARTHEST = 1e9  # in standard errors
_MAX_STEPS = 500
_FIRST_STRIDE = 0.5  # in standard errors, which is well short of any ridge
_RUGGED_REACH = 30.0  # up to here a walk keeps that stride in a valley, which may hold more ridges
_PEAK_ERROR = 1e-6  # by how much a walk may miss the top of a ridge, in the root
_SHORTEST_STEP = 1e-6  # relative to the distance; it is trusted, to get past the end of a branch
_LEAST_CAUTION = 1e-7  # the share of a stride below which a failure is final
_BEYOND_DOUBT = 8.3  # a root whose tail is under 1e-16; the exact height of a ridge is then idle
CERTAIN = 39.0  # a root from which the normal tail rounds to zero
_MEASURES = ("root", "score", "ratio")


class Ending(IntEnum):
    """Why a walk along the profile stopped."""

    ARRIVED = 0
    WALKING = 1
    LEVELS_OFF = 2  # the root stays below the level however far out
    AT_EDGE = 3  # ψ can go no further
    LOST = 4  # there is no minimum to follow


class Point(NamedTuple):
    """A minimum with ψ held fixed."""

    distance: Array  # from the estimate, in standard errors
    eta: Array
    value: Array
    root: Array  # |q|


class Walk(NamedTuple):
    """How far a walk has come."""

    last: Point
    peak: Point  # where the root was largest
    slope: Array  # of the root, over the last step
    drift: Array  # the slope of η
    ending: Array
    monotone: Array  # whether the loss has only risen

    @property
    def is_past_peak(self) -> Array:
        """Whether the root has fallen from an earlier height."""
        return self.peak.root > self.last.root + _PEAK_ERROR


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Along:
    """What is measured along the profile. All the measures share one compiled program."""

    measure: AnyArray
    at_estimate: bool = field(metadata={"static": True})  # whether K and J stay there

    @classmethod
    def of(cls, measure: str, at_estimate: bool) -> "Along":
        """The adjusted "root", the "score" pivot, or the root of the plain "ratio"."""
        return cls(_MEASURES.index(measure), at_estimate)


class _State(NamedTuple):
    walk: Walk
    shortfall: Array  # of the near end from the level, as false position weighs it
    far: Array  # a distance that is known to be past the level
    excess: Array  # over the level there
    crossed: Array  # whether the last step was past it
    caution: Array  # shortens the steps after a failure
    steps: Array


def size_of(
    objective: Objective, solved: Solved, interest: Interest, along: Along, eta: Array, value: Array
) -> Array:
    """|q| at the minimum ``eta``, whose loss is ``value``; for several ψ, a statistic's root."""
    space = objective.space
    if along.at_estimate:
        where, matrices = solved.eta, solved.information
    else:
        where, matrices = eta, information(objective, space.constrain(eta), solved.shares)
    naive, sandwich = interest.spreads(space, where, matrices)
    if objective.has_empirical_variability and not along.at_estimate:
        # An observed Hessian turns indefinite further out, and then measures nothing.
        sandwich += 0 * jnp.linalg.cholesky(matrices.sensitivity)[-1, -1]
    ratio = 2 * jnp.maximum(value - solved.value, 1e-300)

    def squared_step(spread: Array) -> Array:
        """The length of Newton's step back to the estimate."""
        gradient = objective.gradient(eta) / stretch(space, eta)
        step = interest.slopes(space, where) @ matrices.naive @ gradient
        return step @ scaled_inverse(spread) @ step + 1e-300

    def adjusted() -> Array:
        if len(naive) == 1:
            return ratio * naive[0, 0] / sandwich[0, 0]
        return ratio * (squared_step(sandwich) / squared_step(naive))

    measures = [adjusted, lambda: squared_step(sandwich), lambda: ratio]
    return jnp.sqrt(jax.lax.switch(along.measure, measures))


def _setting_out(solved: Solved) -> Walk:
    ending = first_that_holds({Ending.ARRIVED: solved.converged}, Ending.LOST)
    estimate = Point(jnp.zeros(()), solved.eta, solved.value, jnp.zeros(()))
    return Walk(estimate, estimate, jnp.ones(()), 0 * solved.eta, ending, jnp.array(True))


def _stride(near: Point, rise: Array, bend: Array, level: Array | float) -> Array:
    """Where the profile has been as good as a parabola, take long strides."""
    is_regular = jnp.abs(2 * rise / (bend * near.distance**2) - 1) < 0.05
    aimed = (level / near.root - 1) * near.distance * 1.001
    stride = jnp.where(is_regular, jnp.minimum(4 * near.distance, aimed), 0.25 * near.distance)
    return jnp.where(is_regular & (stride == aimed), stride, jnp.maximum(stride, _FIRST_STRIDE))


def _may_hide_peak(walk: Walk, here: Point) -> Array:
    """Whether the root rose too little. Over a parabola's top, half the rise is lost."""
    foreseen = walk.slope * (here.distance - walk.last.distance)
    could_matter = (foreseen > _PEAK_ERROR) & (walk.last.root + foreseen > walk.peak.root)
    return could_matter & (here.root - walk.last.root < foreseen / 2)


def _may_have_jumped(walk: Walk, here: Point, errors: Array) -> Array:
    """Whether the other parameters left their course, as they do for another branch of minima."""
    step = here.distance - walk.last.distance
    surprise = jnp.max(jnp.abs(here.eta - walk.last.eta - step * walk.drift) / errors)
    return surprise > _FIRST_STRIDE + step / 4


def _moved(walk: Walk, here: Point, solved: Solved) -> Walk:
    near, step = walk.last, here.distance - walk.last.distance
    slope = jnp.where(step > 0, (here.root - near.root) / step, walk.slope)
    slack = 1e-6 * jnp.abs(near.value - solved.value) + 1e-12 * jnp.abs(here.value)
    monotone = walk.monotone & (here.value >= near.value - slack)
    peak = choose(here.root >= walk.peak.root, here, walk.peak)
    drift = jnp.where(step > 0, (here.eta - near.eta) / step, walk.drift)
    return Walk(here, peak, slope, drift, walk.ending, monotone)


def _walk(
    objective: Objective,
    solved: Solved,
    interest: Interest,
    along: Along,
    start: Walk,
    direction: Array,
    goal: Array,
    level: Array | float,
) -> Walk:
    """Move ψ along ``direction`` as far as ``goal``, or until the root first reaches ``level``."""
    origin = interest(objective.space, solved.eta)
    naive = interest.spreads(objective.space, solved.eta, solved.information)[0]
    bend = direction @ scaled_inverse(naive) @ direction
    errors = jnp.sqrt(jnp.diag(solved.covariance)) / stretch(objective.space, solved.eta)
    has_others = not interest.fixes_all(objective.space)

    def advance(state: _State) -> _State:
        walk, near, bracketed = state.walk, state.walk.last, jnp.isfinite(state.far)
        gap = state.far - near.distance
        stride = _stride(near, near.value - solved.value, bend, level)
        in_valley = walk.is_past_peak & (near.distance < _RUGGED_REACH)
        stride = jnp.where(in_valley, _FIRST_STRIDE, stride)
        if not has_others:  # so that there is no minimum to lose on the way
            stride = jnp.where(jnp.isinf(level), goal - near.distance, stride)
        inside = gap * state.shortfall / (state.shortfall + state.excess)
        stride = jnp.where(bracketed, inside, stride)
        # Right where a branch of minima ends, none converges. So the last try leaps over that spot.
        shortest, is_last_try = _SHORTEST_STEP * (1 + near.distance), state.caution < _LEAST_CAUTION
        step = jnp.where(is_last_try, jnp.minimum(shortest, gap), state.caution * stride)
        distance = jnp.minimum(near.distance + step, goal)
        target = origin + distance * direction
        eta, value, reached, converged = hold(objective, solved, interest, near.eta, target)
        here = Point(distance, eta, value, size_of(objective, solved, interest, along, eta, value))
        excess = here.root - level

        found = reached & converged & jnp.isfinite(here.root)
        too_long = (excess < 0) & _may_hide_peak(walk, here)
        too_long |= has_others & _may_have_jumped(walk, here, errors)
        # The slopes at the estimate are only guesses, so the first stride is trusted.
        too_long &= (distance > _FIRST_STRIDE) & (walk.peak.root < _BEYOND_DOUBT)
        too_long &= step > shortest
        good = found & ~too_long
        on_level = (jnp.abs(excess) < 1e-9) | (gap < 1e-9 * (1 + near.distance))
        on_level |= (level == CERTAIN) & (excess > 0)
        on_level |= is_last_try & (gap < 2 * shortest)  # the root jumps over the level there
        crossed = good & (excess > 0) & ~on_level
        moved, stalled = good & ~crossed, ~found & is_last_try
        endings = {
            Ending.ARRIVED: moved & (on_level | (distance >= goal * (1 - 1e-15))),
            Ending.LEVELS_OFF: moved & (distance >= _FARTHEST) & jnp.isinf(goal),
            Ending.AT_EDGE: stalled & ~reached,
            Ending.LOST: stalled | (state.steps >= _MAX_STEPS),
        }
        ending = first_that_holds(endings, Ending.WALKING)
        # Anderson and Björck's rule: take weight off an end that has stayed twice.
        progress = 1 - excess / jnp.where(crossed, state.excess, -state.shortfall)
        stayed = jnp.where(
            bracketed & good & (crossed == state.crossed),
            jnp.where(progress > 0, progress, 0.5),
            1.0,
        )
        shorter = (distance - near.distance) / stride / 4
        return _State(
            choose(moved, _moved(walk, here, solved), walk)._replace(ending=ending),
            jnp.where(moved, -excess, state.shortfall * stayed),
            jnp.where(crossed, distance, state.far),
            jnp.where(crossed, excess, state.excess * stayed),
            crossed,
            jnp.where(good, jnp.minimum(1.0, 2 * state.caution), shorter),
            state.steps + 1,
        )

    is_short = (start.last.distance < goal) & (start.peak.root < level)
    goes_on = (start.ending == int(Ending.ARRIVED)) & is_short
    # In standard errors the root sets out with about slope 1, and the plain ratio's with √bend.
    is_plain = (along.measure == _MEASURES.index("ratio")) & (start.last.distance == 0)
    start = start._replace(
        slope=jnp.where(is_plain, jnp.sqrt(bend), start.slope),
        ending=jnp.where(goes_on, int(Ending.WALKING), start.ending),
    )
    one = jnp.ones(())
    first = _State(
        start, level - start.last.root, one * jnp.inf, one, jnp.array(False), one, jnp.array(0)
    )
    return jax.lax.while_loop(lambda s: s.walk.ending == int(Ending.WALKING), advance, first).walk


@compiled()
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
    walk_on = functools.partial(_walk, objective, solved, interest, along)

    def visit(i: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        last_side, before, results = carry
        target = interest.target(space, values[i])
        side, goal = jnp.sign(target - estimate), jnp.abs(target - estimate) / error[0]
        outside = jnp.isinf(target) & ((level == CERTAIN) | jnp.isinf(level))
        resumes = (side == last_side) & (before.last.distance <= goal) & ~outside
        walk = walk_on(
            choose(resumes, before, first), side * error, jnp.where(outside, 0.0, goal), level
        )
        reached = estimate + side * error[0] * walk.last.distance
        new = reached, -side * _beyond(outside, walk, walk.peak.root), walk
        return side, walk, jax.tree.map(lambda all_, one: all_.at[i].set(one), results, new)

    zero = jnp.zeros(())
    empty = jax.tree.map(lambda a: jnp.zeros((len(values), *a.shape), a.dtype), (zero, zero, first))
    return jax.lax.fori_loop(0, count, visit, (zero, first, empty))[2]


def strongest_minimum(
    objective: Objective, solved: Solved, interest: Interest, target: Array, along: Along
) -> tuple[Array, Array, Walk]:
    """On the straight way to ψ = ``target``, the minimum whose root is largest; and its loss.

    Both have their derivatives. That of a peak's place does not count, as the root is level there.
    """
    space = objective.space
    fit, fixed_interest, fixed_target = jax.lax.stop_gradient(
        ((objective, solved), interest, target)
    )
    origin = fixed_interest(fit[0].space, fit[1].eta)
    sandwich = fixed_interest.spreads(fit[0].space, fit[1].eta, fit[1].information)[1]
    gap = fixed_target - origin
    goal = jnp.maximum(jnp.sqrt(gap @ inverse(sandwich) @ gap), 1e-100)
    direction = gap / goal
    if interest.fixes_all(space):  # outside a convex hull the loss is infinite, and needs no walk
        goal *= jnp.isfinite(jnp.sum(fit[0].terms(fixed_interest.placed(fixed_target))))
    walk = _walk(*fit, fixed_interest, along, _setting_out(fit[1]), direction, goal, jnp.inf)

    has_peak = walk.is_past_peak & (walk.ending == int(Ending.ARRIVED))
    if not interest.fixes_all(space):  # what was seen before the profile was lost still stands
        has_peak |= walk.ending == int(Ending.LOST)
    target = jnp.where(has_peak, origin + walk.peak.distance * direction, target)
    if interest.fixes_all(space):
        eta, walk = interest.placed(target), walk._replace(ending=_setting_out(solved).ending)
    else:
        eta = jnp.where(has_peak, walk.peak.eta, walk.last.eta)
        eta = differentiable(objective, interest, eta, target)
    return eta, jnp.sum(objective.terms(eta)), walk


@compiled()
def signed_root(
    objective: Objective, solved: Solved, interest: Interest, value: Array, along: Along
) -> Array:
    """q at ψ = ``value``, with its derivatives; NaN if the fit failed."""
    estimate = interest(objective.space, solved.eta)
    target = interest.target(objective.space, value)
    outside = jnp.isinf(target)
    eta, loss, walk = strongest_minimum(
        objective, solved, interest, jnp.where(outside, estimate, target), along
    )
    size = _beyond(outside, walk, size_of(objective, solved, interest, along, eta, loss))
    return jnp.where(solved.converged, jnp.sign(estimate[0] - target) * size, jnp.nan)


def _beyond(outside: Array, walk: Walk, root: Array) -> Array:
    """The root is infinite at a value that ψ cannot take."""
    return jnp.where(outside | (walk.ending == int(Ending.AT_EDGE)), jnp.inf, root)
