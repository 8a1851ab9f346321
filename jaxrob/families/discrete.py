"""Distributions on the integers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import betainc, gammaincc, gammaln, ndtr

from jaxrob.families.base import Distribution, sample_shape_of
from jaxrob.families.basins import Basins
from jaxrob.numerics.arrays import TINY, AnyArray
from jaxrob.numerics.peaks import SIDES, Height, found_by, peaks, reaches
from jaxrob.numerics.quadrature import count_ramp
from jaxrob.numerics.ranges import Range
from jaxrob.numerics.roots import bisect

_NEGLIGIBLE_LOG = 32.0
# Distinct whole numbers, soon about a tenth apart, out to 10¹¹. Modes are looked for among them.
_SCANNED = np.arange(256) + np.floor(np.geomspace(0.1, 1e11, 256))
_RUNGS = np.geomspace(1, 1e12, 41)
_STEPS = 10  # between two rungs, since a run may be a little too long
_BESIDE_A_CUT = 100  # values
_WHOLE = 1e-9  # a value so near to a whole number is meant for it, as in a test of y == 0
_FADE = 12.0  # standard deviations across the support, which leave 1e-9 at its far end


class Discrete(Distribution):
    """Sums run over 128 values. A wide distribution's lie further apart, and need not be whole."""

    support: tuple[AnyArray, AnyArray] = (0.0, float("inf"))
    is_discrete: ClassVar[bool] = True

    def extent(self) -> tuple[AnyArray, AnyArray]:
        """The values between which all but a negligible part of the mass lies."""
        firsts, lasts = self._found(_runs)
        return firsts.min(), lasts.max()

    @property
    def searches(self) -> bool:
        return type(self).extent is Discrete.extent

    def basins(self) -> Basins:
        return Basins(jnp.zeros(1), jnp.ones((1, 2)))  # which sums have no need of

    def typical_value(self) -> Array:
        return jnp.round(self._found(peaks)[0]) if self.searches else super().typical_value()

    def bulk(self) -> tuple[AnyArray, AnyArray]:
        """The mean and the standard deviation."""
        mean = self.expect(lambda value: value)
        return mean, jnp.sqrt(self.expect(lambda value: (value - mean) ** 2))

    def quadrature(self) -> tuple[Array, Array]:
        values, _, masses = self._cells()
        return values, masses

    def quadrature_between(self, low: AnyArray, high: AnyArray) -> tuple[Array, Array]:
        least, most = self.support
        ends = jnp.maximum(jnp.floor(low) + 1, least), jnp.minimum(jnp.floor(high), most)
        first, last = self.extent()
        # Far out in a tail, the mass lies next to the cut.
        first = jnp.minimum(first, ends[1] - _BESIDE_A_CUT)
        last = jnp.maximum(last, ends[0] + _BESIDE_A_CUT)
        run = (jnp.clip(end, -_RUNGS[-1], _RUNGS[-1]) for end in (first, last, *ends))
        values, _, masses = self._cells_of(*map(jax.lax.stop_gradient, run))
        return values, masses

    def log_tails(self, y: AnyArray) -> tuple[Array, Array]:
        def one(y: Array) -> tuple[Array, Array]:
            rules = self.quadrature_between(-np.inf, y), self.quadrature_between(y, np.inf)
            below, above = (masses.sum() + TINY for _, masses in rules)
            # The smaller tail is the surer sum.
            smaller = jnp.where(below < above, below, above)
            logs = jnp.log(smaller), jnp.log1p(-smaller)
            return jnp.where(below < above, *logs), jnp.where(below < above, *logs[::-1])

        return jnp.vectorize(one)(jnp.asarray(y, float))

    def cdf(self, y: AnyArray) -> Array:
        values, widths, masses = self._cells()
        shares = (jnp.floor(jnp.asarray(y, float))[..., None] + 0.5 - values) / widths + 0.5
        return jnp.clip(shares, 0.0, 1.0) @ masses

    def tail_probability(self, y: AnyArray) -> Array:
        # By summation, since JAX's incomplete beta function has no derivative in its shapes.
        return 2 * jnp.minimum(Discrete.cdf(self, y), 1 - Discrete.cdf(self, y - 1))

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        shares = jax.random.uniform(key, sample_shape)
        first, last = self.extent()
        ends = (jnp.full(sample_shape, end) for end in (first - 1, last + 1))
        return jnp.round(bisect(lambda y: self.cdf(y) < shares, next(ends), next(ends), 45))

    def probes(self) -> Array:
        first, last = self.extent()
        far = np.geomspace(1, 1e6, 30)
        inner = jnp.linspace(first, last, 200)
        reach = (last - first) * far
        values = jnp.concatenate([first - reach[::-1], inner, last + reach])
        return jnp.clip(jnp.round(values), *self.support)

    def diverges(self, function: object) -> Array:
        return jnp.array(False)

    def mean_distance(self, y: AnyArray) -> Array:
        return self.expect(lambda value: jnp.abs(value - y))

    def _height(self, t: Array) -> Array:
        low, high = self.support
        value = jnp.round(t)
        log = self.log_kernel(jnp.clip(value, low, high))
        return jnp.where((value >= low) & (value <= high) & (log < jnp.inf), log, -jnp.inf)

    def _found(self, search: Callable[..., Any]) -> Any:
        low, high = self.support
        grid = low + _SCANNED if Range(low, high).has_low else np.r_[-_SCANNED[:0:-1], _SCANNED]
        return found_by(search, self._height, jnp.minimum(grid, high), count=self._modes)

    def _cells(self) -> tuple[Array, Array, Array]:
        """Values, how many integers each stands for, and their masses."""
        if not self.searches:
            return self._cells_of(*self.extent(), *self.support)
        cells = jax.vmap(lambda run: self._cells_of(run[0], run[1], *self.support))(
            self._found(_runs)
        )
        values, widths, masses = (part.ravel() for part in cells)
        return values, widths, masses

    def _cells_of(
        self, first: AnyArray, last: AnyArray, low: AnyArray, high: AnyArray
    ) -> tuple[Array, Array, Array]:
        """Those of one run, within the ends ``low`` and ``high``.

        Equal strides sum a bell almost exactly. From an end, where the masses are not smooth, the
        strides start at 1 and grow.
        """
        first = jnp.maximum(jnp.floor(jax.lax.stop_gradient(first)), low)
        last = jnp.minimum(jnp.ceil(jax.lax.stop_gradient(last)), high)
        ramp, slope = count_ramp()
        steps = np.arange(len(ramp))
        upwards = (first == low) | (last < high)
        from_end = (first == low) | (last == high)
        stride = jnp.where(from_end, 1.0, jnp.floor(jnp.abs(last - first) / len(ramp)) + 1)
        rate = from_end * jnp.log1p(jnp.maximum(last - first - steps[-1], 0.0) / 10) / ramp[-1]
        distances = stride * steps + 10 * jnp.expm1(rate * ramp)
        widths = stride + 10 * rate * slope * jnp.exp(rate * ramp)
        live = distances <= last - first + 1e-6
        distances = jnp.minimum(distances, last - first)
        values = jnp.clip(jnp.where(upwards, first + distances, last - distances), *self.support)
        values = jnp.where(jnp.abs(values - jnp.round(values)) < _WHOLE, jnp.round(values), values)
        return values, widths, live * widths * jnp.exp(jax.vmap(self.log_prob)(values))


