"""The sensitivity K and the variability J, as totals over the sample in the user's parameters."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrob.inference.objective import Objective
from jaxrob.numerics.newton import expand

KINDS = ("weighted", "expected", "empirical")
_SIMULATED_UNITS = 20_000
_UNITS_AT_ONCE = 4096


class Information(NamedTuple):
    """K and J."""

    sensitivity: Array
    variability: Array

    @property
    def naive(self) -> Array:
        """K⁻¹, inverted on a unit diagonal so that the parameters' units do not matter."""
        units = jax.lax.rsqrt(jnp.abs(jnp.diag(self.sensitivity)))
        scale = jnp.outer(units, units)
        return jnp.linalg.inv(self.sensitivity * scale) * scale

    @property
    def sandwich(self) -> Array:
        """V = K⁻¹JK⁻¹."""
        return self.naive @ self.variability @ self.naive


def information(objective: Objective, theta: Array, shares: Array) -> Information:
    """K and J at ``theta``, with each unit counted by its share."""
    objective = replace(objective, weights=objective.weights * shares)
    if objective.information == "empirical":
        return _empirical(objective, theta)

    units = len(objective.weights)
    if objective.quadrature is not None:
        cases = jax.tree.map(
            lambda a: a.swapaxes(0, 1), objective.each(objective.quadrature, theta)
        )
        count = len(cases[1])
    else:
        count = max(4, -(-_SIMULATED_UNITS // units))
        count = 1 << (count - 1).bit_length()
        cases = jax.random.split(jax.random.key(0), count)

    def one(case: Any) -> Information:
        outcomes, masses = (
            case if objective.quadrature else (objective.draw(case, theta), 1 / count)
        )
        imagined = replace(objective.with_outcomes(outcomes), weights=objective.weights * masses)
        return _empirical(imagined, theta)

    # A divisor of the count, so that no second program is needed for a remainder.
    at_once = max(
        k for k in range(1, count + 1) if count % k == 0 and (k == 1 or k * units <= _UNITS_AT_ONCE)
    )
    return jax.tree.map(lambda a: a.sum(axis=0), jax.lax.map(one, cases, batch_size=at_once))


def _empirical(objective: Objective, theta: Array) -> Information:
    hessian = expand(
        lambda at: objective.weighted(objective.each(objective.loss, at)), theta
    ).hessian
    scores = objective.scores(objective.loss, theta)
    return Information((hessian + hessian.T) / 2, objective.weighted(scores.T) @ scores)


def information_shares(objective: Objective, theta: Array) -> Array:
    """How much of each unit counts as information: all, unless the rule has rejected it.

    A unit in the central 99% of its distribution counts in full. From 99.9% outwards its share is
    the length of its score over that of its likelihood score, relative to the central units'.
    """
    if (
        objective.information != "weighted"
        or objective.log_density is None
        or objective.tail is None
    ):
        return jnp.ones_like(objective.weights)
    tail = jnp.maximum(objective.each(objective.tail, theta), 1e-10)
    depth = jnp.clip(-jnp.log10(tail) - 2, 0.0, 1.0)
    outlying = depth**2 * (3 - 2 * depth)
    central = objective.weights * (1 - outlying)
    own, likelihood = (
        objective.scores(f, theta) ** 2 for f in (objective.loss, objective.log_density)
    )
    metric = 1 / jnp.maximum(central @ likelihood, 1e-300)
    own, likelihood = own @ metric, likelihood @ metric
    ratio = (own / (central @ own) + 1e-300) / (likelihood / (central @ likelihood) + 1e-100)
    return 1 - outlying * (1 - jnp.sqrt(jnp.minimum(ratio, 1.0)))
