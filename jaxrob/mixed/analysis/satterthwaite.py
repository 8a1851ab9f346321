"""Satterthwaite's degrees of freedom, df = 2v² / (∇vᵀA∇v), for a contrast of REML variance v.

A is the covariance of σ̂ and the covariances' parameters: the inverse of the observed
information under REML, as in lmerTest, and of the expected information at the robust estimates
otherwise.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from jaxrob.mixed.kernels import blocks
from jaxrob.mixed.kernels.kernel import Prepared, Solved, weighted_response
from jaxrob.numerics.arrays import TINY, Values, namespace
from jaxrob.numerics.compiling import compiled
from jaxrob.numerics.matrices import inner, quadratic_forms
from jaxrob.results.uncertainty import Reference, Uncertainty

_RIDGE = 1e-10  # for a parameter that the information does not see at all


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Satterthwaite(Uncertainty):
    """How unsure the variances are, in parameters φ of which the first is log σ."""

    cov_beta: Array  # REML's, of the whitened coefficients, at the fit's variances
    slopes: Array  # its derivative in each φ, along the first axis
    cov_phi: Array  # A

    def df(self, contrasts: Values) -> Values:
        gradient = quadratic_forms(contrasts, self.slopes) / quadratic_forms(
            contrasts, self.cov_beta
        )
        return 2 / namespace(contrasts).sum(gradient * (self.cov_phi @ gradient), axis=0)

    def joint(self, contrasts: Values, axes: Values) -> Reference:
        """Fai and Cornelius's F, which has the mean of a sum of independent squared t."""
        xp = namespace(contrasts)
        _, vectors = xp.linalg.eigh(contrasts @ self.cov_beta @ contrasts.T)
        df = self.df(vectors.T @ contrasts)
        matched = 2 + 1 / xp.mean(1 / xp.maximum(df - 2, TINY))
        # On two degrees of freedom or fewer, a squared t has no mean.
        return Reference(1.0, xp.where(xp.min(df) > 2, matched, xp.min(df)))


@compiled()
def satterthwaite(prepared: Prepared, y: Array, solved: Solved) -> Satterthwaite:
    """Differentiate the REML score and the covariance of β, at a fit to the padded ``y``."""
    problem = prepared.problem
    method = prepared.method
    coordinates = prepared.coordinates
    layout = problem.layout
    y = weighted_response(coordinates, y)[0] / solved.sigma
    products = blocks.cross_products(layout, jnp.ones_like(y))
    residual_df = jnp.sum(problem.real) - layout.columns[-1].shape[1]

    def nearby(phi: Array) -> tuple[list[Array], Array]:
        parts = zip(problem.terms, solved.unknowns, problem.split(phi), strict=True)
        covariances, pinned = zip(
            *(term.structure.nearby(own, change) for term, own, change in parts), strict=True
        )
        return list(covariances), jnp.concatenate(pinned)

    def evaluate(phi: Array) -> tuple[Array, Array, Array]:
        """The two sides of the REML score for each Σ, at σ̂, and the covariance of β."""
        relative, pullback, _ = jax.vjp(nearby, phi, has_aux=True)
        system = blocks.factorise(layout, products, problem.by_factor(relative))
        inverse = blocks.selected_inverse(layout, system)
        expected = [t.of(inverse.load_variances)[..., t.span].sum(axis=0) for t in problem.terms]
        if method.is_classical:
            loads = blocks.solve(layout, system, layout.gather(y[:, None]))
            own_loads = [term.of(loads)[..., 0] for term in problem.terms]
            observed = [inner(own, own) for own in own_loads]
        else:
            # Minus the derivative of what is expected, with the sides swapped, is the expected
            # information.
            observed = expected
            expected = jax.lax.stop_gradient(expected)
        cov_beta = solved.sigma**2 * inverse.fixed_columns[-1][0]
        return pullback(expected)[0], pullback(observed)[0], cov_beta

    count = sum(term.structure.count for term in problem.terms)
    origin = jnp.zeros(count)
    values, slopes = jax.lax.map(
        lambda along: jax.jvp(evaluate, (origin,), (along,)), jnp.eye(count)
    )
    _, observed, cov_beta = (copies[0] for copies in values)
    expected_slopes, observed_slopes, cov_slopes = slopes

    # The Hessian of REML's deviance. A parameter that a boundary pins is kept apart from the rest.
    _, pinned = nearby(origin)
    of_covariances = expected_slopes - observed_slopes + jnp.diag(pinned + _RIDGE)
    of_sigma = jnp.full((1, 1), 4.0) * residual_df
    hessian = jnp.block([[of_sigma, 2 * observed[None]], [2 * observed[:, None], of_covariances]])
    all_slopes = jnp.concatenate([2 * cov_beta[None], cov_slopes])
    return Satterthwaite(cov_beta, all_slopes, 2 * jnp.linalg.inv(hessian))
