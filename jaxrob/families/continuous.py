"""Continuous distributions."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammainc, gammaln, log_ndtr, ndtri

from jaxrob.families.base import Distribution, log_complement, sample_shape_of
from jaxrob.numerics.arrays import TINY, AnyArray
from jaxrob.numerics.quadrature import exponential_rule, normal_rule

LOG_ROOT_TWO_PI = 0.5 * np.log(2 * np.pi)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Normal(Distribution):
    """The normal distribution with mean ``loc`` and standard deviation ``scale``."""

    loc: AnyArray
    scale: AnyArray

    def log_prob(self, y: AnyArray) -> Array:
        return (
            -0.5 * ((y - self.loc) * (1 / self.scale)) ** 2 - jnp.log(self.scale) - LOG_ROOT_TWO_PI
        )

    def cdf(self, y: AnyArray) -> Array:
        return jax.lax.erfc((self.loc - jnp.asarray(y)) / self.scale / np.sqrt(2)) / 2

    def log_tails(self, y: AnyArray) -> tuple[Array, Array]:
        z = (jnp.asarray(y, float) - self.loc) / self.scale
        return log_ndtr(z), log_ndtr(-z)

    def quantile(self, probability: AnyArray) -> Array:
        return ndtri(probability) * self.scale + self.loc

    def moments(self) -> tuple[Array, Array]:
        return jnp.asarray(self.loc), jnp.square(self.scale)

    def kernel_means(self, y: AnyArray, bandwidth: AnyArray) -> tuple[Array, Array]:
        variance = bandwidth**2 + self.scale**2
        with_value = jnp.exp(-((y - self.loc) ** 2) / (2 * variance)) / jnp.sqrt(variance)
        return with_value * bandwidth, jax.lax.rsqrt(variance + self.scale**2) * bandwidth

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        shape = sample_shape_of(sample_shape, self.loc, self.scale)
        return jnp.asarray(self.loc + self.scale * jax.random.normal(key, shape))

    def bulk(self) -> tuple[AnyArray, AnyArray]:
        return self.loc, self.scale

    def centred(self) -> Self:
        return replace(self, loc=jnp.zeros(jnp.shape(self.loc)))

    def quadrature(self) -> tuple[Array, Array]:
        nodes, masses = normal_rule(48, 7.5)
        return jax.vmap(lambda z: self.loc + self.scale * z)(nodes), jnp.asarray(masses)

    def power_integral(self, gamma: AnyArray) -> Array:
        """∫f^γ = (2πσ²)^(−(γ−1)/2) / √γ."""
        return jnp.exp((1 - gamma) * (jnp.log(self.scale) + LOG_ROOT_TWO_PI)) / jnp.sqrt(gamma)

    def mean_distance(self, y: AnyArray) -> Array:
        density = jnp.exp(self.log_prob(y))
        return (2 * self.cdf(y) - 1) * (y - self.loc) + density * 2 * self.scale**2

    def mean_difference(self) -> Array:
        return 2 * jnp.asarray(self.scale) / np.sqrt(np.pi)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Laplace(Distribution):
    """The density exp(−|y − ``loc``|/``scale``)/(2·``scale``)."""

    loc: AnyArray
    scale: AnyArray
    has_kinks: ClassVar[bool] = True

    def log_prob(self, y: AnyArray) -> Array:
        return -jnp.abs(y - self.loc) / self.scale - jnp.log(2 * self.scale)

    def cdf(self, y: AnyArray) -> Array:
        return jnp.exp(self.log_tails(y)[0])

    def log_tails(self, y: AnyArray) -> tuple[Array, Array]:
        z = (jnp.asarray(y, float) - self.loc) / self.scale
        outer = jnp.where(z > 0, -z, z) - np.log(2)
        inner = log_complement(outer)
        return jnp.where(z > 0, inner, outer), jnp.where(z > 0, outer, inner)

    def quantile(self, probability: AnyArray) -> Array:
        gap = jnp.asarray(probability) - 0.5
        return -jnp.sign(gap) * jnp.log1p(-2 * jnp.abs(gap)) * self.scale + self.loc

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        shape = sample_shape_of(sample_shape, self.loc, self.scale)
        return jnp.asarray(self.loc + self.scale * jax.random.laplace(key, shape))

    def bulk(self) -> tuple[AnyArray, AnyArray]:
        return self.loc, self.scale

    def centred(self) -> Self:
        return replace(self, loc=jnp.zeros(jnp.shape(self.loc)))

    def power_integral(self, gamma: AnyArray) -> Array:
        return jnp.exp((1 - gamma) * jnp.log(2 * self.scale)) / gamma

    def mean_distance(self, y: AnyArray) -> Array:
        distance = jnp.abs(y - self.loc)
        return distance + self.scale * jnp.exp(-distance / self.scale)

    def mean_difference(self) -> Array:
        return 1.5 * jnp.asarray(self.scale)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StudentT(Distribution):
    """Student's t on ``df`` degrees of freedom, times ``scale``, plus ``loc``."""

    df: AnyArray
    loc: AnyArray
    scale: AnyArray

    def log_prob(self, y: AnyArray) -> Array:
        squared = ((y - self.loc) / self.scale) ** 2
        return -(self.df + 1) / 2 * jnp.log1p(squared / self.df) - self._log_area(1.0)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        shape = sample_shape_of(sample_shape, self.df, self.loc, self.scale)
        return jnp.asarray(self.loc + self.scale * jax.random.t(key, self.df, shape))

    def bulk(self) -> tuple[AnyArray, AnyArray]:
        return self.loc, self.scale

    def centred(self) -> Self:
        return replace(self, loc=jnp.zeros(jnp.shape(self.loc)))

    def power_integral(self, gamma: AnyArray) -> Array:
        return jnp.exp(self._log_area(gamma) - gamma * self._log_area(1.0))

    def _log_area(self, gamma: AnyArray) -> Array:
        """Of the kernel to the power γ."""
        half = gamma * (self.df + 1) / 2
        return jnp.log(self.scale * jnp.sqrt(np.pi * self.df)) + gammaln(half - 0.5) - gammaln(half)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Exponential(Distribution):
    """The exponential distribution with mean 1/``rate``."""

    rate: AnyArray
    support = (0.0, float("inf"))

    def log_prob(self, y: AnyArray) -> Array:
        return jnp.where(jnp.asarray(y) < 0, -jnp.inf, jnp.log(self.rate) - self.rate * y)

    def cdf(self, y: AnyArray) -> Array:
        return -jnp.expm1(-jnp.maximum(y, 0) * self.rate)

    def log_tails(self, y: AnyArray) -> tuple[Array, Array]:
        above = -jnp.maximum(y, 0) * self.rate
        return log_complement(above), above

    def quantile(self, probability: AnyArray) -> Array:
        return -jnp.log1p(-probability) / self.rate

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        return jax.random.exponential(key, sample_shape_of(sample_shape, self.rate)) / self.rate

    def bulk(self) -> tuple[AnyArray, AnyArray]:
        return -jnp.log(self.rate), 1.0

    def quadrature(self) -> tuple[Array, Array]:
        nodes, masses = exponential_rule()
        return jax.vmap(lambda z: z / self.rate)(nodes), jnp.asarray(masses)

    def power_integral(self, gamma: AnyArray) -> Array:
        """∫f^γ = rate^(γ−1) / γ."""
        return jnp.exp((gamma - 1) * jnp.log(self.rate)) / gamma

    def mean_distance(self, y: AnyArray) -> Array:
        return jnp.asarray(y + (1 - 2 * self.cdf(y)) / self.rate)

    def mean_difference(self) -> Array:
        return jnp.asarray(1 / self.rate)


