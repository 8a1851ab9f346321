"""Maps between a support and the whole line, where one quadrature rule serves every density."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrob.numerics.arrays import AnyArray

_FARTHEST_LOG = 200.0


class Link(NamedTuple):
    """The identity, a logarithm or a logit, as the support has no end, one or two."""

    low: AnyArray
    high: AnyArray

    @property
    def ends(self) -> tuple[bool, bool]:
        """Which ends are finite. One that depends on the parameters is."""
        low, high = (isinstance(end, jax.core.Tracer) or bool(np.isfinite(end)) for end in self)
        return low, high

    @property
    def reach(self) -> float:
        """How far along the line a value can be told from an end."""
        return _FARTHEST_LOG if any(self.ends) else 1e150

    def to_line(self, y: AnyArray) -> Array:
        """t from y."""
        has_low, has_high = self.ends
        if not (has_low or has_high):
            return jnp.asarray(y, float)
        above = jnp.log(jnp.maximum(y - self.low, 1e-300)) if has_low else 0.0
        return jnp.asarray(
            above - (jnp.log(jnp.maximum(self.high - y, 1e-300)) if has_high else 0.0)
        )

    def from_line(self, t: AnyArray) -> tuple[Array, Array]:
        """y from t, and log(dy/dt)."""
        match self.ends:
            case True, True:
                width = self.high - self.low
                slope = jnp.log(width) + jax.nn.log_sigmoid(t) + jax.nn.log_sigmoid(-t)
                return self.low + width * jax.nn.sigmoid(t), slope
            case True, False:
                return self.low + jnp.exp(t), t
            case False, True:
                return self.high - jnp.exp(-t), -t
        return t, jnp.zeros_like(t)

    def resolves(self, t: Array) -> Array:
        """Whether t stands for a value that rounding has not put on an end."""
        y = self.from_line(t)[0]
        return (jnp.abs(t) < self.reach) & (y > self.low) & (y < self.high)
