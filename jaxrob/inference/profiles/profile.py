"""What is asked of a profile: its root at some values, and the values at which it has some root."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrob.inference.kernels.kernel import Solved
from jaxrob.inference.kernels.objective import Objective
from jaxrob.inference.profiles.interest import Interest, differentiable
from jaxrob.inference.profiles.measures import Along, Profile
from jaxrob.inference.profiles.walk import CERTAIN, Ending, Walk, walk_on
from jaxrob.numerics.arrays import TINY
from jaxrob.numerics.compiling import compiled
from jaxrob.numerics.matrices import inverse
from jaxrob.numerics.select import choose


class Visit(NamedTuple):
    """Where a walk towards one value of ψ ended."""

    reached: Array  # ψ there, unconstrained if it is a parameter
    root: Array  # q, with its sign
    walk: Walk


class _Tour(NamedTuple):
    side: Array  # of the estimate, that the last walk went to
    walk: Walk
    visits: Visit  # with a row for each value


@compiled()
def follow(
    objective: Objective,
    solved: Solved,
    interest: Interest,
    along: Along,
    values: Array,
    count: Array,
    levels: Array,
) -> Visit:
    """Go to each of the first ``count`` values of a scalar ψ, or until |q| is at its level.

    A walk resumes from the last one if that lies on its way. Intervals, p-values and curves all
    come from here, so they share one compiled program.
    """
    profile = Profile(objective, solved, interest, along)
    setting_out = Walk.at_estimate(solved)
    estimate = profile.origin[0]
    error = jnp.sqrt(profile.spreads[1][0, 0])

    def visit(i: Array, tour: _Tour) -> _Tour:
        level = levels[i]
        target = profile.beside_any_hole(interest.target(objective.space, values[i])[None])[0]
        side = jnp.sign(target - estimate)
        goal = jnp.abs(target - estimate) / error
        # An interval's end is sought towards infinity, but a p-value there needs no walk.
        wants_pvalue = (level == CERTAIN) | jnp.isinf(level)
        is_outside = jnp.isinf(target) & wants_pvalue
        resumes = (side == tour.side) & (tour.walk.last.distance <= goal) & ~is_outside
        resumes &= level >= levels[i - 1]
        start = choose(resumes, tour.walk, setting_out)
        walk = walk_on(profile, start, side * error[None], jnp.where(is_outside, 0.0, goal), level)
        reached = estimate + side * error * walk.last.distance
        new = Visit(reached, -side * _beyond(is_outside, walk, walk.peak.root), walk)
        return _Tour(
            side, walk, jax.tree.map(lambda rows, row: rows.at[i].set(row), tour.visits, new)
        )

    zero = jnp.zeros(())
    blank = Visit(zero, zero, setting_out)
    blanks = jax.tree.map(lambda row: jnp.zeros((len(values), *row.shape), row.dtype), blank)
    return jax.lax.fori_loop(0, count, visit, _Tour(zero, setting_out, blanks)).visits


def strongest_minimum(profile: Profile, target: Array) -> tuple[Array, Array, Walk]:
    """On the straight way to ψ = ``target``, the minimum whose root is largest; and its loss.

    Both have their derivatives. That of a peak's place does not count, as the root is level there.
    """
    objective = profile.objective
    interest = profile.interest
    fixed = Profile(*jax.lax.stop_gradient((objective, profile.solved, interest)), profile.along)
    target = profile.beside_any_hole(target)
    fixed_target = jax.lax.stop_gradient(target)
    gap = fixed_target - fixed.origin
    goal = jnp.maximum(jnp.sqrt(gap @ inverse(fixed.spreads[1]) @ gap), TINY)
    direction = gap / goal
    if not profile.has_nuisance:  # outside a convex hull the loss is infinite, and needs no walk
        goal *= jnp.isfinite(jnp.sum(fixed.objective.terms(fixed.interest.placed(fixed_target))))
    setting_out = Walk.at_estimate(fixed.solved)
    walk = walk_on(fixed, setting_out, direction, goal, jnp.inf)

    has_peak = walk.is_past_peak & walk.ended(Ending.ARRIVED)
    if profile.has_nuisance:  # what was seen before the profile was lost still stands
        has_peak |= walk.ended(Ending.LOST)
    target = jnp.where(has_peak, fixed.origin + walk.peak.distance * direction, target)
    if profile.has_nuisance:
        eta = jnp.where(has_peak, walk.peak.eta, walk.last.eta)
        eta = differentiable(objective, interest, eta, target)
    else:
        eta = interest.placed(target)
        walk = walk._replace(ending=setting_out.ending)
    return eta, jnp.sum(objective.terms(eta)), walk


def signed_root(profile: Profile, value: Array) -> Array:
    """q at ψ = ``value``, with its derivatives; NaN if the fit failed."""
    target = profile.interest.target(profile.objective.space, value)
    is_outside = jnp.isinf(target)
    eta, loss, walk = strongest_minimum(profile, jnp.where(is_outside, profile.origin, target))
    size = _beyond(is_outside, walk, profile.size_at(eta, loss))
    return jnp.where(profile.solved.converged, jnp.sign(profile.origin[0] - target) * size, jnp.nan)


def _beyond(is_outside: Array, walk: Walk, root: Array) -> Array:
    """The root is infinite at a value that ψ cannot take."""
    return jnp.where(is_outside | walk.ended(Ending.AT_EDGE), jnp.inf, root)
