"""Distributions that are made from others: mixed, inflated at zero, truncated or censored."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp

from jaxrob.families.base import Distribution, log_complement
from jaxrob.families.basins import Basins
from jaxrob.families.custom import as_distribution
from jaxrob.numerics.arrays import TINIEST, AnyArray

type Rule = tuple[Array, Array]  # values and their masses

_OVERLAP = 3.0  # in the sum of two scales


class _Combined(Distribution):
    """It takes its traits from its parts."""

    has_one_centre: ClassVar[bool] = False

    @property
    @abstractmethod
    def _parts(self) -> list[Distribution]: ...

    @property
    def support(self) -> tuple[AnyArray, AnyArray]:  # type: ignore[override]
        """That of its parts, or else the whole line."""
        return self._parts[0].support if self._share_support else (-np.inf, np.inf)

    @property
    def is_discrete(self) -> bool:  # type: ignore[override]
        return all(part.is_discrete for part in self._parts)

    @property
    def is_multivariate(self) -> bool:  # type: ignore[override]
        return self._parts[0].is_multivariate

    @property
    def has_kinks(self) -> bool:  # type: ignore[override]
        return any(part.has_kinks for part in self._parts)

    @property
    def may_exclude(self) -> bool:  # type: ignore[override]
        return any(part.may_exclude for part in self._parts)

    def cdf(self, y: AnyArray) -> Array:
        return jnp.exp(self.log_tails(y)[0])

    def bulk(self) -> tuple[AnyArray, AnyArray]:
        return self._parts[0].bulk()

    def probes(self) -> Array:
        return self._parts[0].probes()

    def mean_distance(self, y: AnyArray) -> Array:
        return self.expect_around(y, lambda value: jnp.abs(value - y))

    @property
    def _share_support(self) -> bool:
        first, *others = (part.support for part in self._parts)
        return all(
            mine is theirs or (_is_fixed(mine) and _is_fixed(theirs) and mine == theirs)
            for other in others
            for mine, theirs in zip(first, other, strict=True)
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Mixture(_Combined):
    """One of a list of ``components``, chosen with the chances in ``shares``.

    >>> from jaxrob.families import Normal
    >>> print(f"{Mixture([0.25, 0.75], [Normal(0.0, 1.0), Normal(100.0, 5.0)]).cdf(50.0):.4f}")
    0.2500
    """

    shares: Any
    components: Sequence[Distribution]

    def log_prob(self, y: AnyArray) -> Array:
        return self._log_mean([part.log_prob(y) for part in self._parts])

    def log_tails(self, y: AnyArray) -> tuple[Array, Array]:
        below, above = zip(*(part.log_tails(y) for part in self._parts), strict=True)
        return self._log_mean(below), self._log_mean(above)

    def tail_probability(self, y: AnyArray) -> Array:
        """The largest in any component, so that a value between two modes can be an outlier."""
        return jnp.max(jnp.stack([part.tail_probability(y) for part in self._parts]), axis=0)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        choosing, *keys = jax.random.split(key, 1 + len(self._parts))
        draws = [part.sample(k, sample_shape) for part, k in zip(self._parts, keys, strict=True)]
        chosen = jax.random.categorical(choosing, jnp.log(self._shares), shape=sample_shape)
        return jnp.stack(draws)[chosen, *np.indices(sample_shape)]

    def basins(self) -> Basins:
        parts = [part.basins() for part in self._parts]
        centres = jnp.concatenate([part.centres for part in parts])
        scales = jnp.concatenate([part.scales for part in parts])
        # Where components overlap, a basin's rule has to suit both the narrowest and the widest.
        own = scales.mean(axis=1)
        overlaps = jnp.abs(centres - centres[:, None]) < _OVERLAP * (own + own[:, None])
        least = jnp.min(jnp.where(overlaps, own, jnp.inf), axis=1)
        most = jnp.max(jnp.where(overlaps, own, 0.0), axis=1)
        return Basins.around(centres, scales * (jnp.sqrt(least * most) / own)[:, None])

    def quadrature(self) -> Rule:
        if self._is_smooth:
            return super().quadrature()
        return _joined(self._shares, [part.quadrature() for part in self._parts])

    def quadrature_between(self, low: AnyArray, high: AnyArray) -> Rule:
        if self._is_smooth:
            return super().quadrature_between(low, high)
        return _joined(self._shares, [part.quadrature_between(low, high) for part in self._parts])

    def quadrature_for(self, function: Callable[[Array], Array], *limits: AnyArray) -> Rule:
        rules = [part.quadrature_for(function, *limits) for part in self._parts]
        return _joined(self._shares, rules)

    def mean_distance(self, y: AnyArray) -> Array:
        return self._shares @ jnp.stack([part.mean_distance(y) for part in self._parts])

    @property
    def _parts(self) -> list[Distribution]:
        if not isinstance(self.components, list | tuple):
            raise ValueError("A Mixture takes its shares, and then a list of distributions.")
        return list(map(as_distribution, self.components))

    @property
    def _shares(self) -> Array:
        shares = jnp.asarray(self.shares, float)
        if shares.shape != (len(self._parts),):
            raise ValueError(
                f"shares must have a number for each of {len(self._parts)} components."
            )
        return shares

    @property
    def _is_smooth(self) -> bool:
        """Whether one rule can follow all the components, and see a narrow one in a wide one."""
        has_edges = any(part.may_exclude or not part.has_one_centre for part in self._parts)
        return self._share_support and not (self.is_discrete or self.is_multivariate or has_edges)

    def _log_mean(self, logs: Sequence[Array]) -> Array:
        stacked = jnp.stack(jnp.broadcast_arrays(*logs), axis=-1) + jnp.log(self._shares)
        is_possible = (stacked > -jnp.inf).any(axis=-1)
        total = logsumexp(jnp.where(is_possible[..., None], stacked, 0.0), axis=-1)
        return jnp.where(is_possible, total, -jnp.inf)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ZeroInflated(_Combined):
    """Zero with the chance ``share``, and otherwise from a ``distribution``, of counts or not."""

    share: AnyArray
    distribution: Distribution

    def log_prob(self, y: AnyArray) -> Array:
        inner = self._parts[0]
        is_zero = jnp.asarray(y) == 0
        others = jnp.log1p(-self.share)
        if inner.is_discrete:
            others += inner.log_prob(y)
            return jnp.where(is_zero, jnp.logaddexp(jnp.log(self.share), others), others)
        others += inner.log_prob(jnp.where(is_zero, inner.typical_value(), y))
        return jnp.where(is_zero, jnp.log(self.share), others)

    def log_tails(self, y: AnyArray) -> tuple[Array, Array]:
        below, above = ((1 - self.share) * jnp.exp(tail) for tail in self._parts[0].log_tails(y))
        is_past = jnp.asarray(y) >= 0
        return jnp.log(below + self.share * is_past), jnp.log(above + self.share * ~is_past)

    def tail_probability(self, y: AnyArray) -> Array:
        return jnp.where(jnp.asarray(y) == 0, 1.0, self._parts[0].tail_probability(y))

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        choosing, drawing = jax.random.split(key)
        draws = self._parts[0].sample(drawing, sample_shape)
        return jnp.where(jax.random.uniform(choosing, draws.shape) < self.share, 0.0, draws)

    def quadrature(self) -> Rule:
        return self._with_zero(self._parts[0].quadrature())

    def quadrature_between(self, low: AnyArray, high: AnyArray) -> Rule:
        return self._with_zero(self._parts[0].quadrature_between(low, high), low, high)

    def quadrature_for(self, function: Callable[[Array], Array], *limits: AnyArray) -> Rule:
        return self._with_zero(self._parts[0].quadrature_for(function, *limits), *limits)

    @property
    def _parts(self) -> list[Distribution]:
        return [as_distribution(self.distribution)]

    def _with_zero(self, rule: Rule, low: AnyArray = -np.inf, high: AnyArray = np.inf) -> Rule:
        zero = jnp.zeros(1), jnp.ones(1) * (low < 0) * (high >= 0)
        return _joined([self.share, 1 - self.share], [zero, rule])


@dataclass(frozen=True)
class _Limited(_Combined):
    distribution: Distribution
    lower: AnyArray | None = None
    upper: AnyArray | None = None

    def probes(self) -> Array:
        return jnp.clip(super().probes(), *self._limits)

    @property
    def _parts(self) -> list[Distribution]:
        return [as_distribution(self.distribution)]

    @property
    def _limits(self) -> tuple[AnyArray, AnyArray]:
        lower = -np.inf if self.lower is None else self.lower
        return lower, np.inf if self.upper is None else self.upper

    @property
    def _step(self) -> float:
        """From a value to the next lower one."""
        return 1.0 * self.is_discrete

    def _tails_at(self, limit: AnyArray) -> tuple[Array, Array]:
        """`log_tails` at a limit, which a row may have put at infinity."""
        inner = self._parts[0]
        low, high = inner.support
        is_low = jnp.asarray(limit) <= low - self._step
        is_high = jnp.asarray(limit) >= high
        if isinstance(limit, float) and np.isinf(limit):
            below = above = jnp.zeros(())
        else:
            below, above = inner.log_tails(
                jnp.where(is_low | is_high, inner.typical_value(), limit)
            )
        return (
            jnp.where(is_low, -jnp.inf, jnp.where(is_high, 0.0, below)),
            jnp.where(is_high, -jnp.inf, jnp.where(is_low, 0.0, above)),
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Truncated(_Limited):
    """A ``distribution``, given that ``lower`` ≤ Y ≤ ``upper``. A limit may differ by row."""

    def log_prob(self, y: AnyArray) -> Array:
        lower, upper = self._limits
        inside = self._parts[0].log_prob(y) - self._log_chance(-np.inf, np.inf)
        return jnp.where((y >= lower) & (y <= upper), inside, -jnp.inf)

    def log_tails(self, y: AnyArray) -> tuple[Array, Array]:
        whole = self._log_chance(-np.inf, np.inf)
        return self._log_chance(-np.inf, y) - whole, self._log_chance(y, np.inf) - whole

    def quadrature(self) -> Rule:
        return self.quadrature_between(-np.inf, np.inf)

    def quadrature_between(self, low: AnyArray, high: AnyArray) -> Rule:
        return self._rescaled(self._parts[0].quadrature_between(*self._within(low, high)))

    def quadrature_for(self, function: Callable[[Array], Array], *limits: AnyArray) -> Rule:
        return self._rescaled(self._parts[0].quadrature_for(function, *self._within(*limits)))

    def _within(self, low: AnyArray = -np.inf, high: AnyArray = np.inf) -> tuple[Any, Any]:
        """The part of low < Y ≤ high that is kept."""
        lower, upper = self._limits
        if self.lower is not None:
            low = jnp.clip(low, lower - self._step, upper)
        return low, high if self.upper is None else jnp.clip(high, lower - self._step, upper)

    def _log_chance(self, low: AnyArray, high: AnyArray) -> Array:
        """Of that part, from whichever tail keeps its digits."""
        (below_low, above_low), (below_high, above_high) = map(
            self._tails_at, self._within(low, high)
        )
        is_upper = above_low < below_high
        whole = jnp.where(is_upper, above_low, below_high)
        left_out = jnp.where(is_upper, above_high, below_low)
        return whole + log_complement(left_out - jnp.maximum(whole, np.log(TINIEST) * 1e6))

    def _rescaled(self, rule: Rule) -> Rule:
        values, masses = rule
        # A node without mass may lie outside, where no rule can be scored.
        values = jnp.where(masses > 0, values, values[jnp.argmax(masses)])
        values = jnp.clip(values, *self._limits)
        return values, masses * jnp.exp(-self._log_chance(-np.inf, np.inf))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Censored(_Limited):
    """A value from a ``distribution``, or else the limit that it passed. A limit may differ by row.

    A response on a limit or beyond it counts as censored there. For survival times whose censoring
    time is not always known, give ``upper=jnp.where(row["event"], jnp.inf, row["time"])``.
    """

    def log_prob(self, y: AnyArray) -> Array:
        lower, upper = self._limits
        inner = self._parts[0]
        at_lower, at_upper = self._log_atoms
        is_censored = (y <= lower) | (y >= upper)
        inside = inner.log_prob(jnp.where(is_censored, inner.typical_value(), y))
        return jnp.where(y <= lower, at_lower, jnp.where(y >= upper, at_upper, inside))

    def log_tails(self, y: AnyArray) -> tuple[Array, Array]:
        lower, upper = self._limits
        return self._tails_at(jnp.where(y < lower, -jnp.inf, jnp.where(y >= upper, jnp.inf, y)))

    def tail_probability(self, y: AnyArray) -> Array:
        lower, upper = self._limits
        at_lower, at_upper = map(jnp.exp, self._log_atoms)
        inside = self._parts[0].tail_probability(jnp.clip(y, lower, upper))
        return jnp.where(y <= lower, 2 * at_lower, jnp.where(y >= upper, 2 * at_upper, inside))

    def quantile(self, probability: AnyArray) -> Array:
        return jnp.clip(self._parts[0].quantile(probability), *self._limits)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        return jnp.clip(self._parts[0].sample(key, sample_shape), *self._limits)

    def quadrature(self) -> Rule:
        return self.quadrature_between(-np.inf, np.inf)

    def quadrature_between(self, low: AnyArray, high: AnyArray) -> Rule:
        return self._with_atoms(self._parts[0].quadrature_between, low, high)

    def quadrature_for(self, function: Callable[[Array], Array], *limits: AnyArray) -> Rule:
        return self._with_atoms(lambda *at: self._parts[0].quadrature_for(function, *at), *limits)

    def mean_distance(self, y: AnyArray) -> Array:
        """The distance before censoring, less the mean excess beyond each limit."""
        inner = self._parts[0]
        nearest = jnp.clip(y, *self._limits)
        distance = inner.mean_distance(nearest) + jnp.abs(y - nearest)
        for side, limit in ((-1, self.lower), (1, self.upper)):
            if limit is not None:
                mean, _ = inner.moments()
                finite = jnp.where(jnp.isinf(limit), mean, limit)
                excess = (inner.mean_distance(finite) + side * (mean - finite)) / 2
                distance -= jnp.where(jnp.isinf(limit), 0.0, excess)
        return distance

    @property
    def _log_atoms(self) -> tuple[Array, Array]:
        lower, upper = self._limits
        return self._tails_at(lower)[0], self._tails_at(upper - self._step)[1]

    def _with_atoms(
        self, rule_between: Callable[..., Rule], low: AnyArray = -np.inf, high: AnyArray = np.inf
    ) -> Rule:
        lower, upper = self._limits
        inside = (jnp.clip(end, lower, upper - self._step) for end in (low, high))
        values, masses = rule_between(*inside)
        limits = jnp.array([lower, upper], float)
        atoms = jnp.exp(jnp.stack(self._log_atoms)) * (low < limits) * (limits <= high)
        values = jnp.concatenate([limits, values])
        masses = jnp.concatenate([atoms, masses])
        return jnp.where(masses > 0, values, values[jnp.argmax(masses)]), masses


def _is_fixed(end: AnyArray) -> bool:
    return isinstance(end, float | int)


def _joined(shares: Any, rules: list[Rule]) -> Rule:
    masses = [share * masses for share, (_, masses) in zip(shares, rules, strict=True)]
    return jnp.concatenate([values for values, _ in rules]), jnp.concatenate(masses)
