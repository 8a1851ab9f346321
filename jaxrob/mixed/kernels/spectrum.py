"""A term's covariance, in the form that the kernels use."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxrob.numerics.matrices import matmul

# A variance of zero stands for the limit of one this small: beside σ², and beside the largest.
_JUST_INSIDE = 1e-9
_ROUNDING = 1e-14


class Spectrum(NamedTuple):
    """A term's relative covariance Σ, by its eigenvectors and ascending eigenvalues."""

    vectors: Array
    logs: Array  # the eigenvalues of log(I + Σ)

    @property
    def variances(self) -> Array:
        """The eigenvalues of Σ."""
        return jnp.expm1(self.logs)

    @property
    def deviations(self) -> Array:
        """Their square roots, with a finite derivative at zero."""
        positive = self.logs > 0
        return jnp.where(positive, jnp.sqrt(jnp.where(positive, self.variances, 1.0)), 0.0)

    @property
    def covariance(self) -> Array:
        """Σ."""
        return self.compose(self.variances)

    @property
    def inner_variances(self) -> Array:
        """The eigenvalues, kept off zero: a singular Σ is taken as the limit from inside."""
        return jnp.maximum(self.variances, _JUST_INSIDE + _ROUNDING * self.variances[-1])

    @property
    def inner_covariance(self) -> Array:
        """Σ just inside the boundary, where a far level keeps its effect in any direction."""
        if len(self.logs) == 1:
            return self.covariance
        return self.compose(self.inner_variances)

    @property
    def basis(self) -> Array:
        """A square root of I + Σ. In this basis a typical level's load has unit variance."""
        return self.vectors * jnp.exp(self.logs / 2)

    @property
    def inverse_basis(self) -> Array:
        """The transposed inverse of `basis`."""
        return self.vectors * jnp.exp(-self.logs / 2)

    def compose(self, values: Array) -> Array:
        """The matrix with these eigenvectors and the given eigenvalues."""
        return matmul(self.vectors * values, self.vectors.T)
