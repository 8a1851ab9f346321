"""Follows a profile continuously from the estimate, a stride at a time.

A robust loss can fall again beyond a ridge, towards a rival minimum. The root at ψ is therefore
the largest on the way there, so that p-values never rise again and agree with the intervals.
Distances are in standard errors.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrob.inference.kernels.kernel import Solved
from jaxrob.inference.profiles.interest import Held, hold
from jaxrob.inference.profiles.measures import Measure, Profile
from jaxrob.numerics.matrices import scaled_inverse
from jaxrob.numerics.select import choose, first_that_holds, is_code

CERTAIN = 39.0  # a root from which the normal tail rounds to zero
_FARTHEST = 1e9  # a root that has not reached its level by here never will
_MAX_STEPS = 500  # strides grow by a quarter, so they get that far in under a hundred

# How long a stride is.
_FIRST_STRIDE = 0.5  # which is well short of any ridge
_GROWTH = 0.25  # of the distance so far
_PARABOLIC = 0.05  # a loss that has risen within this share of a parabola's rise...
_PARABOLIC_GROWTH = 4  # ...can be trusted for so many times the distance
_OVERSHOOT = 1.001  # a stride that is aimed at the level goes just past it, to bracket it
_RUGGED_REACH = 30.0  # up to here strides stay short in a valley, which may hold more ridges

# When a stride is taken back.
_PEAK_ERROR = 1e-6  # by how much a walk may miss the top of a ridge, in the root
_BEYOND_DOUBT = 8.3  # a root whose tail is under 1e-16; the exact height of a ridge is then idle
_RETREAT = 4  # the next try is so many times shorter
_JOLT = 0.1  # of each parameter; a try that found no minimum starts off any line of symmetry
_LEAST_CAUTION = 1e-7  # the share of a stride below which a failure is final
_SHORTEST_STEP = 1e-6  # relative to the distance; it is trusted, to get past the end of a branch

# When a walk has arrived.
_ON_LEVEL = 1e-9  # in the root, or in the relative width of the bracket
_ROUNDING = 1e-15
# A loss has fallen only if by more than these shares of its rise and of its size.
_OF_RISE = 1e-6
_OF_SIZE = 1e-12


class Ending(IntEnum):
    """Why a walk along the profile stopped."""

    ARRIVED = 0
    WALKING = 1
    LEVELS_OFF = 2  # the root stays below the level however far out
    AT_EDGE = 3  # ψ can go no further
    LOST = 4  # there is no minimum to follow


class Point(NamedTuple):
    """A minimum with ψ held fixed."""

    distance: Array  # from the estimate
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

    @classmethod
    def at_estimate(cls, solved: Solved) -> Walk:
        """Before its first step. A fit that failed has no profile."""
        ending = first_that_holds({Ending.ARRIVED: solved.converged}, Ending.LOST)
        estimate = Point(jnp.zeros(()), solved.eta, solved.value, jnp.zeros(()))
        return cls(estimate, estimate, jnp.ones(()), 0 * solved.eta, ending, jnp.array(True))

    @property
    def is_past_peak(self) -> Array:
        """Whether the root has fallen from an earlier height."""
        return self.peak.root > self.last.root + _PEAK_ERROR

    @property
    def is_endless(self) -> Array:
        """Whether it found neither its level nor an edge."""
        return self.ended(Ending.LEVELS_OFF) | self.ended(Ending.LOST)

    def ended(self, ending: Ending) -> Array:
        """Whether it stopped in that way."""
        return is_code(self.ending, ending)


class _Bracket(NamedTuple):
    """False position, between the walk's last point and one that is known to be past the level."""

    far: Array  # that one's distance; infinite until there is one
    shortfall: Array  # of the root from the level at the near end, as false position weighs it
    excess: Array  # over the level at the far end
    has_just_crossed: Array

    def updated(self, here: Point, excess: Array, moved: Array, crossed: Array) -> _Bracket:
        """By Anderson and Björck's rule, an end that has stayed twice loses weight."""
        same_end_again = (moved | crossed) & (crossed == self.has_just_crossed)
        progress = 1 - excess / jnp.where(crossed, self.excess, -self.shortfall)
        weight = jnp.where(progress > 0, progress, 0.5)
        weight = jnp.where(jnp.isfinite(self.far) & same_end_again, weight, 1.0)
        return _Bracket(
            far=jnp.where(crossed, here.distance, self.far),
            shortfall=jnp.where(moved, -excess, self.shortfall * weight),
            excess=jnp.where(crossed, excess, self.excess * weight),
            has_just_crossed=crossed,
        )


