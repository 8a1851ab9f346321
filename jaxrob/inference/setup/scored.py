"""A model and a rule, as the functions of one row that the kernels need."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxrob.families import Distribution
from jaxrob.families.base import MOST_MODES
from jaxrob.families.centring import Centring
from jaxrob.families.combined import Censored
from jaxrob.families.continuous import Positive
from jaxrob.families.custom import as_distribution
from jaxrob.families.joint import for_response
from jaxrob.inference.kernels.leverage import ALONE
from jaxrob.inference.kernels.locations import Expected, Standing, plausibility
from jaxrob.inference.kernels.units import Function
from jaxrob.inference.setup.user_functions import as_scalar, conformed
from jaxrob.numerics.arrays import PyTree
from jaxrob.numerics.derivatives import frozen, jacobian_and_value
from jaxrob.numerics.matrices import outer
from jaxrob.scores.rules import BuiltIn, PowerRule, Rule

# Under a power rule, a coefficient that many rows share shrinks σ by less than one that fits a row
# exactly. Sparing this much of the restriction centres σ in simulations, from γ = 1.1 to 2.
_SPARED_PER_POWER = 0.16
_MOST_SPARED = 0.06


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Scored:
    """Its methods take θ and a row."""

    model: Function
    rule: Rule
    response: str = field(metadata={"static": True})
    modes: int = field(default=MOST_MODES, metadata={"static": True})  # to search a density for
    reads_row: bool = field(default=False, metadata={"static": True})  # whether the rule does

    def distribution(self, theta: Array, row: PyTree) -> Any:
        """The row's distribution."""
        dist = as_distribution(self.model(theta, row))
        if isinstance(dist, Distribution) and dist.searches:
            dist = dist.with_modes(self.modes)
        return for_response(dist, row[self.response])

    def loss(self, theta: Array, row: PyTree) -> Array:
        """The score, less any constant."""
        return self._score(self.distribution(theta, row), row[self.response], row)

    def log_kernel(self, theta: Array, row: PyTree) -> Array:
        """log f(y), less any constant that would need an integral."""
        dist = self.distribution(theta, row)
        return jnp.sum(getattr(dist, "log_kernel", dist.log_prob)(row[self.response]))

    def log_density(self, theta: Array, row: PyTree) -> Array:
        """log f(y)."""
        return jnp.sum(self.distribution(theta, row).log_prob(row[self.response]))

    def tail(self, theta: Array, row: PyTree) -> Array:
        """The least two-sided tail probability among the row's responses."""
        dist = self.distribution(theta, row)
        tail = getattr(type(dist), "tail_probability", Distribution.tail_probability)
        return jnp.min(tail(dist, row[self.response]))

    def location(self, theta: Array, row: PyTree) -> Array:
        """The distribution's ``loc``, in the shape of the response."""
        return jnp.broadcast_to(self.distribution(theta, row).loc, row[self.response].shape)

    def standing(self, theta: Array, row: PyTree) -> Standing:
        """How the response stands in its distribution."""
        dist = self.distribution(theta, row)
        centring = Centring(dist)
        low, high = dist.support
        coarseness = 1 / jnp.maximum(high - low, 1.0) if dist.is_discrete else jnp.zeros(())
        fall = centring.fall(row[self.response])
        return Standing(fall, centring.peak, centring.centre, centring.spread, coarseness)

    def expected(self, theta: Array, row: PyTree) -> Expected:
        """What the distribution expects of that."""
        centring = Centring(self.distribution(theta, row).centred())
        values, masses = centring.distribution.quadrature()
        deviances = jax.vmap(centring.deviance)(values)
        counted = plausibility(deviances)
        mean = masses @ (counted * deviances) / (masses @ counted)
        variance = masses @ (counted * (deviances - mean)) ** 2
        return Expected(mean, variance, centring.precision())

    def exact_fit(self, leverage: Array, theta: Array, row: PyTree) -> Array:
        """What a restricted score takes off: the score of a response on the centre, in part."""
        dist = self._centred(self.distribution(theta, row))
        centre = Centring(dist).value
        score = self._score(dist, centre, row)
        if isinstance(dist, Positive):  # whose density falls with its size, which is no misfit
            score -= self._score(dist.with_unit_shape(), centre, row)
        power = self.rule.gamma - 1 if isinstance(self.rule, PowerRule) else 0.0
        spared = jnp.minimum(_SPARED_PER_POWER * power, _MOST_SPARED)
        return leverage * (1 - spared * (leverage < 1 - ALONE)) * score

    def weight(self, theta: Array, row: PyTree) -> Array:
        """A power rule's own weight."""
        assert isinstance(self.rule, PowerRule)
        return self.rule.weight(self.distribution(theta, row), row[self.response])

    def mass(self, theta: Array, row: PyTree) -> Array:
        """What the quadrature makes of ∫f."""
        dist = self.distribution(theta, row)
        if getattr(dist, "normalised", True) or self.modes == MOST_MODES:
            return jnp.sum(dist.quadrature()[1])
        # It has found its own constant, so see what a search for every mode makes of that.
        y = dist.typical_value()
        return jnp.exp(dist.with_modes(MOST_MODES).log_prob(y) - dist.log_prob(y))

    def limits(self, theta: Array, row: PyTree) -> Array:
        """Those at which the response is censored."""
        dist = self.distribution(theta, row)
        assert isinstance(dist, Censored)
        return jnp.array([limit for limit in (dist.lower, dist.upper) if limit is not None], float)

    def mean(self, theta: Array, row: PyTree) -> Array:
        """Of the response."""
        dist = self.distribution(theta, row)
        mean = dist.moments()[0]
        if row[self.response].shape:
            return jnp.broadcast_to(mean, row[self.response].shape)
        return jnp.where(dist.diverges(lambda y: jnp.abs(y - mean)), jnp.nan, mean)

    def quantile(self, level: Array, theta: Array, row: PyTree) -> Array:
        """Of the response."""
        return self.distribution(theta, row).quantile(level)

    def quadrature(self, theta: Array, row: PyTree) -> tuple[Array, Array]:
        """Responses and their masses."""
        return self.distribution(theta, row).quadrature()

    def probes(self, theta: Array, row: PyTree) -> Array:
        """Responses from typical to extreme."""
        return self.distribution(theta, row).probes()

    def diverges(self, theta: Array, row: PyTree) -> Array:
        """Whether the score's variance is infinite."""

        def squared(y: Array) -> Array:
            loss = functools.partial(self.loss, row={**row, self.response: y})
            # Along a direction that no parameter's score is likely to be orthogonal to.
            direction = theta * jnp.sqrt(jnp.arange(len(theta)) + 2.0)
            return jax.jvp(loss, (theta,), (direction,))[1] ** 2

        return self.distribution(theta, row).diverges(squared)

    def own(self, theta: Array, row: PyTree) -> list[Array]:
        """The distribution's own few parameters, one number at a time."""
        leaves = jax.tree.leaves(_floats(self.model(theta, row)))
        return [number for leaf in leaves for number in (leaf.ravel() if leaf.ndim else [leaf])]

    def own_information(self, theta: Array, row: PyTree) -> tuple[Array, Array]:
        """The expected K and J in those, so that the integrals do not grow with θ.

        Without the location, rows that differ only in it also share them.
        """
        dist = self._centred(_floats(self.model(theta, row)))
        own, rebuild = ravel_pytree(dist)
        values, masses = dist.quadrature()

        def derivatives(y: Array) -> tuple[Array, Array]:
            return jacobian_and_value(jax.grad(lambda at: self._score(rebuild(at), y, row)), own)

        hessians, gradients = jax.vmap(derivatives)(values)
        sensitivity = jnp.tensordot(masses, hessians, 1)
        variability = jnp.tensordot(masses, outer(gradients, gradients), 1)
        return sensitivity, variability

    def own_rough_information(self, theta: Array, row: PyTree) -> tuple[Array, Array]:
        """The same for a score that jumps."""
        own, rebuild = ravel_pytree(self._centred(_floats(self.model(theta, row))))
        return self._rough_information(rebuild, own, row)

    def rough_information(self, theta: Array, row: PyTree) -> tuple[Array, Array]:
        """And in θ itself, for a distribution whose own parameters cannot be seen."""
        return self._rough_information(lambda at: self.distribution(at, row), theta, row)

    def all_of(self, theta: Array, row: PyTree) -> list[Array]:
        """What stands in for `own` there."""
        return list(theta)

    def sampler(self, key: Array, theta: Array, row: PyTree) -> Array:
        """A response."""
        dist = self.distribution(theta, row)
        outcome = row[self.response]
        own = len(jax.eval_shape(dist.sample, key).shape) if outcome.shape else 0
        extra = outcome.shape[: len(outcome.shape) - own]
        return conformed(dist.sample(key, extra) if extra else dist.sample(key), outcome)

    def _rough_information(
        self, distribution_at: Callable[[Array], Any], point: Array, row: PyTree
    ) -> tuple[Array, Array]:
        """The score's mean is zero at every θ. So K is minus its slope as the distribution moves.

        That needs no derivative of the score, and is −E[s·uᵀ] where no end of the support moves.
        """

        def score(y: Array) -> Array:
            return jax.grad(lambda at: self._score(distribution_at(at), y, row))(point)

        def masses_at(at: Array) -> tuple[Array, tuple[Array, Array]]:
            values, masses = distribution_at(at).quadrature_for(frozen_score)
            return masses, (values, masses)

        frozen_score = frozen(score, jnp.zeros(row[self.response].shape))
        slopes, (values, masses) = jax.jacfwd(masses_at, has_aux=True)(point)
        scores = jax.vmap(score)(values)
        sensitivity = -scores.T @ slopes
        return (sensitivity + sensitivity.T) / 2, masses * scores.T @ scores

    def _centred(self, dist: Any) -> Any:
        ignores_shifts = isinstance(self.rule, BuiltIn) and self.rule.ignores_shifts
        return dist.centred() if ignores_shifts else dist

    def _score(self, dist: Any, y: Array, row: PyTree = None) -> Array:
        rule: Any = self.rule.varying if isinstance(self.rule, BuiltIn) else self.rule
        rows = [{**row, self.response: y}] if self.reads_row else []
        return as_scalar("The rule", rule(dist, y, *rows))


def reads_row(rule: Any) -> bool:
    """Whether a rule is ``rule(distribution, y, row)``."""
    if isinstance(rule, BuiltIn) or not callable(rule):
        return False
    parameters = inspect.signature(rule).parameters.values()
    return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters) == 3


def _floats(dist: Distribution) -> Distribution:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, float), dist)
