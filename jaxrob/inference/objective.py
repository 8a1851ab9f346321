"""A sum of losses over units, as the kernels see it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrob.inference.parameters import Space
from jaxrob.numerics.arrays import AnyArray
from jaxrob.numerics.barrier import most_log_sum
from jaxrob.numerics.newton import Quadratic, expand

Function = Callable[..., Any]  # that is also a pytree

_BLOCK = 4096  # units that stay in the cache together


class Functions(NamedTuple):
    """Functions of θ and one unit. A bare loss has only the first."""

    loss: Function | None
    sampler: Function | None = None  # takes a key first, and returns an outcome
    quadrature: Function | None = None  # returns outcomes and their masses
    moments: Function | None = None  # returns the unit's expected K and J, in factors
    log_density: Function | None = None  # of the model, unless the loss is just its negative
    tail: Function | None = None  # the two-sided tail probability of the response
    diverges: Function | None = None  # whether the unit's expected J is infinite
    components: Function | None = None  # the losses that add up to the unit's
    exact: Function | None = None  # of θ and the objective: K, J and perhaps M
    equations: Function | None = None  # in place of a loss: estimating functions, a row for each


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
    column, and otherwise all of it. Estimating equations have the one loss 1 − log R, where R is
    their empirical likelihood ratio; the 1 sets the scale of rounding.
    """

    space: Space
    data: Any
    weights: AnyArray
    functions: Functions
    response: str | None = field(metadata={"static": True})
    information: str = field(metadata={"static": True})
    clusters: Clusters | None = None
    samples: AnyArray = None  # (units, samples), where each sample has a distribution of its own
    pairs: AnyArray = None  # (units, 2) rows
    # Whether an empirical J allows for leverage. A composite likelihood's is as published.
    corrects_leverage: bool = field(default=False, metadata={"static": True})
    # Whether the start is the user's own, and so worth a descent of its own in the search.
    has_init: bool = field(default=True, metadata={"static": True})

    @property
    def units(self) -> Any:
        """What the functions read, with a unit along the first axis."""
        if self.pairs is None:
            return self.data
        return tuple(jax.tree.map(lambda a, j=j: a[self.pairs[:, j]], self.data) for j in (0, 1))

    @property
    def has_empirical_variability(self) -> bool:
        """Whether J comes from the data. A model of single rows cannot give it for clusters."""
        is_unmodelled = self.has_clustered_rows and self.functions.exact is None
        return self.information in ("empirical", "outer") or is_unmodelled

    @property
    def has_distribution(self) -> bool:
        """Whether each unit is a row whose response has a model."""
        return self.response is not None and self.pairs is None

    @property
    def has_clustered_rows(self) -> bool:
        """Whether the units depend on each other in a way that the model does not describe."""
        return self.clusters is not None and self.pairs is None

    @property
    def can_draw(self) -> bool:
        """Whether the model can draw whole data sets."""
        return self.functions.sampler is not None and not self.has_clustered_rows

    @property
    def counts(self) -> Array:
        """How often each independent cluster counts."""
        return self.weights if self.clusters is None else self.clusters.repeats

    @property
    def independent_count(self) -> Array:
        """The number of independent clusters."""
        counts = self.counts
        return jax.lax.stop_gradient(jnp.maximum(jnp.sum(counts), jnp.sum(counts > 0)))

    def each(self, function: Function | None, theta: Array) -> Any:
        """One of the functions, for every unit."""
        assert function is not None
        return jax.vmap(function, in_axes=(None, 0))(theta, self.units)

    def scores(self, function: Function | None, theta: Array) -> Array:
        """The gradient of one of the functions, for every unit."""
        assert function is not None
        return self.each(jax.grad(function), theta)

    def estimating_values(self, theta: Array) -> tuple[Array, Array]:
        """The equations' values, a row for each cluster or component; and how often each counts."""
        values = self.each(self.functions.equations, theta)
        if values.shape[1] == 1:
            return self.by_cluster(values[:, 0])
        return jax.lax.collapse(values, 0, 2), jnp.repeat(self.weights, values.shape[1])

    def losses(self, theta: Array) -> Array:
        """The weighted losses."""
        if self.functions.equations is None:
            return self.weights * self.each(self.functions.loss, theta)
        values, counts = self.estimating_values(theta)
        return 1 + most_log_sum(values.T, counts)[None]

    def terms(self, eta: Array) -> Array:
        """The same at unconstrained parameters."""
        return self.losses(self.space.constrain(eta))

    def expansion(self, eta: Array) -> Quadratic:
        """Their sum, to second order."""
        if self.functions.equations is not None:
            return expand(self.terms, eta)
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

    def drawn_counts(self, key: Array, count: int) -> Array:
        """How often each cluster occurs in ``count`` resamples. A case weight is a count."""
        counts, total = self.counts, self.independent_count.round()
        shares, size = counts / counts.sum(), len(counts)

        def one_by_one(key: Array) -> Array:
            chosen = jax.random.choice(key, size, (size,), p=shares)
            return jax.ops.segment_sum(1.0 * (jnp.arange(size) < total), chosen, size)

        # The multinomial sampler is slow, but case weights may add up to any number of draws.
        drawn = jax.lax.cond(
            total <= size,
            lambda: jax.vmap(one_by_one)(jax.random.split(key, count)),
            lambda: jax.random.multinomial(key, total, jnp.broadcast_to(shares, (count, size))),
        )
        return drawn * counts.sum() / total

    def resampled(self, counts: Array) -> "Objective":
        """With each independent cluster counted so many times."""
        if self.clusters is None:
            return replace(self, weights=counts)
        changes = counts / jnp.where(self.counts > 0, self.counts, 1.0)
        weights = self.weights * changes[self.clusters.codes]
        return replace(self, weights=weights, clusters=replace(self.clusters, repeats=counts))

    def reweighted(self, weights: Array) -> "Objective":
        """With other case weights for the rows. Pairs take the mean weight of their cluster."""
        if self.pairs is None:
            return replace(self, weights=jnp.pad(weights, (0, len(self.weights) - len(weights))))
        both = jnp.stack([weights[self.pairs].mean(axis=1), jnp.ones(len(self.pairs))], axis=1)
        sums = self.by_cluster(both)[0]
        return self.resampled(sums[:, 0] / jnp.where(self.counts > 0, sums[:, 1], 1.0))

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
