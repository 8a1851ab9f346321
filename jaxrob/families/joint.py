"""A user's distribution of a vector. What `Distribution` works out holds only for one number."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp

from jaxrob.families.base import Distribution
from jaxrob.numerics.arrays import AnyArray
from jaxrob.numerics.derivatives import frozen
from jaxrob.numerics.newton import minimise
from jaxrob.numerics.ranges import Range

# For each dimension, the nodes along an axis. They go out to about 50 standard deviations.
_NODES = {1: 81, 2: 45, 3: 29}
_REACH = 4.6
_MASS_ERROR = 1e-3


class Joint:
    """It has the methods that the user wrote, and integrals in up to three dimensions."""

    is_multivariate = True

    def __init__(self, inner: Distribution, shape: tuple[int, ...]) -> None:
        self.inner = inner
        self._shape = shape

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not self._has_own(name):
            raise AttributeError(f"A distribution of a vector needs its own {name}() for that.")
        return getattr(self.inner, name)

    def log_kernel(self, y: AnyArray) -> Array:
        """The log density, up to a term that is free of ``y``."""
        return self.inner.log_kernel(y)

    def log_prob(self, y: AnyArray) -> Array:
        """The log density."""
        if self._is_normalised:
            return self.inner.log_prob(y)
        return self.log_kernel(y) - logsumexp(sum(self._rule()[1:]))

    def power_integral(self, gamma: AnyArray) -> Array:
        """∫f^γ; NaN if the same rule does not find that ∫f is 1."""
        if self._has_own("power_integral"):
            return self.inner.power_integral(gamma)
        if self._has_own("quadrature"):
            return self.inner.expect(lambda y: jnp.exp((gamma - 1) * self.log_prob(y)))
        _, kernels, log_widths = self._rule()
        log_mass = logsumexp(kernels + log_widths)
        integral = jnp.exp(logsumexp(gamma * kernels + log_widths) - gamma * log_mass)
        return jnp.where(self._is_normalised & (jnp.abs(log_mass) > _MASS_ERROR), jnp.nan, integral)

    def moments(self) -> tuple[Array, Array]:
        """The mean and the covariance."""
        if self._has_own("moments"):
            return self.inner.moments()
        values, kernels, log_widths = self._rule()
        masses = jax.nn.softmax(kernels + log_widths)
        mean = masses @ values
        return mean, masses * (values - mean).T @ (values - mean)

    @property
    def _is_normalised(self) -> bool:
        return getattr(self.inner, "normalised", True)

    def _has_own(self, name: str) -> bool:
        inherited = getattr(Distribution, name, None)
        return not callable(inherited) or getattr(type(self.inner), name) is not inherited

    def _rule(self) -> tuple[Array, Array, Array]:
        """Values around the mode, their log kernels and their log widths."""
        if self._shape not in [(size,) for size in _NODES] or self.inner.is_discrete:
            raise ValueError(
                "jaxrob integrates continuous vectors of up to three numbers. Give this "
                "distribution its own power_integral(), or use scores.log or scores.hyvarinen."
            )
        (size,) = self._shape
        line = Range(*self.inner.support)

        def depth(t: Array) -> Array:
            return -self.log_kernel(line.from_line(t)) - jnp.sum(line.log_slope(t))

        fixed = frozen(depth, jnp.zeros(size))
        mode = minimise(lambda t: fixed(t)[None], jnp.zeros(size), bounded=np.zeros(size, bool))
        root = jnp.linalg.cholesky(jnp.linalg.inv(jax.hessian(fixed)(mode.point)))
        nodes, log_widths = _product_rule(size)
        places = mode.point + nodes @ root.T
        is_live = jnp.isfinite(jax.vmap(fixed)(places))
        places = jnp.where(is_live[:, None], places, mode.point)
        volumes = log_widths + jnp.sum(jnp.log(jnp.diag(root))) + line.log_slope(places).sum(axis=1)
        values = line.from_line(places)
        return values, jax.vmap(self.log_kernel)(values), jnp.where(is_live, volumes, -jnp.inf)


@functools.cache
def _product_rule(size: int) -> tuple[np.ndarray, np.ndarray]:
    steps, step = np.linspace(-_REACH, _REACH, _NODES[size], retstep=True)
    grid = np.stack(np.meshgrid(*size * [steps]), axis=-1).reshape(-1, size)
    return np.sinh(grid), np.log(step * np.cosh(grid)).sum(axis=1)


def for_response(distribution: Any, y: Array) -> Any:
    """As a `Joint`, if it is a user's and gives one density to a whole vector."""
    if not (jnp.ndim(y) and isinstance(distribution, Distribution)) or distribution.is_multivariate:
        return distribution
    if jax.eval_shape(distribution.log_kernel, y).shape:  # of each element on its own
        return distribution
    return Joint(distribution, jnp.shape(y))
