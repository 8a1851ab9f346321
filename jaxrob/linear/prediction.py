"""Predicted means, with intervals for them or for new responses."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxrob.checks import require_choice
from jaxrob.linear.coefficients import Coefficients
from jaxrob.linear.design import DesignRows
from jaxrob.linear.responses import Response
from jaxrob.linear.scales import IDENTITY, Scales

KINDS_OF_INTERVAL = ("confidence", "prediction")


@dataclass(frozen=True)
class Prediction:
    """The linear predictor of some rows."""

    rows: DesignRows
    linear: NDArray
    scales: Scales

    def means(self, scale: str | None) -> pd.Series:
        """For every row, on the scale that the user named."""
        return self.rows.labelled(self.scales.named(scale)(self.linear))

    def intervals(
        self,
        errors: NDArray,
        coefficients: Coefficients,
        response: Response,
        kind: str,
        alpha: float,
        scale: str | None,
    ) -> pd.DataFrame:
        """t intervals from the predictor's ``errors``, on the df of each row's fixed part."""
        fixed = self.rows.matrix
        # A row whose fixed part is zero borrows the degrees of freedom of the coefficients' sum.
        reaches = coefficients.reaches(
            coefficients.df(fixed + ~fixed.any(axis=1, keepdims=True)), alpha
        )
        shown = self.scales.named(scale)
        if require_choice("kind", kind, KINDS_OF_INTERVAL) == "confidence":
            margins = reaches * errors
            return shown.of_table(
                self._table(self.linear, errors, self.linear - margins, self.linear + margins)
            )
        if scale == "link" and response.link != IDENTITY:
            raise ValueError(
                f"A new response has no value on the {response.link.name} scale. Leave out scale=, "
                "or use kind='confidence'."
            )
        means = self.scales.left_side(self.linear)
        table = self._table(means, *response.forecast(means, errors, reaches, alpha))
        return self.scales.back_from_left_side().of_table(table) if scale == "response" else table

    def _table(self, *columns: NDArray) -> pd.DataFrame:
        values = np.column_stack([self.rows.labelled(column) for column in columns])
        return pd.DataFrame(values, self.rows.index, ["estimate", "se", "lower", "upper"])
