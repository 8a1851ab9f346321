"""Tests that fix several parameters, after Pace, Salvan and Sartori (2011).

With A = [K⁻¹]_ψψ and B = V_ψψ, the ratio W = 2(S(θ̃_ψ) − S(θ̃)) is a sum of χ²₁ variables weighted
by the eigenvalues of A⁻¹B. Each of the other statistics has a plain χ² reference.

Where a statistic falls again on the way from the estimate to the null, its peak stands in. A test
then rejects exactly the values outside its interval or region.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from numpy.typing import NDArray

from jaxrob.inference.hypotheses import empirical
from jaxrob.inference.kernels.kernel import Solved
from jaxrob.inference.kernels.loss import Information
from jaxrob.inference.kernels.objective import Objective
from jaxrob.inference.kernels.sum_of_losses import SumOfLosses
from jaxrob.inference.profiles.interest import Interest
from jaxrob.inference.profiles.measures import Along, Measure, Profile
from jaxrob.inference.profiles.profile import strongest_minimum
from jaxrob.inference.profiles.walk import Ending
from jaxrob.numerics.compiling import compiled
from jaxrob.numerics.matrices import scaled_inverse
from jaxrob.parameters import Space

# Where each takes expected K and J, as in the published tables.
STATISTICS = {
    "invariant": "null",
    "score": "null",
    "wald": "estimate",
    "ratio": "null",
    "first_moment": "estimate",
    "satterthwaite": "estimate",
    "chandler_bate": "estimate",
    "empirical": "estimate",
    "empirical_first_moment": "null",
    "empirical_invariant": "null",
}


class Value(NamedTuple):
    """A statistic, NaN where a fit failed, and what its reference distribution needs."""

    statistic: Array
    df: Array
    weights: Array | None = None  # of the χ²₁ variables that the ratio is a sum of


class Constrained(NamedTuple):
    """The minimum under the null, or at a statistic's peak on the way there."""

    eta: Array
    theta: Array
    ratio: Array  # NaN if there is no minimum
    slope: Array  # of the loss
    last_value: Array  # the loss under the null itself


class _Constraints(NamedTuple):
    """What a null fixes."""

    interest: Interest
    values: Array  # of the interest in θ
    target: Array  # and in η


@dataclass(frozen=True)
class Null:
    """A fit, and values for an interest. Its statistics share their parts."""

    objective: Objective
    solved: Solved
    fixed: Interest  # as the user sees it, with no rows
    values: NDArray | Array
    _parts: dict[Any, Any] = field(default_factory=dict)

    def value(self, statistic: str, at: str) -> Value:
        """One statistic, with K and J ``at`` the "estimate" or the "null"."""
        if statistic == "empirical":
            return _plain(self._empirical_ratio(by_component=False), self.values)
        information = self.information(statistic, at) if at == "null" else self.solved.information
        null = None if statistic == "wald" else self.constrained(statistic, at)
        components = None
        if null is not None and statistic.startswith("empirical"):
            components = self.component_variability(statistic, at)
            null = null._replace(ratio=self._empirical_ratio(by_component=True))
        where = self.constrained(statistic, at).theta if at == "null" else self.solved.theta
        parts = null, where, information, components
        return _value(statistic, self.solved, self._constraints, *parts)

    @property
    def interest(self) -> Interest:
        """The parameters that it fixes."""
        return self._constraints.interest

    def constrained(self, statistic: str, at: str) -> Constrained:
        """The minimum at which a statistic is taken."""
        along = self._along(statistic, at)
        arguments = self.objective, self.solved, self.interest, self._constraints.target, along
        return self._once(along, _constrain, *arguments)

    def information(self, statistic: str, at: str) -> Information:
        """K and J there."""
        theta = self.constrained(statistic, at).theta
        key = "K", self._along(statistic, at)
        return self._once(key, information_at, self.solved, self.objective, theta)

    def component_variability(self, statistic: str, at: str) -> Array:
        """M there, or at the estimate."""
        theta = self.constrained(statistic, at).theta if at == "null" else self.solved.theta
        key = "M", self._along(statistic, at)
        return self._once(key, _component_variability, self.objective, theta, self.solved.retained)

    def _along(self, statistic: str, at: str) -> Along:
        """With one parameter, every rescaling of the ratio is the square of the adjusted root."""
        measure = Measure.RATIO
        if statistic == "score":
            measure = Measure.SCORE
        elif statistic.endswith("invariant") or len(self.values) == 1:
            measure = Measure.ADJUSTED
        return Along.of(measure, at == "estimate")

    def _empirical_ratio(self, by_component: bool) -> Array:
        arguments = self.objective, self.solved, self.interest, self._constraints.target
        return self._once(("R", by_component), empirical.profile_ratio, *arguments, by_component)

    def _once(self, key: Any, function: Callable[..., Any], *arguments: Any) -> Any:
        if key not in self._parts:
            self._parts[key] = function(*arguments)
        return self._parts[key]

    @functools.cached_property
    def _constraints(self) -> _Constraints:
        return _constraints(self.objective.space, self.solved.theta, self.fixed, self.values)


