"""The centre of a distribution, and how far a value lies from it, for any family of one number.

A continuous family is taken on the line that its support maps to. There every family has a mode,
and a gamma, lognormal or Weibull regression only shifts it.
"""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from jaxrob.families.base import Distribution
from jaxrob.numerics.arrays import TINY, AnyArray
from jaxrob.numerics.ranges import Range

_LARGEST_DEVIANCE = 1e60  # so that an impossible value is still only very far away


@dataclass(frozen=True)
class Centring:
    """For a normal distribution the centre is μ, the spread σ, and the deviance (y − μ)²/σ²."""

    distribution: Distribution

    @property
    def value(self) -> Array:
        """The response that lies on the centre."""
        return self._line.from_line(self.centre)

    @property
    def centre(self) -> Array:
        """On the line."""
        return self._bulk[0]

    @property
    def spread(self) -> Array:
        """On the line."""
        return self._bulk[1]

    @property
    def peak(self) -> Array:
        """The log density at the centre, which falls as the logarithm of the spread rises."""
        return self._height(self.centre)

    def fall(self, y: AnyArray) -> Array:
        """Twice the fall in log density from the centre to ``y``. A count may give a rise."""
        fall = self.peak - self._height(self._line.to_line(jnp.asarray(y, float), TINY))
        return jnp.minimum(jnp.nan_to_num(2 * fall, nan=_LARGEST_DEVIANCE), _LARGEST_DEVIANCE)

    def deviance(self, y: AnyArray) -> Array:
        """`fall`, but never negative."""
        return jnp.maximum(self.fall(y), 0.0)

    def precision(self) -> Array:
        """The Fisher information about a shift by one spread."""
        if self.distribution.is_discrete:
            return jnp.ones(())

        def squared_slope(y: Array) -> Array:
            return jax.grad(self._height)(self._line.to_line(y)) ** 2

        return self.distribution.expect(squared_slope) * self.spread**2

    @property
    def _line(self) -> Range:
        is_discrete = self.distribution.is_discrete
        return Range(-jnp.inf, jnp.inf) if is_discrete else Range(*self.distribution.support)

    def _height(self, t: Array) -> Array:
        return self.distribution.log_prob(self._line.from_line(t)) + self._line.log_slope(t)

    @functools.cached_property
    def _bulk(self) -> tuple[Array, Array]:
        centre, spread = (jnp.asarray(part, float) for part in self.distribution.bulk())
        if self.distribution.is_discrete or not self.distribution.searches:
            return centre, spread

        # A mode that was searched for has no derivative. It moves so as to keep this tilt.
        def tilt(t: Array) -> Array:
            return self._height(t + spread) - self._height(t - spread)

        now, slope = jax.jvp(tilt, (centre,), (jnp.ones(()),))
        return centre - (now - jax.lax.stop_gradient(now)) / jax.lax.stop_gradient(slope), spread
