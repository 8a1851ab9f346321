"""The results of many refits."""

import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxrob.inference.checks import ConvergenceWarning, FitError, require_probability
from jaxrob.report.summary import Summary, interval_table


@dataclass(frozen=True, repr=False)
class Batch:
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

    def __repr__(self) -> str:
        return repr(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()


@dataclass(frozen=True, repr=False)
class Bootstrap(Batch):
    """Refits to data sets that were drawn from a fit."""

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Percentile intervals."""
        tail = require_probability("alpha", alpha) / 2
        draws = self._successes(self.params)
        return interval_table(draws.quantile(tail), draws.quantile(1 - tail), draws.columns)

    def _successes(self, draws: pd.DataFrame) -> pd.DataFrame:
        if not self.converged.any():
            raise FitError("Every refit failed, so there is no interval. Try a simpler model.")
        if self.failures:
            message = (
                f"{self.failures} of {len(draws)} refits failed; the intervals are from the rest."
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        return draws[self.converged]
