"""Distributions from a user's log density, from an exponential family, or from numpyro."""

import copy
from collections.abc import Callable
from typing import Any, ClassVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrob.families.base import Distribution
from jaxrob.families.discrete import Discrete
from jaxrob.numerics.arrays import AnyArray
from jaxrob.numerics.derivatives import frozen_where

_LINE = (-np.inf, np.inf)


class FromLogDensity(Distribution):
    """What `from_log_density` returns."""

    may_exclude: ClassVar[bool] = True

    def __init__(self, log_density: Callable[[Array], Any], support: Any, normalised: bool) -> None:
        self.log_density = log_density
        self.support = support
        self.normalised = normalised

    def log_kernel(self, y: AnyArray) -> Array:
        return jnp.asarray(self.log_density(cast(Array, y)), float)

    def log_prob(self, y: AnyArray) -> Array:
        """−∞ where the user's function is NaN, as it may be outside a support that moves."""
        if self.is_discrete or jnp.ndim(y):
            return self._log_prob_inside(y)
        y = jnp.asarray(y, float)
        is_outside = ~(jax.lax.stop_gradient(self.log_kernel(y)) > -jnp.inf)
        log = jnp.where(is_outside, -jnp.inf, frozen_where(is_outside.all(), self.log_kernel, y))
        return log if self.normalised else log - self._log_normaliser

    def _log_prob_inside(self, y: AnyArray) -> Array:
        return self.log_kernel(y) if self.normalised else self.log_kernel(y) - self._log_normaliser

    @property
    def _log_normaliser(self) -> Array:
        # Measure from the peak, so that a kernel of any size has masses that can be represented.
        probe = copy.copy(self)
        probe.normalised = True
        peak = jax.lax.stop_gradient(self.log_kernel(probe.typical_value()))
        probe.log_density = lambda y: self.log_density(y) - peak
        return peak + jnp.log(jnp.sum(probe.quadrature()[1]))


class FromLogMass(FromLogDensity, Discrete):
    """What it returns for counts."""

    may_exclude: ClassVar[bool] = False


def from_log_density(
    log_density: Callable[[Array], Any],
    support: tuple[AnyArray, AnyArray] = _LINE,
    *,
    discrete: bool = False,
    normalised: bool = True,
) -> Distribution:
    """The distribution with ``log_density(y)``, which may read the model's parameters.

    It may have up to four modes, and be −∞ or NaN outside a support that moves. An end that moves
    must be in ``support`` unless the density falls to zero there. A ``discrete`` one must be
    written with ``gammaln``, as it is also read between integers. With ``normalised=False`` it
    need not integrate to 1.

    >>> logistic = from_log_density(lambda y: -y - 2 * jnp.logaddexp(0, -y))
    >>> print(f"{logistic.power_integral(2.0):.6f}")
    0.166667
    """
    if not callable(log_density) or len(support) != 2:
        raise ValueError("Give a function of y, and a support like (0, np.inf).")
    return (FromLogMass if discrete else FromLogDensity)(log_density, tuple(support), normalised)


def exponential_family(
    statistic: Callable[[Array], Any],
    cumulant: Callable[[Array], Any],
    support: tuple[float, float] = _LINE,
    *,
    base: Callable[[Array], Any] | None = None,
    discrete: bool = False,
) -> Callable[[Any], Distribution]:
    """The family f(y) = exp(θᵀ·statistic(y) − cumulant(θ) + base(y)), as a function of θ.

    Without a ``base``, ∫f^γ = exp(c(γθ) − γc(θ)). With one, it needs quadrature.

    >>> exponential = exponential_family(lambda y: -y, lambda rate: -jnp.log(rate), (0, np.inf))
    >>> print(f"{exponential(3.0).power_integral(2.0):.6f}")
    1.500000
    """

    class Member(FromLogMass if discrete else FromLogDensity):  # type: ignore[misc]
        def __init__(self, natural: Any) -> None:
            self.natural = natural = jnp.asarray(natural, float)

            def log_density(y: Array) -> Array:
                linear = jnp.dot(jnp.asarray(statistic(y)).T, natural) - cumulant(natural)
                return linear + base(y) if base else linear

            super().__init__(log_density, support, True)

        def power_integral(self, gamma: AnyArray) -> Array:
            if base is not None:
                return super().power_integral(gamma)
            return jnp.exp(cumulant(self.natural * gamma) - gamma * cumulant(self.natural))

    return Member


class _Numpyro(FromLogDensity):
    def __init__(self, inner: Any) -> None:
        self.inner = inner
        limits = getattr(inner.support, "base_constraint", inner.support)
        is_binary = inner.is_discrete and not vars(limits)
        low = getattr(limits, "lower_bound", 0.0 if is_binary else -np.inf)
        high = getattr(limits, "upper_bound", 1.0 if is_binary else np.inf)
        # Its own check would refuse the values between integers that a wide sum reads.
        unchecked = copy.copy(inner)
        unchecked._validate_args = False
        super().__init__(unchecked.log_prob, (low, high), True)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        return self.inner.sample(key, sample_shape).astype(float)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "inner"), name)


class _NumpyroDiscrete(_Numpyro, Discrete):
    may_exclude: ClassVar[bool] = False


def as_distribution(candidate: Any) -> Any:
    """A numpyro distribution of one number, with this package's methods; anything else as it is."""
    if not hasattr(candidate, "arg_constraints") or candidate.shape():
        return candidate
    return (_NumpyroDiscrete if candidate.is_discrete else _Numpyro)(candidate)
