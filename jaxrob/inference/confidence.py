"""The confidence distribution C(ψ) = Φ(−q(ψ)) of a pivot."""

import functools
from statistics import NormalDist

import jax
import numpy as np
import pandas as pd
from jax import Array
from numpy.typing import NDArray
lazy from scipy.special import ndtr

from jaxrob.checks import (
    FitError,
    ProfileWarning,
    require_choice,
    require_count,
    require_probability,
    warn,
)
from jaxrob.inference.analysis.calibration import ANCHORS, AgainstT, Calibration, Simulated
from jaxrob.inference.analysis.robustness import Robustness
from jaxrob.inference.distribution import ConfidenceDistribution
from jaxrob.inference.kernels.kernel import Solved
from jaxrob.inference.kernels.objective import Objective
from jaxrob.inference.kernels.units import Function
from jaxrob.inference.profiles.interest import Interest
from jaxrob.inference.profiles.pivots import ProfilePivot, WaldPivot
from jaxrob.inference.profiles.profile import Visit, follow
from jaxrob.inference.profiles.walk import Ending, Walk
from jaxrob.inference.setup.choices import Target, read_pivot, read_reference
from jaxrob.inference.setup.examining import require_unit_mass
from jaxrob.inference.setup.source import Source
from jaxrob.numerics.compiling import compiled
from jaxrob.numerics.padding import pad
from jaxrob.tables.columns import TableLike

_PIVOTS = ("root", "wald", "score", "simulated")
_AT_ONCE = 256  # values that one call of a kernel takes, so that any number share its program
_FEWEST_DRAWS = 100  # with fewer, a simulated root knows nothing of its tails
_ROOT_STEP = 1e-4  # for a derivative; it balances the profile's tolerance against curvature


