"""What every distribution offers, worked out from its density where it has no closed form."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrob.numerics.arrays import TINIEST, AnyArray
from jaxrob.numerics.derivatives import through_scalars
from jaxrob.numerics.quadrature import half_line_rule
from jaxrob.numerics.ranges import Range
from jaxrob.numerics.roots import bisect

# Integrals are taken on the line that `Range` maps a support to. So far along it can they go...
_FARTHEST_LOG = 200.0  # ...where it is a log or logit scale
_FARTHEST_VALUE = 1e150  # ...and where it is the values themselves, whose squares must be finite
_LEAST_LOG_MASS = -300  # a node with less adds nothing, and its score could overflow
_LARGEST_END_SHARE = 1e-3  # of an integral; if its outermost nodes hold more, it diverges


class Distribution(ABC):
    """The distribution of one row's response. A subclass needs only `log_prob` and its support."""

    support: tuple[AnyArray, AnyArray] = (-float("inf"), float("inf"))
    is_discrete: ClassVar[bool] = False
    includes_ends: ClassVar[bool] = True  # whether a value may lie on an end of the support

    @abstractmethod
    def log_prob(self, y: AnyArray) -> Array:
        """The log density at ``y``."""

    def log_kernel(self, y: AnyArray) -> Array:
        """The log density, up to a term that is free of ``y``."""
        return self.log_prob(y)

    def cdf(self, y: AnyArray) -> Array:
        """P(Y ≤ y)."""

        def one(y: Array) -> Array:
            side, _, masses = self._beyond(y)
            return jnp.where(side > 0, 1 - masses.sum(), masses.sum())

        return jnp.vectorize(one)(jnp.asarray(y, float))

    def tail_probability(self, y: AnyArray) -> Array:
        """Twice the smaller of the tails that hold ``y``."""
        below = self.cdf(y)
        return 2 * jnp.minimum(below, 1 - below)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        """Independent draws."""
        probabilities = jax.random.uniform(key, sample_shape)
        centre, spread = self.bulk()

        def value(u: Array) -> Array:
            t = jnp.clip(centre + spread * jnp.sinh(u), -self._reach, self._reach)
            return self._range.from_line(t)

        # On this scale, 25 is over 10¹⁰ spreads, and 40 halvings leave ten digits.
        far = jnp.full(sample_shape, 25.0)
        return value(bisect(lambda u: self.cdf(value(u)) < probabilities, -far, far, 40))

    def bulk(self) -> tuple[AnyArray, AnyArray]:
        """The mode and a rough standard deviation, on a log or logit scale if it has ends."""

        def height(t: Array) -> Array:
            return self.log_kernel(self._range.from_line(t)) + self._range.log_slope(t)

        def rising(u: Array) -> Array:
            slope = jax.jvp(height, (jnp.sinh(u),), (jnp.ones(()),))[1]
            return jnp.where(jnp.isfinite(slope) & self._resolves(jnp.sinh(u)), slope > 0, u < 0)

        far = np.arcsinh(min(self._reach, 1e50))
        mode = jnp.sinh(bisect(rising, -far, far, 60))

        def near(u: Array) -> Array:
            """A normal log density falls by a half on each side, within a standard deviation."""
            return height(mode + jnp.exp(u)) + height(mode - jnp.exp(u)) > 2 * height(mode) - 1

        return jax.lax.stop_gradient((mode, jnp.exp(bisect(near, -100.0, 100.0, 12))))

    def quadrature(self) -> tuple[Array, Array]:
        """Values along the first axis, and a mass for each, that stand in for the distribution."""
        centre, spread = jax.lax.stop_gradient(self.bulk())
        nodes, widths = half_line_rule()
        nodes = np.r_[-nodes[::-1], nodes]
        widths = np.r_[widths[::-1], widths]
        return self._weigh(centre + spread * nodes, spread * widths, centre)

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

    def diverges(self, function: Callable[[Array], Array]) -> Array:
        """Whether E[function(Y)] is still growing at the last values that can be represented."""
        values, masses = self.quadrature()
        terms = masses * jax.vmap(function)(values)
        live = jnp.pad(masses > 0, 1)
        outermost = jnp.where(live[:-2] & live[2:], 0.0, terms)
        return jnp.sum(outermost) > _LARGEST_END_SHARE * jnp.sum(terms)

    def power_integral(self, gamma: AnyArray) -> Array:
        """∫f^γ, or infinity."""

        def integrate(dist: Distribution, gamma: Array) -> Array:
            def power(y: Array) -> Array:
                return jnp.exp((gamma - 1) * dist.log_prob(y))

            return jnp.where(dist.diverges(power), jnp.inf, dist.expect(power))

        return through_scalars(integrate, self.centred(), gamma)

    def mean_distance(self, y: AnyArray) -> Array:
        """E|Y − y|. The integral is split at y, where it has a corner."""
        side, values, masses = self._beyond(jax.lax.stop_gradient(y))
        return side * (2 * masses @ (values - y) + y - self.expect(lambda value: value))

    def mean_difference(self) -> Array:
        """E|Y − Y′|, for two independent draws."""
        return through_scalars(lambda dist: dist.expect(dist.mean_distance), self.centred())

    def _beyond(self, y: AnyArray) -> tuple[Array, Array, Array]:
        """The side of the mode that ``y`` is on, and a rule for the tail from there outwards."""
        nodes, widths = half_line_rule()
        centre, spread = jax.lax.stop_gradient(self.bulk())
        start = self._range.to_line(jnp.asarray(y, float), least_gap=TINIEST)
        side = jnp.where(start > centre, 1.0, -1.0)
        return side, *self._weigh(start + side * spread * nodes, spread * widths, centre)

    def _weigh(self, t: AnyArray, widths: AnyArray, centre: AnyArray) -> tuple[Array, Array]:
        t = jnp.asarray(t)

        def log_mass(t: Array) -> Array:
            return jax.vmap(self.log_prob)(self._range.from_line(t)) + self._range.log_slope(t)

        # Nodes without mass move to the centre, where nothing overflows.
        live = self._resolves(t) & (log_mass(t) + jnp.log(widths) > _LEAST_LOG_MASS)
        t = jnp.where(live, t, centre)
        return self._range.from_line(t), live * widths * jnp.exp(log_mass(t))

    @property
    def _range(self) -> Range:
        return Range(*self.support)

    @property
    def _reach(self) -> float:
        return _FARTHEST_LOG if self._range.is_bounded else _FARTHEST_VALUE

    def _resolves(self, t: Array) -> Array:
        """Whether t stands for a value that rounding has not put on an end."""
        low, high = self.support
        y = self._range.from_line(t)
        return (jnp.abs(t) < self._reach) & (y > low) & (y < high)


def sample_shape_of(sample_shape: tuple[int, ...], *parameters: AnyArray) -> tuple[int, ...]:
    """The shape of draws for parameters that may be arrays."""
    return (*sample_shape, *jnp.broadcast_shapes(*map(jnp.shape, parameters)))
