"""The fit of a model that has a linear predictor."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxrob.formulas.fixed import predictors
from jaxrob.inference.assembly import build_objective, solve
from jaxrob.inference.calibration import Student
from jaxrob.inference.checks import ConvergenceWarning, FitError, require_probability
from jaxrob.inference.generation import Replication
from jaxrob.inference.kernel import Solved
from jaxrob.inference.objective import Functions, Objective
from jaxrob.inference.pairwise import require_cluster_weights
from jaxrob.inference.result import Fit
from jaxrob.inference.source import Source
from jaxrob.inference.user_functions import Exact
from jaxrob.models.design import Design
from jaxrob.numerics.padding import bucket
from jaxrob.tables.columns import row_labels, spread_over
from jaxrob.tables.pairs import Pairs

Mean = Callable[[NDArray], NDArray]  # of the linear predictor

_ROWS_AT_ONCE = 1024  # whose degrees of freedom are found together
_DECISIVE = 0.9  # a cluster's leverages add up to this or more where it decides a coefficient


class PredictingFit(Fit):
    """A fit that can predict."""

    def __init__(
        self, objective: Objective, solved: Solved, source: Source, design: Design, mean: Mean
    ) -> None:
        source = replace(source, reader=design.new_rows, notes=tuple(design.notes))
        if design.separation is not None:
            names = [*design.fixed.names, *objective.space.labels[len(design.names) :]]
            source = replace(source, limits=design.limits.reindex(names, fill_value=0.0))
        super().__init__(objective, solved, source)
        self._design, self._mean = design, mean
        self.aliased = design.fixed.aliased

    @property
    def _replication(self) -> Replication:
        design, plain = self._design, super()._replication
        covariates = predictors(design.parts, design.units.table.columns)
        replication = plain.of_formula(design.fixed.response, design.units.table, covariates)
        is_counted = self._mean is not np.positive and bool(np.all(plain.outcomes % 1 == 0))
        return replace(replication, may_separate=is_counted)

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
        contrasts = np.pad(x, [(0, 0), (0, len(self._labels) - x.shape[1])])
        errors = np.sqrt(self._solved.variances(contrasts))
        size = self._quantiles(contrasts, 1 - require_probability("alpha", alpha) / 2)
        if self._design.separation is not None:  # the mean of a separated row is a limit
            errors = np.where(x.any(axis=1), errors, np.nan)
        linear = offset + contrasts @ self._solved.theta
        sides = {"estimate": 0.0, "lower": -size * errors, "upper": size * errors}
        columns = {name: label(self._mean(linear + side)) for name, side in sides.items()}
        return pd.DataFrame(
            {name: column.array for name, column in columns.items()}, columns["lower"].index
        )

    def _quantiles(self, contrasts: NDArray, probability: float) -> Any:
        """Of the Wald pivot of each contrast."""
        quantile = NormalDist().inv_cdf(probability)
        if not self._objective.has_empirical_variability:
            return quantile
        count, blocks = self.independent_count, range(0, len(contrasts), _ROWS_AT_ONCE)
        with np.errstate(invalid="ignore"):
            df = [self._solved.df(contrasts[i : i + _ROWS_AT_ONCE], count) for i in blocks]
        return Student(count, np.nan_to_num(np.concatenate(df), nan=count - 1)).backward(quantile)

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


def allowing_separation(
    fit: Callable[[Design], PredictingFit], design: Design, sides: NDArray | None
) -> PredictingFit:
    """``fit(design)``; or if separation keeps that from an estimate, the fit in the limit.

    ``sides`` says which way each row pulls its predictor without end: −1, 1, or 0 for neither.
    """
    if sides is None:
        return fit(design)
    try:
        with warnings.catch_warnings(action="error", category=ConvergenceWarning):
            return fit(design)
    except (FitError, ConvergenceWarning) as failure:
        limit = design.without_separated(sides)
        if limit is None and isinstance(failure, FitError):
            raise
    if limit is None:
        return fit(design)  # which warns, and gives no intervals
    warnings.warn(limit.notes[-1], ConvergenceWarning, stacklevel=4)
    return fit(limit)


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
    space, start = design.parameters(beta, further)
    leverages = np.sum((units.data["x"] @ np.linalg.inv(design.triangle)) ** 2, axis=1)
    has_leverage = np.bincount(units.codes, leverages).max() > _DECISIVE
    objective = build_objective(
        space, units, functions, information, "y", pairs=pairs, has_leverage=has_leverage
    )
    real = 1.0 * (np.arange(bucket(len(units.table))) < len(units.table))
    objective = replace(objective, data=objective.data | {"real": real})
    source = Source(title, units)
    return PredictingFit(objective, solve(objective, start, source, 2), source, design, mean)
