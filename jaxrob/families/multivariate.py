"""The multivariate normal distribution."""

from dataclasses import dataclass, replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaincc

from jaxrob.families.base import Distribution
from jaxrob.families.continuous import LOG_ROOT_TWO_PI, Normal
from jaxrob.numerics.arrays import AnyArray
from jaxrob.numerics.quadrature import normal_points


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MultivariateNormal(Distribution):
    """A normal vector with mean ``loc`` and this ``covariance``."""

    loc: AnyArray
    covariance: AnyArray

    def log_prob(self, y: AnyArray) -> Array:
        return -0.5 * self._squared_distance(y) - self._log_volume

    def cdf(self, y: AnyArray) -> Array:
        raise ValueError("A multivariate normal has no cdf here. Use tail_probability.")

    def mean_distance(self, y: AnyArray) -> Array:
        raise ValueError("The CRPS needs a response of one number. Use another rule.")

    def tail_probability(self, y: AnyArray) -> Array:
        """The chance of a lower density."""
        return gammaincc(len(self._root) / 2, self._squared_distance(y) / 2)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        return jnp.asarray(
            self.loc + jax.random.normal(key, (*sample_shape, len(self._root))) @ self._root.T
        )

    def centred(self) -> Self:
        return replace(self, loc=jnp.zeros(jnp.shape(self.loc)))

    def quadrature(self) -> tuple[Array, Array]:
        points, masses = normal_points(len(self._root), 2048)
        return self.loc + np.r_[points.T, -points.T] @ self._root.T, jnp.tile(masses / 2, 2)

    def probes(self) -> Array:
        """Along each principal axis."""
        values, vectors = jnp.linalg.eigh(self.covariance)
        steps = Normal(0.0, 1.0).probes()[:, None, None] * (vectors * jnp.sqrt(values)).T
        return jnp.asarray(self.loc + jax.lax.collapse(steps, 0, 2))

    def power_integral(self, gamma: AnyArray) -> Array:
        return jnp.exp((1 - gamma) * self._log_volume - len(self._root) / 2 * jnp.log(gamma))

    @property
    def _root(self) -> Array:
        return jnp.linalg.cholesky(jnp.asarray(self.covariance, float))

    @property
    def _log_volume(self) -> Array:
        return jnp.sum(jnp.log(jnp.diag(self._root)) + LOG_ROOT_TWO_PI)

    def _squared_distance(self, y: AnyArray) -> Array:
        whitening = jax.scipy.linalg.solve_triangular(
            self._root, jnp.eye(len(self._root)), lower=True
        )
        return jnp.sum(((jnp.asarray(y) - self.loc) @ whitening.T) ** 2, axis=-1)
