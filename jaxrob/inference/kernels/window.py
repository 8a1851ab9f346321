"""K for a loss with kinks: the slope of the summed score, over a window of some standard errors.

Autodiff misses what the score gains as rows cross their kinks. So the score is taken on both sides
of the estimate, along *axes* in which J is the identity and a slope of K is a plain ratio.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrob.inference.kernels.loss import sum_of_squares
from jaxrob.numerics.arrays import TINIEST
from jaxrob.numerics.matrices import diagonal
from jaxrob.numerics.select import choose

# For m effective rows, a window reaches 0.6·m^0.3 standard errors. In simulations, twice that
# blurred K where the variances were unequal.
_REACH = 0.6
_REACH_POWER = 0.3
_LEAST_REACH = 2.2  # so that it spans a 95% interval
_CROSSINGS = 1.3  # rows that cross a kink, for each unit of reach times √m
_CORE = 1e-5  # of the first width. Rows within it are on their kinks because the fit put them there
_MOST_ROUNDS = 20
_NEAR_ENOUGH = 0.15  # in the logarithm of a width
_LARGEST_CHANGE = 4.0  # of a width in one round
_REDUNDANT = 1e-6  # the part of a score's length that lies outside the earlier ones'
_NOISE_OFF_DIAGONAL = 0.7  # the variance of an element of K, relative to that on its diagonal
_RIDGE = 1e-10  # lets a descent start where some parameter has no say


class Axes(NamedTuple):
    """Of the scores at one point."""

    variability: Array  # J
    effective_rows: Array  # along each axis: (Σs²)²/Σs⁴, which is n for a median
    ratio: Array  # a guess at J over K, in the units of the loss

    @classmethod
    def of(cls, scores: Array, losses: Array, weights: Array) -> Axes:
        """From a row for each unit."""
        shares = weights / jnp.sum(weights)
        ratio = shares @ jnp.abs(losses - shares @ losses) + _RIDGE * shares @ jnp.abs(losses)
        axes = cls(sum_of_squares(scores, weights), jnp.ones(scores.shape[1]), ratio)
        counts = jnp.maximum(weights, 1.0)  # a small weight is no part of a row
        fourths = (weights**2 / counts) @ (scores @ axes.whitening.T) ** 4
        return axes._replace(effective_rows=jnp.maximum(1 / fourths, 1.0))

    @property
    def root(self) -> Array:
        """J's Cholesky factor."""
        ridge = jnp.diag(_RIDGE**1.5 * diagonal(self.variability) + TINIEST)
        return jnp.linalg.cholesky(self.variability + ridge)

    @property
    def whitening(self) -> Array:
        """A row for each axis."""
        return jax.scipy.linalg.solve_triangular(self.root, jnp.eye(len(self.root)), lower=True)

    @property
    def first_steps(self) -> Array:
        """For a descent: columns that are roughly a standard error long."""
        sizes = diagonal(self.variability)
        eased = self._replace(
            variability=self.variability + jnp.diag(_RIDGE * sizes + (sizes == 0))
        )
        return jnp.sqrt(self.ratio + TINIEST) * eased.whitening.T

    @property
    def crossings(self) -> Array:
        """For each axis, about how many rows cross a kink. K's relative variance is 1 over that."""
        return _CROSSINGS * self.reaches * jnp.sqrt(self.effective_rows)

    @property
    def reaches(self) -> Array:
        """Of the window, in standard errors."""
        return jnp.maximum(_REACH * self.effective_rows**_REACH_POWER, _LEAST_REACH)


class _Search(NamedTuple):
    """For each axis, the width at which the score changes by its reach."""

    width: Array  # to try next
    too_narrow: Array
    too_wide: Array
    slopes: Array  # the best so far: a row of K
    change: Array  # of the score, there
    is_done: Array


def windowed_slopes(score: Callable[[Array], Array], axes: Axes, reaches: Array) -> Array:
    """K along the axes, from the summed ``score`` after a move from the estimate."""
    whitening = axes.whitening

    def changes(widths: Array) -> Array:
        moves = widths[:, None] * whitening
        forth, back = jnp.split(jax.vmap(score)(jnp.concatenate([moves, -moves])), 2)
        return (forth - back) @ whitening.T / 2

    first = reaches * axes.ratio
    in_core = changes(_CORE * first)

    def narrow_down(old: _Search, rows: Array, reach: Array, core: Array, change: Array) -> _Search:
        is_wide = ~(change < reach)
        too_narrow = jnp.where(is_wide, old.too_narrow, old.width)
        too_wide = jnp.where(is_wide, old.width, old.too_wide)
        factor = jnp.clip(
            reach / jnp.maximum(change, TINIEST), _LARGEST_CHANGE**-2, _LARGEST_CHANGE
        )
        width = old.width * jnp.where(jnp.isfinite(change), factor, 1 / _LARGEST_CHANGE)
        is_between = (too_narrow < width) & (width < too_wide)
        width = jnp.where(is_between, width, jnp.sqrt(too_narrow * too_wide))

        # A bounded score may never get so far. One with ties leaps past, and that leap is kept.
        is_near = jnp.abs(jnp.log(change / reach)) < _NEAR_ENOUGH
        is_unbracketed = jnp.isinf(too_wide)
        is_spent = is_unbracketed & (old.change > 0) & (change <= old.change)
        is_better = jnp.isfinite(change) & (is_near | is_wide | (change > old.change))
        slopes, change = choose(is_better, (rows / (old.width - core), change), old[3:5])
        is_done = is_near | is_spent | (jnp.log(too_wide / too_narrow) < _NEAR_ENOUGH)
        new = _Search(width, too_narrow, too_wide, slopes, change, is_done)
        return choose(old.is_done, old, new)

    def advance(state: tuple[_Search, Array]) -> tuple[_Search, Array]:
        search, rounds = state
        rows = changes(search.width) - in_core
        found = jax.vmap(narrow_down)(search, rows, reaches, _CORE * first, diagonal(rows))
        return found, rounds + 1

    zero = jnp.zeros(len(first))
    search = _Search(first, _CORE * first, zero + jnp.inf, 0 * whitening, zero, zero > 0)
    search, _ = jax.lax.while_loop(
        lambda state: ~state[0].is_done.all() & (state[1] < _MOST_ROUNDS),
        advance,
        (search, jnp.array(0)),
    )
    is_redundant = diagonal(axes.root) <= _REDUNDANT * jnp.sqrt(diagonal(axes.variability))
    return jnp.where(is_redundant.any(), jnp.nan, (search.slopes + search.slopes.T) / 2)


def steadied(slopes: Array, crossings: Array) -> Array:
    """With its noise shrunk away, which would inflate K⁻¹JK⁻¹ where the parameters are many.

    James and Stein's rule takes it towards a multiple of J, as far as noise explains the gap.
    """
    size = len(slopes)
    level = jnp.trace(slopes) / size
    gap = slopes - level * np.eye(size)
    freedom = size * (size + 1) / 2 - 1
    noise = level**2 * jnp.sum(1 / crossings) * (1 + _NOISE_OFF_DIAGONAL * (size - 1))
    share = max(freedom - 2, 0) / max(freedom, 1) * noise / (jnp.sum(gap**2) + TINIEST)
    slopes -= jnp.minimum(share, 1.0) * gap

    # No direction can be shown to be flatter than the noise.
    scales = jnp.sqrt(diagonal(slopes))
    values, vectors = jnp.linalg.eigh(slopes / scales / scales[:, None])
    values = jnp.maximum(values, jnp.mean(1 / crossings) ** 0.5)
    return scales * ((vectors * values) @ vectors.T) * scales[:, None]