@jax.tree_util.register_pytree_node_class
class Binomial(Discrete):
    """Successes in ``total`` trials. Give the chance as ``probability`` or as ``logit``."""

    def __init__(
        self, total: AnyArray, probability: AnyArray | None = None, *, logit: AnyArray | None = None
    ) -> None:
        if (probability is None) == (logit is None):
            raise ValueError("Give either a probability or a logit.")
        self.total = total
        if probability is not None:
            logit = jnp.log(probability) - jnp.log1p(-probability)
        self.logit = cast(AnyArray, logit)

    def tree_flatten(self) -> tuple[tuple[AnyArray, ...], None]:
        return (self.total, self.logit), None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: tuple[AnyArray, ...]) -> Binomial:
        return cls(leaves[0], logit=leaves[1])

    @property
    def support(self) -> tuple[AnyArray, AnyArray]:  # type: ignore[override]
        """From 0 to ``total``."""
        return 0.0, self.total

    @property
    def probability(self) -> Array:
        """The chance of a success."""
        return jax.nn.sigmoid(self.logit)

    def log_prob(self, y: AnyArray) -> Array:
        rest = self.total - y
        return (
            gammaln(self.total + 1.0)
            - gammaln(y + 1.0)
            - gammaln(rest + 1.0)
            + self._log_sequence(y, rest)
        )

    def cdf(self, y: AnyArray) -> Array:
        y = jnp.floor(y)
        inside = betainc(self.total - y, y + 1.0, jax.nn.sigmoid(-self.logit))
        return jnp.where(y < 0, 0.0, jnp.where(y >= self.total, 1.0, inside))

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        shape = sample_shape_of(sample_shape, self.total, self.logit)
        return jax.random.binomial(key, self.total, self.probability, shape)

    def bulk(self) -> tuple[AnyArray, AnyArray]:
        mean = self.total * self.probability
        return mean, jnp.sqrt(mean * jax.nn.sigmoid(-self.logit))

    def extent(self) -> tuple[AnyArray, AnyArray]:
        mean, deviation = self.bulk()
        reach = 8 * deviation + 15
        return mean - reach, mean + reach

    def _log_sequence(self, successes: AnyArray, failures: AnyArray) -> Array:
        return -successes * jax.nn.softplus(-self.logit) - failures * jax.nn.softplus(self.logit)


