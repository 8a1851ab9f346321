"""The diagnostic plots of a fit with a formula."""

from dataclasses import dataclass

import pandas as pd
lazy from matplotlib.axes import Axes

from jaxrob.report import diagnostics


@dataclass(frozen=True, repr=False)
class Plots:
    """Each method draws on ``ax`` or on a new figure, and names up to ``labels`` outliers.

    A normal response has its plain residuals, times √weight in a mixed model. Any other has
    quantile residuals, which are standard normal if the model is right.
    """

    _fitted: pd.Series
    _residuals: pd.Series  # whose name says what kind they are
    _weights: pd.Series | None  # of robustness

    def residuals(self, *, labels: int = 5, ax: Axes | None = None) -> Axes:
        """Residuals against fitted values."""
        return diagnostics.residuals(self._fitted, self._residuals, self._weights, labels, ax)

    def qq(self, *, labels: int = 5, ax: Axes | None = None) -> Axes:
        """A normal quantile plot of the residuals."""
        return diagnostics.normal_quantiles(self._residuals, self._weights, labels, ax)

    def __repr__(self) -> str:
        return "Diagnostic plots. Call one, like .residuals() or .qq()."
