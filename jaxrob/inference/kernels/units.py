"""The data, as units that each add a term to a sum. A unit is a row, or a pair of rows."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ops import segment_sum
from numpy.typing import NDArray

from jaxrob.inference.kernels.predictor import Predictor
from jaxrob.inference.kernels.slopes import Slopes
from jaxrob.numerics.arrays import PyTree, Values, namespace
from jaxrob.numerics.blocking import for_blocks
from jaxrob.numerics.compiling import compiled
from jaxrob.numerics.newton import Quadratic, expand

# A function of θ and one unit. It is also a pytree, so it can be an argument of a program.
Function = Callable[..., Any]

_LEAST_COUNT = 0.5  # a weight that rounds to one row


def frequencies_of(weights: Values) -> Values:
    """Case weights as numbers of rows. Weights that are all small are only relative."""
    are_counts = weights.max() >= _LEAST_COUNT
    return weights / namespace(weights).where(are_counts, 1.0, weights.sum() / (weights > 0).sum())


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Clusters:
    """Units that depend on each other."""

    codes: Array  # for each unit
    repeats: Array  # how often each cluster counts; 0 for those that pad


@dataclass(frozen=True)
class Units(ABC):
    """They are padded with copies of a real unit, at weight zero.

    A row's *outcome* is its response where there is a response column, and otherwise all of it.
    """

    data: PyTree  # with a row along the first axis
    weights: Array  # for each unit
    clusters: Clusters | None
    response: str | None = field(metadata={"static": True})

    noun: ClassVar[str]
    is_composite: ClassVar[bool]  # whether each unit is only a component of a likelihood

    @property
    @abstractmethod
    def values(self) -> PyTree:
        """What the functions read, with a unit along the first axis."""

    @property
    @abstractmethod
    def members(self) -> NDArray:
        """The rows of each real unit, on the host."""

    @property
    @abstractmethod
    def has_unmodelled_clusters(self) -> bool:
        """Whether the units depend on each other in a way that their model does not describe."""

    @abstractmethod
    def take(self, select: Callable[[Array], Array]) -> Self:
        """Some of the units, without their clusters."""

    @abstractmethod
    def reweighted(self, weights: Array) -> Self:
        """With other case weights for the rows."""

    @abstractmethod
    def draw(self, sampler: Function, key: Array, theta: Array) -> PyTree:
        """An outcome for every row."""

    @property
    def has_distribution(self) -> bool:
        """Whether each unit is a response with a distribution."""
        return self.response is not None and not self.is_composite

    @property
    def counts(self) -> Array:
        """How often each independent cluster counts."""
        return self.weights if self.clusters is None else self.clusters.repeats

    @property
    def independent_count(self) -> Array:
        """The number of independent clusters."""
        counts = self.counts
        return jax.lax.stop_gradient(jnp.maximum(jnp.sum(counts), jnp.sum(counts > 0)))

    @property
    def frequencies(self) -> Array:
        """How many rows each unit stands for."""
        return frequencies_of(self.weights)

    @property
    def outcomes(self) -> PyTree:
        """What `simulate` draws and `refit` replaces."""
        return self.data if self.response is None else self.data[self.response]

    def counted_on_host(self) -> float:
        """`independent_count`, with nothing to compile."""
        counts = np.asarray(self.counts)
        return float(max(counts.sum(), np.count_nonzero(counts)))

    def each(self, function: Function, theta: Array) -> PyTree:
        """A function of θ and a unit, for every unit."""
        return jax.vmap(function, in_axes=(None, 0))(theta, self.values)

    def gradients(self, function: Function, theta: Array) -> Array:
        """Its gradient in θ, for every unit."""
        return self.slopes(function, theta).matrix

    def slopes(self, function: Function, theta: Array) -> Slopes:
        """The same, not yet written out."""
        predictor = self.predictor(theta)
        if predictor is None:
            return Slopes.of(self.each(jax.grad(function), theta))
        own = predictor.slopes(lambda data, at: replace(self, data=data).each(function, at))
        return Slopes(own[0], predictor.columns, own[1:])

    def predictor(self, theta: Array) -> Predictor | None:
        """The linear predictor, if every function reads the coefficients through one."""
        return None

    def expansion(self, terms: Callable[[Self, Array], Array], theta: Array) -> Quadratic:
        """The sum of ``terms(units, θ)``, to second order."""

        def of_block(block: Self) -> Quadratic:
            predictor = block.predictor(theta)
            if predictor is None:
                return expand(functools.partial(terms, block), theta)
            return predictor.expansion(lambda data, at: terms(replace(block, data=data), at))

        return self.total(of_block)

    def total(self, function: Callable[[Self], PyTree]) -> PyTree:
        """The sum of ``function`` over blocks of the units."""
        parts = for_blocks(lambda select: function(self.take(select)), len(self.weights))
        return jax.tree.map(lambda part: part.sum(axis=0), parts)

    def distinct(self) -> Self:
        """One of each set of units that are known to have the same distribution."""
        return self

    def unclustered(self) -> Self:
        """As if each unit were independent."""
        return replace(self, clusters=None)

    def by_cluster(self, values: Array) -> tuple[Array, Array]:
        """The sum of ``values`` in one copy of each cluster, and how often it counts."""
        if self.clusters is None:
            return values, self.weights
        repeats = self.clusters.repeats
        sums = segment_sum(self.weights[:, None] * values, self.clusters.codes, len(repeats))
        return sums / jnp.where(repeats > 0, repeats, 1.0)[:, None], repeats

    def independent_rows(self, values: Array) -> tuple[Array, Array]:
        """`by_cluster` if each unit has one row of ``values``; otherwise each row on its own."""
        if values.shape[1] == 1:
            return self.by_cluster(values[:, 0])
        return jax.lax.collapse(values, 0, 2), jnp.repeat(self.weights, values.shape[1])

    def drawn_counts(self, key: Array, count: int, are_few: bool = False) -> Array:
        """How often each cluster occurs in ``count`` resamples. A case weight is a count.

        Knowing that they ``are_few``, and so no more than the clusters, spares compiling a sampler.
        """
        size = len(self.counts)
        draws = self.independent_count.round()
        chances = self.counts / self.counts.sum()

        def one_by_one(key: Array) -> Array:
            chosen = jax.random.choice(key, size, (size,), p=chances)
            return segment_sum(1.0 * (jnp.arange(size) < draws), chosen, size)

        def singly() -> Array:
            return jax.vmap(one_by_one)(jax.random.split(key, count))

        def at_once() -> Array:
            """This is slow, but case weights may add up to any number of draws."""
            return jax.random.multinomial(key, draws, jnp.broadcast_to(chances, (count, size)))

        drawn = singly() if are_few else jax.lax.cond(draws <= size, singly, at_once)
        return drawn * self.counts.sum() / draws

    def resampled(self, counts: Array) -> Self:
        """With each independent cluster counted so many times."""
        if self.clusters is None:
            return replace(self, weights=counts)
        changes = counts / jnp.where(self.counts > 0, self.counts, 1.0)
        weights = self.weights * changes[self.clusters.codes]
        return replace(self, weights=weights, clusters=replace(self.clusters, repeats=counts))

    def with_outcomes(self, outcomes: PyTree) -> Self:
        """With other outcomes, which are padded if need be."""

        def padded(new: Array, old: Array) -> Array:
            return jnp.concatenate([new, jnp.repeat(new[-1:], len(old) - len(new), axis=0)])

        outcomes = jax.tree.map(padded, outcomes, self.outcomes)
        data = outcomes if self.response is None else {**self.data, self.response: outcomes}
        return replace(self, data=data)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rows(Units):
    """Each row is a unit, and a sampler draws one row."""

    samples: Array | None = None  # (rows, samples), where each sample has one distribution
    leverages: Array | None = None  # of one copy of each row, if the score is restricted
    is_linear: bool = field(default=False, metadata={"static": True})  # as `Predictor` needs

    noun: ClassVar[str] = "row"
    is_composite: ClassVar[bool] = False

    @property
    def values(self) -> PyTree:
        return self.data

    @property
    def members(self) -> NDArray:
        return np.arange(len(self.weights))[:, None]

    @property
    def has_unmodelled_clusters(self) -> bool:
        return self.clusters is not None

    @property
    def memberships(self) -> Array:
        """For each sample, which real rows it has."""
        real = self.weights > 0
        return real[None] if self.samples is None else real & self.samples.T

    def predictor(self, theta: Array) -> Predictor | None:
        return Predictor(self.data, theta) if self.is_linear else None

    def take(self, select: Callable[[Array], Array]) -> Self:
        return jax.tree.map(select, self.unclustered())

    def distinct(self) -> Self:
        if self.samples is None:
            return self
        firsts = jnp.argmax(self.samples, axis=0)
        totals = self.weights @ self.samples
        return replace(self.take(lambda values: values[firsts]), weights=totals)

    def reweighted(self, weights: Array) -> Self:
        return replace(self, weights=jnp.pad(weights, (0, len(self.weights) - len(weights))))

    def draw(self, sampler: Function, key: Array, theta: Array) -> PyTree:
        keys = jax.random.split(key, len(self.weights))
        return jax.vmap(sampler, in_axes=(0, None, 0))(keys, theta, self.data)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Pairs(Units):
    """Each unit is two rows of a cluster, and a sampler draws all the rows at once."""

    rows: Array  # (pairs, 2) positions in the data

    noun: ClassVar[str] = "pair"
    is_composite: ClassVar[bool] = True

    @property
    def values(self) -> PyTree:
        def member(side: int) -> PyTree:
            return jax.tree.map(lambda column: column[self.rows[:, side]], self.data)

        return member(0), member(1)

    @property
    def members(self) -> NDArray:
        return np.asarray(self.rows)[: np.flatnonzero(self.weights)[-1] + 1]

    @property
    def has_unmodelled_clusters(self) -> bool:
        return False

    def take(self, select: Callable[[Array], Array]) -> Self:
        return replace(self, rows=select(self.rows), weights=select(self.weights), clusters=None)

    def reweighted(self, weights: Array) -> Self:
        """A cluster counts by the mean weight of its pairs' rows."""
        both = jnp.stack([weights[self.rows].mean(axis=1), jnp.ones(len(self.rows))], axis=1)
        totals, sizes = self.by_cluster(both)[0].T
        return self.resampled(totals / jnp.where(self.counts > 0, sizes, 1.0))

    def draw(self, sampler: Function, key: Array, theta: Array) -> PyTree:
        return sampler(key, theta, self.data)


for_each = compiled()(Units.each)  # for the host
