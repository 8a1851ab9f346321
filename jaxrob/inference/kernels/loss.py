"""A loss, and the sensitivity K and variability J that it shows on given units."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jaxrob.inference.kernels.units import Function, Units
from jaxrob.numerics.arrays import PyTree
from jaxrob.numerics.matrices import inner, matmul, scaled_inverse


class Information(NamedTuple):
    """K and J, as totals over the sample."""

    sensitivity: Array
    variability: Array

    @property
    def has_positive_sensitivity(self) -> Array:
        """Whether K is positive definite."""
        return jnp.isfinite(jnp.linalg.cholesky(self.sensitivity)[-1, -1])

    @property
    def naive(self) -> Array:
        """K⁻¹."""
        return scaled_inverse(self.sensitivity)

    @property
    def sandwich(self) -> Array:
        """V = K⁻¹JK⁻ᵀ."""
        return matmul(matmul(self.naive, self.variability), self.naive.T)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Loss:
    """A function of θ and one unit. Its gradient is the unit's *score*."""

    function: Function
    components: Function | None = None  # the losses that add up to it, if it is composite
    has_kinks: bool = field(default=False, metadata={"static": True})  # where the score jumps

    def terms(self, units: Units, theta: Array) -> Array:
        """The weighted losses."""
        return units.weights * units.each(self.function, theta)

    def scores(self, units: Units, theta: Array) -> Array:
        """A row for each unit."""
        return units.gradients(self.function, theta)

    def hessian(self, units: Units, theta: Array) -> Array:
        """The observed K, less what any kinks add."""
        hessian = units.expansion(self.terms, theta).hessian
        return (hessian + hessian.T) / 2

    def score_products(self, units: Units, theta: Array) -> Array:
        """The observed J: the outer products of the clusters' scores."""
        return sum_of_squares(*units.by_cluster(self.scores(units, theta)))

    def observed(self, units: Units, theta: Array) -> Information:
        """Both."""
        return Information(self.hessian(units, theta), self.score_products(units, theta))

    def component_products(self, units: Units, theta: Array) -> Array:
        """The observed M: the outer products of the scores of single components."""
        scores = self.estimating_function(by_component=True)

        def of_block(block: Units) -> Array:
            return sum_of_squares(*block.independent_rows(block.each(scores, theta)))

        return units.unclustered().total(of_block)

    def estimating_function(self, by_component: bool) -> Function:
        """A unit's score as a matrix of one row, or with a row for each of its components."""
        has_parts = by_component and self.components is not None
        return Partial(_score_rows, self.components if has_parts else self.function)


def sum_of_squares(rows: Array, counts: Array) -> Array:
    """Σ count·row·rowᵀ."""
    return inner(counts[:, None] * rows, rows)


def _score_rows(losses: Function, theta: Array, unit: PyTree) -> Array:
    return jnp.atleast_2d(jax.jacfwd(losses)(theta, unit))