information_at = compiled()(Solved.information_at)
_component_variability = compiled()(SumOfLosses.component_variability)


@compiled()
def _constraints(space: Space, theta: Array, fixed: Interest, values: Array) -> _Constraints:
    if fixed.function is not None:
        return _Constraints(fixed, values, values)
    positions = fixed.positions
    target = space.unconstrain(theta.at[positions].set(values))[positions]
    if space.basis is None:
        return _Constraints(fixed, values, target)
    # The same null in orthonormal contrasts, which rounding cannot confuse.
    axes, triangle = jnp.linalg.qr(jax.lax.stop_gradient(space.basis)[positions].T)
    values, target = jnp.linalg.solve(triangle.T, jnp.stack([values, target], axis=1)).T
    return _Constraints(Interest(positions, rows=axes.T), values, target)


@compiled()
def is_testable(solved: Solved, interest: Interest) -> Array:
    """Whether the clusters show the variance of each parameter, and outnumber them."""
    if solved.leverage is None:
        return jnp.array(True)
    contrasts = interest.contrasts(solved.theta)
    return solved.leverage.shows(contrasts).all() & (solved.leverage.clusters > len(contrasts))


@compiled()
def _constrain(
    objective: Objective, solved: Solved, interest: Interest, target: Array, along: Along
) -> Constrained:
    space = objective.space
    eta, value, walk = strongest_minimum(Profile(objective, solved, interest, along), target)
    ratio = 2 * jnp.maximum(value - solved.value, 0.0)
    slope = objective.gradient(eta) / space.stretch(eta)
    last_value = jnp.where(walk.is_past_peak, walk.last.value, value)
    one_or_nan = jnp.where(walk.ended(Ending.ARRIVED), 1.0, jnp.nan)
    parts = space.constrain(eta), ratio, slope, last_value
    return Constrained(eta, *(one_or_nan * part for part in parts))


def _plain(statistic: Array, values: NDArray | Array) -> Value:
    return Value(statistic, jnp.asarray(float(len(values))))


@compiled("statistic")
def _value(
    statistic: str,
    solved: Solved,
    constraints: _Constraints,
    null: Constrained | None,
    where: Array,
    information: Information,
    components: Array | None,
) -> Value:
    """The ``information`` is that at ``where``.

    ``components`` is M, for the statistics whose ratio is the components' empirical one.
    """
    interest = constraints.interest
    contrasts = interest.contrasts(where)

    def block(matrix: Array) -> Array:
        return contrasts @ matrix @ contrasts.T

    values = constraints.values if null is None else interest.values(null.theta)
    gap = interest.values(solved.theta) - values
    naive = block(information.naive)
    sandwich = block(information.sandwich)
    if null is None:
        value = _plain(gap @ scaled_inverse(sandwich) @ gap, gap)
    else:
        # The ratio's own curvature is A⁻¹, and the empirical one's is Ã⁻¹.
        own = naive
        if components is not None:
            own = block(information._replace(variability=components).sandwich)
        name = statistic.removeprefix("empirical_")
        step = contrasts @ information.naive @ null.slope
        value = _of_ratio(name, null.ratio, gap, step, scaled_inverse(own), sandwich)
    # An observed Hessian turns indefinite away from the estimate, and then never rejects.
    is_usable = solved.converged & information.has_positive_sensitivity
    is_usable &= is_testable(solved, interest)
    return value._replace(statistic=jnp.where(is_usable, value.statistic, jnp.nan))


def _of_ratio(
    statistic: str, ratio: Array, gap: Array, step: Array, curvature: Array, sandwich: Array
) -> Value:
    """``gap`` leads from the null to the estimate, and ``step`` is Newton's estimate of it."""
    count = jnp.asarray(float(len(gap)))
    robust = scaled_inverse(sandwich)
    # The sum of the χ²₁ variables' weights, and of their squares.
    weighting = curvature @ sandwich
    total = jnp.trace(weighting)
    squares = jnp.trace(weighting @ weighting)
    match statistic:
        case "score":
            return Value(step @ robust @ step, count)
        case "first_moment":
            return Value(ratio * count / total, count)
        case "satterthwaite":
            return Value(ratio * total / squares, total**2 / squares)
        case "chandler_bate":
            return Value(_rescaled(ratio, gap, robust, curvature), count)
        case "invariant":
            return Value(_rescaled(ratio, step, robust, curvature), count)
    root = jnp.linalg.cholesky(curvature)
    weights = jnp.linalg.eigvalsh(root.T @ sandwich @ root)
    return Value(ratio, count, jnp.maximum(weights, 0.0))


def _rescaled(ratio: Array, direction: Array, robust: Array, own: Array) -> Array:
    """The direction is zero when the null is the estimate."""
    below = direction @ own @ direction
    return ratio * (direction @ robust @ direction) / jnp.where(below == 0, 1.0, below)
