"""The objective of estimating equations U(θ) = Σ g(θ, unit) = 0, which have no loss."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrob.inference.kernels.loss import Information, sum_of_squares
from jaxrob.inference.kernels.objective import Objective
from jaxrob.inference.kernels.units import Function, Units
from jaxrob.numerics.arrays import TINY, AnyArray
from jaxrob.numerics.barrier import most_log_sum
from jaxrob.numerics.derivatives import jacobian_and_value
from jaxrob.numerics.matrices import scaled_inverse
from jaxrob.numerics.newton import Minimum, Quadratic, minimise
from jaxrob.numerics.select import code_of
from jaxrob.status import Status

_SOLVED = 1e-8  # UᵀJ⁻¹U/2 is in squared standard errors, so at a solution it is far below this


class _Round(NamedTuple):
    """One descent of UᵀJ⁻¹U, with J taken where the last one ended."""

    ridge: AnyArray  # added to J's diagonal, as J is nearly singular far from the solution
    damping: AnyArray  # keeps a bounded parameter, whose steps are short, from holding back others


_ROUNDS = [
    _Round(ridge=1.0, damping=1 / 8),
    _Round(ridge=1.0, damping=1 / 8),
    _Round(ridge=1.0, damping=0.0),
    _Round(ridge=1e-10, damping=0.0),
]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Equations(Objective):
    """Its sum has the one term 1 − log R, where R is the equations' empirical likelihood ratio."""

    equations: Function  # returns g: a column for each equation, and a row for each component

    baseline: ClassVar[float] = 1.0
    noun: ClassVar[str] = "estimating function"
    root_name: ClassVar[str] = "empirical likelihood root"

    @classmethod
    def of(cls, objective: Objective, by_component: bool = False) -> Equations:
        """Those that an objective's minimum solves, for its clusters or for single components."""
        units = objective.units.unclustered() if by_component else objective.units
        function = objective.estimating_function(by_component)
        return cls(objective.space, units, objective.sampler, function)

    @property
    def function(self) -> Function:
        return self.equations

    @property
    def information_kind(self) -> str:
        return "empirical"

    @property
    def has_empirical_variability(self) -> bool:
        return True

    def values(self, theta: Array) -> tuple[Array, Array]:
        """g, with a row for each cluster or component; and how often each counts."""
        return self.units.independent_rows(self.units.each(self.equations, theta))

    def totals(self, theta: Array) -> Array:
        """U."""
        values, counts = self.values(theta)
        return counts @ values

    def slopes_and_products(self, theta: Array) -> Information:
        """The equations' own K and J: the derivative of U, and the outer products of g."""
        return Information(jax.jacfwd(self.totals)(theta), sum_of_squares(*self.values(theta)))

    def best_combinations(self, theta: Array) -> tuple[Array, Array]:
        """J⁻¹K, which makes one equation for each parameter; and KᵀJ⁻¹K, both their K and J."""
        slopes, products = self.slopes_and_products(theta)
        combinations = scaled_inverse(products) @ slopes
        return combinations, slopes.T @ combinations

    def losses(self, theta: Array) -> Array:
        values, counts = self.values(theta)
        return self.baseline + most_log_sum(values.T, counts)[None]

    def is_possible(self, value: Array) -> Array:
        """An empirical likelihood is zero outside the convex hull."""
        return jnp.isfinite(value)

    def information_and_leverage(self, theta: Array, retained: Array) -> tuple[Information, None]:
        _, godambe = self.best_combinations(theta)
        return Information(godambe, godambe), None

    def estimating_function(self, by_component: bool) -> Function:
        return self.equations

    def scores_of(self, units: Units, theta: Array) -> Array:
        combinations, _ = self.best_combinations(theta)
        return units.each(self.equations, theta)[:, 0] @ combinations

    def descend(self, start: Array) -> Minimum:
        """The solution; or with more equations than parameters, their most likely point."""
        first = Minimum(start, jnp.zeros(()), code_of(Status.CONVERGED))
        rounds = _Round(*np.array(_ROUNDS).T)
        found, _ = jax.lax.scan(
            lambda last, one: (self._solve(last.point, one), None), first, rounds
        )
        if len(jax.eval_shape(self.totals, start)) > len(start):
            return minimise(self.terms, found.point, bounded=self.space.bounded)
        status = jnp.where(found.value < _SOLVED, found.status, int(Status.NO_SOLUTION))
        return found._replace(status=status)

    def _solve(self, start: Array, settings: _Round) -> Minimum:
        """By Gauss and Newton's method, with Levenberg's damping."""
        space = self.space
        products = sum_of_squares(*self.values(space.constrain(start)))
        metric = scaled_inverse(products + jnp.diag(settings.ridge * jnp.diag(products) + TINY**2))

        def totals(eta: Array) -> Array:
            return self.totals(space.constrain(eta))

        def half_square(eta: Array) -> Array:
            return totals(eta) @ metric @ totals(eta) / 2

        def expansion(eta: Array) -> Quadratic:
            slopes, total = jacobian_and_value(totals, eta)
            value = total @ metric @ total / 2
            damping = jnp.diag(space.bounded * value * settings.damping)
            gradient = slopes.T @ metric @ total
            return Quadratic(value, 1 + value, gradient, slopes.T @ metric @ slopes + damping)

        return minimise(half_square, start, bounded=space.bounded, expansion=expansion)
