"""What every fit with a formula answers, from its design and its coefficients alone."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from jaxrob.linear.coefficients import Coefficients
from jaxrob.linear.contrasts import anova_table, contrast_table
from jaxrob.linear.design import Design
from jaxrob.linear.marginal import MarginalMeans
from jaxrob.linear.plots import Plots
from jaxrob.linear.prediction import Prediction
from jaxrob.linear.responses import BinomialResponse, Response
from jaxrob.linear.scales import Scales
from jaxrob.report.summary import ResultTable
from jaxrob.results.base import Replicable
from jaxrob.tables.columns import TableLike


class FormulaFit(Replicable):
    """A regression, a probit, a field or a mixed model.

    Its contrasts, means and intervals are Wald's, from the covariance of the coefficients.
    """

    _design: Design

    @property
    @abstractmethod
    def _coefficients(self) -> Coefficients: ...

    @property
    @abstractmethod
    def _response(self) -> Response: ...

    @property
    @abstractmethod
    def _robustness_weights(self) -> pd.Series | None:
        """Of the rows, if the fit gives them any."""

    @property
    def aliased(self) -> list[str]:
        """The columns that were dropped, as combinations of earlier ones."""
        return self._design.fixed.aliased

    def contrast(self, contrasts: Any, alpha: float = 0.05) -> ResultTable:
        """t tests and intervals for linear contrasts of the coefficients.

        Give weights by name, as a dict or as a DataFrame with a row for each contrast, or a matrix.
        """
        fixed = self._design.fixed
        return contrast_table(self._coefficients, fixed, contrasts, alpha, self._scales.facts)

    def anova(self) -> ResultTable:
        """A type III F test for each term of the fixed part; NaN where it is not estimable."""
        return anova_table(self._coefficients, self._design.fixed)

    def marginal_means(
        self,
        by: str | Sequence[str],
        *,
        at: Mapping[str, Any] | None = None,
        slope: str | None = None,
        scale: str = "link",
        alpha: float = 0.05,
    ) -> MarginalMeans:
        """The population mean at each level of ``by``, or its derivative in the column ``slope``.

        Other factors are averaged with equal weights, and covariates are held at their means,
        unless ``at`` gives their values. ``scale="response"`` undoes the link, and a left side
        like ``log(y)``.
        """
        return MarginalMeans.of(self._coefficients, self._scales, by, at, slope, scale, alpha)

    def predict(self, data: TableLike = None, *, scale: str | None = None) -> pd.Series:
        """The mean of the left side for each row of ``data``, by default the fitted table.

        ``scale="link"`` gives the linear predictor, and "response" also undoes a left side like
        ``log(y)``. A row that misses a value gets NaN.
        """
        return self._prediction(data).means(scale)

    def predict_interval(
        self,
        data: TableLike = None,
        *,
        kind: str = "confidence",
        alpha: float = 0.05,
        scale: str | None = None,
    ) -> pd.DataFrame:
        """`predict`, with a "confidence" interval for a mean or a "prediction" one for a value."""
        counts = self._design.counts if kind == "prediction" else None
        prediction = self._prediction(data, also=counts.columns if counts else ())
        response = self._response
        if counts is not None:
            assert isinstance(response, BinomialResponse)
            response = replace(response, trials=counts.trials(prediction.rows.table))
        errors = self._coefficients.errors(prediction.rows.matrix)
        return prediction.intervals(errors, self._coefficients, response, kind, alpha, scale)

    @property
    def fittedvalues(self) -> pd.Series:
        """`predict` for the fitted rows."""
        return self.predict()

    @property
    def resid(self) -> pd.Series:
        """The left side, or the share of successes, less the fitted values."""
        return self._design.observed_means - self.fittedvalues

    @property
    def plot(self) -> Plots:
        """Diagnostic plots: ``residuals()`` and ``qq()``."""
        fitted = self.fittedvalues
        values = self._response.residuals(self._design.fixed.y, fitted.to_numpy())
        residuals = pd.Series(values, fitted.index, name=self._response.residual_name)
        return Plots(fitted, residuals, self._robustness_weights)

    @property
    def _scales(self) -> Scales:
        return Scales(self._response.link, self._design)

    def _prediction(self, data: TableLike, also: Sequence[str] = ()) -> Prediction:
        rows = self._design.rows(data, also)
        linear = rows.offset + self._coefficients.estimates(rows.matrix)
        return Prediction(rows, linear, self._scales)
