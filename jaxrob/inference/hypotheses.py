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

from jaxrob.inference import empirical
from jaxrob.inference.information import Information, component_variability, information
from jaxrob.inference.interest import Interest, stretch
from jaxrob.inference.kernel import Solved
from jaxrob.inference.objective import Objective
from jaxrob.inference.parameters import Space
from jaxrob.inference.profile import Along, Ending, strongest_minimum
from jaxrob.numerics.arrays import AnyArray
from jaxrob.numerics.compiling import compiled
from jaxrob.numerics.matrices import scaled_inverse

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
    slope: Array  # of the loss, in the fixed parameters
    last_value: Array  # the loss under the null itself


class _Constraints(NamedTuple):
    """What a null fixes."""

    interest: Interest
    values: Array  # of the interest in θ
    target: Array  # and in η


@dataclass(frozen=True)
class Null:
    """A fit, and values for the parameters at ``positions``. Its statistics share their parts."""

    objective: Objective
    solved: Solved
    positions: AnyArray
    values: AnyArray
    _parts: dict[Any, Any] = field(default_factory=dict)

    def value(self, statistic: str, at: str) -> Value:
        """One statistic, with K and J ``at`` the "estimate" or the "null"."""
        if statistic == "empirical":
            return _plain(self._empirical_ratio(by_component=False), self.positions)
        matrices = self.matrices(statistic, at) if at == "null" else self.solved.information
        null = None if statistic == "wald" else self.constrained(statistic, at)
        spread = None
        if null is not None and statistic.startswith("empirical"):
            spread = self.spread(statistic, at)
            null = null._replace(ratio=self._empirical_ratio(by_component=True))
        return _value(statistic, self.solved, self._constraints, null, matrices, spread)

    @property
    def interest(self) -> Interest:
        """The parameters that it fixes."""
        return self._constraints.interest

    def constrained(self, statistic: str, at: str) -> Constrained:
        """The minimum at which a statistic is taken."""
        along = self._along(statistic, at)
        arguments = self.objective, self.solved, self.interest, self._constraints.target, along
        return self._once(along, _constrain, *arguments)

    def matrices(self, statistic: str, at: str) -> Information:
        """K and J there."""
        theta, key = self.constrained(statistic, at).theta, ("K", self._along(statistic, at))
        return self._once(key, information_at, self.objective, theta, self.solved.shares)

    def spread(self, statistic: str, at: str) -> Array:
        """M there, or at the estimate."""
        theta = self.constrained(statistic, at).theta if at == "null" else self.solved.theta
        key = "M", self._along(statistic, at)
        return self._once(key, _component_variability, self.objective, theta, self.solved.shares)

    def _along(self, statistic: str, at: str) -> Along:
        """With one parameter, every rescaling of the ratio is the square of the adjusted root."""
        is_root = statistic.endswith("invariant") or len(self.positions) == 1
        measure = "score" if statistic == "score" else "root" if is_root else "ratio"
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
        return _constraints(self.objective.space, self.solved.theta, self.positions, self.values)


information_at, _component_variability = compiled()(information), compiled()(component_variability)


@compiled()
def _constraints(space: Space, theta: Array, positions: Array, values: Array) -> _Constraints:
    target = space.unconstrain(space.reported(theta).at[positions].set(values))[positions]
    if space.basis is None:
        return _Constraints(Interest(positions), values, target)
    # The same null in orthonormal contrasts, which rounding cannot confuse.
    axes, triangle = jnp.linalg.qr(jax.lax.stop_gradient(space.basis)[positions].T)
    values, target = jnp.linalg.solve(triangle.T, jnp.stack([values, target], axis=1)).T
    return _Constraints(Interest(positions, rows=axes.T), values, target)


@compiled()
def is_testable(solved: Solved, interest: Interest) -> Array:
    """Whether the clusters show the variance of each parameter, and outnumber them."""
    if solved.leverage is None:
        return jnp.array(True)
    contrasts = interest.picked(jnp.eye(len(solved.theta)))
    return solved.leverage.shows(contrasts).all() & (solved.leverage.count > len(contrasts))


@compiled()
def _constrain(
    objective: Objective, solved: Solved, interest: Interest, target: Array, along: Along
) -> Constrained:
    space = objective.space
    eta, value, walk = strongest_minimum(objective, solved, interest, target, along)
    ratio = 2 * jnp.maximum(value - solved.value, 0.0)
    slope = interest.picked(objective.gradient(eta) / stretch(space, eta))
    found = jnp.where(walk.ending == int(Ending.ARRIVED), 1.0, jnp.nan)
    theta, last_value = space.constrain(eta), jnp.where(walk.is_past_peak, walk.last.value, value)
    return Constrained(eta, found * theta, found * ratio, found * slope, found * last_value)


def _plain(statistic: Array, positions: Array) -> Value:
    return Value(statistic, jnp.asarray(float(len(positions))))


@compiled("statistic")
def _value(
    statistic: str,
    solved: Solved,
    constraints: _Constraints,
    null: Constrained | None,
    matrices: Information,
    spread: Array | None,
) -> Value:
    interest, positions = constraints.interest, constraints.interest.positions

    def block(matrix: Array) -> Array:
        return interest.picked(interest.picked(matrix).T).T

    values = constraints.values if null is None else interest.picked(null.theta)
    gap = interest.picked(solved.theta) - values
    naive, sandwich = block(matrices.naive), block(matrices.sandwich)
    # The ratio's own curvature is A⁻¹, and the empirical one's is Ã⁻¹.
    own = naive if spread is None else block(matrices._replace(variability=spread).sandwich)
    robust, curvature, count = scaled_inverse(sandwich), scaled_inverse(own), len(positions)
    weights, value = curvature @ sandwich, _plain(gap @ robust @ gap, positions)
    if null is not None:
        step, total, squares = naive @ null.slope, jnp.trace(weights), jnp.trace(weights @ weights)
        statistics = {
            "score": step @ robust @ step,
            "ratio": null.ratio,
            "first_moment": null.ratio * count / total,
            "satterthwaite": null.ratio * total / squares,
            "chandler_bate": _rescaled(null.ratio, gap, robust, curvature),
            "invariant": _rescaled(null.ratio, step, robust, curvature),
        }
        value = value._replace(statistic=statistics[statistic.removeprefix("empirical_")])
        if statistic == "satterthwaite":
            value = value._replace(df=total**2 / squares)
        if statistic == "ratio":
            root = jnp.linalg.cholesky(curvature)
            eigenvalues = jnp.linalg.eigvalsh(root.T @ sandwich @ root)
            value = value._replace(weights=jnp.maximum(eigenvalues, 0.0))
    # An observed Hessian turns indefinite away from the estimate, and then never rejects.
    is_positive = jnp.isfinite(jnp.linalg.cholesky(matrices.sensitivity)[-1, -1])
    usable = solved.converged & is_positive & is_testable(solved, interest)
    return value._replace(statistic=jnp.where(usable, value.statistic, jnp.nan))


def _rescaled(ratio: Array, direction: Array, robust: Array, own: Array) -> Array:
    """The direction is zero when the null is the estimate."""
    below = direction @ own @ direction
    return ratio * (direction @ robust @ direction) / jnp.where(below == 0, 1.0, below)