class OfPivot(ConfidenceDistribution):
    """That of one fit's parameter, or of one function of its parameters."""

    def __init__(
        self,
        objective: Objective,
        solved: Solved,
        source: Source,
        target: Target,
        pivot: str,
        scale: str | Function | None,
        nu: str | None,
        reference: str | None,
        count: int,
        seed: int,
    ) -> None:
        self._objective = objective
        self._solved = solved
        self._robustness = Robustness(objective, solved, source)
        self.name = target if isinstance(target, str) else getattr(target, "__name__", "psi")
        self.name = "psi" if self.name == "<lambda>" else self.name
        self.notes: list[str] = []  # on the p-values that it has given
        require_choice("pivot", pivot, _PIVOTS)
        self._kind = "root" if pivot == "simulated" else pivot
        self._pivot = read_pivot(objective, target, self._kind, scale, nu)
        may_be_hidden = solved.leverage is not None or objective.space.undetermined
        if may_be_hidden and np.isnan(self._error + self.estimate):
            raise FitError(
                f"{self.name!r} has no interval. It reads a coefficient that has no estimate, or "
                "that one cluster decides alone, so that the clusters cannot show its variance."
            )
        self._calibration = Calibration()
        uncertainty = solved.uncertainty(objective, objective.units.counted_on_host())
        if pivot == "simulated":
            self._calibration = self._simulate(count, seed)
        elif read_reference(reference) and uncertainty is not None:
            self._calibration = AgainstT(uncertainty.student(self._contrast, pivot), pivot)
        if pivot == "wald" and np.isnan(self._roots(np.array([self.estimate]))[0]):
            raise ValueError(f"The scale is not defined at the estimate, {self.estimate:g}.")

    @property
    def method(self) -> str:
        """The pivot and its reference, in words."""
        names = {"root": self._objective.root_name, "wald": "Wald pivot", "score": "score pivot"}
        return names[self._kind] + self._calibration.name

    @functools.cached_property
    def estimate(self) -> float:
        """The target at the fitted parameters."""
        return float(self._pivot.interest.value(self._solved.theta))

    def quantile(self, probability: float) -> float:
        """The first value, going out from the estimate, at which C is ``probability``."""
        root = self.root_of(probability)
        if root == 0:
            return self.estimate
        if isinstance(self._pivot, WaldPivot):
            return float(self._pivot.place_of(self._objective, self._solved, root))
        edge = np.array([np.copysign(np.inf, -root)])
        reached, _, walk = self._follow(edge, abs(root))
        value = np.where(walk.is_endless, edge, reached)
        with np.errstate(over="ignore"):
            end = float(self._pivot.interest.users(self._objective.space, value)[0])
        if not walk.ended(Ending.ARRIVED)[0]:
            self._require_integrals(walk)
            side = "upper" if root < 0 else "lower"
            self._warn(
                f"never reaches {abs(root):.3g}, so the interval's {side} end is the edge of its "
                f"range, {end:.6g}"
            )
        elif not walk.monotone[0]:
            self._warn("is not monotone; the interval ends at its first crossing")
        return end

    def tail_influence(self, value: float, data: TableLike = None) -> pd.Series:
        """The derivative of C(``value``) as a share of the data moves to each row of ``data``.

        By default those are the fitted rows.
        """
        changes = self._robustness.root_influence(self._pivot, float(value), data)
        return changes * self._slope_in_root(value)

    def tail_influence_bound(self, value: float) -> float:
        """The supremum of `tail_influence` over all responses, at the fitted covariates.

        A share ε of outliers moves C(``value``) by at most about ε times this.
        """
        bound = self._robustness.root_influence_bound(self._pivot, float(value))
        return bound if np.isinf(bound) else bound * abs(self._slope_in_root(value))

    def root_of(self, probability: float) -> float:
        """The pivot's own value r, before its reference, where C is ``probability``."""
        quantile = NormalDist().inv_cdf(require_probability("probability", probability))
        return float(self._calibration.backward(-quantile))

    def root_beyond(self, pvalue: float) -> float:
        """The size of r from which the two-sided p-value is no more than that, on either side."""
        if not pvalue:
            return self._calibration.certain_root
        return max(abs(self.root_of(share)) for share in (pvalue / 2, 1 - pvalue / 2))

    def pvalue_of(self, root: float) -> float:
        """The two-sided p-value where r is ``root``."""
        return float(2 * ndtr(-np.abs(self._calibration.forward(np.asarray(root)))))

    def pvalue_up_to(self, value: float, enough: float) -> float:
        """The two-sided p-value, or a bound on it once the size of r is ``enough``."""
        return self.pvalue_of(self._roots(np.array([value]), enough)[0])

    def wald_root(self, value: float) -> float:
        """About what r is at ``value``."""
        return (self.estimate - value) / self._error

    @functools.cached_property
    def _contrast(self) -> NDArray:
        interest = self._pivot.interest
        if interest.function is None:
            return interest.picked(np.eye(len(self._solved.theta)))
        return np.asarray(_contrast(interest, self._solved))

    @functools.cached_property
    def _error(self) -> float:
        return float(self._solved.variances(self._contrast)[0] ** 0.5)

    def _scores(self, values: NDArray, is_exact: bool) -> NDArray:
        enough = np.inf if is_exact else self._calibration.certain_root
        return self._calibration.forward(self._roots(values, enough))

    def _roots(self, values: NDArray, enough: float = np.inf) -> NDArray:
        """r at each value. A profile is followed only until r is ``enough``."""
        if isinstance(self._pivot, WaldPivot):
            padded = pad(values, -(-len(values) // _AT_ONCE) * _AT_ONCE)
            roots = np.asarray(_wald(self._pivot, self._objective, self._solved, padded))
            return roots[: len(values)]
        # Go outwards on one side and then on the other, so that each walk resumes the last.
        gaps = values - self.estimate
        roots = np.empty(len(values))
        order = np.lexsort([np.abs(gaps), np.sign(gaps)])
        lost = False
        for start in range(0, len(order), _AT_ONCE):
            some = order[start : start + _AT_ONCE]
            _, roots[some], walks = self._follow(values[some], enough)
            lost |= bool(walks.ended(Ending.LOST).any())
            if walks.is_past_peak.any() and not self.notes:
                self.notes.append(self._past_peak(walks))
        if lost:
            self._warn("cannot be followed that far; the last value that was reached stands in")
        return roots

    def _require_integrals(self, walk: Walk) -> None:
        """A profile that was lost where an integral failed says nothing about the data."""
        modelled = self._robustness.source.modelled
        if modelled is not None and walk.ended(Ending.LOST)[0]:
            theta = self._objective.space.constrain(np.asarray(walk.peak.eta)[0])
            require_unit_mass(modelled, self._objective.units, theta, 0 * theta)

    def _past_peak(self, walks: Walk) -> str:
        theta = self._objective.space.constrain(walks.peak.eta[walks.is_past_peak.argmax()])
        cause = "" if walks.monotone.all() else ", where the loss falls towards a rival minimum"
        return (
            f"The evidence about {self.name!r} stops growing at "
            f"{float(self._pivot.interest.value(theta)):.4g}{cause}. Values beyond that have the "
            "p-value there."
        )

    def _follow(self, values: NDArray, level: float) -> Visit:
        pivot = self._pivot
        assert isinstance(pivot, ProfilePivot)
        fit = self._objective.unnamed, self._solved
        padded = pad(values, _AT_ONCE)
        visits = follow(
            *fit, pivot.interest, pivot.along, padded, len(values), np.full(_AT_ONCE, level)
        )
        return jax.tree.map(lambda part: np.asarray(part)[: len(values)], visits)

    def _simulate(self, count: int, seed: int) -> Simulated:
        require_count(count)
        objective = self._solved.without_rejected(self._objective)
        if not objective.can_draw:
            raise ValueError("pivot='simulated' needs a model that the data can be drawn from.")
        if count < _FEWEST_DRAWS:
            raise ValueError(f"count is {count}. Simulate at least {_FEWEST_DRAWS} data sets.")
        walks = [self._follow(np.array([np.copysign(np.inf, -r)]), abs(r)).walk for r in ANCHORS]
        reached = np.array([walk.ended(Ending.ARRIVED)[0] for walk in walks])
        etas = np.array([walk.last.eta[0] for walk in walks])
        return Simulated.draw(objective, self._pivot, ANCHORS[reached], etas[reached], count, seed)

    def _slope_in_root(self, value: float) -> float:
        """dC/dr."""
        root = self._roots(np.array([float(value)]))[0] + _ROOT_STEP * np.array([-1, 0, 1])
        before, quantile, after = self._calibration.forward(root)
        return float(-NormalDist().pdf(quantile) * (after - before) / (2 * _ROOT_STEP))

    def _warn(self, what: str) -> None:
        pivot = "score pivot" if self._kind == "score" else "profile root"
        warn(f"The {pivot} of {self.name!r} {what}.", ProfileWarning)


@compiled()
def _wald(pivot: WaldPivot, objective: Objective, solved: Solved, values: Array) -> Array:
    return jax.vmap(functools.partial(pivot.value_at, objective, solved))(values)


_contrast = compiled()(Interest.contrast)
