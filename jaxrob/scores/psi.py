"""Bounding functions ψ(x) = x·w(x). Each works on NumPy and JAX arrays alike."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import jax

from jaxrob.numerics.arrays import AnyArray


@dataclass(frozen=True)
class Psi(ABC):
    """An odd function that is the identity near zero and bounded by ``k``."""

    k: float

    @abstractmethod
    def __call__(self, x: AnyArray) -> AnyArray:
        """ψ(x)."""

    def weight(self, x: AnyArray) -> AnyArray:
        """w(x) = ψ(x)/x, which is 1 at zero."""
        xp = x.__array_namespace__()
        size = xp.maximum(xp.abs(x), 1e-100)
        return self(size) / size


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Identity(Psi):
    """No bound at all: the classical limit."""

    def __call__(self, x: AnyArray) -> AnyArray:
        return x

    def weight(self, x: AnyArray) -> AnyArray:
        return x.__array_namespace__().ones_like(x)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Huber(Psi):
    """Huber's function: x, clipped to ±k."""

    def __call__(self, x: AnyArray) -> AnyArray:
        return x.__array_namespace__().clip(x, -self.k, self.k)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SmoothedHuber(Psi):
    """Huber's function with its corner rounded (Koller and Stahel).

    ψ(x) = x up to c, and k − (x − d)^(−s) beyond, with s = 10 and c and d set so that ψ′ is
    continuous.
    """

    def __call__(self, x: AnyArray) -> AnyArray:
        xp, power = x.__array_namespace__(), 10
        offset = power ** (1 / (power + 1))
        corner = self.k - offset**-power
        size = xp.abs(x)
        tail = self.k - (1 / (xp.maximum(size - corner, 0.0) + offset)) ** power
        return xp.where(size <= corner, x, xp.where(x > 0, tail, -tail))
