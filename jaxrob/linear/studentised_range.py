"""The range of several normal means over an estimate of their standard error, as Tukey needs it.

The plain range's tail is tabulated once. Every comparison's is then one sum over the estimate's
distribution, whatever its degrees of freedom.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy from scipy.interpolate import CubicSpline
lazy from scipy.optimize.elementwise import find_root
lazy from scipy.special import ndtr

from jaxrob.numerics.arrays import TINIEST
from jaxrob.results.tails import t_quantile

_RANGES = np.linspace(0, 52, 1041)  # beyond which the tail is too small for a float
# The largest mean, less half the range. Equal steps sum such a bell almost exactly.
_LARGEST = np.linspace(-9, 9, 145)
# The logarithm of the estimate, in its own standard errors; it has a long tail downwards.
_STEPS = np.linspace(-4.2, 3.0, 240)
_MOST_DF = 1e12  # which are as good as infinite


@dataclass(frozen=True)
class StudentisedRange:
    """In the units of t, which has √2 standard errors of a mean."""

    means: int
    log_tail: Any  # of the plain range, as a spline

    @classmethod
    def of(cls, means: int) -> StudentisedRange:
        """The chance that some mean lies that far below the largest, summed over the largest."""
        largest = _RANGES[:, None] / 2 + _LARGEST
        below = ndtr(largest)
        far_below = ndtr(largest - _RANGES[:, None]) / below
        with np.errstate(divide="ignore"):
            some_is_far = -np.expm1((means - 1) * np.log1p(-far_below))
        tails = np.sum(np.exp(-(largest**2) / 2) * below ** (means - 1) * some_is_far, axis=1)
        return cls(means, CubicSpline(_RANGES, np.log(tails / tails[0] + TINIEST)))

    def tail(self, t: NDArray, df: NDArray) -> NDArray:
        """For each t and its degrees of freedom."""
        df = np.minimum(df, _MOST_DF)[:, None]
        size = np.abs(t)[:, None]
        spread = np.sinh(_STEPS) / np.sqrt(2 * df)

        def masses(logs: NDArray) -> NDArray:
            return np.cosh(_STEPS) * np.exp(df * (logs - np.expm1(2 * logs) / 2))

        # A large t most likely comes from a small estimate, so the steps are centred there.
        logs = spread - np.log1p(size**2 / df) / 2
        plain = np.exp(self.log_tail(np.minimum(2**0.5 * size * np.exp(logs), _RANGES[-1])))
        return np.minimum(np.sum(masses(logs) * plain, axis=1) / masses(spread).sum(axis=1), 1.0)

    def quantile(self, alpha: float, df: NDArray) -> NDArray:
        """The t whose tail is ``alpha``. It lies between a single test's and Bonferroni's."""
        ends = t_quantile(alpha, df) / 2, t_quantile(alpha / self.means**2, df)

        def excess(t: NDArray, df: NDArray) -> NDArray:
            return np.log(self.tail(t, df) / alpha)

        return find_root(
            excess, ends, args=(np.minimum(df, _MOST_DF),), tolerances={"xrtol": 1e-9}
        ).x
