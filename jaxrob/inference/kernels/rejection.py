"""Which rows a robust rule rejects, and whether its minimum fits enough of them."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrob.inference.kernels.loss import Loss
from jaxrob.inference.kernels.slopes import Slopes
from jaxrob.inference.kernels.units import Function, Rows, Units
from jaxrob.numerics.arrays import TINIEST, TINY
from jaxrob.numerics.matrices import scaled_inverse
from jaxrob.status import Status

_CENTRAL = 0.01  # a row with a larger two-sided tail probability is no outlier
_LEAST_TAIL = 1e-10  # keeps its logarithm finite
_RIDGE = 1e-12  # for a level whose rows are all rejected, or fitted exactly
_ROUNDS_TO_CERTAIN = 1e-16  # a log probability
_NUDGE = 1e-6  # in standard errors; far too little to matter at a true minimum


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Density:
    """The model that a robust rule scores. A likelihood or a bare loss needs none."""

    log_density: Function
    tail: Function | None = None  # the two-sided tail probability of the response
    diverges: Function | None = None  # whether the row's expected J is infinite
    # Whether θ decides which responses are possible, so that an impossible one is only an outlier.
    may_exclude: bool = field(default=False, metadata={"static": True})

    def likelihood_terms(self, units: Units, theta: Array) -> Array:
        """−log f of each row that has weight, times that weight."""
        densities = units.each(self.log_density, theta)
        return -units.weights * jnp.where(units.weights > 0, densities, 0.0)

    def is_central(self, rows: Rows, theta: Array) -> Array:
        """Whether each row is in the central 99% of its distribution, as far as that is known."""
        if self.tail is None:
            return jnp.ones(len(rows.weights), bool)
        return rows.each(self.tail, theta) >= _CENTRAL

    def fits_too_few(self, rows: Rows, theta: Array) -> Array:
        """Whether over half of some sample is outside the centre of its distribution."""
        surplus = rows.weights * jnp.where(self.is_central(rows, theta), 1.0, -1.0)
        return jnp.any(jnp.sum(rows.memberships * surplus, axis=1) < 0)

    def retained(self, loss: Loss, units: Units, theta: Array) -> Array:
        """How much of each row counts as information: all, unless the rule has rejected it."""
        if self.tail is None:
            return jnp.ones_like(units.weights)
        outlying = self.outlyingness(units, theta)
        return 1 - outlying * (1 - self.relative_pull(loss, units, theta, outlying))

    def outlyingness(self, units: Units, theta: Array) -> Array:
        """0 in the central 99% of a row's distribution, rising smoothly to 1 at 99.9%."""
        if self.tail is None:
            return jnp.zeros(())
        tails = jnp.maximum(units.each(self.tail, theta), _LEAST_TAIL)
        depth = jnp.clip(np.log10(_CENTRAL) - jnp.log10(tails), 0.0, 1.0)
        return depth**2 * (3 - 2 * depth)

    def relative_pull(self, loss: Loss, units: Units, theta: Array, outlying: Array) -> Array:
        """A row's score over its likelihood score, in length, and relative to the central rows'."""
        central = units.weights * (1 - outlying)
        likelihood_scores = units.slopes(self.log_density, theta)
        # Lengths in the likelihood's whole information do not depend on a covariate's origin.
        products = likelihood_scores.products(central)
        metric = scaled_inverse(products + jnp.diag(_RIDGE * jnp.diag(products) + TINY**2))

        def relative_squares(scores: Slopes) -> Array:
            squares = scores.forms(metric)
            return squares / (central @ squares)

        own = relative_squares(units.slopes(loss.function, theta))
        ratio = (own + TINIEST) / (relative_squares(likelihood_scores) + TINY)
        if self.may_exclude:
            ratio *= jnp.isfinite(units.each(self.log_density, theta))
        return jnp.sqrt(jnp.clip(ratio, TINY, 1.0))

    def faults(self, units: Units, theta: Array, covariance: Array) -> dict[Status, Array]:
        """The ways in which a minimum of the rule may still be no estimate."""
        densities = units.each(self.log_density, theta)
        faults = {
            Status.IMPOSSIBLE: jnp.any(~jnp.isfinite(densities)) & (not self.may_exclude),
            Status.RUNS_AWAY: self._is_on_plateau(units, theta, covariance, densities),
        }
        if self.diverges is not None:
            faults[Status.DIVERGES] = jnp.any(units.each(self.diverges, theta))
        return faults

    def _is_on_plateau(
        self, units: Units, theta: Array, covariance: Array, densities: Array
    ) -> Array:
        """A bounded rule's slope rounds to zero where responses are certain.

        That is no minimum, if a tiny part of a standard error makes one of them unlikely.
        """
        is_certain = jnp.abs(densities) < _ROUNDS_TO_CERTAIN

        def turns_unlikely(side: Array) -> Array:
            nudged = theta + side * _NUDGE * jnp.nan_to_num(jnp.diag(covariance) ** 0.5)
            return jnp.any(is_certain & (units.each(self.log_density, nudged) < -1))

        return jax.lax.cond(
            is_certain.any(),
            lambda: jax.lax.map(turns_unlikely, np.array([1.0, -1.0])).any(),
            lambda: jnp.array(False),
        )
