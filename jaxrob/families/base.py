"""What every distribution offers, worked out from its density where it has no closed form."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrob.families.basins import FARTHEST, Basins, highest_mode, with_edges
from jaxrob.numerics.arrays import TINIEST, TINY, AnyArray
from jaxrob.numerics.derivatives import frozen, through_scalars
from jaxrob.numerics.jumps import rule_across_jumps
from jaxrob.numerics.peaks import found_by
from jaxrob.numerics.ranges import Range
from jaxrob.numerics.roots import bisect

MOST_MODES = 4  # that are searched for
# Integrals are taken on the line that `Range` maps a support to.
_FARTHEST_LOG = 200.0  # along it, where it is a log or logit scale
_FARTHEST_QUANTILE = 25.0  # as the arcsinh of a number of spreads, which is over 10¹⁰
_QUANTILE_STEPS = 48  # which leave twelve digits
_LEAST_LOG_MASS = -300  # a node with less adds nothing, and its score could overflow
_LARGEST_END_SHARE = 1e-3  # of an integral; if its outermost nodes hold more, it diverges


class Distribution(ABC):
    """The distribution of one row's response. A subclass needs only `log_prob` and its support."""

    support: tuple[AnyArray, AnyArray] = (-float("inf"), float("inf"))
    is_discrete: ClassVar[bool] = False
    includes_ends: ClassVar[bool] = True  # whether a value may lie on an end of the support
    is_multivariate: ClassVar[bool] = False
    has_kinks: ClassVar[bool] = False  # whether the slope of its log density jumps
    has_one_centre: ClassVar[bool] = True  # from which a residual can be measured
    may_exclude: ClassVar[bool] = False  # whether its parameters decide which values are possible
    _modes = MOST_MODES

    @abstractmethod
    def log_prob(self, y: AnyArray) -> Array:
        """The log density at ``y``."""

    def log_kernel(self, y: AnyArray) -> Array:
        """The log density, up to a term that is free of ``y``."""
        return self.log_prob(y)

    def cdf(self, y: AnyArray) -> Array:
        """P(Y ≤ y)."""
        return self._tails(y, self.basins())[0]

    def log_tails(self, y: AnyArray) -> tuple[Array, Array]:
        """log P(Y ≤ y) and log P(Y > y), which keep their digits far out."""
        below, above = (jnp.log(tail + TINY) for tail in self._tails(y, self.basins()))
        return below, above

    def tail_probability(self, y: AnyArray) -> Array:
        """Twice the smaller of the tails that hold ``y``."""
        below = self.cdf(y)
        return 2 * jnp.minimum(below, 1 - below)

    def quantile(self, probability: AnyArray) -> Array:
        """The value at which the cdf reaches ``probability``, with its first derivatives."""
        wanted = jnp.asarray(probability, float)
        basins = self.basins()

        def cdf(y: Array) -> Array:
            if type(self).cdf is Distribution.cdf:  # which would search for the basins each time
                return self._tails(y, basins)[0]
            return self.cdf(y)

        def value(u: Array) -> Array:
            if self.is_discrete:
                return jnp.round(jnp.sinh(u))
            t = basins.centres[0] + basins.scales[0].mean() * jnp.sinh(u)
            return self._range.from_line(jnp.clip(t, -self._reach, self._reach))

        far = jnp.full(wanted.shape, _FARTHEST_QUANTILE)
        fixed = frozen(lambda u: cdf(value(u)) - wanted, far)
        found = bisect(lambda u: fixed(u) < 0, -far, far, _QUANTILE_STEPS)
        y = jax.lax.stop_gradient(value(found + far / 2**_QUANTILE_STEPS))  # the upper end
        if self.is_discrete:
            return y
        excess = cdf(y) - wanted
        density = jax.lax.stop_gradient(jnp.exp(self.log_prob(y))) + TINY
        return y - (excess - jax.lax.stop_gradient(excess)) / density

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        """Independent draws."""
        return self.quantile(jax.random.uniform(key, sample_shape))

    def bulk(self) -> tuple[AnyArray, AnyArray]:
        """The mode and a rough standard deviation, on a log or logit scale if it has ends."""
        centres, scales = found_by(highest_mode, self._height, reach=self._reach)
        return centres[0], scales.mean()

    def basins(self) -> Basins:
        """Where its mass lies. A family that gives its own `bulk` has one mode."""
        if self.searches:
            return found_by(Basins.search, self._height, reach=self._reach, count=self._modes)
        centre, spread = (jax.lax.stop_gradient(jnp.asarray(part, float)) for part in self.bulk())
        basins = Basins(centre.reshape(1), jnp.full((1, 2), spread))
        return (
            found_by(with_edges, self._height, basins, reach=self._reach)
            if self.may_exclude
            else basins
        )

    @property
    def searches(self) -> bool:
        """Whether it has to search for its mass."""
        return type(self).bulk is Distribution.bulk

    def with_modes(self, count: int) -> Self:
        """The same, searching for only so many modes, which is quicker."""
        other = copy.copy(self)
        object.__setattr__(other, "_modes", count)
        return other

    def typical_value(self) -> Array:
        """One at which the density and its derivatives are finite."""
        centre = jax.lax.stop_gradient(jnp.asarray(self.bulk()[0], float))
        return jnp.round(centre) if self.is_discrete else self._range.from_line(centre)

    def quadrature(self) -> tuple[Array, Array]:
        """Values along the first axis, and a mass for each, that stand in for the distribution."""
        return self._rule_of(self.basins())

    def quadrature_between(self, low: AnyArray, high: AnyArray) -> tuple[Array, Array]:
        """The same for just the part with ``low`` < Y ≤ ``high``."""
        return self._rule_of(self.basins(), self._on_line(low), self._on_line(high))

    def quadrature_for(
        self, function: Callable[[Array], Array], *limits: AnyArray
    ) -> tuple[Array, Array]:
        """The same for a ``function`` of a value that may jump, between two ``limits`` if given.

        Its values stay fixed, so that its masses carry the whole derivative of an expectation.
        """
        rule = self.quadrature_between(*limits) if limits else self.quadrature()
        values, masses = jax.lax.stop_gradient(rule)
        if self.is_discrete or self.is_multivariate:
            logs = jnp.maximum(jax.vmap(self.log_prob)(values), _LEAST_LOG_MASS)
            return values, masses * jnp.exp(logs - jax.lax.stop_gradient(logs))
        safe = values[jnp.argmax(masses)]
        values, widths = rule_across_jumps(jax.vmap(function), values, masses)
        is_live = jax.vmap(self.log_prob)(values) > _LEAST_LOG_MASS
        values = jnp.where(is_live, values, safe)

        # An end that moves takes in the mass beside it.
        low, high = jnp.clip(jnp.array(limits or self.support, float), *self.support)
        for place, side, end in ((0, -1, low), (-1, 1, high)):
            end = jnp.where(jnp.isfinite(end), end, 0.0)
            widths = widths.at[place].add(side * (end - jax.lax.stop_gradient(end)))
        return values, is_live * widths * jnp.exp(jax.vmap(self.log_prob)(values))

    def probes(self) -> Array:
        """Values from the centre to very far out, on both sides."""
        centre, spread = self.bulk()
        far = 30.0 if self._range.is_bounded else 1e6 * spread
        near = jnp.minimum(6 * spread, far / 3)
        distances = jnp.concatenate([near * np.arange(1, 120) / 120, jnp.geomspace(near, far, 30)])
        offsets = jnp.concatenate([-distances[::-1], jnp.zeros(1), distances])
        return self._range.from_line(offsets + centre)

    def centred(self) -> Self:
        """For a family with a location, its member at zero."""
        return self

    def expect(self, function: Callable[[Array], Any]) -> Any:
        """E[function(Y)], for a function that may return any pytree."""
        values, masses = self.quadrature()
        return jax.tree.map(lambda at: jnp.tensordot(masses, at, 1), jax.vmap(function)(values))

    def expect_around(self, y: AnyArray, function: Callable[[Array], Array]) -> Array:
        """The same for a function of one number that has a corner or a narrow peak at ``y``."""
        y = jax.lax.stop_gradient(y)
        rules = self.quadrature_between(-np.inf, y), self.quadrature_between(y, np.inf)
        below, above = (masses @ jax.vmap(function)(values) for values, masses in rules)
        return below + above

    def diverges(self, function: Callable[[Array], Array]) -> Array:
        """Whether E[function(Y)] is still growing at the last values that can be represented."""
        values, masses = self.quadrature()
        return jnp.isinf(self._total(masses, jax.vmap(function)(values)))

    def power_integral(self, gamma: AnyArray) -> Array:
        """∫f^γ, or infinity."""

        def integrate(dist: Distribution, gamma: Array) -> Array:
            values, masses = dist.quadrature()
            powers = jnp.exp((gamma - 1) * jax.vmap(dist._log_prob_inside)(values))
            return dist._total(masses, powers)

        return through_scalars(integrate, self.centred(), gamma)

    def moments(self) -> tuple[Array, Array]:
        """The mean and the variance."""
        values, masses = self.quadrature()
        mean = masses @ values
        if values.ndim > 1:
            return mean, masses * (values - mean).T @ (values - mean)
        return mean, self._total(masses, (values - mean) ** 2)

    def kernel_means(self, y: AnyArray, bandwidth: AnyArray) -> tuple[Array, Array]:
        """E k(Y, y) and E k(Y, Y′), for k = exp(−distance²/(2·bandwidth²))."""

        def mean_with(dist: Distribution, at: Array, width: Array) -> Array:
            return dist.expect_around(at, lambda value: jnp.exp(-(((value - at) / width) ** 2) / 2))

        def mean_of_two(dist: Distribution, width: Array) -> Array:
            return dist.expect(lambda value: mean_with(dist, value, width))

        with_value = through_scalars(mean_with, self, y, bandwidth)
        return with_value, through_scalars(mean_of_two, self.centred(), bandwidth)

    def mean_distance(self, y: AnyArray) -> Array:
        """E|Y − y|. The integral is split at y, where it has a corner."""
        side, values, masses = self._beyond(jax.lax.stop_gradient(y), self.basins())
        return side * (2 * masses @ (values - y) + y - self.expect(lambda value: value))

    def mean_difference(self) -> Array:
        """E|Y − Y′|, for two independent draws."""
        return through_scalars(lambda dist: dist.expect(dist.mean_distance), self.centred())

    def _total(self, masses: Array, sizes: Array) -> Array:
        """Σ mass·size; or infinity, if the first and last terms that have mass hold much of it."""
        terms = masses * sizes
        if self.is_discrete or not self.has_one_centre:  # whose outermost nodes may be atoms
            return jnp.sum(terms)
        is_live = masses > 0
        ends = terms[jnp.argmax(is_live)] + terms[::-1][jnp.argmax(is_live[::-1])]
        return jnp.where(ends > _LARGEST_END_SHARE * jnp.sum(terms), jnp.inf, jnp.sum(terms))

    def _log_prob_inside(self, y: AnyArray) -> Array:
        """`log_prob` at a value that is known to be possible."""
        return self.log_prob(y)

    def _height(self, t: Array) -> Array:
        """The log kernel on the line."""
        log = self.log_kernel(self._range.from_line(t)) + self._range.log_slope(t)
        return jnp.where(self._resolves(t) & (log < jnp.inf), log, -jnp.inf)

    def _tails(self, y: AnyArray, basins: Basins) -> tuple[Array, Array]:
        def one(y: Array) -> tuple[Array, Array]:
            side, _, masses = self._beyond(y, basins)
            tail = masses.sum()
            rest = whole - tail
            return jnp.where(side > 0, rest, tail), jnp.where(side > 0, tail, rest)

        # With several basins, the rest may be a far tail too. So it shares the rule's own error.
        whole = 1.0 if len(basins.centres) == 1 else self._rule_of(basins)[1].sum()
        return jnp.vectorize(one)(jnp.asarray(y, float))

    def _beyond(self, y: AnyArray, basins: Basins) -> tuple[Array, Array, Array]:
        """The side of its mode that ``y`` is on, and a rule for linear functions of that tail."""
        side, nodes, widths, is_further = basins.beyond(self._on_line(y))
        values, masses = self._weigh(nodes, widths, basins)
        if len(basins.centres) == 1:
            return side, values, masses
        # Each side of a further basin is one node, at its mean.
        others, shares = (part.reshape(len(is_further), -1) for part in self._rule_of(basins))
        totals = shares.sum(axis=1)
        means = jnp.sum(shares * others, axis=1) / jnp.where(totals > TINY**0.5, totals, 1.0)
        return side, jnp.append(values, means), jnp.append(masses, is_further * totals)

    def _rule_of(self, basins: Basins, *limits: Array) -> tuple[Array, Array]:
        nodes, widths = (basins.between(*limits) if limits else basins).rule()
        return self._weigh(nodes.ravel(), widths.ravel(), basins)

    def _weigh(self, t: Array, widths: Array, basins: Basins) -> tuple[Array, Array]:
        def log_mass(t: Array) -> Array:
            logs = jax.vmap(self._log_prob_inside)(self._range.from_line(t))
            return logs + self._range.log_slope(t)

        # Nodes without mass move to a mode, where nothing overflows.
        logs = jax.lax.stop_gradient(log_mass(t) + jnp.log(widths))
        live = self._resolves(t) & (logs > _LEAST_LOG_MASS) & (logs < jnp.inf)
        t = jnp.where(live, t, basins.centres[0])
        return self._range.from_line(t), live * widths * jnp.exp(log_mass(t))

    def _on_line(self, y: AnyArray) -> Array:
        y = jnp.clip(jnp.asarray(y, float), -FARTHEST, FARTHEST)
        return self._range.to_line(y, least_gap=TINY)

    @property
    def _range(self) -> Range:
        return Range(*self.support)

    @property
    def _reach(self) -> float:
        return _FARTHEST_LOG if self._range.is_bounded else FARTHEST

    def _resolves(self, t: Array) -> Array:
        """Whether t stands for a value that rounding has not put on an end."""
        low, high = self.support
        y = self._range.from_line(t)
        return (jnp.abs(t) < self._reach) & (y > low) & (y < high)


def log_complement(log_chance: Array) -> Array:
    """log(1 − p) from log p."""
    is_certain = log_chance >= 0
    safe = jnp.where(is_certain, -1.0, jnp.maximum(log_chance, np.log(TINIEST)))
    return jnp.where(is_certain, -jnp.inf, jnp.log(-jnp.expm1(safe)))


def sample_shape_of(sample_shape: tuple[int, ...], *parameters: AnyArray) -> tuple[int, ...]:
    """The shape of draws for parameters that may be arrays."""
    return (*sample_shape, *jnp.broadcast_shapes(*map(jnp.shape, parameters)))
