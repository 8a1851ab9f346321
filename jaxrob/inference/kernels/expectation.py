"""K and J under the model: from a formula, by quadrature, or by simulation."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jaxrob.inference.kernels.loss import Information, Loss
from jaxrob.inference.kernels.predictor import Predictor
from jaxrob.inference.kernels.slopes import chained
from jaxrob.inference.kernels.units import Function, Units
from jaxrob.numerics.arrays import PyTree
from jaxrob.numerics.matrices import matmul, scaled_inverse
from jaxrob.numerics.padding import largest_divisor

# A simulation draws this many clusters in all, which leaves about 1% of noise in J.
_CLUSTERS = 20_000
_AFFORDABLE_TERMS = 3_000_000  # where clusters have so many terms between them, it draws fewer...
_FEWEST_CLUSTERS = 8000  # ...but no fewer than this,
_FEWEST_SERIES = 4096  # or than this, where a data set is a single series
_FEWEST_DATA_SETS = 4
_DEAR_TERMS = 1_000_000  # in a whole simulation, which then takes a tenth of a second or more
_ROUGH_CLUSTERS = 512  # the same draws at two values of θ share most of their noise
_TERMS_AT_ONCE = 4096  # that stay in the cache together
_NUMBERS_DRAWN_AT_ONCE = 2**18  # which take 2 MB
_DRAWS_PER_CONTROL = 32  # for each parameter; with fewer, control variates add noise


class Expectation(ABC):
    """A way to take the expectation of K and J."""

    @abstractmethod
    def information(self, loss: Loss, units: Units, theta: Array, retained: Array) -> Information:
        """With each unit counted by how much of it is ``retained``."""

    def component_variability(self, units: Units, theta: Array) -> Array | None:
        """M, if it is known without simulation."""
        return None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Exact(Expectation):
    """A formula for the whole sample, with any dependence in it."""

    matrices: Function  # of θ and the units: K, J and perhaps M
    ratio: Function | None = None  # of those and a contrast a: aᵀVa/aᵀK⁻¹a, if J costs far more

    @classmethod
    def constant(cls, *matrices: Array) -> Exact:
        """The same at every θ."""
        return cls(Partial(_constant, matrices))

    def information(self, loss: Loss, units: Units, theta: Array, retained: Array) -> Information:
        return Information(*self.matrices(theta, units)[:2])

    def component_variability(self, units: Units, theta: Array) -> Array | None:
        _, _, *further = self.matrices(theta, units)
        return further[0] if further else None


def _constant(matrices: tuple[Array, ...], theta: Array, units: Units) -> tuple[Array, ...]:
    return matrices


def _counted(units: Units, retained: Array) -> Units:
    return replace(units, weights=units.weights * retained).distinct()


class Integral(Expectation):
    """An integral over each unit's own distribution."""

    def information(self, loss: Loss, units: Units, theta: Array, retained: Array) -> Information:
        return _counted(units, retained).total(lambda block: self._of_block(loss, block, theta))

    @abstractmethod
    def _of_block(self, loss: Loss, units: Units, theta: Array) -> Information: ...


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Quadrature(Integral):
    """The observed K and J, at each node of a quadrature rule."""

    nodes: Function  # returns a unit's outcomes, and their masses

    def _of_block(self, loss: Loss, units: Units, theta: Array) -> Information:
        def at_node(node: tuple[Array, Array]) -> Information:
            outcomes, masses = node
            placed = units.with_outcomes(outcomes).unclustered()
            return loss.observed(replace(placed, weights=units.weights * masses), theta)

        outcomes, masses = units.each(self.nodes, theta)
        parts = _in_batches(at_node, (outcomes.swapaxes(0, 1), masses.T), len(units.weights))
        return jax.tree.map(lambda part: part.sum(axis=0), parts)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Factored(Integral):
    """Integrals in a distribution's own few parameters, and then the chain rule."""

    own: Function  # of θ and a unit: those parameters, whose derivative is D
    matrices: Function  # k and j in them, so that the unit's K is DᵀkD and its J is DᵀjD

    def along(
        self, units: Units, theta: Array, retained: Array, direction: Array
    ) -> tuple[Array, Array]:
        """Ku and uᵀJu for one ``direction`` u, which cost far less than K and J."""

        def of_block(block: Units) -> tuple[Array, Array]:
            def own(at: Array) -> PyTree:
                return block.each(self.own, at)

            _, moves = jax.jvp(own, (theta,), (direction,))
            matrices = block.each(self.matrices, theta)
            pulls, spreads = (_times(part, block.weights, moves) for part in matrices)
            return jax.vjp(own, theta)[1](pulls)[0], _dot(moves, spreads)

        return _counted(units, retained).total(of_block)

    def _of_block(self, loss: Loss, units: Units, theta: Array) -> Information:
        if (predictor := units.predictor(theta)) is not None:
            return self._through(predictor, units)
        slopes = jnp.stack(units.each(jax.jacfwd(self.own), theta), axis=1)
        weighted = jax.lax.collapse(units.weights[:, None, None] * slopes, 0, 2)
        products = (matmul(part, slopes) for part in units.each(self.matrices, theta))
        return Information(*(weighted.T @ jax.lax.collapse(part, 0, 2) for part in products))

    def _through(self, predictor: Predictor, units: Units) -> Information:
        slopes = predictor.slopes(lambda data, at: replace(units, data=data).each(self.own, at))

        def total(matrices: Array) -> Array:
            pulls = [_times(matrices, units.weights, slope) for slope in slopes]
            first_row = [
                functools.reduce(jnp.add, map(jnp.multiply, slopes[0], pull, strict=True))
                for pull in pulls
            ]
            corner = [_dot(slope, pull) for slope in slopes[1:] for pull in pulls[1:]]
            return chained(predictor.columns, first_row, corner)

        return Information(*map(total, units.each(self.matrices, predictor.theta)))


