"""The multivariate normal distribution."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaincc

from jaxrob.families.base import Distribution
from jaxrob.families.continuous import LOG_ROOT_TWO_PI, Normal
from jaxrob.numerics.arrays import AnyArray
from jaxrob.numerics.matrices import diagonal, inverse
from jaxrob.numerics.quadrature import normal_points

# A rule in log t for a mean distance, which reaches values that are very far out.
_STEPS = np.arange(-34, 25) / 10
_LOG_RATES = 3 * np.sinh(_STEPS)
_LOG_WIDTHS = 0.3 * np.cosh(_STEPS)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MultivariateNormal(Distribution):
    """A normal vector with mean ``loc`` and this ``covariance``."""

    loc: AnyArray
    covariance: AnyArray
    is_multivariate: ClassVar[bool] = True

    def log_prob(self, y: AnyArray) -> Array:
        return -0.5 * self._squared_distance(y) - self._log_volume

    def cdf(self, y: AnyArray) -> Array:
        raise ValueError("A multivariate normal has no cdf here. Use tail_probability.")

    def mean_distance(self, y: AnyArray) -> Array:
        """E‖Y − y‖, as π^(−½)·∫ E[‖Y − y‖²·exp(−t‖Y − y‖²)]·t^(−½) dt."""
        gap = y - self.loc
        rates = jnp.exp(_LOG_RATES) / jax.lax.stop_gradient(jnp.trace(self.covariance))

        def integrand(rate: Array) -> Array:
            mean, shrinking = self._kernel_mean(gap, rate)
            return mean * (jnp.sum(shrinking * self.covariance) + jnp.sum((shrinking @ gap) ** 2))

        return (jnp.sqrt(rates / np.pi) * _LOG_WIDTHS) @ jax.vmap(integrand)(rates)

    def mean_difference(self) -> Array:
        return np.sqrt(2) * self.centred().mean_distance(jnp.zeros(len(self._root)))

    def moments(self) -> tuple[Array, Array]:
        return jnp.broadcast_to(self.loc, len(self._root)), jnp.asarray(self.covariance)

    def kernel_means(self, y: AnyArray, bandwidth: AnyArray) -> tuple[Array, Array]:
        gap = jnp.asarray(y - self.loc)
        rate = 1 / (2 * bandwidth**2)
        return self._kernel_mean(gap, rate)[0], self._kernel_mean(0 * gap, 2 * rate)[0]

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

    def _kernel_mean(self, gap: AnyArray, rate: AnyArray) -> tuple[Array, Array]:
        """E exp(−rate·‖Y − y‖²) for y at that ``gap`` from the mean; and (I + 2·rate·Σ)⁻¹."""
        widened = replace(self, covariance=jnp.eye(len(self._root)) + 2 * rate * self.covariance)
        whitening = widened._whitening
        shrinking = whitening.T @ whitening
        return jnp.prod(diagonal(whitening)) * jnp.exp(-rate * gap @ shrinking @ gap), shrinking

    @property
    def _root(self) -> Array:
        matrix = jnp.asarray(self.covariance, float)
        if matrix.shape != (2, 2):
            return jnp.linalg.cholesky(matrix)
        # Each pair of a pairwise score may have its own, and LAPACK takes far longer over those.
        first = jnp.sqrt(matrix[0, 0])
        shared = (matrix[0, 1] + matrix[1, 0]) / (2 * first)
        return jnp.array([[first, 0.0], [shared, jnp.sqrt(matrix[1, 1] - shared**2)]])

    @property
    def _whitening(self) -> Array:
        root = self._root
        if len(root) == 2:
            return inverse(root)
        return jax.scipy.linalg.solve_triangular(root, jnp.eye(len(root)), lower=True)

    @property
    def _log_volume(self) -> Array:
        return jnp.sum(jnp.log(diagonal(self._root)) + LOG_ROOT_TWO_PI)

    def _squared_distance(self, y: AnyArray) -> Array:
        return jnp.sum(((jnp.asarray(y) - self.loc) @ self._whitening.T) ** 2, axis=-1)
