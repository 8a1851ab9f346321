"""Increasing maps from a pivot r to a q that is closer to standard normal, and back."""

import warnings
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxrob.inference import kernel, pivots
from jaxrob.inference.checks import ConvergenceWarning, FitError
from jaxrob.inference.objective import Objective
from jaxrob.inference.pivots import Pivot
from jaxrob.simulation.runner import run_batch

ANCHORS = np.array([-3.0, -1.5, 0.0, 1.5, 3.0])  # the values of r at whose ψ the root is simulated
_BANDWIDTH = 0.15


class Calibration:
    """q = r."""

    name = ""

    def forward(self, root: Any) -> Any:
        """q from r."""
        return root

    def backward(self, quantile: Any) -> Any:
        """r from q."""
        return quantile


@dataclass(frozen=True)
class Student(Calibration):
    """For a variability from ``count`` clusters."""

    count: float
    df: Any  # a number, or one for each of several pivots
    name = ", against t"

    def forward(self, root: Any) -> Any:
        from scipy.special import ndtri, stdtr

        t = np.abs(root) * np.sqrt(1 - 1 / self.count)
        return -np.sign(root) * ndtri(stdtr(self.df, -t))

    def backward(self, quantile: Any) -> Any:
        from scipy.special import ndtr, stdtrit

        t = -stdtrit(self.df, ndtr(-np.abs(quantile)))
        return np.sign(quantile) * t / np.sqrt(1 - 1 / self.count)


@dataclass(frozen=True)
class Simulated(Calibration):
    """A table, which goes on with slope 1 beyond what the draws can tell."""

    roots: NDArray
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
    ) -> "Simulated":
        """Simulate r at the constrained estimates ``etas``, where the observed r is ``anchors``."""
        from scipy.special import ndtr, ndtri

        key, grid, curves, failures = jax.random.key(seed), np.linspace(-8, 8, 641), [], 0
        for eta in etas:
            draws = run_batch(_root_of_a_draw, (objective, pivot, eta, key), np.arange(count))
            draws = draws[np.isfinite(draws)]
            failures += count - len(draws)
            if len(draws) < count / 2:
                raise FitError("Most simulated refits failed. Use pivot='root', or a smaller γ.")
            # Smooth the draws, without changing their variance, so that there is a density.
            width = _BANDWIDTH * draws.std()
            draws = draws.mean() + (draws - draws.mean()) * np.sqrt(1 - _BANDWIDTH**2)
            below = np.array([ndtr((root - draws) / width).mean() for root in grid])
            known = np.minimum(below, 1 - below) > 3 / len(draws)
            curves.append(_extended(grid, grid[known], ndtri(below[known])))
        if failures:
            message = (
                f"{failures} of {count * len(etas)} simulated refits failed, and are left out."
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=4)
        shares = [np.interp(grid, anchors, one) for one in np.eye(len(anchors))]
        return cls(grid, np.maximum.accumulate(np.sum(np.multiply(shares, curves), axis=0)))

    def forward(self, root: Any) -> Any:
        return _extended(root, self.roots, self.quantiles)

    def backward(self, quantile: Any) -> Any:
        return _extended(quantile, self.quantiles, self.roots)


def _extended(x: Any, known: NDArray, values: NDArray) -> Any:
    return np.interp(x, known, values) + (x - np.clip(x, known[0], known[-1]))


def _root_of_a_draw(shared: tuple[Objective, Pivot, Array, Array], index: Array) -> Array:
    objective, pivot, eta, key = shared
    theta = objective.space.constrain(eta)
    drawn = objective.with_outcomes(objective.draw(jax.random.fold_in(key, index), theta))
    return jnp.asarray(
        pivots.value_at(
            drawn, kernel.fit(drawn, eta, thorough=True), pivot, pivot.interest.value(theta)
        )
    )
