"""The scale equations for σ and each covariance, and the scoring step that they give.

A term's equation is written in the basis of `Spectrum.basis`, where it stays finite and well scaled
from a variance of zero to a huge one.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrob.mixed.blocks import Effects
from jaxrob.mixed.bounds import Bounds
from jaxrob.mixed.problem import Problem, Spectrum, Term
from jaxrob.numerics.matrices import congruence, diagonal, inverse, matmul, outer


class Reference(NamedTuple):
    """The variances that a method expects of residuals and loads, over σ²."""

    rows: Array  # τ²
    levels: list[Array]  # Tₖ for each term, in its basis


class Balance(NamedTuple):
    """A scale equation, which holds when its two sides are equal."""

    observed: Array
    expected: Array


def level_information(term: Term, spectrum: Spectrum, information: Effects) -> Array:
    """Mₖ in the term's basis: the variance of each classical load."""
    return congruence(spectrum.basis, information[term.factor][:, term.span, term.span])


def row_balance(problem: Problem, x: Array, variances: Array) -> Balance:
    """F_σ for residuals ``x`` over σ, averaged over their right sides."""
    bounds = problem.bounds
    variances = jnp.maximum(variances, 1e-14)[:, None]
    weight = bounds.scale_psi.weight(x * jax.lax.rsqrt(variances)) ** 2
    # XLA sums a large array much faster as a product with a vector.
    share = problem.free / x.shape[1]
    expected = bounds.kappas[1] * (share * variances[:, 0]) @ weight
    return Balance(jnp.sum(share @ (weight * x**2)), jnp.sum(expected))


def level_balance(term: Term, spectrum: Spectrum, loads: Array, variances: Array) -> Balance:
    """F_θ for ``loads`` over σ, averaged over their right sides."""
    loads = matmul(spectrum.basis.T, loads)
    # A load has no part in a direction that the data cannot see, so any variance will do there.
    unseen = congruence(spectrum.vectors * jnp.exp(-spectrum.logs / 2), term.unseen)
    unseen /= jnp.maximum(jnp.sum(diagonal(unseen), axis=-1), 1e-100)[:, None, None]
    products = loads * matmul(inverse(variances + unseen), loads)
    squared = sum((products[:, j] for j in range(1, term.size)), products[:, 0])
    ranks = term.ranks[:, None]
    above, below = term.bounds.scale_weights(
        squared, term.bounds.kappas[ranks], jnp.maximum(ranks, 1)
    )
    above, below = (ranks > 0) * above, (ranks > 0) * below
    observed = jnp.einsum("kir,kjr->ij", above[:, None] * loads, loads) / loads.shape[-1]
    return Balance(observed, jnp.sum(jnp.mean(below, axis=1)[:, None, None] * variances, axis=0))


def lengthen(bounds: Bounds, log_ratio: Array) -> Array:
    """The step in a log variance: Newton's near the root, and log(A/B) far from it."""
    return log_ratio + (bounds.gain - 1) * jnp.clip(log_ratio, -0.5, 0.5)


def scoring_step(
    term: Term, spectrum: Spectrum, excess: Array, information: Array, lowest: Array
) -> Array:
    """The next X from the excess of a term's equation, by Fisher scoring in its eigenbasis.

    The eigenvalues of X fall no lower than ``lowest``. Neither that nor the scaling moves a fixed
    point, where the excess is zero on the range of Σ and negative off it.
    """
    spread = diagonal(information)
    own = jnp.eye(len(excess), dtype=bool)
    fisher = jnp.sum(outer(spread, spread) + jnp.where(own, 0.0, information**2), axis=0)
    size = jnp.sqrt(diagonal(fisher))
    relative = excess / (term.bounds.kappas[-1] * jnp.maximum(fisher, 0.05 * outer(size, size)))
    growth = jnp.maximum(1 + diagonal(relative), 1e-3)
    logs = jnp.maximum(spectrum.logs + lengthen(term.bounds, jnp.log(growth)), lowest)
    # The derivative of the matrix logarithm.
    half_gap = jnp.maximum(jnp.abs(spectrum.logs[:, None] - spectrum.logs) / 2, 1e-8)
    damping = jnp.sqrt(jnp.maximum(growth, 1.0))
    most = 1 / max(len(excess) - 1, 1)
    turn = (
        jnp.clip(term.bounds.gain * relative / outer(damping, damping), -most, most)
        * half_gap
        / jnp.sinh(half_gap)
    )
    # Two directions without variance need not turn, unless a mix of them could gain some.
    idle = most * outer(*[jnp.sqrt(jnp.maximum(-logs, 1e-100))] * 2)
    turn -= jnp.clip(turn, -idle, idle)
    return congruence(spectrum.vectors.T, jnp.where(own, logs, turn))
