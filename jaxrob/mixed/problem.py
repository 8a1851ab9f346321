"""A mixed model as the kernels see it: padded arrays, in whitened coordinates."""

from dataclasses import dataclass, field
from itertools import accumulate, pairwise

import jax
import jax.numpy as jnp
from jax import Array

from jaxrob.mixed.blocks import Effects, Layout
from jaxrob.mixed.bounds import Bounds
from jaxrob.mixed.structures import Structure
from jaxrob.numerics.arrays import AnyArray
from jaxrob.numerics.matrices import block_diagonal


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Term:
    """One covariance block. Its columns are whitened so that the mean level has ZₖᵀZₖ = I."""

    factor: int = field(metadata={"static": True})
    start: int = field(metadata={"static": True})  # its first column within the factor
    bounds: Bounds
    structure: Structure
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
    uniform: bool = field(metadata={"static": True})  # whether every term has the residuals' g
    design_weights: AnyArray = None  # each row's share in the equations, if not 1

    def weighted(self, values: AnyArray) -> AnyArray:
        """Values for each row, times the design weights."""
        return values if self.design_weights is None else (self.design_weights * values.T).T

    def split(self, point: Array) -> list[Array]:
        """Each term's part of a vector of all their unknowns."""
        ends = accumulate(term.structure.count for term in self.terms)
        return [point[start:end] for start, end in pairwise([0, *ends])]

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
