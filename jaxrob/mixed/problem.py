"""A mixed model as the kernels see it: padded arrays, in whitened coordinates."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrob.mixed.blocks import Effects, Layout
from jaxrob.mixed.bounds import Bounds
from jaxrob.numerics.arrays import AnyArray
from jaxrob.numerics.matrices import block_diagonal, eigh, matmul


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Term:
    """One covariance block. Its columns are whitened so that the mean level has ZₖᵀZₖ = I."""

    factor: int = field(metadata={"static": True})
    start: int = field(metadata={"static": True})  # its first column within the factor
    bounds: Bounds
    ranks: AnyArray  # how many directions of each level's effect the data can see
    unseen: AnyArray  # the projection on the other directions

    @property
    def size(self) -> int:
        """The number of effects for each level."""
        return self.bounds.size

    @property
    def span(self) -> slice:
        """Its columns within the factor."""
        return slice(self.start, self.start + self.size)

    def of(self, effects: Effects) -> Array:
        """This term's part of its factor's effects."""
        return effects[self.factor][:, self.span]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Problem:
    """Everything about a fit but its response."""

    layout: Layout
    terms: list[Term]  # in the order of the factors
    bounds: Bounds  # of the residuals
    real: AnyArray  # False for the rows that pad
    free: AnyArray  # False also for rows that the fixed effects fit exactly

    def by_factor(self, blocks: list[Array]) -> list[Array]:
        """A matrix for each term, as a block-diagonal one for each factor."""
        return [block_diagonal(group) for group in self._grouped(blocks)]

    def effects(self, parts: list[Array], fixed: Array) -> Effects:
        """An array of effects for each term, as one for each factor."""
        return [*(jnp.concatenate(group, axis=1) for group in self._grouped(parts)), fixed]

    def _grouped(self, parts: list[Array]) -> list[list[Array]]:
        return [
            [part for term, part in zip(self.terms, parts, strict=True) if term.factor == factor]
            for factor in range(self.layout.fixed)
        ]


class Spectrum(NamedTuple):
    """A term's relative covariance Σ, by its eigenvectors and ascending eigenvalues.

    The solver's unknown is a symmetric X, with Σ = exp(X₊) − I. Any X gives a valid Σ, and one with
    a negative eigenvalue gives an exactly singular Σ.
    """

    vectors: Array
    logs: Array  # the eigenvalues of X₊

    @classmethod
    def from_unknown(cls, unknown: Array) -> "Spectrum":
        """The spectrum of the covariance that X stands for."""
        values, vectors = eigh(unknown)
        return cls(vectors, jnp.maximum(values, 0.0))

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
        return jnp.maximum(self.variances, 1e-9 + 1e-14 * self.variances[-1])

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

    def compose(self, values: Array) -> Array:
        """The matrix with these eigenvectors and the given eigenvalues."""
        return matmul(self.vectors * values, self.vectors.T)
