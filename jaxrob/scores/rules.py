"""Scoring rules. A rule is any function ``rule(distribution, y)`` that returns a loss."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrob.numerics.arrays import AnyArray
from jaxrob.numerics.derivatives import through_scalars
from jaxrob.numerics.ranges import Range

Rule = Callable[..., Array]  # of a distribution and a value, and perhaps of the row too

_NEARLY_LOG = 1.01


class BuiltIn(ABC):
    """A rule that is a pytree."""

    has_kinks: ClassVar[bool] = False  # whether its slope jumps as the parameters move...
    has_jumps: ClassVar[bool] = False  # ...or only as the value does
    ignores_shifts: ClassVar[bool] = True  # of a distribution and its value together

    @property
    def constant(self) -> float:
        """A part of the score that `varying` leaves out, lest the rest be lost in rounding."""
        return 0.0

    @abstractmethod
    def varying(self, distribution: Any, y: Array) -> Array:
        """The score less its `constant`."""

    def __call__(self, distribution: Any, y: Array) -> Array:
        return self.varying(distribution, y) + self.constant

    def __repr__(self) -> str:
        return type(self).__name__.lower()


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Log(BuiltIn):
    """The logarithmic score, −log f(y), whose minimum is the maximum likelihood estimate."""

    def varying(self, distribution: Any, y: Array) -> Array:
        return -distribution.log_prob(y)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Crps(BuiltIn):
    """The continuous ranked probability score, ∫(F(t) − 1{y ≤ t})² dt = E|Y − y| − ½E|Y − Y′|."""

    def varying(self, distribution: Any, y: Array) -> Array:
        if getattr(distribution, "is_multivariate", False):
            raise ValueError("The CRPS needs a response of one number. Use scores.energy.")
        distance = through_scalars(type(distribution).mean_distance, distribution, y)
        return distance - distribution.mean_difference() / 2


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Hyvarinen(BuiltIn):
    """Hyvärinen's score, Δℓ + ½‖∇ℓ‖² for ℓ = log f, which needs no normalising constant.

    On a half line or an interval it is Σ h·(ℓ″ + ½ℓ′²) + h′·ℓ′, where h is the product of the
    squared distances from the ends (Hyvärinen, 2007).
    """

    def varying(self, distribution: Any, y: Array) -> Array:
        if getattr(distribution, "is_discrete", False):
            raise ValueError("The Hyvärinen score needs a density. For counts, use scores.brier.")
        kernel = getattr(distribution, "log_kernel", distribution.log_prob)
        support = getattr(distribution, "support", None)
        ends = Range(*support) if isinstance(support, tuple) else Range(-np.inf, np.inf)
        slope = jax.grad(lambda at: jnp.sum(kernel(at.reshape(jnp.shape(y)))))

        def flux(at: Array) -> tuple[Array, Array]:
            weighted = slope(at)
            for end, is_finite in zip(ends, (ends.has_low, ends.has_high), strict=True):
                weighted *= (at - end) ** 2 if is_finite else 1.0
            return weighted, weighted @ slope(at)

        divergence, square = jax.jacfwd(flux, has_aux=True)(jnp.ravel(jnp.asarray(y, float)))
        return jnp.trace(divergence) + square / 2


@dataclass(frozen=True, repr=False)
class PowerRule(BuiltIn):
    """A rule that weighs each value by f(y)^(γ−1)."""

    gamma: AnyArray
    nearly_log: bool = field(default=False, metadata={"static": True})

    @property
    def constant(self) -> float:
        return -1.0 * self.nearly_log

    def weight(self, distribution: Any, y: Array) -> Array:
        """f(y)^(γ−1) over its mean, and at most 1."""
        power = jnp.exp((self.gamma - 1) * distribution.log_prob(y))
        return jnp.minimum(power / distribution.power_integral(self.gamma), 1.0)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Tsallis(PowerRule):
    """The rule that `tsallis` returns."""

    def varying(self, distribution: Any, y: Array) -> Array:
        alpha = self.gamma - 1
        integral = distribution.power_integral(self.gamma)
        if self.nearly_log:
            return alpha * (integral - 1) - self.gamma * jnp.expm1(alpha * distribution.log_prob(y))
        return alpha * integral - self.gamma * jnp.exp(alpha * distribution.log_prob(y))

    def __repr__(self) -> str:
        return f"tsallis({_shown(self.gamma)})"


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class PseudoSpherical(PowerRule):
    """The rule that `pseudo_spherical` returns."""

    def varying(self, distribution: Any, y: Array) -> Array:
        norm = jnp.log(distribution.power_integral(self.gamma)) / self.gamma
        exponent = (self.gamma - 1) * (distribution.log_prob(y) - norm)
        return -(jnp.expm1 if self.nearly_log else jnp.exp)(exponent)

    def __repr__(self) -> str:
        return f"pseudo_spherical({_shown(self.gamma)})"


@dataclass(frozen=True)
class TsallisToChoose:
    """A Tsallis score whose γ the fit chooses: for an efficiency, or else from the data."""

    efficiency: float | None
    target: Any
    largest: float = 2.0  # γ, for an efficiency; beyond Brier's rule the estimates are unstable

    def __call__(self, distribution: Any, y: Array) -> Array:
        raise ValueError("This rule has no γ until a fit chooses one. Use that fit's `score`.")


log = Log()
crps = Crps()
hyvarinen = Hyvarinen()
brier = Tsallis(2.0)


def tsallis(
    gamma: AnyArray | None = None, *, efficiency: float | None = None, target: Any = None
) -> Rule:
    """The Tsallis score, (γ − 1)·∫f^γ − γ·f(y)^(γ−1), after Dawid, Musio and Ventura (2016).

    It is the density power divergence with α = γ − 1. A larger γ is more robust and less efficient:
    1.35 keeps 90% efficiency for a normal mean.

    Args:
        gamma: A number above 1, or "auto" for the γ with the least estimated mean squared error.
        efficiency: In place of ``gamma``, the efficiency to keep under the model.
        target: What either choice is for: a parameter's name, a list of them, or a function of
            the parameters. By default it is all of them.
    """
    if (gamma is None) == (efficiency is None):
        raise ValueError("Give either gamma, like tsallis(1.25), or an efficiency, like 0.9.")
    if efficiency is not None and not 0 < efficiency < 1:
        raise ValueError(f"efficiency is {efficiency}. Give a number between 0 and 1.")
    if efficiency is not None or (isinstance(gamma, str) and gamma == "auto"):
        return TsallisToChoose(efficiency, target)
    return Tsallis(*_read_gamma(gamma))


def pseudo_spherical(gamma: AnyArray) -> Rule:
    """The pseudo-spherical score, −f(y)^(γ−1) / (∫f^γ)^(1−1/γ), or γ-divergence.

    Unlike the Tsallis score, it leaves a scale unbiased by outliers that are far out.
    """
    return PseudoSpherical(*_read_gamma(gamma))


def _read_gamma(gamma: Any) -> tuple[AnyArray, bool]:
    if isinstance(gamma, jax.core.Tracer):
        return gamma, False
    if isinstance(gamma, str) or np.ndim(gamma) or not 1 < gamma < np.inf:
        raise ValueError(f"gamma is {gamma}. Give one number above 1; for γ = 1, use scores.log.")
    return float(gamma), bool(gamma < _NEARLY_LOG)


def _shown(gamma: AnyArray) -> str:
    return f"{gamma:.6g}" if isinstance(gamma, float) and gamma >= _NEARLY_LOG else str(gamma)
