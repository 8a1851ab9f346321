"""Continuous distributions."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrob.families.base import Distribution
from jaxrob.numerics.arrays import AnyArray
from jaxrob.numerics.quadrature import exponential_rule, normal_rule

_LOG_ROOT_TWO_PI = 0.5 * np.log(2 * np.pi)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Normal(Distribution):
    """The normal distribution with mean ``loc`` and standard deviation ``scale``."""

    loc: AnyArray
    scale: AnyArray

    def log_prob(self, y: AnyArray) -> Array:
        return -0.5 * ((y - self.loc) / self.scale) ** 2 - jnp.log(self.scale) - _LOG_ROOT_TWO_PI

    def cdf(self, y: AnyArray) -> Array:
        return jax.lax.erfc((self.loc - jnp.asarray(y)) / self.scale / np.sqrt(2)) / 2

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        shape = (*sample_shape, *jnp.broadcast_shapes(jnp.shape(self.loc), jnp.shape(self.scale)))
        return self.loc + self.scale * jax.random.normal(key, shape)

    def quadrature(self) -> tuple[Array, Array]:
        nodes, masses = normal_rule(48, 7.5)
        return jax.vmap(lambda z: self.loc + self.scale * z)(nodes), jnp.asarray(masses)

    def power_integral(self, gamma: AnyArray) -> Array:
        """∫f^γ = (2πσ²)^(−(γ−1)/2) / √γ."""
        return jnp.exp((1 - gamma) * (jnp.log(self.scale) + _LOG_ROOT_TWO_PI)) / jnp.sqrt(gamma)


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

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        return jax.random.exponential(key, (*sample_shape, *jnp.shape(self.rate))) / self.rate

    def quadrature(self) -> tuple[Array, Array]:
        nodes, masses = exponential_rule()
        return jax.vmap(lambda z: z / self.rate)(nodes), jnp.asarray(masses)

    def power_integral(self, gamma: AnyArray) -> Array:
        """∫f^γ = rate^(γ−1) / γ."""
        return jnp.exp((gamma - 1) * jnp.log(self.rate)) / gamma
