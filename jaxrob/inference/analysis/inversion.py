"""The values that a test does not reject, found by going outwards from the estimate."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray
lazy from scipy.optimize import brentq
lazy from scipy.special import chdtri

from jaxrob.checks import FitError, ProfileWarning, warn
from jaxrob.inference.kernels.kernel import Solved
from jaxrob.numerics.ranges import Range
from jaxrob.parameters import Space

_LONGEST_BOUNDED = 25.0  # on a log or logit scale, beyond which a value is on its bound
# Where to look, in units of the Wald region's radius: from just inside it to 800 times as far.
_REACHES = 0.7 * 1.45 ** np.arange(20)
_TOLERANCE = 1e-7  # in the same units
_LEAST_PVALUE = 1e-15  # keeps its normal quantile finite
_DERIVATIVE_STEP = 1e-6  # in η


@dataclass(frozen=True)
class Inversion:
    """A test of some parameters, at one level. Its steps are in their unconstrained values."""

    space: Space
    solved: Solved
    names: Sequence[str]
    statistic: str
    pvalue_at: Callable[[NDArray, NDArray], float]  # of the parameters' positions and values
    tail: float

    def boundary(self, directions: NDArray) -> NDArray:
        """Where the test first rejects along each direction, a unit vector in standard errors."""
        radius = np.sqrt(chdtri(len(self.names), self.tail))
        steps = directions @ np.linalg.cholesky(self._covariance()).T * radius
        return np.array([self._crossing(step) for step in steps])

    @functools.cached_property
    def _positions(self) -> NDArray:
        return np.array([self.space.position(name) for name in self.names])

    @functools.cached_property
    def _range(self) -> Range:
        return self.space.ranges_at(self._positions)

    @functools.cached_property
    def _eta(self) -> NDArray:
        estimates = self.space.reported(np.array(self.solved.theta))
        return self._range.to_line(estimates[self._positions])

    def _covariance(self) -> NDArray:
        """Of the unconstrained values, by the delta method."""
        is_bounded = self._range.is_bounded
        change = self._point(_DERIVATIVE_STEP * is_bounded) - self._point(0.0 * is_bounded)
        slopes = np.where(is_bounded, change / _DERIVATIVE_STEP, 1)
        contrasts = np.asarray(self.space.contrasts(self.solved.theta))[self._positions]
        contrasts /= slopes[:, None]
        return contrasts @ np.asarray(self.solved.covariance) @ contrasts.T

    def _point(self, step: NDArray) -> NDArray:
        with np.errstate(over="ignore"):
            return self._range.from_line(self._eta + step)

    def _excess(self, reach: float, step: NDArray) -> float:
        """Of the evidence over the level, on the normal scale, where it is nearly linear."""
        point = self._point(reach * step)
        pvalue = self.pvalue_at(self._positions, point) if reach else 1.0
        if np.isnan(pvalue):
            raise FitError(f"The test fails at {point}. Try another statistic.")
        quantile = NormalDist().inv_cdf
        return quantile(self.tail / 2) - quantile(max(pvalue, _LEAST_PVALUE) / 2)

    def _crossing(self, step: NDArray) -> NDArray:
        inner = 0.0
        for reach in _REACHES:
            if np.abs(reach * step * self._range.is_bounded).max() > _LONGEST_BOUNDED:
                break
            if self._excess(reach, step) > 0:
                found = brentq(self._excess, inner, reach, args=(step,), xtol=_TOLERANCE)
                return self._point(found * step)
            inner = reach
        names = ", ".join(self.names)
        warn(f"The {self.statistic} test never rejects on one side of {names}.", ProfileWarning)
        return self._point(np.where(step == 0, 0.0, np.copysign(np.inf, step)))
