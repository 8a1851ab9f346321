"""Bounding functions ψ(x) = x·w(x). Each works on NumPy and JAX arrays alike."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrob.numerics.arrays import TINY, Values, namespace
from jaxrob.numerics.compiling import compiled
from jaxrob.numerics.tracing import Traced, trace


@dataclass(frozen=True)
class Psi(ABC):
    """A bounded odd function with slope 1 at zero. A larger ``k`` is more efficient."""

    k: float

    @property
    def redescends(self) -> bool:
        """Whether ψ falls again, so that its equations can have several roots."""
        return False

    @abstractmethod
    def __call__(self, x: Values) -> Values:
        """ψ(x)."""

    def weight(self, x: Values) -> Values:
        """w(x) = ψ(x)/x, which is 1 at zero."""
        xp = namespace(x)
        size = xp.maximum(xp.abs(x), TINY)
        return self(size) / size


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Identity(Psi):
    """No bound at all: the classical limit."""

    def __call__(self, x: Values) -> Values:
        return x

    def weight(self, x: Values) -> Values:
        return namespace(x).ones_like(x)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Huber(Psi):
    """Huber's function: x, clipped to ±k."""

    def __call__(self, x: Values) -> Values:
        return namespace(x).clip(x, -self.k, self.k)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SmoothedHuber(Psi):
    """Huber's function with its corner rounded (Koller and Stahel).

    ψ(x) = x up to c, and k − (x − d)^(−s) beyond, with s = 10 and c and d set so that ψ′ is
    continuous.
    """

    def __call__(self, x: Values) -> Values:
        xp = namespace(x)
        power = 10
        offset = power ** (1 / (power + 1))
        corner = self.k - offset**-power
        size = xp.abs(x)
        tail = self.k - (1 / (xp.maximum(size - corner, 0.0) + offset)) ** power
        return xp.where(size <= corner, x, xp.where(x > 0, tail, -tail))


@dataclass(frozen=True)
class _Redescending(Psi):
    @property
    def redescends(self) -> bool:
        return True


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Bisquare(_Redescending):
    """Tukey's bisquare: x·(1 − (x/k)²)², and zero beyond ±k."""

    def __call__(self, x: Values) -> Values:
        return x * self.weight(x)

    def weight(self, x: Values) -> Values:
        return namespace(x).maximum(1 - (x / self.k) ** 2, 0.0) ** 2


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Lqq(_Redescending):
    """Koller and Stahel's linear, quadratic, quadratic function.

    ψ′ is 1 up to k, falls in a line to −1/2 at 2.5k, and rises in a line to 0 at 8k, where ψ is 0.
    """

    def __call__(self, x: Values) -> Values:
        xp = namespace(x)
        size = xp.minimum(xp.abs(x) / self.k, 8.0)
        shape = xp.where(size < 2.5, size - (size - 1) ** 2 / 2, (8 - size) ** 2 / 22)
        return xp.where(size <= 1, x, xp.sign(x) * self.k * shape)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class UsersPsi(Psi):
    """k·f(x/k)/f′(0), for a user's function f."""

    function: Traced
    slope: float
    falls: bool = field(metadata={"static": True})

    # Its constants are arrays, so two are never taken for the same.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    @classmethod
    def of(cls, function: Callable[[Any], Any]) -> UsersPsi:
        """Trace and check ``function``."""
        try:
            traced, result = trace(function, np.zeros(()))
        except (TypeError, jax.errors.JAXTypeError) as error:
            raise ValueError(
                "psi cannot be traced by JAX. Write it as a function of one number, with "
                "jax.numpy, and with jnp.where in place of if."
            ) from error
        if getattr(result, "shape", None) != ():
            raise ValueError("psi must return one number for each number that it is given.")
        psi = cls(1.0, traced, 1.0, False)
        x = np.geomspace(1e-8, 1e12, 2001)
        values = psi(x)
        mirrored = psi(-x)
        slopes = (values / x)[x < 1e-7]
        demands = {
            "finite": np.isfinite(values).all(),
            "odd: psi(-x) = -psi(x)": np.allclose(values, -mirrored, rtol=1e-9),
            "zero or positive for x > 0": (values >= 0).all(),
            "linear near zero, with a positive slope": 0 < 0.99 * slopes.max() < slopes.min(),
            "bounded": values.max() < 1.01 * values[x < 1e8].max(),
        }
        for demand, met in demands.items():
            if not met:
                raise ValueError(f"psi must be {demand}. Correct the function.")
        falls = bool((values < 0.999 * np.maximum.accumulate(values)).any())
        return replace(psi, slope=slopes[0], falls=falls)

    @property
    def redescends(self) -> bool:
        return self.falls

    def __call__(self, x: Values) -> Values:
        values = _elementwise(self.function, x / self.k)
        return self.k / self.slope * namespace(x).asarray(values)

    def weight(self, x: Values) -> Values:
        # Nearer to zero, a function such as 1 − exp(−x) is lost in rounding.
        xp = namespace(x)
        size = xp.maximum(xp.abs(x), 1e-8)
        return self(size) / size


@compiled()
def _elementwise(function: Traced, x: Array) -> Array:
    return jnp.vectorize(function)(x)
