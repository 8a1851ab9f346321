"""Quantile regression from a formula."""

import math
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxrob.checks import require_probability
from jaxrob.inference.kernels.leverage import ALONE
from jaxrob.inference.kernels.loss import Loss
from jaxrob.inference.kernels.sum_of_losses import SumOfLosses
from jaxrob.inference.setup.assembly import rows_of, with_information
from jaxrob.inference.setup.solving import solve
from jaxrob.inference.setup.source import Source
from jaxrob.linear.responses import QuantileResponse
from jaxrob.linear.whitened import WhitenedDesign, linear_predictor
from jaxrob.models.predicting import PredictingFit
from jaxrob.numerics.arrays import PyTree
from jaxrob.numerics.newton import Minimum
from jaxrob.numerics.precision import require_float64
from jaxrob.numerics.quasi_newton import minimise_kinked
from jaxrob.numerics.select import only_if
from jaxrob.scores.forecasts import pinball
from jaxrob.tables.columns import ColumnLike, TableLike
from jaxrob.tables.sealing import entry_point

_ROUGH = 0.01  # a gain, in about squared standard errors, after which few rows can change sides
_NEAR_ROWS = 4  # times √(rows·coefficients)
_LEAST_SAVING = 4
_SAMPLED_ROWS = 2048  # which show how near is near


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
    _require_shared_coefficients(design)
    space, start = design.parameters(design.least_squares(y), {})
    rows = replace(rows_of(observations, "y"), is_linear=True)
    loss = Loss(Partial(_loss, level), has_kinks=True)
    objective = with_information(_Pinball(space, rows, None, loss), None)
    source = Source(f"Quantile regression of {label} at {level:g}", observations)
    return PredictingFit(solve(objective, start, source), design, lambda *_: QuantileResponse())


def _require_shared_coefficients(design: WhitenedDesign) -> None:
    """The scores of a cluster that decides a coefficient alone cannot show its variance."""
    observations = design.observations
    if observations.clusters is None:
        return
    axes = observations.data["x"] @ np.linalg.inv(design.triangle)
    for code in np.flatnonzero(np.bincount(observations.codes, design.leverages) > 1 - ALONE):
        if np.linalg.norm(axes[observations.codes == code], 2) ** 2 > 1 - ALONE:
            raise ValueError(
                f"The cluster {observations.clusters.labels[code]!r} decides a coefficient alone, "
                "so that has no standard error. Drop the term, or cluster=."
            )


def _loss(level: Array, theta: Array, row: PyTree) -> Array:
    return pinball(row["y"] - linear_predictor(theta, row), level)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Pinball(SumOfLosses):
    """Most steps of a descent only settle which rows lie on the plane, and need no others."""

    def descend(self, start: Array) -> Minimum:
        rows = self.units
        count = _NEAR_ROWS * math.isqrt(len(rows.weights) * len(start))
        if len(rows.weights) < _LEAST_SAVING * count:
            return super().descend(start)
        axes = self.axes(start)
        steps = axes.first_steps
        bounded = self.space.bounded
        rough = minimise_kinked(self.terms, start, steps, bounded, _ROUGH * axes.ratio).point

        def residuals(beta: Array) -> Array:
            return rows.data["y"] - linear_predictor(beta, rows.data)

        distances = jnp.abs(residuals(rough)) / jnp.linalg.norm(rows.data["x"] @ steps, axis=1)
        distances = jnp.where(rows.weights > 0, distances, jnp.inf)
        sampled = jnp.sort(distances[:: len(distances) // _SAMPLED_ROWS | 1])
        is_near = distances <= sampled[len(sampled) * count // len(distances) // 2]
        (places,) = jnp.nonzero(is_near, size=count)
        near = rows.take(lambda values: values[places])
        near = replace(near, weights=near.weights * (jnp.arange(count) < jnp.sum(is_near)))
        # While the other rows keep their sides, their losses add up to a plane.
        slope = replace(self, units=replace(rows, weights=rows.weights * ~is_near)).gradient(rough)

        def terms(beta: Array) -> Array:
            return jnp.append(self.loss.terms(near, beta), slope @ (beta - rough))

        found = minimise_kinked(terms, rough, math.sqrt(_ROUGH) * steps, bounded)
        keeps_sides = jnp.all(
            is_near | (rows.weights * residuals(rough) * residuals(found.point) >= 0)
        )
        is_exact = found.converged & keeps_sides & (jnp.sum(is_near) <= count)
        found = found._replace(value=jnp.sum(self.terms(found.point)))
        return only_if(~is_exact, lambda: SumOfLosses.descend(self, rough), found)
