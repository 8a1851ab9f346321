"""A sum of losses over units, as the kernels see it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrob.inference.parameters import Space
from jaxrob.numerics.arrays import AnyArray
from jaxrob.numerics.newton import Quadratic, expand

Function = Callable[..., Any]  # that is also a pytree

_BLOCK = 4096  # units that stay in the cache together


class Functions(NamedTuple):
    """Functions of θ and one unit. A bare loss has only the first."""

    loss: Function
    sampler: Function | None = None  # takes a key first, and returns an outcome
    quadrature: Function | None = None  # returns outcomes and their masses
    moments: Function | None = None  # returns the unit's expected K and J, in factors
    log_density: Function | None = None  # of the model, unless the loss is just its negative
    tail: Function | None = None  # the two-sided tail probability of the response
    diverges: Function | None = None  # whether the unit's expected J is infinite
    components: Function | None = None  # the losses that add up to the unit's
    exact: Function | None = None  # of θ alone: the user's own K and J


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Clusters:
    """Units that depend on each other."""

    codes: AnyArray  # for each unit
    repeats: AnyArray  # how often each cluster counts; 0 for those that pad


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Objective:
    """The data, padded with copies of a real unit at weight zero, and functions of one unit.

    A unit is a row, or a pair of rows. A row's *outcome* is its response where there is a response
    column, and otherwise all of it.
    """

    space: Space
    data: Any
    weights: AnyArray
    functions: Functions
    response: str | None = field(metadata={"static": True})
    information: str = field(metadata={"static": True})
    clusters: Clusters | None = None
    samples: AnyArray = None  # (units, samples), where each sample has parameters of its own
    pairs: AnyArray = None  # (units, 2) rows

    @property
    def units(self) -> Any:
        """What the functions read, with a unit along the first axis."""
        if self.pairs is None:
            return self.data
        return tuple(jax.tree.map(lambda a, j=j: a[self.pairs[:, j]], self.data) for j in (0, 1))

    @property
    def has_empirical_variability(self) -> bool:
        """Whether J comes from the data. A model of single rows cannot give it for clusters."""
        return self.information == "empirical" or (self.clusters is not None and self.pairs is None)

    @property
    def independent_count(self) -> Array:
        """The number of independent clusters."""
        counts = self.weights if self.clusters is None else self.clusters.repeats
        return jax.lax.stop_gradient(jnp.maximum(jnp.sum(counts), jnp.sum(counts > 0)))

    def each(self, function: Function | None, theta: Array) -> Any:
        """One of the functions, for every unit."""
        assert function is not None
        return jax.vmap(function, in_axes=(None, 0))(theta, self.units)

    def scores(self, function: Function | None, theta: Array) -> Array:
        """The gradient of one of the functions, for every unit."""
        assert function is not None
        return self.each(jax.grad(function), theta)

    def terms(self, eta: Array) -> Array:
        """The weighted losses at unconstrained parameters."""
        return self.weights * self.each(self.functions.loss, self.space.constrain(eta))

    def expansion(self, eta: Array) -> Quadratic:
        """Their sum, to second order."""
        return self.total(lambda block: expand(block.terms, eta))

    def gradient(self, eta: Array) -> Array:
        """The gradient of their sum."""
        return jax.grad(lambda at: jnp.sum(self.terms(at)))(eta)

    def take(self, select: Callable[[Array], AnyArray]) -> "Objective":
        """Some of the units, without their clusters."""
        by_unit = ("weights", "samples", "data" if self.pairs is None else "pairs")
        parts = {name: jax.tree.map(select, getattr(self, name)) for name in by_unit}
        return replace(self, clusters=None, **parts)

    def total(self, function: Callable[["Objective"], Any]) -> Any:
        """The sum of ``function`` over blocks of the units."""
        count = len(self.weights)
        size = max(k for k in range(1, _BLOCK + 1) if count % k == 0)
        if count <= 4 * _BLOCK:
            return function(self)

        def block(start: Array) -> Any:
            return function(self.take(lambda a: jax.lax.dynamic_slice_in_dim(a, start, size)))

        parts = jax.lax.map(block, jnp.arange(0, count, size))
        return jax.tree.map(lambda part: part.sum(axis=0), parts)

    def by_cluster(self, values: Array) -> tuple[Array, Array]:
        """The sum of ``values`` in one copy of each cluster, and how often it counts."""
        if self.clusters is None:
            return values, self.weights
        repeats = self.clusters.repeats
        sums = jax.ops.segment_sum(
            self.weights[:, None] * values, self.clusters.codes, len(repeats)
        )
        return sums / jnp.where(repeats > 0, repeats, 1.0)[:, None], repeats

    def resampled(self, counts: Array) -> "Objective":
        """With each independent cluster counted so many times."""
        if self.clusters is None:
            return replace(self, weights=counts)
        weights = self.weights * counts[self.clusters.codes]
        return replace(self, weights=weights, clusters=replace(self.clusters, repeats=counts))

    @property
    def outcomes(self) -> Any:
        """What `simulate` draws and `refit` replaces."""
        return self.data if self.response is None else self.data[self.response]

    def with_outcomes(self, outcomes: Any) -> "Objective":
        """The same objective for other outcomes, which are padded if need be."""

        def padded(new: Array, old: Array) -> Array:
            return jnp.concatenate([new, jnp.repeat(new[-1:], len(old) - len(new), axis=0)])

        outcomes = jax.tree.map(padded, outcomes, self.outcomes)
        data = outcomes if self.response is None else {**self.data, self.response: outcomes}
        return replace(self, data=data)

    def draw(self, key: Array, theta: Array) -> Any:
        """An outcome for every row, from the model."""
        sampler = self.functions.sampler
        assert sampler is not None
        if self.pairs is not None:
            return sampler(key, theta, self.data)
        keys = jax.random.split(key, len(self.weights))
        return jax.vmap(sampler, in_axes=(0, None, 0))(keys, theta, self.data)
