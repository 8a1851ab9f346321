"""The confidence distribution C(ψ) = Φ(−q(ψ)) of the adjusted profile root."""

import functools
import warnings
from statistics import NormalDist
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxrob.inference import profile
from jaxrob.inference.checks import require_probability
from jaxrob.inference.estimate import Estimate, Target, holds_nu, read_interest
from jaxrob.inference.profile import Ending, Walk
from jaxrob.report import plots

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class ProfileWarning(UserWarning):
    """A profile is bounded or not monotone, so read its intervals with care."""


class ConfidenceDistribution:
    """Intervals and p-values for one parameter, or one function of the parameters."""

    def __init__(self, estimate: Estimate, target: Target, nu: str | None) -> None:
        self._space = estimate.objective.space
        self._interest = read_interest(self._space, target)
        self._at_estimate = holds_nu(estimate.objective, nu)
        self._arguments = (estimate.objective, estimate.solved, self._interest)
        self.name = target if isinstance(target, str) else getattr(target, "__name__", "ψ")
        self.name = "ψ" if self.name == "<lambda>" else self.name

    @functools.cached_property
    def median(self) -> float:
        """The estimate, where C is one half."""
        theta, interest = self._arguments[1].theta, self._interest
        return float(
            interest.function(theta) if interest.function else theta[interest.positions][0]
        )

    def quantile(self, probability: float) -> float:
        """The first value, going out from the estimate, at which C is ``probability``."""
        if require_probability("probability", probability) == 0.5:
            return self.median
        quantile = NormalDist().inv_cdf(probability)
        value, _, walk = self._follow(np.copysign(np.inf, quantile), abs(quantile))
        if walk.ending in (Ending.LEVELS_OFF, Ending.LOST):
            value = np.copysign(np.inf, quantile)
        if self._interest.positions is not None:
            chosen = np.arange(len(walk.eta)) == self._interest.positions[0]
            with np.errstate(over="ignore"):
                value = self._space.constrain(np.where(chosen, value, 0.0))[chosen][0]
        if walk.ending != Ending.ARRIVED:
            side = "upper" if quantile > 0 else "lower"
            self._warn(
                f"never reaches {abs(quantile):.3g}, so the interval's {side} end is the edge of "
                f"its range, {value:.6g}"
            )
        elif not walk.monotone:
            self._warn("is not monotone; the interval ends at its first crossing")
        return float(value)

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        """The equal-tailed interval."""
        tail = (1 - require_probability("level", level)) / 2
        return self.quantile(tail), self.quantile(1 - tail)

    def root(self, value: ArrayLike) -> Any:
        """q, which is standard normal at the true value."""
        values = np.asarray(value, dtype=float)
        if np.isnan(values).any():
            raise ValueError("value is NaN. Give a number.")
        found = [self._follow(v, np.inf)[1:] for v in values.flat]
        if any(walk.ending == Ending.LOST for _, walk in found):
            self._warn("cannot be followed that far; the last value that was reached stands in")
        return np.reshape([root for root, _ in found], values.shape)[()]

    def cdf(self, value: ArrayLike) -> Any:
        """C, which is also the one-sided p-value against larger values."""
        from scipy.special import ndtr

        return ndtr(-self.root(value))

    def pvalue(self, value: ArrayLike = 0.0) -> Any:
        """The two-sided p-value."""
        from scipy.special import ndtr

        return 2 * ndtr(-np.abs(self.root(value)))

    def plot(
        self, ax: "Axes | None" = None, *, level: float = 0.95, label: str | None = None
    ) -> "Axes":
        """Draw the confidence curve |1 − 2C|, with a line at ``level``."""
        tail, sides = (1 - require_probability("level", level)) / 2, []
        for inner, outer in ((tail, tail / 20), (1 - tail, 1 - tail / 20)):
            with warnings.catch_warnings(action="ignore", category=ProfileWarning):
                ends = (self.quantile(p) for p in (outer, inner, (inner + 0.5) / 2))
                end = next((end for end in ends if np.isfinite(end)), self.median)
            sides.append(np.linspace(self.median, end, 60))
        values = np.concatenate([sides[0][::-1], sides[1]])
        return plots.confidence_curve(values, self.cdf(values), self.name, level, label, ax)

    def __repr__(self) -> str:
        low, high = self.interval()
        return (
            f"Confidence distribution of {self.name}: median {self.median:.5g}, "
            f"95% interval ({low:.5g}, {high:.5g})"
        )

    def _follow(self, value: float, level: float) -> tuple[Any, Any, Walk]:
        walked = profile.follow(*self._arguments, float(value), float(level), self._at_estimate)
        return jax.device_get(walked)

    def _warn(self, what: str) -> None:
        warnings.warn(f"The profile root of {self.name!r} {what}.", ProfileWarning, stacklevel=3)
