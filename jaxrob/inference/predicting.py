"""The result of a fit of a user's own model, which can predict."""

import jax
import numpy as np
import pandas as pd
from jax import Array
from jax.tree_util import Partial
from numpy.typing import NDArray

from jaxrob.checks import require_probability
from jaxrob.inference.kernels.units import Function
from jaxrob.inference.result import Fit
from jaxrob.inference.setup.assembly import padded_rows
from jaxrob.inference.setup.scored import Scored
from jaxrob.numerics.arrays import PyTree
from jaxrob.numerics.compiling import compiled
from jaxrob.results.tails import t_quantile
from jaxrob.results.uncertainty import Uncertainty
from jaxrob.tables.columns import TableLike
from jaxrob.tables.observations import read_covariates


class ModelFit(Fit):
    """What `jaxrob.fit` returns."""

    def predict(
        self, data: TableLike = None, *, quantile: float | None = None
    ) -> pd.Series | pd.DataFrame:
        """The response's mean for each row of ``data``, by default the fitted rows.

        With ``quantile`` it is the quantile of that level. Several responses have a column each.
        A row that misses a value gets NaN.
        """
        rows, kept, index = self._rows_to_predict(data)
        values = _in_place(_predicted(self._prediction(quantile), self._solved.theta, rows), kept)
        if values.ndim == 1:
            return pd.Series(values, index)
        names = list(self._observations.stacked) or None
        return pd.DataFrame(values.reshape(len(index), -1), index, names)

    def predict_interval(
        self, data: TableLike = None, *, quantile: float | None = None, alpha: float = 0.05
    ) -> pd.DataFrame:
        """`predict` for a response of one number, with Wald's confidence interval."""
        require_probability("alpha", alpha)
        rows, kept, index = self._rows_to_predict(data)
        function = self._prediction(quantile)
        solved = self._solved
        estimates = _in_place(_predicted(function, solved.theta, rows), kept)
        if estimates.ndim > 1:
            raise ValueError("predict_interval needs a response of one number. Use confidence().")
        contrasts = _in_place(_slopes(function, solved.theta, rows), kept)
        errors = solved.variances(contrasts) ** 0.5
        uncertainty = solved.uncertainty(self._objective, self.independent_count) or Uncertainty()
        with np.errstate(invalid="ignore", divide="ignore"):
            reaches = errors * t_quantile(alpha, uncertainty.df(contrasts)) / uncertainty.t_factor
        reaches = np.where(errors == 0, 0.0, reaches)
        ends = {"lower": estimates - reaches, "upper": estimates + reaches}
        return pd.DataFrame({"estimate": estimates, "se": errors} | ends, index)

    def _prediction(self, quantile: float | None) -> Function:
        self._require_convergence()
        modelled = self._source.require_model("A prediction")
        needed = "moments" if quantile is None else "quantile"
        if needed not in modelled.traits.offers:
            raise ValueError(f"That prediction needs a distribution with a {needed}() method.")
        if quantile is None:
            return modelled.function(Scored.mean, self._source.rule)
        if self._observations.data[modelled.response].ndim > 1:
            raise ValueError("quantile= needs a response of one number.")
        level = np.float64(require_probability("quantile", quantile))
        return Partial(modelled.function(Scored.quantile, self._source.rule, level), level)

    def _rows_to_predict(self, data: TableLike) -> tuple[PyTree, NDArray, pd.Index]:
        if data is None:
            return self._objective.units.data, np.ones(self.nobs, bool), self._source.index
        assert self._objective.units.response is not None
        rows, kept, index = read_covariates(
            data, self._observations, self._objective.units.response
        )
        return padded_rows(rows), kept, index


def _in_place(values: Array, kept: NDArray) -> NDArray:
    """Without padding, and with NaN for the rows that were not kept."""
    placed = np.full((len(kept), *values.shape[1:]), np.nan)
    placed[kept] = np.asarray(values)[: kept.sum()]
    return placed


@compiled()
def _predicted(function: Function, theta: Array, rows: PyTree) -> Array:
    return jax.vmap(function, (None, 0))(theta, rows)


@compiled()
def _slopes(function: Function, theta: Array, rows: PyTree) -> Array:
    return jax.vmap(jax.grad(function), (None, 0))(theta, rows)
