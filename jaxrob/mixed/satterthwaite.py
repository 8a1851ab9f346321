"""Satterthwaite's degrees of freedom, df = 2v² / (∇vᵀA∇v), for a contrast of REML variance v.

A is the covariance of σ̂ and the covariances' Cholesky factors: the inverse of the observed
information under REML, as in lmerTest, and of the expected information at the robust estimates
otherwise.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrob.mixed import blocks
from jaxrob.mixed.kernel import Model, Parameters, weighted_response
from jaxrob.numerics.matrices import congruence, inner, matmul


class Uncertainty(NamedTuple):
    """How unsure the variances are, in parameters φ of which the first is log σ."""

    cov_beta: Array  # REML's, at the fit's variances
    slopes: Array  # its derivative in each φ, along the first axis
    cov_phi: Array  # A

    def df(self, contrasts: Any) -> Any:
        """The degrees of freedom of each row of ``contrasts``."""
        xp = contrasts.__array_namespace__()
        variance = xp.sum((contrasts @ self.cov_beta) * contrasts, axis=-1)
        gradient = xp.sum((contrasts @ self.slopes) * contrasts, axis=-1) / variance
        return 2 / xp.sum(gradient * (self.cov_phi @ gradient), axis=0)

    def joint_df(self, contrasts: Any) -> Any:
        """An F test's denominator df, from its independent contrasts (Fai and Cornelius)."""
        xp = contrasts.__array_namespace__()
        df = self.df(xp.linalg.eigh(contrasts @ self.cov_beta @ contrasts.T)[1].T @ contrasts)
        spare = 1 / xp.mean(1 / xp.maximum(df - 2, 1e-9))
        return xp.where(xp.min(df) > 2, spare + 2, xp.min(df))


@jax.jit
def uncertainty(model: Model, y: Array, fitted: Parameters) -> Uncertainty:
    """Differentiate the REML score and the covariance of β, at a fit to the padded ``y``."""
    problem, method, coordinates = model
    layout = problem.layout
    y = weighted_response(coordinates, y)[0] / fitted.sigma
    products = blocks.cross_products(layout, jnp.ones_like(y))
    residual_df = jnp.sum(problem.real) - layout.columns[-1].shape[1]
    lower = [np.tril_indices(term.size) for term in problem.terms]

    def covariances(phi: Array) -> list[Array]:
        """Each Σ, from a change in its Cholesky factor, scaled to an information near 1."""
        result, start = [], 0
        for spectrum, entries in zip(fitted.spectra, lower, strict=True):
            deviations, units = spectrum.deviations[::-1], jnp.exp(spectrum.logs[::-1] / 2)
            change = (
                jnp.zeros_like(spectrum.vectors)
                .at[entries]
                .set(phi[start : start + len(entries[0])])
            )
            change *= jnp.outer(units, units / jnp.where(deviations > 0, deviations, jnp.inf))
            root = matmul(spectrum.vectors[:, ::-1], jnp.diag(deviations) + change)
            result.append(matmul(root, root.T))
            start += len(entries[0])
        return result

    def evaluate(phi: Array) -> tuple[Array, Array, Array]:
        """The two sides of the REML score for each Σ, at σ̂, and the covariance of β."""
        relative, pullback = jax.vjp(covariances, phi)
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
        cov_beta = fitted.sigma**2 * congruence(coordinates.fixed.T, inverse.fixed_columns[-1][0])
        return pullback(expected)[0], pullback(observed)[0], cov_beta

    count = sum(len(entries[0]) for entries in lower)
    values, slopes = jax.lax.map(
        lambda along: jax.jvp(evaluate, (jnp.zeros(count),), (along,)), jnp.eye(count)
    )
    observed, cov_beta = values[1][0], values[2][0]
    # A column of a Cholesky factor that is zero stays so, as in lmerTest.
    pinned = jnp.concatenate(
        [s.logs[::-1][e[1]] == 0 for s, e in zip(fitted.spectra, lower, strict=True)]
    )
    hessian = jnp.block(
        [
            [jnp.full((1, 1), 4.0) * residual_df, 2 * observed[None]],
            [2 * observed[:, None], slopes[0] - slopes[1] + jnp.diag(pinned + 1e-10)],
        ]
    )
    return Uncertainty(
        cov_beta, jnp.concatenate([2 * cov_beta[None], slopes[2]]), 2 * jnp.linalg.inv(hessian)
    )
