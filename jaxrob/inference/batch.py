"""The results of many refits."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxrob.inference.checks import ConvergenceWarning, FitError, require_probability
from jaxrob.report.summary import Summarised, Summary, interval_table


@dataclass(frozen=True, repr=False)
class Batch(Summarised):
    """A row for each data set. A refit that failed keeps its row, filled with NaN."""

    params: pd.DataFrame
    bse: pd.DataFrame
    converged: NDArray

    @property
    def failures(self) -> int:
        """How many refits failed."""
        return int(np.sum(~self.converged))

    def summary(self) -> Summary:
        """The mean and spread of the estimates, beside their mean standard error."""
        table = pd.DataFrame(
            {"mean": self.params.mean(), "sd": self.params.std(), "mean std err": self.bse.mean()}
        )
        facts = {"Refits": f"{len(self.converged):,}", "Failed": f"{self.failures:,}"}
        return Summary("Batch of refits", facts, {"Estimates": table})


@dataclass(frozen=True, repr=False)
class Bootstrap(Batch):
    """Refits to data sets that were drawn from a fit."""

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Percentile intervals."""
        return self._percentiles(self.params, alpha)

    def _percentiles(
        self, draws: pd.DataFrame, alpha: float, adjust: Callable[[float], Any] = float
    ) -> pd.DataFrame:
        """``adjust`` turns a nominal level into the one to read, or into one for each column."""
        tail = require_probability("alpha", alpha) / 2
        if not self.converged.any():
            raise FitError("Every refit failed, so there is no interval. Try a simpler model.")
        if self.failures:
            message = (
                f"{self.failures} of {len(draws)} refits failed; the intervals are from the rest."
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        levels = pd.DataFrame({0: adjust(tail), 1: adjust(1 - tail)}, draws.columns)
        ends = np.array([draws[name].quantile(levels.loc[name]) for name in draws])
        return interval_table(ends[:, 0], ends[:, 1], draws.columns)
