"""Quantile regression from a formula."""

from dataclasses import replace

import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxrob.checks import require_probability
from jaxrob.inference.kernels.loss import Loss
from jaxrob.inference.kernels.sum_of_losses import SumOfLosses
from jaxrob.inference.setup.assembly import rows_of, with_information
from jaxrob.inference.setup.solving import solve
from jaxrob.inference.setup.source import Source
from jaxrob.linear.responses import QuantileResponse
from jaxrob.linear.whitened import WhitenedDesign, linear_predictor
from jaxrob.models.predicting import PredictingFit
from jaxrob.numerics.arrays import PyTree
from jaxrob.numerics.precision import require_float64
from jaxrob.scores.forecasts import pinball
from jaxrob.tables.columns import ColumnLike, TableLike
from jaxrob.tables.sealing import entry_point


@entry_point
def quantile_regression(
    formula: str,
    data: TableLike,
    *,
    level: float = 0.5,
    weights: ColumnLike = None,
    cluster: ColumnLike = None,
) -> PredictingFit:
    """A linear model of the response's quantile at ``level``, by the pinball loss.

    It assumes no distribution, and its standard errors allow for unequal variances. Its predictions
    and marginal means are of that quantile. The other arguments are those of `regression`.

    >>> from jaxrob import datasets
    >>> quantile_regression("stack.loss ~ Air.Flow", datasets.stackloss()).params.round(2).to_dict()
    {'Intercept': -43.0, 'Air.Flow': 1.0}
    """
    require_float64()
    level = float(require_probability("level", level))
    design = WhitenedDesign.read(formula, data, weights, cluster, ())
    observations = design.observations
    y = observations.data["y"]
    label = design.parts.response.label
    if np.ptp(y - observations.data["offset"]) == 0:
        raise ValueError(f"The response {label!r} is constant, so there is nothing to fit.")
    space, start = design.parameters(design.least_squares(y), {})
    rows = replace(rows_of(observations, "y"), is_linear=True)
    loss = Loss(Partial(_loss, level), has_kinks=True)
    objective = with_information(SumOfLosses(space, rows, None, loss), None)
    source = Source(f"Quantile regression of {label} at {level:g}", observations)
    return PredictingFit(solve(objective, start, source), design, lambda *_: QuantileResponse())


def _loss(level: Array, theta: Array, row: PyTree) -> Array:
    return pinball(row["y"] - linear_predictor(theta, row), level)