class _State(NamedTuple):
    walk: Walk
    bracket: _Bracket
    caution: Array  # the share of a stride to take, which is less than 1 after a failure
    was_lost: Array  # whether the last try found no minimum
    steps: Array

    @property
    def gap(self) -> Array:
        """The width of the bracket."""
        return self.bracket.far - self.walk.last.distance

    @property
    def shortest_step(self) -> Array:
        return _SHORTEST_STEP * (1 + self.walk.last.distance)

    @property
    def is_last_try(self) -> Array:
        return self.caution < _LEAST_CAUTION


def walk_on(
    profile: Profile, start: Walk, direction: Array, goal: Array, level: Array | float
) -> Walk:
    """Move ψ along ``direction`` as far as ``goal``, or until the root first reaches ``level``."""
    solved = profile.solved
    naive, _ = profile.spreads
    bend = direction @ scaled_inverse(naive) @ direction
    errors = jnp.sqrt(jnp.diag(solved.covariance)) / profile.objective.space.stretch(solved.eta)
    route = _Route(profile, profile.origin, direction, goal, level, bend, errors)

    # The root sets out with about slope 1, and the plain ratio's with √bend.
    is_plain = (profile.along.measure == int(Measure.RATIO)) & (start.last.distance == 0)
    is_short = (start.last.distance < goal) & (start.peak.root < level)
    goes_on = start.ended(Ending.ARRIVED) & is_short
    start = start._replace(
        slope=jnp.where(is_plain, jnp.sqrt(bend), start.slope),
        ending=jnp.where(goes_on, int(Ending.WALKING), start.ending),
    )
    one = jnp.ones(())
    bracket = _Bracket(one * jnp.inf, level - start.last.root, one, jnp.array(False))
    first = _State(start, bracket, caution=one, was_lost=jnp.array(False), steps=jnp.array(0))
    return jax.lax.while_loop(lambda s: s.walk.ended(Ending.WALKING), route.advance, first).walk


