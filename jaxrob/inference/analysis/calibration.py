"""Increasing maps from a pivot r to a q that is closer to standard normal, and back."""

from dataclasses import dataclass

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray
lazy from scipy.special import ndtr, ndtri

from jaxrob.checks import ConvergenceWarning, FitError, warn
from jaxrob.inference.kernels import kernel
from jaxrob.inference.kernels.objective import Objective
from jaxrob.inference.kernels.uncertainties import Student
from jaxrob.inference.profiles.pivots import Pivot
from jaxrob.inference.profiles.walk import CERTAIN
from jaxrob.results.tails import t_quantile, t_tail
from jaxrob.simulation.runner import run_batch

ANCHORS = np.array([-3.0, -1.5, 0.0, 1.5, 3.0])  # the values of r at whose ψ the root is simulated
_GRID = np.linspace(-8, 8, 641)  # of r; fine beside the bandwidth, and wider than any draws
_BANDWIDTH = 0.15  # in standard deviations of the draws; near the best for a cdf from thousands
_FEWEST_BEYOND = 3  # draws, for a tail to count as known
_NEARLY_NORMAL = 1000  # degrees of freedom from which a t tail vanishes where a normal one does
_NEARLY_ONE = 0.99


class Calibration:
    """q = r."""

    name = ""

    @property
    def certain_root(self) -> float:
        """An r beyond which the tail is zero, so that a profile need be followed no further."""
        return CERTAIN

    def forward(self, root: NDArray) -> NDArray:
        """q from r."""
        return root

    def backward(self, quantile: float) -> float:
        """r from q."""
        return quantile


@dataclass(frozen=True)
class AgainstT(Calibration):
    """By way of Student's t, for a ``kind`` of pivot."""

    student: Student
    kind: str

    @property
    def name(self) -> str:  # type: ignore[override]
        """A model without a spread has only its root rescaled."""
        return "" if self.student.df == np.inf else ", against t"

    @property
    def certain_root(self) -> float:
        grows_as_normal = self.student.df >= _NEARLY_NORMAL or (
            self.kind == "root" and self.student.bend * self.student.df > _NEARLY_ONE
        )
        return CERTAIN if grows_as_normal else np.inf

    def forward(self, root: NDArray) -> NDArray:
        t = self.student.t(np.asarray(root), self.kind)
        if self.student.df == np.inf:
            return t
        return -np.sign(t) * ndtri(t_tail(t, self.student.df) / 2)

    def backward(self, quantile: float) -> float:
        t = np.sign(quantile) * t_quantile(t_tail(quantile, np.inf), self.student.df)
        return float(self.student.root(np.asarray(t), self.kind))


@dataclass(frozen=True)
class Simulated(Calibration):
    """A table of q against r, which goes on with slope 1 beyond what the draws can tell."""

    quantiles: NDArray
    name = ", simulated"

    @classmethod
    def draw(
        cls,
        objective: Objective,
        pivot: Pivot,
        anchors: NDArray,
        etas: NDArray,
        count: int,
        seed: int,
    ) -> Simulated:
        """Simulate r at the constrained estimates ``etas``, where the observed r is ``anchors``."""
        key = jax.random.key(seed)
        curves = []
        failures = 0
        for eta in etas:
            draws = run_batch(_root_of_a_draw, (objective, pivot, eta, key), np.arange(count))
            draws = draws[np.isfinite(draws)]
            failures += count - len(draws)
            if len(draws) < count / 2:
                raise FitError("Most simulated refits failed. Use pivot='root', or a smaller γ.")
            curves.append(_normal_scores(draws))
        if failures:
            message = f"{failures} of {count * len(etas)} simulated refits failed"
            warn(f"{message}, and are left out.", ConvergenceWarning)
        # Each anchor's curve holds where the observed r is near it.
        weights = [np.interp(_GRID, anchors, one) for one in np.eye(len(anchors))]
        return cls(np.maximum.accumulate(np.sum(np.multiply(weights, curves), axis=0)))

    def forward(self, root: NDArray) -> NDArray:
        return _extended(root, _GRID, self.quantiles)

    def backward(self, quantile: float) -> float:
        return float(_extended(np.asarray(quantile), self.quantiles, _GRID))


def _normal_scores(draws: NDArray) -> NDArray:
    """Φ⁻¹ of the draws' distribution function, on the grid."""
    # Smooth the draws, without changing their variance, so that there is a density.
    width = _BANDWIDTH * draws.std()
    draws = draws.mean() + (draws - draws.mean()) * np.sqrt(1 - _BANDWIDTH**2)
    below = np.array([ndtr((root - draws) / width).mean() for root in _GRID])
    is_known = np.minimum(below, 1 - below) > _FEWEST_BEYOND / len(draws)
    return _extended(_GRID, _GRID[is_known], ndtri(below[is_known]))


def _extended(x: NDArray, known: NDArray, values: NDArray) -> NDArray:
    return np.interp(x, known, values) + (x - np.clip(x, known[0], known[-1]))


def _root_of_a_draw(shared: tuple[Objective, Pivot, Array, Array], index: Array) -> Array:
    objective, pivot, eta, key = shared
    theta = objective.space.constrain(eta)
    drawn = objective.redrawn(jax.random.fold_in(key, index), theta)
    solved = kernel.fit(drawn, eta, thorough=True)
    return pivot.value_at(drawn, solved, pivot.interest.value(theta))
