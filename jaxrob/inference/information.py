"""The sensitivity K and the variability J, as totals over the sample in the user's parameters."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrob.inference.objective import Objective
from jaxrob.numerics.matrices import inner, inverse, matmul
from jaxrob.numerics.newton import expand

KINDS = ("weighted", "expected", "empirical")
# Simulate this many clusters, or fewer, but never the fewest, where each has very many terms.
_SIMULATED_CLUSTERS, _FEWEST_CLUSTERS, _AFFORDABLE_TERMS = 20_000, 2000, 20_000_000
_TERMS_AT_ONCE = 4096


class Information(NamedTuple):
    """K and J."""

    sensitivity: Array
    variability: Array

    @property
    def naive(self) -> Array:
        """K⁻¹, inverted on a unit diagonal so that the parameters' units do not matter."""
        units = jax.lax.rsqrt(jnp.abs(jnp.diag(self.sensitivity)))
        scale = jnp.outer(units, units)
        return inverse(self.sensitivity * scale) * scale

    @property
    def sandwich(self) -> Array:
        """V = K⁻¹JK⁻ᵀ."""
        return matmul(matmul(self.naive, self.variability), self.naive.T)


def information(objective: Objective, theta: Array, shares: Array) -> Information:
    """K and J at ``theta``, with each unit counted by its share."""
    functions = objective.functions
    if functions.exact is not None:
        return Information(*functions.exact(theta))
    if objective.information == "empirical":
        return observed(objective, theta)
    counted = replace(objective, weights=objective.weights * shares)
    if functions.quadrature is None:
        expected = simulated(counted, theta, observed)
    else:
        expected = counted.total(lambda block: _integrated(block, theta))
    if not objective.has_empirical_variability:
        return expected
    return expected._replace(variability=_variability(objective, theta))


def observed(objective: Objective, theta: Array) -> Information:
    """The Hessian, and the outer products of the clusters' scores."""

    def hessian(block: Objective) -> Array:
        return expand(
            lambda at: block.weights * block.each(block.functions.loss, at), theta
        ).hessian

    sensitivity = objective.total(hessian)
    return Information((sensitivity + sensitivity.T) / 2, _variability(objective, theta))


def _variability(objective: Objective, theta: Array) -> Array:
    scores, counts = objective.by_cluster(objective.scores(objective.functions.loss, theta))
    return inner(counts[:, None] * scores, scores)


def _integrated(objective: Objective, theta: Array) -> Information:
    functions = objective.functions
    if functions.moments is not None:
        slopes, *products = objective.each(functions.moments, theta)
        slopes = jax.lax.collapse(objective.weights[:, None, None] * slopes, 0, 2)
        return Information(*(slopes.T @ jax.lax.collapse(part, 0, 2) for part in products))

    def one(node: tuple[Array, Array]) -> Information:
        weights = objective.weights * node[1]
        return observed(
            replace(objective.with_outcomes(node[0]), weights=weights, clusters=None), theta
        )

    outcomes, masses = objective.each(functions.quadrature, theta)
    return _sum(one, (outcomes.swapaxes(0, 1), masses.T), len(objective.weights))


def simulated(
    objective: Objective, theta: Array, statistic: Callable[[Objective, Array], Any]
) -> Any:
    """The mean of a statistic over data sets from the sampler, always with the same keys."""
    clusters = len(objective.weights if objective.clusters is None else objective.clusters.repeats)
    terms = len(objective.weights)
    if (components := objective.functions.components) is not None:
        terms = jax.eval_shape(objective.each, components, theta).size
    affordable = max(_AFFORDABLE_TERMS // terms, _FEWEST_CLUSTERS // clusters)
    count = 1 << (max(4, min(_SIMULATED_CLUSTERS // clusters, affordable)) - 1).bit_length()
    keys = jax.random.split(jax.random.key(0), count)
    total = _sum(
        lambda key: statistic(objective.with_outcomes(objective.draw(key, theta)), theta),
        keys,
        terms,
    )
    return jax.tree.map(lambda part: part / count, total)


def _sum(function: Callable[[Any], Any], cases: Any, cost: int) -> Any:
    # A divisor of the count, so that no second program is needed for a remainder.
    count = len(jax.tree.leaves(cases)[0])
    at_once = max(k for k in range(1, max(_TERMS_AT_ONCE // cost, 1) + 1) if count % k == 0)
    return jax.tree.map(lambda a: a.sum(axis=0), jax.lax.map(function, cases, batch_size=at_once))


def outlyingness(objective: Objective, theta: Array) -> Array:
    """0 in the central 99% of a unit's distribution, rising smoothly to 1 at 99.9%."""
    tail = jnp.maximum(objective.each(objective.functions.tail, theta), 1e-10)
    depth = jnp.clip(-jnp.log10(tail) - 2, 0.0, 1.0)
    return depth**2 * (3 - 2 * depth)


def relative_pull(objective: Objective, theta: Array, outlying: Array) -> Array:
    """The length of a unit's score over that of its likelihood score, up to the central units'."""
    central, functions = objective.weights * (1 - outlying), objective.functions
    own, likelihood = (
        objective.scores(f, theta) ** 2 for f in (functions.loss, functions.log_density)
    )
    metric = 1 / jnp.maximum(central @ likelihood, 1e-300)
    own, likelihood = own @ metric, likelihood @ metric
    ratio = (own / (central @ own) + 1e-300) / (likelihood / (central @ likelihood) + 1e-100)
    return jnp.sqrt(jnp.minimum(ratio, 1.0))


def information_shares(objective: Objective, theta: Array) -> Array:
    """How much of each unit counts as information: all, unless the rule has rejected it."""
    if objective.information != "weighted" or objective.functions.tail is None:
        return jnp.ones_like(objective.weights)
    outlying = outlyingness(objective, theta)
    return 1 - outlying * (1 - relative_pull(objective, theta, outlying))