class Positive(Distribution):
    """A family of positive numbers, with a parameter for their size and one for their shape."""

    support = (0.0, float("inf"))
    includes_ends: ClassVar[bool] = False

    @abstractmethod
    def with_unit_shape(self) -> Self:
        """The member of the same size whose other parameter is 1."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Gamma(Positive):
    """The gamma distribution with mean ``shape``/``rate``."""

    shape: AnyArray
    rate: AnyArray

    def log_prob(self, y: AnyArray) -> Array:
        z = self.rate * jnp.asarray(y)
        return (self.shape - 1) * jnp.log(z) - z + jnp.log(self.rate) - gammaln(self.shape)

    def cdf(self, y: AnyArray) -> Array:
        return gammainc(self.shape, self.rate * jnp.maximum(y, 0.0))

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        shape = sample_shape_of(sample_shape, self.shape, self.rate)
        return jax.random.gamma(key, self.shape, shape) / self.rate

    def bulk(self) -> tuple[AnyArray, AnyArray]:
        return jnp.log(self.shape / self.rate), jnp.minimum(self.shape**-0.5, 2.0)

    def with_unit_shape(self) -> Self:
        return replace(self, shape=1.0, rate=self.rate / self.shape)

    def power_integral(self, gamma: AnyArray) -> Array:
        """Finite for a shape above 1 − 1/γ."""
        tilted = gamma * (self.shape - 1) + 1
        log = gammaln(tilted) - tilted * jnp.log(gamma) - gamma * gammaln(self.shape)
        return jnp.where(tilted > 0, jnp.exp(log + (gamma - 1) * jnp.log(self.rate)), jnp.inf)

    def mean_difference(self) -> Array:
        return (
            2
            * jnp.exp(gammaln(self.shape + 0.5) - gammaln(self.shape))
            / (np.sqrt(np.pi) * self.rate)
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LogNormal(Positive):
    """A variable whose logarithm is normal, with mean ``loc`` and standard deviation ``scale``."""

    loc: AnyArray
    scale: AnyArray

    def log_prob(self, y: AnyArray) -> Array:
        return Normal(self.loc, self.scale).log_prob(jnp.log(y)) - jnp.log(y)

    def cdf(self, y: AnyArray) -> Array:
        return Normal(self.loc, self.scale).cdf(jnp.log(jnp.maximum(y, 0.0)))

    def log_tails(self, y: AnyArray) -> tuple[Array, Array]:
        return Normal(self.loc, self.scale).log_tails(jnp.log(jnp.maximum(y, TINY)))

    def quantile(self, probability: AnyArray) -> Array:
        return jnp.exp(Normal(self.loc, self.scale).quantile(probability))

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        return jnp.exp(Normal(self.loc, self.scale).sample(key, sample_shape))

    def bulk(self) -> tuple[AnyArray, AnyArray]:
        return self.loc, self.scale

    def with_unit_shape(self) -> Self:
        return replace(self, scale=1.0)

    def power_integral(self, gamma: AnyArray) -> Array:
        power = gamma - 1
        widening = (power * self.scale) ** 2
        tilt = widening / (2 * gamma) - power * self.loc
        return Normal(self.loc, self.scale).power_integral(gamma) * jnp.exp(tilt)

    def mean_difference(self) -> Array:
        return 2 * jnp.exp(self.loc + self.scale**2 / 2) * jax.lax.erf(self.scale / 2)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Weibull(Positive):
    """P(Y > y) = exp(−(y/``scale``)^``shape``)."""

    shape: AnyArray
    scale: AnyArray

    def log_prob(self, y: AnyArray) -> Array:
        log_hazard = self._log_hazard(y)
        return log_hazard - jnp.exp(log_hazard) + jnp.log(self.shape) - jnp.log(y)

    def cdf(self, y: AnyArray) -> Array:
        return -jnp.expm1(-jnp.exp(self._log_hazard(jnp.maximum(y, 0.0))))

    def log_tails(self, y: AnyArray) -> tuple[Array, Array]:
        above = -jnp.exp(self._log_hazard(jnp.maximum(y, TINY)))
        return log_complement(above), above

    def quantile(self, probability: AnyArray) -> Array:
        return (-jnp.log1p(-probability)) ** (1 / self.shape) * self.scale

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        shape = sample_shape_of(sample_shape, self.shape, self.scale)
        return jnp.asarray(self.scale * jax.random.exponential(key, shape) ** (1 / self.shape))

    def bulk(self) -> tuple[AnyArray, AnyArray]:
        return jnp.log(self.scale), 1 / self.shape

    def with_unit_shape(self) -> Self:
        return replace(self, shape=1.0)

    def power_integral(self, gamma: AnyArray) -> Array:
        """Finite for a shape above 1 − 1/γ."""
        tilted = gamma - (gamma - 1) / self.shape
        log = (gamma - 1) * jnp.log(self.shape / self.scale) - tilted * jnp.log(gamma)
        return jnp.where(tilted > 0, jnp.exp(log + gammaln(tilted)), jnp.inf)

    def mean_difference(self) -> Array:
        return 2 * self.scale * jnp.exp(gammaln(1 + 1 / self.shape)) * (1 - 0.5 ** (1 / self.shape))

    def _log_hazard(self, y: AnyArray) -> Array:
        """Of the cumulative hazard, capped so that a far outlier's derivatives stay finite."""
        return jnp.minimum(self.shape * (jnp.log(y) - jnp.log(self.scale)), 150.0)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Beta(Distribution):
    """The beta distribution with mean ``a``/(``a`` + ``b``)."""

    a: AnyArray
    b: AnyArray
    support = (0.0, 1.0)
    includes_ends: ClassVar[bool] = False

    def log_prob(self, y: AnyArray) -> Array:
        return (self.a - 1) * jnp.log(y) + (self.b - 1) * jnp.log1p(-y) - _log_beta(self.a, self.b)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        draws = jax.random.beta(key, self.a, self.b, sample_shape_of(sample_shape, self.a, self.b))
        return jnp.clip(draws, 1e-300, 1 - 2e-16)

    def bulk(self) -> tuple[AnyArray, AnyArray]:
        return jnp.log(self.a / self.b), jnp.sqrt(1 / self.a + 1 / self.b)

    def power_integral(self, gamma: AnyArray) -> Array:
        """Finite where both shapes are above 1 − 1/γ."""
        a = gamma * (self.a - 1) + 1
        b = gamma * (self.b - 1) + 1
        log = _log_beta(a, b) - gamma * _log_beta(self.a, self.b)
        return jnp.where((a > 0) & (b > 0), jnp.exp(log), jnp.inf)

    def mean_difference(self) -> Array:
        total = self.a + self.b
        log = _log_beta(total, total) - _log_beta(self.a, self.a) - _log_beta(self.b, self.b)
        return 4 * jnp.exp(log) / total


def _log_beta(a: AnyArray, b: AnyArray) -> Array:
    """JAX's own betaln is good to only about 1e-7."""
    return gammaln(a) + gammaln(b) - gammaln(a + b)