@dataclass(frozen=True, eq=False)
class _Route:
    """What stays the same throughout a walk."""

    profile: Profile
    origin: Array
    direction: Array
    goal: Array
    level: Array | float
    bend: Array  # the loss's second derivative along the way, at the estimate
    errors: Array  # the standard errors of η

    def advance(self, state: _State) -> _State:
        walk = state.walk
        near = state.walk.last
        profile = self.profile
        stride = self._stride(state)
        # Right where a branch of minima ends, none converges. So the last try leaps over that spot.
        leap = jnp.minimum(state.shortest_step, state.gap)
        step = jnp.where(state.is_last_try, leap, state.caution * stride)
        distance = jnp.minimum(near.distance + step, self.goal)
        target = self.origin + distance * self.direction
        # In a balanced design a minimum may split in two, and leave a saddle on the way between.
        jolt = _JOLT * self.errors * np.sin(np.arange(1, len(near.eta) + 1) ** 2)
        start = jnp.where(state.was_lost & ~state.is_last_try, near.eta + jolt, near.eta)
        held = hold(profile.objective, profile.solved, profile.interest, start, target)
        here = Point(distance, held.eta, held.value, profile.size_at(held.eta, held.value))

        is_found = held.is_reached & held.converged & jnp.isfinite(here.root)
        is_good = is_found & ~((step > state.shortest_step) & self._went_too_far(walk, here, held))
        is_on_level = self._is_on_level(state, here)
        crossed = is_good & (here.root > self.level) & ~is_on_level
        moved = is_good & ~crossed
        is_stalled = ~is_found & state.is_last_try
        endings = {
            Ending.ARRIVED: moved & (is_on_level | (distance >= self.goal * (1 - _ROUNDING))),
            Ending.LEVELS_OFF: moved & (distance >= _FARTHEST) & jnp.isinf(self.goal),
            Ending.AT_EDGE: is_stalled & ~held.is_reached,
            Ending.LOST: is_stalled | (state.steps >= _MAX_STEPS),
        }
        walk = choose(moved, _moved(walk, here, profile.solved), walk)
        shorter = (distance - near.distance) / stride / _RETREAT
        return _State(
            walk=walk._replace(ending=first_that_holds(endings, Ending.WALKING)),
            bracket=state.bracket.updated(here, here.root - self.level, moved, crossed),
            caution=jnp.where(is_good, jnp.minimum(1.0, 2 * state.caution), shorter),
            was_lost=~is_found,
            steps=state.steps + 1,
        )

    def _stride(self, state: _State) -> Array:
        near = state.walk.last
        bracket = state.bracket
        # Where the profile has been as good as a parabola, aim straight for the level.
        rise = near.value - self.profile.solved.value
        is_parabolic = jnp.abs(2 * rise / (self.bend * near.distance**2) - 1) < _PARABOLIC
        aimed = (self.level / near.root - 1) * near.distance * _OVERSHOOT
        bold = jnp.minimum(_PARABOLIC_GROWTH * near.distance, aimed)
        stride = jnp.where(is_parabolic, bold, _GROWTH * near.distance)
        is_aimed = is_parabolic & (stride == aimed)
        stride = jnp.where(is_aimed, stride, jnp.maximum(stride, _FIRST_STRIDE))

        is_in_valley = state.walk.is_past_peak & (near.distance < _RUGGED_REACH)
        stride = jnp.where(is_in_valley, _FIRST_STRIDE, stride)
        if not self.profile.has_nuisance:  # so that there is no minimum to lose on the way
            stride = jnp.where(jnp.isinf(self.level), self.goal - near.distance, stride)
        inside = state.gap * bracket.shortfall / (bracket.shortfall + bracket.excess)
        return jnp.where(jnp.isfinite(bracket.far), inside, stride)

    def _went_too_far(self, walk: Walk, here: Point, held: Held) -> Array:
        """Whether the step may have passed over something that matters."""
        is_suspect = (here.root < self.level) & _may_hide_peak(walk, here)
        if self.profile.has_nuisance:
            # On a log or logit scale, even a smooth way to an edge is endlessly long.
            is_excused = held.is_on_edge & self.profile.objective.space.bounded
            is_suspect |= _may_have_jumped(walk, here, jnp.where(is_excused, jnp.inf, self.errors))
        # The slopes at the estimate are only guesses, so the first stride is trusted.
        return is_suspect & (here.distance > _FIRST_STRIDE) & (walk.peak.root < _BEYOND_DOUBT)

    def _is_on_level(self, state: _State, here: Point) -> Array:
        is_exact = jnp.abs(here.root - self.level) < _ON_LEVEL
        is_pinned = state.gap < _ON_LEVEL * (1 + state.walk.last.distance)
        # A p-value is 0 from there on, so the exact place is idle.
        is_certain = (self.level == CERTAIN) & (here.root > CERTAIN)
        jumps_over = state.is_last_try & (state.gap < 2 * state.shortest_step)
        return is_exact | is_pinned | is_certain | jumps_over


def _may_hide_peak(walk: Walk, here: Point) -> Array:
    """Whether the root rose too little. Over a parabola's top, half the rise is lost."""
    foreseen = walk.slope * (here.distance - walk.last.distance)
    could_matter = (foreseen > _PEAK_ERROR) & (walk.last.root + foreseen > walk.peak.root)
    return could_matter & (here.root - walk.last.root < foreseen / 2)


def _may_have_jumped(walk: Walk, here: Point, errors: Array) -> Array:
    """Whether the other parameters left their course, as they do for another branch of minima."""
    step = here.distance - walk.last.distance
    surprise = jnp.max(jnp.abs(here.eta - walk.last.eta - step * walk.drift) / errors)
    return surprise > _FIRST_STRIDE + _GROWTH * step


def _moved(walk: Walk, here: Point, solved: Solved) -> Walk:
    near = walk.last
    step = here.distance - near.distance
    slack = _OF_RISE * jnp.abs(near.value - solved.value) + _OF_SIZE * jnp.abs(here.value)
    return walk._replace(
        last=here,
        peak=choose(here.root >= walk.peak.root, here, walk.peak),
        slope=jnp.where(step > 0, (here.root - near.root) / step, walk.slope),
        drift=jnp.where(step > 0, (here.eta - near.eta) / step, walk.drift),
        monotone=walk.monotone & (here.value >= near.value - slack),
    )
