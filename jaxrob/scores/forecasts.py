"""Rules from the verification of forecasts: for quantiles, moments, kernels and tails."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxrob.checks import require_probability
from jaxrob.families import Censored
from jaxrob.numerics.arrays import AnyArray
from jaxrob.scores.rules import BuiltIn, Rule, crps, log


def pinball(residual: Array, level: AnyArray) -> Array:
    """The loss whose minimum is the quantile of that level."""
    return residual * (level - (residual < 0))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Quantile(BuiltIn):
    """The rule that `quantile` or `interval` returns."""

    levels: AnyArray
    factor: AnyArray
    name: str = field(metadata={"static": True})

    has_kinks: ClassVar[bool] = True

    def varying(self, distribution: Any, y: Array) -> Array:
        losses = pinball(y - distribution.quantile(self.levels), self.levels)
        return jnp.sum(losses) * self.factor

    def __repr__(self) -> str:
        return self.name


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class DawidSebastiani(BuiltIn):
    """(y − μ)ᵀΣ⁻¹(y − μ) + log det Σ, which reads only the mean and the covariance."""

    def varying(self, distribution: Any, y: Array) -> Array:
        mean, covariance = distribution.moments()
        if not jnp.ndim(covariance):
            return (y - mean) ** 2 / covariance + jnp.log(covariance)
        gap = y - mean
        return gap @ jnp.linalg.inv(covariance) @ gap + jnp.linalg.slogdet(covariance)[1]

    def __repr__(self) -> str:
        return "dawid_sebastiani"


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Energy(BuiltIn):
    """E‖Y − y‖ − ½E‖Y − Y′‖, which for one number is the CRPS."""

    def varying(self, distribution: Any, y: Array) -> Array:
        if not jnp.ndim(y):
            return crps(distribution, y)
        return distribution.mean_distance(y) - distribution.mean_difference() / 2


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class GaussianKernel(BuiltIn):
    """The rule that `gaussian_kernel` returns."""

    bandwidth: AnyArray

    def varying(self, distribution: Any, y: Array) -> Array:
        with_value, with_another = distribution.kernel_means(y, self.bandwidth)
        return (1 + with_another) / 2 - with_value

    def __repr__(self) -> str:
        return f"gaussian_kernel({self.bandwidth})"


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Thresholded(BuiltIn):
    """Another rule, for a distribution and a value that are both censored at the same limits."""

    rule: BuiltIn
    lower: AnyArray | None
    upper: AnyArray | None
    name: str = field(metadata={"static": True})

    has_jumps: ClassVar[bool] = True
    ignores_shifts: ClassVar[bool] = False

    def varying(self, distribution: Any, y: Array) -> Array:
        censored = Censored(distribution, self.lower, self.upper)
        return self.rule(censored, jnp.clip(y, self.lower, self.upper))

    def __repr__(self) -> str:
        return f"{self.name}(lower={self.lower}, upper={self.upper})"


dawid_sebastiani = DawidSebastiani()
energy = Energy()


def quantile(level: ArrayLike) -> Rule:
    """The quantile score, (1{y < q} − level)·(q − y) at the distribution's quantile q.

    For a list of levels it is the sum. One level determines only one of a row's parameters.
    """
    levels = [require_probability("level", one) for one in np.ravel(level).tolist()]
    return Quantile(np.array(levels), 1.0, f"quantile({', '.join(map(str, levels))})")


def interval(level: float) -> Rule:
    """The interval score: the width of the central interval that covers ``level``, and its miss.

    A value outside adds its distance from the interval, times 2/(1 − level).
    """
    tail = (1 - require_probability("level", level)) / 2
    return Quantile(np.array([tail, 1 - tail]), 1 / tail, f"interval({level})")


def gaussian_kernel(bandwidth: float = 1.0) -> Rule:
    """½ + ½E k(Y, Y′) − E k(Y, y), for k = exp(−distance²/(2·bandwidth²)).

    Its influence is bounded. The bandwidth is in the units of the response.
    """
    if not 0 < bandwidth < np.inf:
        raise ValueError(f"bandwidth is {bandwidth}. Give a positive number.")
    return GaussianKernel(float(bandwidth))


def censored_likelihood(lower: float | None = None, upper: float | None = None) -> Rule:
    """The log score between two thresholds. Of a value beyond one, it scores only that it is so.

    With ``lower`` alone it fits the upper tail.
    """
    return Thresholded(log, *_read_thresholds(lower, upper), "censored_likelihood")


def threshold_crps(lower: float | None = None, upper: float | None = None) -> Rule:
    """The CRPS between two thresholds, ∫(F(t) − 1{y ≤ t})² dt from ``lower`` to ``upper``."""
    return Thresholded(crps, *_read_thresholds(lower, upper), "threshold_crps")


def _read_thresholds(lower: Any, upper: Any) -> tuple[float | None, float | None]:
    low = -np.inf if lower is None else float(lower)
    high = np.inf if upper is None else float(upper)
    if not low < high or np.isinf([low, high]).all():
        raise ValueError(
            f"lower is {lower} and upper is {upper}. Give one threshold, or two in order."
        )
    return None if np.isinf(low) else low, None if np.isinf(high) else high