def _times(matrices: Array, weights: Array, vectors: list[Array]) -> list[Array]:
    """Each unit's weight, matrix and vector. A vector is a list, so that XLA fuses its elements."""
    places = range(len(vectors))
    return [weights * sum(matrices[:, a, b] * vectors[b] for b in places) for a in places]


def _dot(left: list[Array], right: list[Array]) -> Array:
    return jnp.sum(sum(map(jnp.multiply, left, right, strict=True)))


@dataclass(frozen=True)
class Simulation(Expectation):
    """Means over data sets from a sampler. Its keys are fixed, so that they are smooth in θ."""

    sampler: Function
    is_rough: bool = False  # with just enough draws to show how K and J change with θ

    @staticmethod
    def is_dear(loss: Loss, units: Units, theta: Array) -> bool:
        """Whether a rough one would save time that matters."""
        terms = _terms_of(loss, units, theta)
        return terms * _data_sets_needed(len(units.counts), terms) >= _DEAR_TERMS

    def information(self, loss: Loss, units: Units, theta: Array, retained: Array) -> Information:
        counted = replace(units, weights=units.weights * retained)
        return self.mean(loss.observed, loss, counted, theta)

    def mean(
        self, statistic: Callable[[Units, Array], PyTree], loss: Loss, units: Units, theta: Array
    ) -> PyTree:
        """The mean of ``statistic(drawn units, θ)``."""
        terms = _terms_of(loss, units, theta)
        count = _data_sets_needed(len(units.counts), terms)
        if self.is_rough:
            count = min(count, _power_of_two(_ROUGH_CLUSTERS // len(units.counts)))

        def of_draw(outcomes: PyTree) -> tuple[PyTree, Array]:
            drawn = units.with_outcomes(outcomes)
            return statistic(drawn, theta), drawn.weights @ loss.scores(drawn, theta)

        def of_keys(keys: Array) -> tuple[PyTree, Array]:
            """Many are drawn at once, since they may share a dear factorisation."""
            outcomes = jax.vmap(lambda key: units.draw(self.sampler, key, theta))(keys)
            return _in_batches(of_draw, outcomes, terms)

        numbers = sum(leaf.size for leaf in jax.tree.leaves(units.outcomes))
        at_once = largest_divisor(count, max(_NUMBERS_DRAWN_AT_ONCE // numbers, 1))
        keys = jax.random.split(jax.random.key(0), count).reshape(-1, at_once)
        values, scores = jax.tree.map(
            lambda part: jax.lax.collapse(part, 0, 2), jax.lax.map(of_keys, keys)
        )
        is_controlled = count >= _DRAWS_PER_CONTROL * len(theta)
        masses = _controlled(scores) if is_controlled else jnp.full(count, 1 / count)
        return jax.tree.map(lambda part: jnp.tensordot(masses, part, 1), values)


def _terms_of(loss: Loss, units: Units, theta: Array) -> int:
    if loss.components is None:
        return len(units.weights)
    return jax.eval_shape(units.each, loss.components, theta).size


def _power_of_two(least: int) -> int:
    """So that it splits into batches."""
    return 1 << (max(least, 1) - 1).bit_length()


def _data_sets_needed(clusters: int, terms: int) -> int:
    fewest = min(_FEWEST_SERIES, _FEWEST_CLUSTERS // clusters)
    affordable = max(_AFFORDABLE_TERMS // terms, fewest)
    return _power_of_two(max(_FEWEST_DATA_SETS, min(_CLUSTERS // clusters, affordable)))


def _controlled(scores: Array) -> Array:
    """Masses under which the scores have their known mean, zero, unless they plainly do not.

    That takes most of the noise out of K, and out of J where the scores are skewed.
    """
    count, size = scores.shape
    mean = scores.mean(axis=0)
    tilt = scaled_inverse((scores - mean).T @ (scores - mean)) @ mean
    # Hotelling's statistic is about χ² on `size` df, which passes this bound under once in 10⁵.
    is_unbiased = count**2 * mean @ tilt < 20 + 3 * size
    return 1 / count - jnp.where(is_unbiased, (scores - mean) @ tilt, 0.0)


def _in_batches(function: Callable[[PyTree], PyTree], cases: PyTree, terms: int) -> PyTree:
    """``function`` of each case, as many at once as stay in the cache when each has ``terms``."""
    count = len(jax.tree.leaves(cases)[0])
    at_once = largest_divisor(count, max(_TERMS_AT_ONCE // terms, 1))
    return jax.lax.map(function, cases, batch_size=at_once)
