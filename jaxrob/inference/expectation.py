"""Expectations under a model that can only be sampled."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrob.inference.objective import Objective
from jaxrob.numerics.matrices import scaled_inverse

# Simulate this many clusters, or fewer, but never the fewest, where each has very many terms.
_CLUSTERS, _FEWEST_CLUSTERS, _AFFORDABLE_TERMS = 20_000, 8000, 3_000_000
_FEWEST_DATA_SETS = 4096  # of a single series
_TERMS_AT_ONCE = 4096
_DRAWS_PER_CONTROL = 32


def simulated(
    objective: Objective, theta: Array, statistic: Callable[[Objective, Array], Any]
) -> Any:
    """The mean of a statistic over data sets from the sampler, always with the same keys."""
    clusters, terms = len(objective.counts), len(objective.weights)
    if (components := objective.functions.components) is not None:
        terms = jax.eval_shape(objective.each, components, theta).size
    fewest = min(_FEWEST_DATA_SETS, _FEWEST_CLUSTERS // clusters)
    affordable = max(_AFFORDABLE_TERMS // terms, fewest)
    count = 1 << (max(4, min(_CLUSTERS // clusters, affordable)) - 1).bit_length()

    def one(key: Array) -> tuple[Any, Array]:
        drawn = objective.with_outcomes(objective.draw(key, theta))
        return statistic(drawn, theta), drawn.weights @ drawn.scores(drawn.functions.loss, theta)

    values, scores = in_batches(one, jax.random.split(jax.random.key(0), count), terms)
    controlled = count >= _DRAWS_PER_CONTROL * len(theta)
    masses = _controlled(scores) if controlled else jnp.full(count, 1 / count)
    return jax.tree.map(lambda part: jnp.tensordot(masses, part, 1), values)


def _controlled(scores: Array) -> Array:
    """Masses under which the scores have their known mean, zero, unless they plainly do not.

    That takes most of the noise out of K, and out of J where the scores are skewed.
    """
    mean = scores.mean(axis=0)
    tilt = scaled_inverse((scores - mean).T @ (scores - mean)) @ mean
    is_unbiased = len(scores) ** 2 * mean @ tilt < 20 + 3 * len(mean)
    return 1 / len(scores) - jnp.where(is_unbiased, (scores - mean) @ tilt, 0.0)


def in_batches(function: Callable[[Any], Any], cases: Any, cost: int) -> Any:
    """``function`` of each case, as many at once as stay in the cache when each has ``cost``."""
    # A divisor of the count, so that no second program is needed for a remainder.
    count = len(jax.tree.leaves(cases)[0])
    at_once = max(k for k in range(1, max(_TERMS_AT_ONCE // cost, 1) + 1) if count % k == 0)
    return jax.lax.map(function, cases, batch_size=at_once)
