"""The fit of a model that has a linear predictor."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxrob.inference.assembly import build_objective, solve
from jaxrob.inference.checks import require_probability
from jaxrob.inference.kernel import Solved
from jaxrob.inference.objective import Functions, Objective
from jaxrob.inference.pairwise import require_cluster_weights
from jaxrob.inference.parameters import read_init
from jaxrob.inference.result import Fit
from jaxrob.inference.source import Source
from jaxrob.inference.user_functions import Exact
from jaxrob.models.design import Design
from jaxrob.numerics.padding import bucket
from jaxrob.tables.columns import row_labels, spread_over
from jaxrob.tables.pairs import Pairs

Mean = Callable[[NDArray], NDArray]  # of the linear predictor


class PredictingFit(Fit):
    """A fit that can predict."""

    def __init__(
        self, objective: Objective, solved: Solved, source: Source, design: Design, mean: Mean
    ) -> None:
        super().__init__(objective, solved, replace(source, reader=design.new_rows))
        self._design, self._mean = design, mean

    @property
    def fittedvalues(self) -> pd.Series:
        """The fitted means."""
        return self.predict()

    @property
    def resid(self) -> pd.Series:
        """The response less the fitted means."""
        return self._units.data["y"] - self.predict()

    def predict(self, data: Any = None) -> pd.Series:
        """The mean response for each row of ``data``. A row that misses a value gets NaN."""
        x, offset, label = self._rows(data)
        return label(self._mean(offset + x @ self._solved.theta[: x.shape[1]]))

    def predict_interval(self, data: Any = None, *, alpha: float = 0.05) -> pd.DataFrame:
        """`predict`, with a Wald interval for the mean from the scale of the linear predictor."""
        x, offset, label = self._rows(data)
        own, wald = slice(x.shape[1]), self.confidence(self._labels[0], pivot="wald")
        errors = np.sqrt(np.sum(x @ self._solved.covariance[own, own] * x, axis=1))
        size = (
            wald.quantile(1 - require_probability("alpha", alpha) / 2) - wald.median
        ) / self.bse.iloc[0]
        linear, sides = (
            offset + x @ self._solved.theta[own],
            {"estimate": 0, "lower": -1, "upper": 1},
        )
        columns = {
            name: label(self._mean(linear + side * size * errors)) for name, side in sides.items()
        }
        return pd.DataFrame(
            {name: column.array for name, column in columns.items()}, columns["lower"].index
        )

    def _rows(self, data: Any) -> tuple[NDArray, NDArray, Callable[[NDArray], pd.Series]]:
        self._estimate()
        units = self._units if data is None else self._design.new_rows(data, response=False)
        kept = np.ones(self.nobs, bool) if data is None else units.table.kept
        index = units.table.index if data is None else row_labels(data, len(kept))
        return (
            units.data["x"],
            units.data["offset"],
            lambda values: spread_over(values, kept, index),
        )


def fit_pairs(
    title: str,
    design: Design,
    columns: dict[str, NDArray],
    beta: NDArray,
    further: dict[str, Any],
    functions: Functions,
    pairs: Pairs,
    information: str | Exact | None,
    mean: Mean,
) -> PredictingFit:
    """A pairwise likelihood, whose rows have more ``columns`` and are "real" unless they pad."""
    require_cluster_weights(design.units)
    units = replace(design.units, data=design.units.data | columns)
    space, start = read_init(dict(zip(design.fixed.names, beta, strict=True)) | further)
    objective = build_objective(space, units, functions, information, "y", pairs=pairs)
    real = 1.0 * (np.arange(bucket(len(units.table))) < len(units.table))
    objective = replace(objective, data=objective.data | {"real": real})
    source = Source(title, units)
    return PredictingFit(objective, solve(objective, start, source, 2), source, design, mean)