@jax.tree_util.register_pytree_node_class
class Bernoulli(Binomial):
    """A 1 with some chance, given as ``probability`` or as ``logit``, and otherwise a 0."""

    def __init__(
        self, probability: AnyArray | None = None, *, logit: AnyArray | None = None
    ) -> None:
        super().__init__(1.0, probability, logit=logit)

    def tree_flatten(self) -> tuple[tuple[AnyArray, ...], None]:
        return (self.logit,), None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: tuple[AnyArray, ...]) -> Bernoulli:
        return cls(logit=leaves[0])

    def log_prob(self, y: AnyArray) -> Array:
        return self._log_sequence(y, 1 - y)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        shape = sample_shape_of(sample_shape, self.logit)
        return jax.random.bernoulli(key, self.probability, shape).astype(float)

    def _cells(self) -> tuple[Array, Array, Array]:
        return jnp.arange(2.0), jnp.ones(2), jnp.exp(jax.vmap(self.log_prob)(jnp.arange(2.0)))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Poisson(Discrete):
    """Counts with mean ``rate``."""

    rate: AnyArray

    def log_prob(self, y: AnyArray) -> Array:
        return y * jnp.log(self.rate) - self.rate - gammaln(y + 1.0)

    def cdf(self, y: AnyArray) -> Array:
        return jnp.where(jnp.asarray(y) < 0, 0.0, gammaincc(jnp.floor(y) + 1.0, self.rate))

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        shape = sample_shape_of(sample_shape, self.rate)
        return jax.random.poisson(key, self.rate, shape).astype(float)

    def bulk(self) -> tuple[AnyArray, AnyArray]:
        return self.rate, jnp.sqrt(self.rate)

    def extent(self) -> tuple[AnyArray, AnyArray]:
        return self.rate - 8 * jnp.sqrt(self.rate), self.rate + 8 * jnp.sqrt(self.rate) + 15


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class NegativeBinomial(Discrete):
    """Counts with this ``mean``, and variance mean + mean²/``shape``."""

    mean: AnyArray
    shape: AnyArray

    def log_prob(self, y: AnyArray) -> Array:
        return (
            _log_ways(y, self.shape)
            - y * jnp.log1p(self.shape / self.mean)
            - self.shape * jnp.log1p(self.mean / self.shape)
        )

    def cdf(self, y: AnyArray) -> Array:
        inside = betainc(self.shape, jnp.floor(y) + 1.0, self.shape / (self.shape + self.mean))
        return jnp.where(jnp.asarray(y) < 0, 0.0, inside)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        mixing, counting = jax.random.split(key)
        shape = sample_shape_of(sample_shape, self.mean, self.shape)
        return Poisson(jax.random.gamma(mixing, self.shape, shape) * self.mean / self.shape).sample(
            counting
        )

    def bulk(self) -> tuple[AnyArray, AnyArray]:
        return self.mean, jnp.sqrt(self.mean * (1 + self.mean / self.shape))

    def extent(self) -> tuple[AnyArray, AnyArray]:
        decay = 1 + self.mean / self.shape
        reach = 8 * self.bulk()[1]
        return self.mean - reach, self.mean + reach + 25 * decay


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BetaBinomial(Discrete):
    """Successes in ``total`` trials, whose chance is beta with a mean of this ``logit``.

    The variance is the binomial's times 1 + (``total`` − 1)/(``shape`` + 1).
    """

    total: AnyArray
    logit: AnyArray
    shape: AnyArray

    @property
    def support(self) -> tuple[AnyArray, AnyArray]:  # type: ignore[override]
        """From 0 to ``total``."""
        return 0.0, self.total

    def log_prob(self, y: AnyArray) -> Array:
        for_success, for_failure = self._beta_shapes
        successes = _log_ways(y, for_success)
        failures = _log_ways(self.total - y, for_failure)
        return successes + failures - _log_ways(self.total, self.shape)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        mixing, counting = jax.random.split(key)
        shape = sample_shape_of(sample_shape, self.total, self.logit, self.shape)
        chance = jax.random.beta(mixing, *self._beta_shapes, shape)
        return jax.random.binomial(counting, self.total, chance, shape)

    def bulk(self) -> tuple[AnyArray, AnyArray]:
        mean, deviation = Binomial(self.total, logit=self.logit).bulk()
        return mean, deviation * jnp.sqrt((self.total + self.shape) / (1 + self.shape))

    def extent(self) -> tuple[AnyArray, AnyArray]:
        mean, deviation = self.bulk()
        reach = 8 * deviation + 25 * (1 + self.total / self.shape)
        return mean - reach, mean + reach

    def _cells(self) -> tuple[Array, Array, Array]:
        """Neither end's masses are smooth, so strides grow from each and fade at the other."""
        values, widths, masses = super()._cells()
        mirrored = BetaBinomial(self.total, -self.logit, self.shape)
        failures, other_widths, other_masses = Discrete._cells(mirrored)

        def faded(counts: Array) -> Array:
            return ndtr(_FADE * (0.5 - counts / jnp.maximum(self.total, 1.0)))

        return (
            jnp.concatenate([values, self.total - failures]),
            jnp.concatenate([widths, other_widths]),
            jnp.concatenate([faded(values) * masses, faded(failures) * other_masses]),
        )

    @property
    def _beta_shapes(self) -> tuple[AnyArray, AnyArray]:
        return self.shape * jax.nn.sigmoid(self.logit), self.shape * jax.nn.sigmoid(-self.logit)


