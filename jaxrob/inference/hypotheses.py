"""Tests that fix several parameters, after Pace, Salvan and Sartori (2011).

With A = [K⁻¹]_ψψ and B = V_ψψ, the ratio W = 2(S(θ̃_ψ) − S(θ̃)) is a sum of χ²₁ variables weighted
by the eigenvalues of A⁻¹B. Each of the other statistics has a plain χ² reference.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxrob.inference import empirical
from jaxrob.inference.information import Information, component_variability, information
from jaxrob.inference.interest import Interest, stretch
from jaxrob.inference.kernel import Solved
from jaxrob.inference.objective import Objective
from jaxrob.inference.profile import Ending, minimum_at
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


class _Constrained(NamedTuple):
    eta: Array
    theta: Array
    ratio: Array  # NaN if there is no minimum
    slope: Array  # of the loss, in the fixed parameters


@dataclass(frozen=True)
class Null:
    """A fit, and values for the parameters at ``positions``. Its statistics share their parts."""

    objective: Objective
    solved: Solved
    positions: AnyArray
    values: AnyArray

    def value(self, statistic: str, at: str) -> Value:
        """One statistic, with K and J ``at`` the "estimate" or the "null"."""
        fit = self.objective, self.solved, self.positions
        if statistic == "empirical":
            return _plain(empirical.profile_ratio(*fit, self._target, False), self.positions)
        matrices = self.matrices if at == "null" else self.solved.information
        spread, parts = None, None if statistic == "wald" else self.constrained
        if statistic.startswith("empirical"):
            spread = self.spread if at == "null" else self._spread_at(self.solved.theta)
            parts = self.constrained._replace(ratio=self._component_ratio)
        return _value(statistic, self.solved, self.positions, self.values, parts, matrices, spread)

    @functools.cached_property
    def constrained(self) -> _Constrained:
        """The minimum under the null."""
        return _constrain(self.objective, self.solved, self.positions, self._target)

    @functools.cached_property
    def matrices(self) -> Information:
        """K and J there."""
        return information_at(self.objective, self.constrained.theta, self.solved.shares)

    @functools.cached_property
    def spread(self) -> Array:
        """M there."""
        return self._spread_at(self.constrained.theta)

    @functools.cached_property
    def _component_ratio(self) -> Array:
        fit = self.objective, self.solved, self.positions
        return empirical.profile_ratio(*fit, self._target, True)

    @functools.cached_property
    def _target(self) -> Array:
        return _target(self.objective, self.solved.theta, self.positions, self.values)

    def _spread_at(self, theta: Array) -> Array:
        return _component_variability(self.objective, theta, self.solved.shares)


information_at, _component_variability = compiled()(information), compiled()(component_variability)


@compiled()
def _target(objective: Objective, theta: Array, positions: Array, values: Array) -> Array:
    return objective.space.unconstrain(theta.at[positions].set(values))[positions]


@compiled()
def _constrain(
    objective: Objective, solved: Solved, positions: Array, target: Array
) -> _Constrained:
    space, walk = objective.space, minimum_at(objective, solved, Interest(positions), target)
    ratio = 2 * jnp.maximum(walk.value - solved.value, 0.0)
    slope = (objective.gradient(walk.eta) / stretch(space, walk.eta))[positions]
    found = jnp.where(walk.ending == int(Ending.ARRIVED), 1.0, jnp.nan)
    return _Constrained(walk.eta, found * space.constrain(walk.eta), found * ratio, found * slope)


def _plain(statistic: Array, positions: Array) -> Value:
    return Value(statistic, jnp.asarray(float(len(positions))))


@compiled("statistic")
def _value(
    statistic: str,
    solved: Solved,
    positions: Array,
    values: Array,
    null: _Constrained | None,
    matrices: Information,
    spread: Array | None,
) -> Value:
    block, gap = jnp.ix_(positions, positions), solved.theta[positions] - values
    naive, sandwich = matrices.naive[block], matrices.sandwich[block]
    # The ratio's own curvature is A⁻¹, and the empirical one's is Ã⁻¹.
    own = naive if spread is None else matrices._replace(variability=spread).sandwich[block]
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
    usable = solved.converged & is_positive
    return value._replace(statistic=jnp.where(usable, value.statistic, jnp.nan))


def _rescaled(ratio: Array, direction: Array, robust: Array, own: Array) -> Array:
    """The direction is zero when the null is the estimate."""
    below = direction @ own @ direction
    return ratio * (direction @ robust @ direction) / jnp.where(below == 0, 1.0, below)
