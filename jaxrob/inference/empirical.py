"""Empirical likelihood, after Owen (2001) and Lunardon, Pauli and Ventura."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrob.inference.information import Information, as_equations, efficient_scores
from jaxrob.inference.interest import Interest
from jaxrob.inference.kernel import Solved
from jaxrob.inference.objective import Objective
from jaxrob.inference.profile import Along, Ending, strongest_minimum
from jaxrob.numerics.barrier import most_log_sum
from jaxrob.numerics.compiling import compiled
from jaxrob.numerics.matrices import scaled_inverse

_VALUES_AT_ONCE = 4096  # small problems go through the solver side by side


@compiled()
def empirical_likelihood_ratio(values: ArrayLike, weights: ArrayLike | None = None) -> Array:
    """−2·log R for the hypothesis that the rows of ``values`` have mean zero.

    It is infinite unless zero is inside their convex hull. ``weights`` count the rows, and any
    axes before the last two are a batch of problems. It has two exact derivatives.

    >>> empirical_likelihood_ratio([[[-1.0], [2.0]], [[1.0], [2.0]]]).round(4).tolist()
    [0.2356, inf]
    """
    rows = jnp.asarray(values, float)
    rows = rows.reshape(-1, 1) if rows.ndim < 2 else rows
    counts = jnp.ones(rows.shape[-2]) if weights is None else jnp.asarray(weights, float)
    if counts.shape[-1:] != rows.shape[-2:-1]:
        raise ValueError(f"weights has shape {counts.shape}. Give one for each row of values.")
    shape = jnp.broadcast_shapes(rows.shape[:-2], counts.shape[:-1])
    if not shape:
        return 2 * most_log_sum(rows.T, counts)
    problems = (
        jnp.broadcast_to(part, (*shape, *part.shape[-own:])).reshape(-1, *part.shape[-own:])
        for part, own in ((rows.mT, 2), (counts, 1))
    )
    together = max(1, _VALUES_AT_ONCE // (rows.shape[-2] * rows.shape[-1]))
    sums = jax.lax.map(lambda one: most_log_sum(*one), tuple(problems), batch_size=together)
    return 2 * sums.reshape(shape)


@compiled("by_component")
def surface(objective: Objective, solved: Solved, by_component: bool) -> tuple[Objective, Solved]:
    """The empirical likelihood of a fit's scores, as a fit of its own with the same estimate."""
    equations = as_equations(objective, by_component)
    curvature = efficient_scores(equations, solved.theta)[1]
    covariance = solved.covariance if by_component else scaled_inverse(curvature)
    return equations, solved._replace(
        value=jnp.sum(equations.terms(solved.eta)),
        information=Information(curvature, curvature @ covariance @ curvature),
        covariance=covariance,
        leverage=None,
    )


@compiled("by_component")
def profile_ratio(
    objective: Objective, solved: Solved, interest: Interest, target: Array, by_component: bool
) -> Array:
    """−2·log R with the other parameters profiled out; NaN if that fails."""
    equations, top = surface(objective, solved, by_component)
    _, value, walk = strongest_minimum(equations, top, interest, target, Along.of("ratio", True))
    ratio, is_lost = jnp.maximum(2 * (value - top.value), 0.0), walk.ending == int(Ending.LOST)
    # A profile also ends as it nears the hull, where a typical value has lost 90% of its mass.
    near_hull = ratio > 5 * jnp.sum(equations.estimating_values(solved.theta)[1])
    is_outside = (walk.ending == int(Ending.AT_EDGE)) | (is_lost & near_hull)
    ratio = jnp.where(is_outside, jnp.inf, jnp.where(is_lost, jnp.nan, ratio))
    return jnp.where(solved.scores_span, ratio, jnp.nan)


@compiled("count")
def resampled_ratios(
    objective: Objective, solved: Solved, interest: Interest, key: Array, count: int
) -> Array:
    """The statistic in resamples of the clusters, linearised so that none needs a refit."""
    scores, curvature = efficient_scores(as_equations(objective), solved.theta)
    influences = scores @ interest.picked(scaled_inverse(curvature)).T
    influences -= objective.counts @ influences / jnp.sum(objective.counts)
    return empirical_likelihood_ratio(influences, objective.drawn_counts(key, count))
