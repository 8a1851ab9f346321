"""What every distribution offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrob.numerics.arrays import AnyArray


class Distribution(ABC):
    """The distribution of one row's response."""

    support: tuple[float, float] = (-float("inf"), float("inf"))

    @abstractmethod
    def log_prob(self, y: AnyArray) -> Array:
        """The log density at ``y``."""

    @abstractmethod
    def cdf(self, y: AnyArray) -> Array:
        """P(Y ≤ y)."""

    @abstractmethod
    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        """Independent draws."""

    @abstractmethod
    def quadrature(self) -> tuple[Array, Array]:
        """Values along the first axis, and a mass for each, that stand in for the distribution."""

    def expect(self, function: Callable[[Array], Any]) -> Any:
        """E[function(Y)], for a function that may return any pytree."""
        values, masses = self.quadrature()
        return jax.tree.map(lambda at: jnp.tensordot(masses, at, 1), jax.vmap(function)(values))

    def power_integral(self, gamma: AnyArray) -> Array:
        """∫f^γ."""
        return self.expect(lambda y: jnp.exp((gamma - 1) * self.log_prob(y)))
