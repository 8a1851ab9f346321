"""Many parameters' profiles at once, from the one Hessian at the estimate.

Where the loss is nearly a parabola, that Hessian leads to each constrained minimum in a few steps,
and each step needs only a gradient. Those of many *lanes* are products of matrices. A lane whose
profile is not such a parabola gives NaN, and is left to `walk`.

Distances are in the errors that the Hessian gives, so that the plain root is about the distance.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrob.inference.kernels.expectation import Exact, Factored
from jaxrob.inference.kernels.kernel import Solved
from jaxrob.inference.kernels.loss import Information
from jaxrob.inference.kernels.sum_of_losses import SumOfLosses
from jaxrob.numerics.arrays import TINY
from jaxrob.numerics.compiling import compiled
from jaxrob.numerics.matrices import scaled_inverse

_MOST_STEPS = 40  # of one loop; each must take about half off what is left
_MOST_ROUNDS = 10  # that each find ν anew
_CAUTION = 4.0  # the factor by which they shrink may grow by so much
_PARABOLIC = 1.6  # the most by which the rise, or its slope, may differ from a parabola's
_LEAST_GROWTH = 0.5  # of the root, relative to that of the distance
_STILL_SHRINKING = 0.1  # of the last shift; a smooth ν leaves far less
_LARGEST_NOISE = 0.05  # of the distance, that a rough simulation can cause
_NEAR = 1e-4  # a distance within which the rise of the loss is lost in rounding


class Lanes(NamedTuple):
    """Each asks where a parameter's root is ``level``, or else what it is at ``target``."""

    rows: Array  # the parameter, as a contrast of η
    level: Array  # with the root's sign; it also bounds the way to a target
    target: Array  # unconstrained; NaN for a lane that seeks its level
    tolerance: Array  # of the root


class Reached(NamedTuple):
    """Where a lane ended."""

    place: Array  # unconstrained
    root: Array


