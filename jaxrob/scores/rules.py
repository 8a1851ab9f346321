"""Scoring rules. A rule is any function ``rule(distribution, y)`` that returns a loss."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrob.numerics.arrays import AnyArray

Rule = Callable[[Any, Array], Array]


def log(distribution: Any, y: Array) -> Array:
    """The logarithmic score, −log f(y), whose minimum is the maximum likelihood estimate."""
    return -distribution.log_prob(y)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Tsallis:
    """The rule that `tsallis` returns."""

    gamma: AnyArray

    def __call__(self, distribution: Any, y: Array) -> Array:
        alpha = self.gamma - 1
        power = jnp.exp(alpha * distribution.log_prob(y))
        return alpha * distribution.power_integral(self.gamma) - self.gamma * power

    def __repr__(self) -> str:
        return f"tsallis({self.gamma})"


def tsallis(gamma: AnyArray) -> Tsallis:
    """The Tsallis score, (γ − 1)·∫f^γ − γ·f(y)^(γ−1), after Dawid, Musio and Ventura (2016).

    It is the density power divergence with α = γ − 1. A larger γ is more robust and less efficient:
    1.35 keeps 90% efficiency for a normal mean.
    """
    if not isinstance(gamma, jax.core.Tracer) and not (np.ndim(gamma) == 0 and 1 < gamma < np.inf):
        raise ValueError(f"gamma is {gamma}. Give one number above 1; for γ = 1, use scores.log.")
    return Tsallis(gamma)
