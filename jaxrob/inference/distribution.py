"""What any confidence distribution offers, from its normal score q(ψ) and its quantiles."""

import warnings
from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import ArrayLike, NDArray
lazy from matplotlib.axes import Axes
lazy from scipy.special import ndtr

from jaxrob.checks import ProfileWarning, require_choice, require_probability
from jaxrob.report import plots

_DENSITY_STEP = 1e-3  # in standard errors; it balances the profile's tolerance against curvature
_PLOTTED_POINTS = 60  # on each side


class ConfidenceDistribution(ABC):
    """Intervals and p-values for one quantity, from C(ψ) = Φ(−q(ψ))."""

    name: str
    notes: list[str]

    @property
    @abstractmethod
    def method(self) -> str:
        """How it was made, in words."""

    @property
    @abstractmethod
    def estimate(self) -> float:
        """Of the quantity."""

    @abstractmethod
    def quantile(self, probability: float) -> float:
        """The first value, going out from the estimate, at which C is ``probability``."""

    @property
    def median(self) -> float:
        """Where C is one half: the estimate, unless the reference corrects it for bias."""
        return self.quantile(0.5)

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        """The equal-tailed interval."""
        tail = (1 - require_probability("level", level)) / 2
        return self.quantile(tail), self.quantile(1 - tail)

    def root(self, value: ArrayLike) -> NDArray | float:
        """q, which is standard normal at the true value."""
        return self._quantiles(value, is_exact=True)

    def cdf(self, value: ArrayLike) -> NDArray | float:
        """C, which is also the one-sided p-value against larger values."""
        return self.pvalue(value, "greater")

    def pdf(self, value: ArrayLike) -> NDArray | float:
        """The confidence density C′."""
        values = np.asarray(value, dtype=float)
        step = _DENSITY_STEP * self._error
        either_side = np.stack([values - step, values + step])
        before, after = self._quantiles(either_side)
        with np.errstate(invalid="ignore"):
            density = np.exp(-((before + after) ** 2) / 8) * (before - after) / (2 * step)
        return np.nan_to_num(density) / np.sqrt(2 * np.pi)

    def curve(self, value: ArrayLike) -> NDArray | float:
        """The confidence curve |1 − 2C|: the level of the interval that ends at ``value``."""
        return 1 - self.pvalue(value)

    def pvalue(self, value: ArrayLike = 0.0, alternative: str = "two-sided") -> NDArray | float:
        """The p-value of ψ = ``value``, against "two-sided", "greater" or "less" values."""
        require_choice("alternative", alternative, ("two-sided", "greater", "less"))
        quantile = self._quantiles(value)
        if alternative == "two-sided":
            return 2 * ndtr(-np.abs(quantile))
        return ndtr(quantile if alternative == "less" else -quantile)

    def evidence(self, low: float, high: float) -> float:
        """C(high) − C(low), the confidence that ψ lies between them. Either may be infinite."""
        if not low <= high:
            raise ValueError(f"low is {low} and high is {high}. Give the smaller first.")
        return float(np.diff(self.cdf([low, high]))[0])

    def plot(
        self,
        ax: Axes | None = None,
        *,
        kind: str = "curve",
        level: float = 0.95,
        label: str | None = None,
    ) -> Axes:
        """Draw the confidence "curve", the "density" or the "cdf". Pass ``ax`` to overlay."""
        functions = {"curve": self.curve, "density": self.pdf, "cdf": self.cdf}
        function = functions[require_choice("kind", kind, functions)]
        tail = (1 - require_probability("level", level)) / 2
        median = self.median
        sides = []
        # Go some way past each end of the interval, or else as far as there is a finite value.
        for inner, outer in ((tail, tail / 20), (1 - tail, 1 - tail / 20)):
            with warnings.catch_warnings(action="ignore", category=ProfileWarning):
                ends = (self.quantile(p) for p in (outer, inner, (inner + 0.5) / 2))
                end = next((end for end in ends if np.isfinite(end)), median)
            sides.append(np.linspace(median, end, _PLOTTED_POINTS))
        values = np.concatenate([sides[0][::-1], sides[1]])
        return plots.confidence(
            values, np.asarray(function(values)), kind, self.name, level, label, ax
        )

    def __repr__(self) -> str:
        low, high = self.interval()
        return (
            f"Confidence distribution of {self.name} ({self.method}): median {self.median:.5g}, "
            f"95% interval ({low:.5g}, {high:.5g})"
        )

    @property
    @abstractmethod
    def _error(self) -> float:
        """The standard error."""

    @abstractmethod
    def _scores(self, values: NDArray, is_exact: bool) -> NDArray:
        """q. Unless it ``is_exact``, it may stop growing where C has rounded to 0 or 1."""

    def _quantiles(self, value: ArrayLike, is_exact: bool = False) -> NDArray:
        values = np.asarray(value, dtype=float)
        if np.isnan(values).any():
            raise ValueError("value is NaN. Give a number.")
        return self._scores(values.ravel(), is_exact).reshape(values.shape)[()]
