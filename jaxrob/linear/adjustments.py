"""p-values and intervals that hold for a whole family of comparisons at once."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
lazy from scipy.optimize import brentq
lazy from scipy.special import ndtri

from jaxrob.linear.coefficients import Coefficients
from jaxrob.linear.studentised_range import StudentisedRange
from jaxrob.numerics.arrays import TINIEST
from jaxrob.numerics.quadrature import sobol
from jaxrob.results.tails import f_tail, t_quantile, t_tail

ADJUSTMENTS = {
    "tukey": "Tukey's",
    "dunnett": "Dunnett's",
    "holm": "Holm's",
    "bonferroni": "Bonferroni's",
    "none": "none",
}

_DIRECTIONS = 2**15  # which give Dunnett's p-values to about 1% of themselves or better
_BINS = 512  # of projections that are so alike that one tail serves them all
_SHARED_DF = 6  # decimals to which degrees of freedom agree, to share one quantile
_NO_VARIANCE = 1e-10  # an eigenvalue of the correlations that is only rounding


class Comparisons(NamedTuple):
    """One family of differences, as rows of a table of t tests."""

    tests: pd.DataFrame
    contrasts: NDArray
    pairs: NDArray  # the two means of each, by number


def adjusted(
    comparisons: Comparisons, coefficients: Coefficients, adjust: str, alpha: float
) -> pd.DataFrame:
    """Its table, with other p-values and intervals. A row that has no test does not count."""
    is_tested = comparisons.tests["p"].notna().to_numpy()
    count = int(is_tested.sum())
    if adjust == "none" or count < 2:
        return comparisons.tests
    columns = ["estimate", "se", "df", "t", "p"]
    estimates, errors, df, t, pvalues = comparisons.tests.loc[is_tested, columns].to_numpy().T
    distinct, which = np.unique(df.round(_SHARED_DF), return_inverse=True)
    if adjust == "tukey":
        means = len(np.unique(comparisons.pairs[is_tested]))
        widest = StudentisedRange.of(means)
        pvalues = widest.tail(t, df)
        quantiles = widest.quantile(alpha, distinct)
    elif adjust == "dunnett":
        largest = _LargestT.of(coefficients.correlations(comparisons.contrasts[is_tested]))
        pvalues = np.array(list(map(largest.tail, t, df, strict=True)))
        quantiles = np.array([largest.quantile(alpha, one) for one in distinct])
    else:
        # Holm's steps give no intervals of their own, so those are Bonferroni's.
        pvalues = _holm(pvalues) if adjust == "holm" else np.minimum(count * pvalues, 1.0)
        quantiles = t_quantile(alpha / count, distinct)
    margins = errors * quantiles[which] / coefficients.uncertainty.t_factor
    table = comparisons.tests.copy()
    new = np.column_stack([pvalues, estimates - margins, estimates + margins])
    table.loc[is_tested, ["p", "lower", "upper"]] = new
    return table


def _holm(pvalues: NDArray) -> NDArray:
    order = np.argsort(pvalues)
    remaining = np.arange(len(pvalues), 0, -1)
    stepped = np.empty(len(pvalues))
    stepped[order] = np.maximum.accumulate(remaining * pvalues[order])
    return np.minimum(stepped, 1.0)


class _Histogram(NamedTuple):
    """Of values from 0 to 1, with only the bins that have any."""

    means: NDArray
    sizes: NDArray

    @classmethod
    def of(cls, values: NDArray) -> _Histogram:
        bins = (values * _BINS).astype(int)
        sizes = np.bincount(bins)
        return cls(np.bincount(bins, values)[sizes > 0] / sizes[sizes > 0], sizes[sizes > 0])


@dataclass(frozen=True)
class _LargestT:
    """The largest |t| of several with known correlations, which is Dunnett's statistic.

    Those are the projections of one spherical vector on some unit axes. Given its direction, its
    squared length is a multiple of F, so the tail is a mean of F tails over directions.
    """

    count: int
    rank: int
    largest: _Histogram  # of each direction's largest projection
    every: _Histogram  # of all its projections

    @classmethod
    def of(cls, correlations: NDArray) -> _LargestT:
        values, vectors = np.linalg.eigh(correlations)
        has_variance = values > _NO_VARIANCE
        axes = vectors[:, has_variance] * np.sqrt(values[has_variance])
        directions = ndtri(sobol(axes.shape[1], _DIRECTIONS))
        projections = np.abs(axes @ directions) / np.linalg.norm(directions, axis=0)
        largest = _Histogram.of(projections.max(axis=0))
        return cls(len(axes), axes.shape[1], largest, _Histogram.of(projections.ravel()))

    def tail(self, t: float, df: float) -> float:
        """Bonferroni's bound, times the share of it that the directions do not count twice.

        That share tends to 1 far out, where the few directions that matter are not in any sample.
        """

        def total(histogram: _Histogram) -> float:
            tails = f_tail((t / histogram.means) ** 2 / self.rank, self.rank, df)
            return histogram.sizes @ tails + TINIEST

        share = total(self.largest) / total(self.every)
        return min(float(self.count * t_tail(t, df) * share), 1.0)

    def quantile(self, alpha: float, df: float) -> float:
        beyond = t_quantile(alpha / (2 * self.count), df)
        return brentq(lambda t: self.tail(t, df) - alpha, 0.0, beyond)
