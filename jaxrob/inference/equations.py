"""Solves estimating equations U(θ) = 0, by Gauss and Newton's method on UᵀJ⁻¹U."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrob.inference.information import of_equations
from jaxrob.inference.objective import Objective
from jaxrob.numerics.matrices import scaled_inverse
from jaxrob.numerics.newton import Minimum, Outcome, Quadratic, minimise

# Each round takes J where the last ended. Far from the solution J is nearly singular, so the first
# rounds add to its diagonal; and Levenberg's damping keeps a bounded parameter, whose steps are
# short, from holding back the others.
_RIDGES_AND_DAMPINGS = np.array([[1, 1 / 8], [1, 1 / 8], [1, 0], [1e-10, 0]])


def solve_equations(objective: Objective, start: Array) -> Minimum:
    """The solution; or with more equations than parameters, their most likely point."""
    space = objective.space

    def totals(eta: Array) -> Array:
        values, counts = objective.estimating_values(space.constrain(eta))
        return counts @ values

    def descend(found: Minimum, settings: Any) -> tuple[Minimum, None]:
        products = of_equations(objective, space.constrain(found.point)).variability
        metric = scaled_inverse(products + jnp.diag(settings[0] * jnp.diag(products) + 1e-200))

        def expansion(eta: Array) -> Quadratic:
            slopes, total = jax.jacfwd(lambda at: (totals(at),) * 2, has_aux=True)(eta)
            value = total @ metric @ total / 2
            hessian = slopes.T @ metric @ slopes + jnp.diag(space.bounded * value * settings[1])
            return Quadratic(value, 1 + value, slopes.T @ metric @ total, hessian)

        def terms(eta: Array) -> Array:
            return totals(eta) @ metric @ totals(eta) / 2

        return minimise(terms, found.point, bounded=space.bounded, expansion=expansion), None

    first = Minimum(start, jnp.zeros(()), jnp.array(0))
    found = jax.lax.scan(descend, first, _RIDGES_AND_DAMPINGS)[0]
    if len(jax.eval_shape(totals, start)) > len(start):
        return minimise(objective.terms, found.point, bounded=space.bounded)
    return found._replace(outcome=jnp.where(found.value < 1e-8, found.outcome, int(Outcome.STUCK)))
