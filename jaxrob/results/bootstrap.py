"""Bootstrap intervals: percentiles, and Efron's bias-corrected and accelerated ones."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray
lazy from scipy.special import ndtr, ndtri

from jaxrob.checks import ConvergenceWarning, FitError, require_choice, require_probability, warn
from jaxrob.numerics.arrays import TINIEST
from jaxrob.report.summary import Summary, interval_columns, interval_table
from jaxrob.results.batch import Batch

_LEAST_DIVISOR = 1e-9  # past the pole of BCa's formula, the level is the most extreme one


@dataclass(frozen=True, repr=False)
class Bootstrap(Batch):
    """Refits to data sets that were drawn from a fit."""

    kind: str  # "parametric", "nonparametric" or "wild"
    fitted_params: pd.Series
    acceleration: pd.Series  # of each parameter's BCa interval

    def conf_int(self, alpha: float = 0.05, method: str = "percentile") -> pd.DataFrame:
        """Intervals for the parameters, by the "percentile" or the "bca" method."""
        return self._intervals(self.params, self.fitted_params, self.acceleration, alpha, method)

    def summary(self) -> Summary:
        """The refits' mean and spread, with 95% percentile intervals."""
        summary = super().summary()
        ends = interval_table(
            self.params.quantile(0.025), self.params.quantile(0.975), self.params.columns
        )
        table = summary.tables["Estimates"].assign(**interval_columns(ends, 0.05))
        table.insert(0, "estimate", self.fitted_params)
        return replace(summary, title=f"{self.kind.title()} bootstrap", tables={"Estimates": table})

    def _intervals(
        self,
        draws: pd.DataFrame,
        fitted: pd.Series,
        acceleration: pd.Series,
        alpha: float,
        method: str,
    ) -> pd.DataFrame:
        require_choice("method", method, ("percentile", "bca"))
        tail = require_probability("alpha", alpha) / 2
        if not self.converged.any():
            raise FitError("Every refit failed, so there is no interval. Try a simpler model.")
        if self.failures:
            message = f"{self.failures} of {len(draws)} refits failed"
            warn(f"{message}; the intervals are from the rest.", ConvergenceWarning)
        levels = np.tile([tail, 1 - tail], (len(draws.columns), 1))
        if method == "bca":
            levels = _bca_levels(levels, draws, fitted, acceleration)
        ends = np.array(
            [draws[name].quantile(own) for name, own in zip(draws, levels, strict=True)]
        )
        return interval_table(ends[:, 0], ends[:, 1], draws.columns)


def acceleration_of_units(changes: NDArray, counts: NDArray | None = None) -> NDArray:
    """From how each independent unit moves the estimates, where the units are resampled."""
    counts = np.ones(len(changes)) if counts is None else counts
    centred = changes - counts @ changes / counts.sum()
    centred /= np.abs(centred).max(axis=0) + TINIEST  # so that no power overflows
    return counts @ centred**3 / (6 * (counts @ centred**2) ** 1.5 + TINIEST)


def acceleration_of_draws(changes: NDArray) -> NDArray:
    """From how each simulated data set moves them, to first order: a sixth of the skewness."""
    return acceleration_of_units(changes) * np.sqrt(len(changes))


def _bca_levels(
    levels: NDArray, draws: pd.DataFrame, fitted: pd.Series, acceleration: pd.Series
) -> NDArray:
    """The quantiles to read in place of ``levels``, with a row for each column of ``draws``."""
    # One more draw on each side keeps these shares off 0 and 1.
    count = draws.count() + 2
    least = (draws.lt(fitted).sum() + 1) / count
    most = (draws.le(fitted).sum() + 1) / count
    # Draws that tie with an estimate on its boundary are no sign of bias.
    below = np.where(fitted.notna(), np.clip(0.5, least, most), 0.5)
    bias = ndtri(below)[:, None]
    z = bias + ndtri(levels)
    return ndtr(bias + z / np.maximum(1 - acceleration.to_numpy()[:, None] * z, _LEAST_DIVISOR))
