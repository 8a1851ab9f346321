"""Empirical likelihood, after Owen (2001) and Lunardon, Pauli and Ventura."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrob.inference.kernels.equations import Equations
from jaxrob.inference.kernels.kernel import Solved
from jaxrob.inference.kernels.loss import Information
from jaxrob.inference.kernels.objective import Objective
from jaxrob.inference.kernels.units import Units
from jaxrob.inference.profiles.interest import Interest
from jaxrob.inference.profiles.measures import Along, Measure, Profile
from jaxrob.inference.profiles.profile import strongest_minimum
from jaxrob.inference.profiles.walk import Ending
from jaxrob.numerics.barrier import most_log_sum
from jaxrob.numerics.compiling import compiled
from jaxrob.numerics.matrices import scaled_inverse

_VALUES_AT_ONCE = 4096  # small problems go through the solver side by side
_NEAR_HULL = 5  # −2·log R for each value, at which a typical one has lost 90% of its mass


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
    size, equations = rows.shape[-2:]
    problems = (
        jnp.broadcast_to(rows.mT, (*shape, equations, size)).reshape(-1, equations, size),
        jnp.broadcast_to(counts, (*shape, size)).reshape(-1, size),
    )
    together = max(1, _VALUES_AT_ONCE // (size * equations))
    sums = jax.lax.map(lambda one: most_log_sum(*one), problems, batch_size=together)
    return 2 * sums.reshape(shape)


@compiled("by_component")
def surface(objective: Objective, solved: Solved, by_component: bool) -> tuple[Equations, Solved]:
    """The empirical likelihood of a fit's scores, as a fit of its own with the same estimate."""
    equations = Equations.of(objective, by_component)
    _, curvature = equations.best_combinations(solved.theta)
    covariance = solved.covariance if by_component else scaled_inverse(curvature)
    return equations, solved._replace(
        value=jnp.sum(equations.terms(solved.eta)),
        information=Information(curvature, curvature @ covariance @ curvature),
        covariance=covariance,
        leverage=None,
        small_sample=None,
        contradiction=None,
        rivals=None,
    )


@compiled("by_component")
def profile_ratio(
    objective: Objective, solved: Solved, interest: Interest, target: Array, by_component: bool
) -> Array:
    """−2·log R with the other parameters profiled out; NaN if that fails."""
    equations, top = surface(objective, solved, by_component)
    along = Along.of(Measure.RATIO, at_estimate=True)
    _, value, walk = strongest_minimum(Profile(equations, top, interest, along), target)
    ratio = jnp.maximum(2 * (value - top.value), 0.0)
    is_lost = walk.ended(Ending.LOST)
    # A profile is also lost as it nears the hull.
    _, counts = equations.values(solved.theta)
    is_outside = walk.ended(Ending.AT_EDGE) | (is_lost & (ratio > _NEAR_HULL * jnp.sum(counts)))
    ratio = jnp.where(is_outside, jnp.inf, jnp.where(is_lost, jnp.nan, ratio))
    return jnp.where(solved.scores_span, ratio, jnp.nan)


def resampled_ratios(
    objective: Objective, solved: Solved, interest: Interest, key: Array, count: int
) -> Array:
    """The statistic in resamples of the clusters, linearised so that none needs a refit."""
    units = objective.units
    is_known = not isinstance(units.counts, jax.core.Tracer)
    are_few = is_known and units.counted_on_host() <= len(units.counts)
    counts = _drawn_counts(units, key, count, are_few)
    return empirical_likelihood_ratio(_influences(objective, solved, interest), counts)


# A program of its own, so that only the draws wait for the compiler.
_drawn_counts = compiled("count", "are_few")(Units.drawn_counts)


@compiled()
def _influences(objective: Objective, solved: Solved, interest: Interest) -> Array:
    equations = Equations.of(objective)
    combinations, curvature = equations.best_combinations(solved.theta)
    values, counts = equations.values(solved.theta)
    influences = (
        values @ combinations @ scaled_inverse(curvature) @ interest.contrasts(solved.theta).T
    )
    return influences - counts @ influences / jnp.sum(counts)