def _log_ways(count: AnyArray, kinds: AnyArray) -> Array:
    """Of choosing so many things from so many kinds, with repeats."""
    return gammaln(count + kinds) - gammaln(kinds) - gammaln(count + 1.0)


def _runs(height: Height, grid: Array, count: int) -> tuple[Array, Array]:
    """The first and last values of each run with mass. A spare run ends before it starts."""
    modes = jnp.round(peaks(height, grid, count))
    heights = height(modes)
    floor = heights.max() - _NEGLIGIBLE_LOG
    modes = jnp.where(heights > floor, modes, modes[jnp.argmax(heights)])
    distances = jnp.minimum(reaches(height, modes, floor, _RUNGS, _STEPS), _RUNGS[-1])
    firsts, lasts = (modes[:, None] + SIDES * distances).T

    # Runs that touch become one, since wide strides suit only a run that fades at its ends.
    order = jnp.argsort(firsts)
    firsts = jnp.floor(firsts[order])
    lasts = jnp.ceil(jax.lax.cummax(lasts[order]))
    leads = firsts > jnp.append(-jnp.inf, lasts[:-1])
    runs = jnp.cumsum(leads)
    lasts = jnp.max(jnp.where(runs[:, None] == runs, lasts, -jnp.inf), axis=1)
    return jnp.where(leads, firsts, lasts + 1), lasts
