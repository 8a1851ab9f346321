"""The results of many refits."""

import functools
from collections.abc import Callable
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
    _errors: NDArray | Callable[[], NDArray]  # a function, where they take long to find
    converged: NDArray

    @classmethod
    def of(
        cls,
        labels: list[str],
        params: NDArray,
        errors: NDArray | Callable[[], NDArray],
        converged: NDArray,
        **further: Any,
    ) -> Self:
        """Label what a batch of kernels returned. A subclass has ``further`` fields."""
        return cls(pd.DataFrame(params, columns=labels), errors, converged, **further)

    @functools.cached_property
    def bse(self) -> pd.DataFrame:
        """The standard errors. Those from a simulated K and J are found when first asked for."""
        errors = self._errors() if callable(self._errors) else self._errors
        return pd.DataFrame(errors, columns=self.params.columns)

    @property
    def failures(self) -> int:
        """How many refits failed."""
        return int(np.sum(~self.converged))

    def summary(self) -> Summary:
        """The mean and spread of the estimates, beside their mean standard error."""
        table = pd.DataFrame({"mean": self.params.mean(), "sd": self.params.std()})
        if not callable(self._errors):
            table["mean std err"] = self.bse.mean()
        facts = {"Refits": f"{len(self.converged):,}", "Failed": f"{self.failures:,}"}
        return Summary("Batch of refits", facts, {"Estimates": table})
