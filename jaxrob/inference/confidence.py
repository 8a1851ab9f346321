"""The confidence distribution C(ψ) = Φ(−q(ψ)) of a pivot."""

import functools
import warnings
from statistics import NormalDist
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from jaxrob.inference import pivots, profile
from jaxrob.inference.calibration import ANCHORS, Calibration, Simulated, Student
from jaxrob.inference.checks import FitError, require_choice, require_probability
from jaxrob.inference.interest import Interest
from jaxrob.inference.pivots import Pivot, Target
from jaxrob.inference.profile import CERTAIN, Ending, Walk
from jaxrob.numerics.compiling import compiled
from jaxrob.numerics.padding import pad
from jaxrob.report import plots
from jaxrob.simulation.runner import require_count

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from jaxrob.inference.fitted import Fitted

_PIVOTS = {
    "root": "adjusted profile root",
    "wald": "Wald pivot",
    "score": "score pivot",
    "simulated": "adjusted profile root",
}
_AT_ONCE = 256


class ProfileWarning(UserWarning):
    """A profile is bounded or not monotone, so read its intervals with care."""


class ConfidenceDistribution:
    """Intervals and p-values for one parameter, or one function of the parameters."""

    def __init__(
        self,
        fit: "Fitted",
        target: Target,
        pivot: str,
        scale: Any,
        nu: str | None,
        count: int,
        seed: int,
    ) -> None:
        self._fit, self._objective, self._solved = fit, fit._objective, fit._solved
        self.name = target if isinstance(target, str) else getattr(target, "__name__", "psi")
        self.name = "psi" if self.name == "<lambda>" else self.name
        self._kind = require_choice("pivot", pivot, _PIVOTS)
        kind = "root" if pivot == "simulated" else pivot
        self._pivot = Pivot.read(self._objective, target, kind, scale, nu)
        is_hidden = self._solved.leverage is not None or self._objective.space.undetermined
        if is_hidden and np.isnan(self._error + self._estimate):
            raise FitError(
                f"{self.name!r} has no interval. It reads a coefficient that has no estimate, or "
                "that one cluster decides alone, so that the clusters cannot show its variance."
            )
        self._calibration = Calibration()
        self.notes: list[str] = []  # on the p-values that it has given
        if pivot == "simulated":
            self._calibration = self._simulate(count, seed)
        elif self._objective.has_empirical_variability:
            clusters = fit.independent_count
            self._calibration = Student(
                clusters, float(self._solved.df(self._contrast, clusters)[0])
            )
        if pivot == "wald" and np.isnan(self._roots(np.array([self._estimate]))[0]):
            raise ValueError(f"The scale is not defined at the estimate, {self._estimate:g}.")

    @property
    def method(self) -> str:
        """The pivot and its reference, in words."""
        is_empirical = self._objective.functions.equations is not None and self._kind == "root"
        name = "empirical likelihood root" if is_empirical else _PIVOTS[self._kind]
        return name + self._calibration.name

    @property
    def median(self) -> float:
        """Where C is one half: the estimate, unless the root is simulated."""
        return self.quantile(0.5)

    def quantile(self, probability: float) -> float:
        """The first value, going out from the estimate, at which C is ``probability``."""
        quantile = NormalDist().inv_cdf(require_probability("probability", probability))
        root = float(self._calibration.backward(-quantile))
        if root == 0:
            return self._estimate
        if self._pivot.along is None:
            return float(pivots.wald_end(self._objective, self._solved, self._pivot, root))
        edge = np.copysign(np.inf, -root)
        value, _, walk = self._follow(np.array([edge]), abs(root))
        if walk.ending[0] in (Ending.LEVELS_OFF, Ending.LOST):
            value = np.array([edge])
        with np.errstate(over="ignore"):
            end = float(self._pivot.interest.users(self._objective.space, value)[0])
        if walk.ending[0] != Ending.ARRIVED:
            side = "upper" if root < 0 else "lower"
            self._warn(
                f"never reaches {abs(root):.3g}, so the interval's {side} end is the edge of its "
                f"range, {end:.6g}"
            )
        elif not walk.monotone[0]:
            self._warn("is not monotone; the interval ends at its first crossing")
        return end

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        """The equal-tailed interval."""
        tail = (1 - require_probability("level", level)) / 2
        return self.quantile(tail), self.quantile(1 - tail)

    def root(self, value: ArrayLike) -> Any:
        """q, which is standard normal at the true value."""
        return self._quantiles(value, np.inf)

    def cdf(self, value: ArrayLike) -> Any:
        """C, which is also the one-sided p-value against larger values."""
        return self.pvalue(value, "greater")

    def pdf(self, value: ArrayLike) -> Any:
        """The confidence density C′."""
        values, step = np.asarray(value, dtype=float), 1e-3 * self._error
        before, after = self._quantiles(np.stack([values - step, values + step]), CERTAIN)
        with np.errstate(invalid="ignore"):
            density = np.exp(-((before + after) ** 2) / 8) * (before - after) / (2 * step)
        return np.nan_to_num(density) / np.sqrt(2 * np.pi)

    def curve(self, value: ArrayLike) -> Any:
        """The confidence curve |1 − 2C|: the level of the interval that ends at ``value``."""
        return 1 - self.pvalue(value)

    def pvalue(self, value: ArrayLike = 0.0, alternative: str = "two-sided") -> Any:
        """The p-value of ψ = ``value``, against "two-sided", "greater" or "less" values."""
        from scipy.special import ndtr

        require_choice("alternative", alternative, ("two-sided", "greater", "less"))
        quantile = self._quantiles(value, CERTAIN)
        if alternative == "two-sided":
            return 2 * ndtr(-np.abs(quantile))
        return ndtr(quantile if alternative == "less" else -quantile)

    def evidence(self, low: float, high: float) -> float:
        """C(high) − C(low), the confidence that ψ lies between them. Either may be infinite."""
        if not low <= high:
            raise ValueError(f"low is {low} and high is {high}. Give the smaller first.")
        return float(np.diff(self.cdf([low, high]))[0])

    def tail_influence(self, value: float, data: Any = None) -> pd.Series:
        """The derivative of C(``value``) as a share of the data moves to each row of ``data``.

        By default those are the fitted rows.
        """
        changes = self._fit._robustness.root_influence(self._pivot, float(value), data)
        return changes * self._slope_in_root(value)

    def tail_influence_bound(self, value: float) -> float:
        """The supremum of `tail_influence` over all responses, at the fitted covariates.

        A share ε of outliers moves C(``value``) by at most about ε times this.
        """
        bound = self._fit._robustness.root_influence_bound(self._pivot, float(value))
        return bound if np.isinf(bound) else bound * abs(self._slope_in_root(value))

    def plot(
        self,
        ax: "Axes | None" = None,
        *,
        kind: str = "curve",
        level: float = 0.95,
        label: str | None = None,
    ) -> "Axes":
        """Draw the confidence "curve", the "density" or the "cdf". Pass ``ax`` to overlay."""
        functions = {"curve": self.curve, "density": self.pdf, "cdf": self.cdf}
        function = functions[require_choice("kind", kind, functions)]
        tail, sides, median = (1 - require_probability("level", level)) / 2, [], self.median
        for inner, outer in ((tail, tail / 20), (1 - tail, 1 - tail / 20)):
            with warnings.catch_warnings(action="ignore", category=ProfileWarning):
                ends = (self.quantile(p) for p in (outer, inner, (inner + 0.5) / 2))
                end = next((end for end in ends if np.isfinite(end)), median)
            sides.append(np.linspace(median, end, 60))
        values = np.concatenate([sides[0][::-1], sides[1]])
        return plots.confidence(values, function(values), kind, self.name, level, label, ax)

    def __repr__(self) -> str:
        low, high = self.interval()
        return (
            f"Confidence distribution of {self.name} ({self.method}): median {self.median:.5g}, "
            f"95% interval ({low:.5g}, {high:.5g})"
        )

    @functools.cached_property
    def _estimate(self) -> float:
        return float(self._pivot.interest.value(self._solved.theta))

    @functools.cached_property
    def _contrast(self) -> NDArray:
        interest = self._pivot.interest
        if interest.function is None:
            return interest.picked(np.eye(len(self._solved.theta)))
        return np.asarray(_contrast(interest, self._solved))

    @functools.cached_property
    def _error(self) -> float:
        return float(self._solved.variances(self._contrast)[0] ** 0.5)

    def _quantiles(self, value: ArrayLike, enough: float) -> Any:
        values = np.asarray(value, dtype=float)
        if np.isnan(values).any():
            raise ValueError("value is NaN. Give a number.")
        # A t tail on few degrees of freedom is not yet zero where a normal one is.
        few = isinstance(self._calibration, Student) and self._calibration.df < 1000
        roots = self._roots(values.ravel(), np.inf if few else enough)
        return self._calibration.forward(roots).reshape(values.shape)[()]

    def _roots(self, values: NDArray, enough: float = np.inf) -> NDArray:
        if self._pivot.along is None:
            padded = pad(values, -(-len(values) // _AT_ONCE) * _AT_ONCE)
            return np.asarray(_wald(self._objective, self._solved, self._pivot, padded))[
                : len(values)
            ]
        # Go outwards on one side and then on the other, so that each walk resumes the last.
        gaps, roots = values - self._estimate, np.empty(len(values))
        order = np.lexsort([np.abs(gaps), np.sign(gaps)])
        lost = False
        for start in range(0, len(order), _AT_ONCE):
            some = order[start : start + _AT_ONCE]
            _, roots[some], walks = self._follow(values[some], enough)
            lost |= bool((walks.ending == Ending.LOST).any())
            if walks.is_past_peak.any() and not self.notes:
                self.notes.append(self._past_peak(walks))
        if lost:
            self._warn("cannot be followed that far; the last value that was reached stands in")
        return roots

    def _past_peak(self, walks: Walk) -> str:
        theta = self._objective.space.constrain(walks.peak.eta[walks.is_past_peak.argmax()])
        cause = "" if walks.monotone.all() else ", where the loss falls towards a rival minimum"
        return (
            f"The evidence about {self.name!r} stops growing at "
            f"{float(self._pivot.interest.value(theta)):.4g}{cause}. Values beyond that have the "
            "p-value there."
        )

    def _follow(self, values: NDArray, level: float) -> tuple[NDArray, NDArray, Walk]:
        interest, count = self._pivot.interest, len(values)
        walked = profile.follow(
            self._objective,
            self._solved,
            interest,
            pad(values, _AT_ONCE),
            count,
            float(level),
            self._pivot.along,
        )
        return jax.tree.map(lambda part: np.asarray(part)[:count], walked)

    def _simulate(self, count: int, seed: int) -> Simulated:
        require_count(count)
        objective = self._objective
        if not objective.can_draw:
            raise ValueError("pivot='simulated' needs a model that the data can be drawn from.")
        if count < 100:
            raise ValueError(f"count is {count}. Simulate at least 100 data sets.")
        walks = [self._follow(np.array([np.copysign(np.inf, -r)]), abs(r))[2] for r in ANCHORS]
        reached = np.array([walk.ending[0] == Ending.ARRIVED for walk in walks])
        etas = np.array([walk.last.eta[0] for walk in walks])
        return Simulated.draw(objective, self._pivot, ANCHORS[reached], etas[reached], count, seed)

    def _slope_in_root(self, value: float) -> float:
        """dC/dr."""
        root = self._roots(np.array([float(value)]))[0] + np.array([-1e-4, 0, 1e-4])
        before, quantile, after = self._calibration.forward(root)
        return float(-NormalDist().pdf(quantile) * (after - before) / 2e-4)

    def _warn(self, what: str) -> None:
        pivot = "score pivot" if self._kind == "score" else "profile root"
        warnings.warn(f"The {pivot} of {self.name!r} {what}.", ProfileWarning, stacklevel=3)


_wald = compiled()(jax.vmap(pivots.value_at, in_axes=(None, None, None, 0)))
_contrast = compiled()(Interest.contrast)
