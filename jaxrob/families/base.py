"""What every distribution offers, worked out from its density where it has no closed form."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrob.families.links import Link
from jaxrob.numerics.arrays import AnyArray
from jaxrob.numerics.derivatives import through_scalars
from jaxrob.numerics.quadrature import half_line_rule
from jaxrob.numerics.roots import bisect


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
        shares, (centre, spread) = jax.random.uniform(key, sample_shape), self.bulk()
        link, far = Link(*self.support), jnp.full(sample_shape, 25.0)

        def value(u: Array) -> Array:
            return link.from_line(jnp.clip(centre + spread * jnp.sinh(u), -link.reach, link.reach))[
                0
            ]

        return value(bisect(lambda u: self.cdf(value(u)) < shares, -far, far, 40))

    def bulk(self) -> tuple[AnyArray, AnyArray]:
        """The mode and a rough standard deviation, on the line that `Link` maps the support to."""
        link = Link(*self.support)

        def height(t: Array) -> Array:
            y, slope = link.from_line(t)
            return self.log_kernel(y) + slope

        def rising(u: Array) -> Array:
            slope = jax.jvp(height, (jnp.sinh(u),), (jnp.ones(()),))[1]
            return jnp.where(jnp.isfinite(slope) & link.resolves(jnp.sinh(u)), slope > 0, u < 0)

        far = np.arcsinh(min(link.reach, 1e50))
        mode = jnp.sinh(bisect(rising, -far, far, 60))

        def near(u: Array) -> Array:
            return height(mode + jnp.exp(u)) + height(mode - jnp.exp(u)) > 2 * height(mode) - 1

        return jax.lax.stop_gradient((mode, jnp.exp(bisect(near, -100.0, 100.0, 12))))

    def quadrature(self) -> tuple[Array, Array]:
        """Values along the first axis, and a mass for each, that stand in for the distribution."""
        (nodes, widths), (centre, spread) = half_line_rule(), jax.lax.stop_gradient(self.bulk())
        nodes, widths = np.r_[-nodes[::-1], nodes], np.r_[widths[::-1], widths]
        return self._weigh(centre + spread * nodes, spread * widths, centre)

    def probes(self) -> Array:
        """Values from the centre to very far out, on both sides."""
        link, (centre, spread) = Link(*self.support), self.bulk()
        far = 30.0 if any(link.ends) else 1e6 * spread
        near = jnp.minimum(6 * spread, far / 3)
        distances = jnp.concatenate([near * np.arange(1, 120) / 120, jnp.geomspace(near, far, 30)])
        return link.from_line(
            centre + jnp.concatenate([-distances[::-1], jnp.zeros(1), distances])
        )[0]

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
        terms, live = masses * jax.vmap(function)(values), jnp.pad(masses > 0, 1)
        return jnp.sum(jnp.where(live[:-2] & live[2:], 0.0, terms)) > 1e-3 * jnp.sum(terms)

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

    def _beyond(self, y: Array) -> tuple[Array, Array, Array]:
        """The side of the mode that ``y`` is on, and a rule for the tail from there outwards."""
        (nodes, widths), (centre, spread) = half_line_rule(), jax.lax.stop_gradient(self.bulk())
        start = Link(*self.support).to_line(y)
        side = jnp.where(start > centre, 1.0, -1.0)
        return side, *self._weigh(start + side * spread * nodes, spread * widths, centre)

    def _weigh(self, t: Array, widths: Array, centre: Array) -> tuple[Array, Array]:
        link = Link(*self.support)

        def log_mass(t: Array) -> Array:
            y, slope = link.from_line(t)
            return jax.vmap(self.log_prob)(y) + slope

        # Nodes without mass move to the centre, where nothing overflows.
        live = link.resolves(t) & (log_mass(t) + jnp.log(widths) > -300)
        t = jnp.where(live, t, centre)
        return link.from_line(t)[0], live * widths * jnp.exp(log_mass(t))


def sample_shape_of(sample_shape: tuple[int, ...], *parameters: AnyArray) -> tuple[int, ...]:
    """The shape of draws for parameters that may be arrays."""
    return (*sample_shape, *jnp.broadcast_shapes(*map(jnp.shape, parameters)))