@compiled("width", "ratio")
def reach(
    objective: SumOfLosses, solved: Solved, lanes: Lanes, count: Array, width: int, ratio: str
) -> Reached:
    """For the first ``count`` lanes, ``width`` at a time.

    ν is held at the "estimate", has its own "formula", or is found from K and J as "matrices" or
    only their "products".
    """
    inverse = scaled_inverse(objective.expansion(solved.eta).hessian)

    def one(lane: Lanes) -> Reached:
        return _Lane.of(objective, solved, inverse, lane, ratio).run()

    def some(number: Array, found: Reached) -> Reached:
        chosen = jax.tree.map(lambda part: part.reshape(-1, width, *part.shape[1:])[number], lanes)
        return jax.tree.map(lambda old, new: old.at[number].set(new), found, jax.vmap(one)(chosen))

    blank = jnp.full((len(lanes.level) // width, width), jnp.nan)
    found = jax.lax.fori_loop(0, -(-count // width), some, Reached(blank, blank))
    return jax.tree.map(jnp.ravel, found)


class _Point(NamedTuple):
    eta: Array
    distance: Array  # with its sign
    rise: Array  # twice that of the loss, at the last place where it was evaluated
    steepness: Array  # of the loss there, over that of a parabola with the same rise
    step: Array  # the length of the last one
    is_settled: Array
    steps: Array


class _Line(NamedTuple):
    """The logarithm of ν, as a straight line through the last two places where it was found."""

    distance: Array
    height: Array
    slope: Array

    def at(self, distance: Array) -> Array:
        return jnp.exp(self.height + self.slope * (distance - self.distance))


class _Round(NamedTuple):
    point: _Point
    line: _Line
    change: Array  # in the distance, over the last round
    is_done: Array
    rounds: Array


@dataclass(frozen=True)
class _Lane:
    objective: SumOfLosses
    solved: Solved
    inverse: Array  # of the Hessian
    wanted: Lanes
    ratio: str
    error: Array  # of the parameter
    move: Array  # of η, for each unit of distance

    @classmethod
    def of(
        cls, objective: SumOfLosses, solved: Solved, inverse: Array, wanted: Lanes, ratio: str
    ) -> _Lane:
        error = jnp.sqrt(wanted.rows @ inverse @ wanted.rows)
        return cls(objective, solved, inverse, wanted, ratio, error, wanted.rows @ inverse / error)

    @property
    def _seeks_level(self) -> Array:
        return jnp.isnan(self.wanted.target)

    def run(self) -> Reached:
        wanted = self.wanted
        eta = self.solved.eta
        estimate = wanted.rows @ eta
        nu = _ratio_of(self.solved.information, self._contrast(eta))
        farthest = -wanted.level * jnp.sqrt(nu)
        way = jnp.clip((wanted.target - estimate) / self.error, -abs(farthest), abs(farthest))
        distance = jnp.where(self._seeks_level, farthest, way)

        zero = jnp.zeros(())
        no = jnp.array(False)
        point = _Point(eta + distance * self.move, distance, zero, zero, zero, no, 0 * no)
        first = _Round(point, _Line(zero, jnp.log(nu), zero), abs(distance), no, 0 * no)
        last = jax.lax.while_loop(self._goes_on, self._another_round, first)

        point = last.point
        root = -jnp.sign(point.distance) * jnp.sqrt(point.rise / last.line.at(point.distance))
        root = jnp.where(self._seeks_level, wanted.level, root)
        bends = jnp.abs(jnp.log(jnp.array([point.rise / point.distance**2, point.steepness])))
        grows = point.steepness - last.line.slope * point.distance / 2 > _LEAST_GROWTH
        is_sound = last.is_done & grows & (bends.max() < jnp.log(_PARABOLIC))
        is_sound &= abs(point.distance) > _NEAR
        found = Reached(estimate + point.distance * self.error, root)
        return jax.tree.map(lambda part: jnp.where(is_sound, part, jnp.nan), found)

    def _goes_on(self, state: _Round) -> Array:
        is_lost = (state.rounds > 0) & ~state.point.is_settled
        return ~state.is_done & ~is_lost & (state.rounds < _MOST_ROUNDS)

    def _another_round(self, state: _Round) -> _Round:
        """Settle on the line for ν, and then draw the line through the true ν there."""
        point = state.point._replace(is_settled=jnp.array(False), steps=0 * state.point.steps)
        point = jax.lax.while_loop(
            lambda at: ~at.is_settled & (at.steps < _MOST_STEPS) & jnp.isfinite(at.step),
            lambda at: self._stepped(at, state.line),
            point,
        )
        if self.ratio == "estimate":
            return _Round(point, state.line, state.change, point.is_settled, state.rounds + 1)
        height = jnp.log(self._nu_at(point.eta))
        slope = (height - state.line.height) / (point.distance - state.line.distance)
        line = _Line(point.distance, height, jnp.nan_to_num(slope, posinf=0.0, neginf=0.0))

        # The root is off by half the error in log ν. A step of Newton's method takes that out.
        miss = (height - jnp.log(state.line.at(point.distance))) / 2
        growth = point.steepness - line.slope * point.distance / 2
        shift = jnp.where(self._seeks_level, miss * point.distance / growth, 0.0)
        moved = point._replace(eta=point.eta + shift * self.move, distance=point.distance + shift)
        is_done = shift**2 <= self.wanted.tolerance * state.change
        if self.objective.is_simulated:
            # Draws of whole numbers make ν a staircase. Shifts that stop shrinking are its steps.
            is_noise = abs(shift) > _STILL_SHRINKING * state.change
            is_done |= is_noise & (abs(shift) < _LARGEST_NOISE * abs(point.distance))
        is_done &= point.is_settled
        return _Round(moved, line, abs(shift), is_done, state.rounds + 1)

    def _stepped(self, point: _Point, line: _Line) -> _Point:
        value, gradient = self.objective.value_and_gradient(point.eta)
        slope = gradient @ self.move
        across = gradient - slope * self.wanted.rows / self.error
        back = across @ self.inverse  # which leaves the parameter as it is
        gain = across @ back
        rise = 2 * (value - self.solved.value) - gain
        steepness = slope * point.distance / rise

        root = jnp.sqrt(rise / line.at(point.distance))
        growth = steepness - line.slope * point.distance / 2
        shift = (abs(self.wanted.level) / root - 1) * point.distance / growth
        shift = jnp.where(self._seeks_level, shift, 0.0)
        step = jnp.sqrt(jnp.abs(gain) + shift**2)
        # Steps shrink by a steady factor, so the next one can be foretold.
        shrinkage = step / jnp.where(point.steps == 0, abs(point.distance), point.step + TINY)
        return _Point(
            eta=point.eta - back + shift * self.move,
            distance=point.distance + shift,
            rise=rise,
            steepness=steepness,
            step=step,
            is_settled=step * jnp.minimum(_CAUTION * shrinkage, 1.0) <= self.wanted.tolerance,
            steps=point.steps + 1,
        )

    def _contrast(self, eta: Array) -> Array:
        """∂ψ/∂θ."""
        return self.wanted.rows / self.objective.space.stretch(eta)

    def _nu_at(self, eta: Array) -> Array:
        objective = self.objective
        theta = objective.space.constrain(eta)
        contrast = self._contrast(eta)
        known = objective.known
        if self.ratio == "matrices":
            return _ratio_of(self.solved.information_at(objective, theta), contrast)
        if self.ratio == "formula":
            assert isinstance(known, Exact) and known.ratio is not None
            return known.ratio(theta, objective.units, contrast)

        # ν is uᵀJu/uᵀKu along u = K⁻¹a, which K at the estimate leads to in the same way.
        assert isinstance(known, Factored)
        naive = self.solved.information.naive
        contrast /= jnp.sqrt(contrast @ naive @ contrast)
        first = contrast @ naive

        def improved(state: tuple[Array, ...]) -> tuple[Array, ...]:
            direction, _, _, steps = state
            pull, variance = known.along(objective.units, theta, self.solved.retained, direction)
            curvature = direction @ pull
            across = (pull - (pull @ first) * contrast) / curvature
            back = across @ naive
            left = jnp.sqrt(jnp.abs(back @ across))
            return direction - back, variance / curvature, left, steps + 1

        def is_unsure(state: tuple[Array, ...]) -> Array:
            return (state[2] > self.wanted.tolerance) & (state[3] < _MOST_STEPS)

        start: tuple[Array, ...] = first, jnp.ones(()), jnp.array(jnp.inf), jnp.array(0)
        _, nu, left, _ = jax.lax.while_loop(is_unsure, improved, start)
        return jnp.where(left <= self.wanted.tolerance, nu, jnp.nan)


def _ratio_of(information: Information, contrast: Array) -> Array:
    """ν = aᵀVa/aᵀK⁻¹a."""
    direction = contrast @ information.naive
    return direction @ information.variability @ direction / (direction @ contrast)
