"""How much counts vary, beside Poisson or binomial ones."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from jaxrob.inference.kernels.units import frequencies_of
from jaxrob.inference.setup.solving import FitParts
from jaxrob.linear.whitened import WhitenedDesign, linear_predictor
from jaxrob.numerics.arrays import TINY

# The excess is plain to see if the fit rejects more than this share of the rows, or if the others'
# squared Pearson residuals average more than this.
_FEW_REJECTED = 0.2
_NO_EXCESS = 1.5
_EVIDENCE = 2.0  # standard errors of Pearson's ratio, from which an excess is worth a note
_MATTERS = 1.1  # a smaller ratio widens an interval by under 5%


@dataclass(frozen=True)
class Dispersion:
    """Of the rows about a fit's means."""

    squares: NDArray  # of the Pearson residuals
    counts: NDArray  # how many rows each stands for
    retained: NDArray
    coefficients: int

    @classmethod
    def of(cls, solution: FitParts, design: WhitenedDesign) -> "Dispersion":
        """For a fit with a log link, or with trials a logit link."""
        from scipy.special import expit

        rows = design.observations.data
        linear = linear_predictor(np.asarray(solution.solved.theta), rows)
        with np.errstate(over="ignore"):
            means = rows["trials"] * expit(linear) if "trials" in rows else np.exp(linear)
        variances = means * expit(-linear) if "trials" in rows else means
        squares = (rows["y"] - means) ** 2 / (variances + TINY)
        counts = frequencies_of(design.observations.weights) * (variances > TINY)
        retained = np.asarray(solution.solved.retained)[: len(counts)]
        return cls(squares, counts, retained, len(design.names))

    @property
    def pearson(self) -> float:
        """Pearson's statistic over its degrees of freedom, as `glm` has it for a quasi family."""
        return self._ratio(self.counts)

    @property
    def of_retained(self) -> float:
        """The same, without the rows that the rule rejects."""
        return self._ratio(self.counts * self.retained)

    @property
    def is_significant(self) -> bool:
        """Whether `pearson` is well above 1."""
        error = np.sqrt(2 / self._df(self.counts))
        return self.pearson > max(_MATTERS, 1 + _EVIDENCE * error)

    @property
    def is_gross(self) -> bool:
        """Whether even a robust fit shows much more variance than its family has."""
        is_rejecting = self.counts @ self.retained < (1 - _FEW_REJECTED) * self.counts.sum()
        mean = np.average(self.squares, weights=self.counts * self.retained + TINY)
        return bool(is_rejecting or mean > _NO_EXCESS)

    @property
    def understatement(self) -> float:
        """n/(n − p): residuals show this many times too little variance."""
        counts = self.counts * self.retained
        return float(counts.sum() / self._df(counts))

    def _df(self, counts: NDArray) -> float:
        return max(counts.sum() - self.coefficients, 1.0)

    def _ratio(self, counts: NDArray) -> float:
        return float(counts @ np.where(counts > 0, self.squares, 0.0) / self._df(counts))
