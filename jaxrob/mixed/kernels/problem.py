"""A mixed model as the kernels see it: padded arrays, in whitened coordinates."""

from dataclasses import dataclass, field
from itertools import accumulate, pairwise

import jax
import jax.numpy as jnp
from jax import Array
from numpy.typing import NDArray

from jaxrob.mixed.kernels.blocks import Effects, Layout
from jaxrob.mixed.kernels.bounds import Bounds
from jaxrob.mixed.kernels.structures import Structure
from jaxrob.numerics.arrays import Values, namespace
from jaxrob.numerics.matrices import block_diagonal
from jaxrob.scores.psi import Identity


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Term:
    """One covariance block. Its columns are whitened so that the mean level has ZₖᵀZₖ = I."""

    factor: int = field(metadata={"static": True})
    start: int = field(metadata={"static": True})  # its first column within the factor
    bounds: Bounds
    structure: Structure
    ranks: Array  # how many directions of each level's effect the data can see
    unseen: Array  # the projection on the other directions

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
    real: Array  # False for the rows that pad
    free: Array  # False also for rows that the fixed effects fit exactly
    uniform: bool = field(metadata={"static": True})  # whether every term has the residuals' g
    design_weights: Array | None = None  # how much each row counts in the equations, if not 1

    @property
    def is_unbounded(self) -> bool:
        """Whether every row and effect counts in full, as under REML."""
        return isinstance(self.bounds.psi, Identity) and self.design_weights is None

    def weighted(self, values: Values) -> Values:
        """Values for each row, times the design weights."""
        return values if self.design_weights is None else (values.T * self.design_weights).T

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


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Coordinates:
    """The maps between the user's rows and units and the kernels'."""

    order: Array  # the user's row for each of the kernels'
    offset: Array
    root_weights: Array
    fixed: Array  # β is this times the kernels' β
    terms: list[Array]  # and likewise each term's effects
    constant: Array  # the kernels' β for a constant response of 1, or 0 without an intercept
    term_order: tuple[int, ...] = field(metadata={"static": True})  # the formula's term for each

    def padded(self, y: Values) -> Values:
        """Responses along the last axis, filled up with zeros to the kernels' number of rows."""
        widths = [(0, 0)] * (y.ndim - 1) + [(0, len(self.order) - y.shape[-1])]
        return namespace(y).pad(y.astype(float), widths)

    def sorted(self, values: NDArray) -> NDArray:
        """A value for each of the user's rows, in the kernels' rows."""
        return self.padded(values)[self.order]
