"""The scale equations for σ and each covariance.

A term's equation is written in the basis of `Spectrum.basis`, where it stays finite and well scaled
from a variance of zero to a huge one.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrob.mixed.kernels.blocks import Effects
from jaxrob.mixed.kernels.problem import Problem, Term
from jaxrob.mixed.kernels.spectrum import Spectrum
from jaxrob.numerics.arrays import TINY
from jaxrob.numerics.matrices import congruence, diagonal, inverse, matmul

_LEAST_VARIANCE = 1e-14  # for a row that the fixed effects fit exactly, which then has no say


class ExpectedVariances(NamedTuple):
    """The variances that a method expects of residuals and loads, over σ²."""

    rows: Array  # τ²
    levels: list[Array]  # Tₖ for each term, in its basis


class Balance(NamedTuple):
    """A scale equation, which holds when its two sides are equal."""

    observed: Array
    expected: Array


def level_variances(term: Term, spectrum: Spectrum, load_variances: Effects) -> Array:
    """Mₖ in the term's basis: the variance of each classical load."""
    return congruence(spectrum.basis, load_variances[term.factor][:, term.span, term.span])


def row_balance(problem: Problem, x: Array, variances: Array) -> Balance:
    """F_σ for residuals ``x`` over σ, averaged over their right sides."""
    bounds = problem.bounds
    variances = jnp.maximum(variances, _LEAST_VARIANCE)[:, None]
    weight = bounds.scale_psi.weight(x * jax.lax.rsqrt(variances)) ** 2
    # XLA sums a large array much faster as a product with a vector.
    counts = problem.weighted(problem.free / x.shape[1])
    expected = bounds.kappas[1] * (counts * variances[:, 0]) @ weight
    return Balance(jnp.sum(counts @ (weight * x**2)), jnp.sum(expected))


def level_balance(term: Term, spectrum: Spectrum, loads: Array, variances: Array) -> Balance:
    """F_θ for ``loads`` over σ, averaged over their right sides."""
    loads = matmul(spectrum.basis.T, loads)
    # A load has no part in a direction that the data cannot see, so any variance will do there.
    unseen = congruence(spectrum.inverse_basis, term.unseen)
    unseen /= jnp.maximum(jnp.sum(diagonal(unseen), axis=-1), TINY)[:, None, None]
    products = loads * matmul(inverse(variances + unseen), loads)
    squared = sum((products[:, j] for j in range(1, term.size)), products[:, 0])
    ranks = term.ranks[:, None]
    above, below = term.bounds.scale_weights(
        squared, term.bounds.kappas[ranks], jnp.maximum(ranks, 1)
    )
    above *= ranks > 0
    below *= ranks > 0
    observed = jnp.einsum("kir,kjr->ij", above[:, None] * loads, loads) / loads.shape[-1]
    return Balance(observed, jnp.sum(jnp.mean(below, axis=1)[:, None, None] * variances, axis=0))
