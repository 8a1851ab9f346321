"""Satterthwaite's degrees of freedom, df = 2v² / (∇vᵀA∇v), for a contrast of REML variance v.

A is the covariance of σ̂ and the covariances' parameters: the inverse of the observed
information under REML, as in lmerTest, and of the expected information at the robust estimates
otherwise.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrob.mixed import blocks
from jaxrob.mixed.kernel import Model, Parameters, weighted_response
from jaxrob.numerics.arrays import AnyArray
from jaxrob.numerics.compiling import compiled
from jaxrob.numerics.matrices import inner, quadratic_forms


class Uncertainty(NamedTuple):
    """How unsure the variances are, in parameters φ of which the first is log σ."""

    cov_beta: AnyArray  # REML's, of the whitened coefficients, at the fit's variances
    slopes: AnyArray  # its derivative in each φ, along the first axis
    cov_phi: AnyArray  # A

    def df(self, contrasts: Any) -> Any:
        """The degrees of freedom of each row of ``contrasts``."""
        xp = contrasts.__array_namespace__()
        variance = quadratic_forms(contrasts, self.cov_beta)
        gradient = quadratic_forms(contrasts, self.slopes) / variance
        return 2 / xp.sum(gradient * (self.cov_phi @ gradient), axis=0)

    def joint(self, contrasts: Any, axes: Any) -> tuple[float, Any]:
        """The factor on a Wald F, and its denominator's df (Fai and Cornelius)."""
        xp = contrasts.__array_namespace__()
        df = self.df(xp.linalg.eigh(contrasts @ self.cov_beta @ contrasts.T)[1].T @ contrasts)
        spare = 1 / xp.mean(1 / xp.maximum(df - 2, 1e-9))
        return 1.0, xp.where(xp.min(df) > 2, spare + 2, xp.min(df))


@compiled()
def uncertainty(model: Model, y: Array, fitted: Parameters) -> Uncertainty:
    """Differentiate the REML score and the covariance of β, at a fit to the padded ``y``."""
    problem, method, coordinates, _ = model
    layout = problem.layout
    y = weighted_response(coordinates, y)[0] / fitted.sigma
    products = blocks.cross_products(layout, jnp.ones_like(y))
    residual_df = jnp.sum(problem.real) - layout.columns[-1].shape[1]

    def nearby(phi: Array) -> tuple[list[Array], Array]:
        parts = zip(problem.terms, fitted.unknowns, problem.split(phi), strict=True)
        covariances, pinned = zip(
            *(term.structure.nearby(own, change) for term, own, change in parts), strict=True
        )
        return list(covariances), jnp.concatenate(pinned)

    def evaluate(phi: Array) -> tuple[Array, Array, Array]:
        """The two sides of the REML score for each Σ, at σ̂, and the covariance of β."""
        relative, pullback, _ = jax.vjp(nearby, phi, has_aux=True)
        factors = blocks.factorise(layout, products, problem.by_factor(relative))
        inverse = blocks.selected_inverse(layout, factors)
        expected = [t.of(inverse.information)[..., t.span].sum(axis=0) for t in problem.terms]
        if method.is_classical:
            loads = blocks.solve(layout, factors, layout.gather(y[:, None]))
            observed = [inner(*[t.of(loads)[..., 0]] * 2) for t in problem.terms]
        else:
            # Minus the derivative of what is expected, with the sides swapped, is the expected
            # information.
            expected, observed = jax.lax.stop_gradient(expected), expected
        cov_beta = fitted.sigma**2 * inverse.fixed_columns[-1][0]
        return pullback(expected)[0], pullback(observed)[0], cov_beta

    count = sum(term.structure.count for term in problem.terms)
    values, slopes = jax.lax.map(
        lambda along: jax.jvp(evaluate, (jnp.zeros(count),), (along,)), jnp.eye(count)
    )
    observed, cov_beta = values[1][0], values[2][0]
    pinned = nearby(jnp.zeros(count))[1]
    hessian = jnp.block(
        [
            [jnp.full((1, 1), 4.0) * residual_df, 2 * observed[None]],
            [2 * observed[:, None], slopes[0] - slopes[1] + jnp.diag(pinned + 1e-10)],
        ]
    )
    return Uncertainty(
        cov_beta, jnp.concatenate([2 * cov_beta[None], slopes[2]]), 2 * jnp.linalg.inv(hessian)
    )
