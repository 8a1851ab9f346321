"""How much counts vary, beside Poisson or binomial ones."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
lazy from scipy.special import expit

from jaxrob.inference.kernels.units import frequencies_of
from jaxrob.inference.setup.solving import FitParts
from jaxrob.linear.whitened import WhitenedDesign, linear_predictor
from jaxrob.numerics.arrays import TINY

# The excess is plain to see if the fit rejects more than this share of the rows, or if the others'
# squared Pearson residuals average more than this.
_FEW_REJECTED = 0.2
_NO_EXCESS = 1.5
_EVIDENCE = 2.0  # standard errors of Pearson's ratio, from which an excess counts
# In a small sample, a robust fit can hide an excess by rejecting its few widest rows.
_SOME_REJECTED = 0.5
_ENOUGH_IF_REJECTING = 1.2
_MATTERS = 1.1  # a smaller ratio widens an interval by under 5%
_LARGEST_REJECTED = 16.0  # square; the little that a gross outlier retains must not add up


@dataclass(frozen=True)
class Dispersion:
    """Of the rows about a fit's means."""

    squares: NDArray  # of the Pearson residuals
    counts: NDArray  # how many rows each stands for
    retained: NDArray
    coefficients: int

    @classmethod
    def of(cls, solution: FitParts, design: WhitenedDesign) -> Dispersion:
        """For a fit with a log link, or with trials a logit link."""
        rows = design.observations.data
        linear = linear_predictor(np.asarray(solution.solved.theta), rows)
        with np.errstate(over="ignore"):
            means = rows["trials"] * expit(linear) if "trials" in rows else np.exp(linear)
        variances = means * expit(-linear) if "trials" in rows else means
        squares = (rows["y"] - means) ** 2 / (variances + TINY)
        counts = frequencies_of(design.observations.weights) * (variances > TINY)
        retained = np.asarray(solution.solved.retained)[: len(counts)]
        is_rejected = np.asarray(solution.solved.is_rejected)[: len(counts)]
        squares = np.where(is_rejected, np.minimum(squares, _LARGEST_REJECTED), squares)
        return cls(squares, counts, retained, len(design.names))

    @property
    def ratio(self) -> float:
        """Pearson's statistic over its degrees of freedom, without the rows that are rejected."""
        counts = self._counted
        return float(counts @ np.where(counts > 0, self.squares, 0.0) / self._df)

    @property
    def is_significant(self) -> bool:
        """Whether `ratio` is well above 1."""
        is_rejecting = self.counts.sum() - self._counted.sum() > _SOME_REJECTED
        bar = max(_MATTERS, 1 + _EVIDENCE * np.sqrt(2 / self._df))
        return self.ratio > (min(bar, _ENOUGH_IF_REJECTING) if is_rejecting else bar)

    @property
    def is_gross(self) -> bool:
        """Whether even a robust fit shows much more variance than its family has."""
        is_rejecting = self._counted.sum() < (1 - _FEW_REJECTED) * self.counts.sum()
        return bool(is_rejecting or self.ratio > _NO_EXCESS * self.understatement)

    @property
    def understatement(self) -> float:
        """n/(n − p): residuals show this many times too little variance."""
        return float(self._counted.sum() / self._df)

    @property
    def _counted(self) -> NDArray:
        return self.counts * self.retained

    @property
    def _df(self) -> float:
        return max(self._counted.sum() - self.coefficients, 1.0)
