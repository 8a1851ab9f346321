"""The distributions of maxima, and of excesses over a threshold.

Both bend a standard variable z into loc + scale·(exp(shape·z) − 1)/shape, so their support moves
with their parameters. A positive shape gives a heavy tail, and a negative one an upper end.
"""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln

from jaxrob.families.base import Distribution, log_complement, sample_shape_of
from jaxrob.numerics.arrays import TINIEST, AnyArray
from jaxrob.numerics.quadrature import exponential_rule

_SERIES = 0.01  # below this, a ratio's derivatives would cancel, and seven terms give 14 digits
_LOG_SERIES = (-1.0) ** np.arange(7) / np.arange(1, 8)
_EXP_SERIES = 1 / np.cumprod(np.arange(1.0, 8))
_LEAST_REGULAR = -0.5  # of shapes; at −1 the mode would lie on the upper end
_LOWEST = -150.0  # of z, so that a far outlier's derivatives stay finite


@dataclass(frozen=True)
class _Extreme(Distribution):
    loc: AnyArray
    scale: AnyArray
    shape: AnyArray

    may_exclude: ClassVar[bool] = True

    @abstractmethod
    def _from_exponential(self, draws: AnyArray) -> Array:
        """The value whose upper tail, or for a maximum whose lower one, is exp(−draws)."""

    def cdf(self, y: AnyArray) -> Array:
        return jnp.exp(self.log_tails(y)[0])

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        shape = sample_shape_of(sample_shape, self.loc, self.scale, self.shape)
        return self._from_exponential(jax.random.exponential(key, shape))

    def centred(self) -> Self:
        return replace(self, loc=jnp.zeros(jnp.shape(self.loc)))

    def quadrature(self) -> tuple[Array, Array]:
        nodes, masses = exponential_rule()
        return jax.vmap(self._from_exponential)(nodes), jnp.asarray(masses)

    def _bent(self, z: AnyArray) -> Array:
        product = jnp.asarray(self.shape * z)
        is_small = jnp.abs(product) < _SERIES
        large = jnp.where(is_small, 1.0, product)
        ratio = jnp.where(is_small, _series(_EXP_SERIES, product), jnp.expm1(large) / large)
        return ratio * self.scale * z + self.loc

    def _unbent(self, y: AnyArray) -> tuple[Array, Array]:
        """z, and whether there is one. If not, z is only a stand-in."""
        standard = jnp.asarray((y - self.loc) / self.scale)
        is_inside = standard * self.shape > -1
        product = jnp.where(is_inside, self.shape * standard, 0.0)
        is_small = jnp.abs(product) < _SERIES
        large = jnp.where(is_small, 1.0, product)
        ratio = jnp.where(is_small, _series(_LOG_SERIES, product), jnp.log1p(large) / large)
        return jnp.maximum(standard * ratio, _LOWEST), is_inside


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GeneralisedExtremeValue(_Extreme):
    """P(Y ≤ y) = exp(−(1 + ``shape``·(y − ``loc``)/``scale``)^(−1/``shape``)); Gumbel's at 0."""

    def log_prob(self, y: AnyArray) -> Array:
        z, is_inside = self._unbent(y)
        inside = -(1 + self.shape) * z - jnp.exp(-z) - jnp.log(self.scale)
        return jnp.where(is_inside, inside, -jnp.inf)

    def log_tails(self, y: AnyArray) -> tuple[Array, Array]:
        z, is_inside = self._unbent(y)
        below = jnp.where(is_inside, -jnp.exp(-z), jnp.where(self.shape > 0, -jnp.inf, 0.0))
        return below, log_complement(below)

    def quantile(self, probability: AnyArray) -> Array:
        return self._from_exponential(-jnp.log(probability))

    def bulk(self) -> tuple[AnyArray, AnyArray]:
        return self._bent(-jnp.log1p(jnp.maximum(self.shape, _LEAST_REGULAR))), self.scale

    def power_integral(self, gamma: AnyArray) -> Array:
        tilted = gamma + (gamma - 1) * self.shape
        log = gammaln(tilted) - tilted * jnp.log(gamma) - (gamma - 1) * jnp.log(self.scale)
        return jnp.where(tilted > 0, jnp.exp(log), jnp.inf)

    def _from_exponential(self, draws: AnyArray) -> Array:
        return self._bent(-jnp.log(jnp.maximum(draws, TINIEST)))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GeneralisedPareto(_Extreme):
    """P(Y > y) = (1 + ``shape``·(y − ``loc``)/``scale``)^(−1/``shape``), above a known ``loc``."""

    @property
    def support(self) -> tuple[AnyArray, AnyArray]:  # type: ignore[override]
        """From ``loc`` upwards."""
        return self.loc, np.inf

    def log_prob(self, y: AnyArray) -> Array:
        z, is_inside = self._unbent(y)
        inside = -(1 + self.shape) * z - jnp.log(self.scale)
        return jnp.where(is_inside & (z >= 0), inside, -jnp.inf)

    def log_tails(self, y: AnyArray) -> tuple[Array, Array]:
        z, is_inside = self._unbent(jnp.maximum(y, self.loc))
        above = jnp.where(is_inside, -z, -jnp.inf)
        return log_complement(above), above

    def quantile(self, probability: AnyArray) -> Array:
        return self._bent(-jnp.log1p(-probability))

    def bulk(self) -> tuple[AnyArray, AnyArray]:
        return jnp.log(self.scale), 1.0

    def power_integral(self, gamma: AnyArray) -> Array:
        tilted = gamma + (gamma - 1) * self.shape
        return jnp.where(tilted > 0, jnp.exp((1 - gamma) * jnp.log(self.scale)) / tilted, jnp.inf)

    def _from_exponential(self, draws: AnyArray) -> Array:
        return self._bent(draws)


def _series(coefficients: np.ndarray, x: Array) -> Array:
    x = jnp.clip(x, -1.0, 1.0)  # larger ones are not used, and could overflow
    total = jnp.zeros_like(x)
    for coefficient in coefficients[::-1]:
        total = coefficient + x * total
    return total
