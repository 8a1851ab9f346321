"""What a model's own K and J leave out in a small sample: the error in its estimated spread.

Everything here is exact for least squares, restricted or not. Other models and rules borrow its
form, with constants from simulations.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxrob.inference.kernels.locations import Hat, Moves, Standing
from jaxrob.inference.kernels.units import Rows
from jaxrob.numerics.arrays import TINY
from jaxrob.numerics.matrices import scaled_inverse

_FEWEST_DF = 1.0
_HELD = 1e6  # the weight that keeps the centres in place while the spreads move
# A shape parameter leaves many ways to widen the spreads. This picks the shortest, in errors.
_RIDGE = 1e-7


class SmallSample(NamedTuple):
    """The fit's rows, in one sample or a few that each have a spread of their own."""

    parts: Array  # (samples, θ, θ): a contrast's variance is shared as aᵀ·part·a is
    residual_dfs: Array  # of each sample: its retained rows less its coefficients
    has_spread: Array  # whether any parameter is left over to fit a spread
    crowding: Array  # log(n/(n − p))
    inefficiency: Array  # the rule's variance over the likelihood's, less 1
    coarseness: Array  # of the responses, on average
    widening: Array  # the change in θ that would add 1 to every log spread
    left_for_spread: Array  # for each parameter, the share of the rows' information that it gets

    @classmethod
    def of(
        cls,
        rows: Rows,
        weights: Array,
        standings: Standing,
        moves: Moves,
        hat: Hat,
        covariance: Array,
        precision: Array | None,
    ) -> SmallSample:
        """``weights`` count each row, as far as it is retained. A likelihood has no precision."""
        leverages = weights * hat.leverages
        samples = 1.0 * rows.memberships
        counts = samples @ weights
        fitted = jnp.round(samples @ leverages)
        dfs = jnp.maximum(counts - fitted, _FEWEST_DF)
        size = jnp.maximum(jnp.sum(fitted), 1.0)

        spreads = moves.spreads.products(weights)
        both = _HELD * hat.products + spreads
        both += _RIDGE * scaled_inverse(covariance)
        parts = jnp.ones((1, *covariance.shape)) * covariance
        if len(samples) > 1:
            parts = jnp.stack(
                [sum(part.products(one * weights) for part in moves) for one in samples]
            )
            parts = covariance @ parts @ covariance
        inefficiency = jnp.zeros(())
        if precision is not None:
            ratio = jnp.sum(covariance * hat.products) * (leverages @ precision) / size**2
            inefficiency = jnp.maximum(ratio - 1, 0.0)
        is_spread = jnp.diag(hat.products) < jnp.diag(spreads) / _HELD
        spent = moves.spreads.squares(leverages) / (jnp.diag(spreads) + TINY)
        return cls(
            parts=parts,
            residual_dfs=dfs,
            has_spread=jnp.sum(fitted) < len(covariance),
            crowding=fitted @ jnp.log1p(fitted / dfs) / size,
            inefficiency=inefficiency,
            coarseness=leverages @ standings.coarseness / size,
            widening=scaled_inverse(both) @ moves.spreads.total(weights),
            left_for_spread=jnp.where(is_spread, jnp.maximum(1 - spent, 1 / jnp.sum(counts)), 1.0),
        )
