"""The results of many refits."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxrob.report.summary import Summarised, Summary


@dataclass(frozen=True, repr=False)
class Batch(Summarised):
    """A row for each data set. A refit that failed keeps its row, filled with NaN."""

    params: pd.DataFrame
    bse: pd.DataFrame
    converged: NDArray

    @classmethod
    def of(
        cls, labels: list[str], params: NDArray, bse: NDArray, converged: NDArray, **further: Any
    ) -> Self:
        """Label what a batch of kernels returned. A subclass has ``further`` fields."""
        return cls(
            pd.DataFrame(params, columns=labels),
            pd.DataFrame(bse, columns=labels),
            converged,
            **further,
        )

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
