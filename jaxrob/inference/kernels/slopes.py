"""A gradient for each row, and the sums and lengths that are asked of such gradients."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
from jax import Array

from jaxrob.numerics.arrays import PyTree
from jaxrob.numerics.blocking import in_blocks
from jaxrob.numerics.matrices import inner, matmul, row_sums


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Slopes:
    """Row i is ``scales[i]`` times ``columns[i]``, and then an element of each of ``further``.

    With a linear predictor the columns are the design's own, so no other such matrix is written.
    """

    scales: Array
    columns: Array
    further: list[Array]
    is_design: bool = field(default=True, metadata={"static": True})

    @classmethod
    def of(cls, matrix: Array) -> Slopes:
        """The rows of a plain matrix."""
        return cls(jnp.ones(len(matrix)), matrix, [], is_design=False)

    @property
    def matrix(self) -> Array:
        """Written out."""
        return jnp.column_stack([self.scales[:, None] * self.columns, *self.further])

    @property
    def is_nonzero(self) -> Array:
        """For each row."""
        leading = (self.scales != 0) & jnp.any(self.columns != 0, axis=1)
        return leading | (sum(map(jnp.abs, self.further)) != 0)

    def scaled(self, change: Callable[[Array], Array]) -> Slopes:
        """With the same change to each number that multiplies a row."""
        return replace(self, scales=change(self.scales), further=list(map(change, self.further)))

    def finite(self) -> Slopes:
        """With zero for whatever is not."""

        def cleaned(values: Array) -> Array:
            return jnp.where(jnp.isfinite(values), values, 0.0)

        return self.scaled(cleaned) if self.is_design else jax.tree.map(cleaned, self)

    def total(self, weights: Array) -> Array:
        """Σ weight·row."""
        further = [weights @ one for one in self.further]
        return jnp.append((weights * self.scales) @ self.columns, jnp.array(further))

    def squares(self, weights: Array) -> Array:
        """Σ weight·row², by element."""

        def of_block(rows: Slopes, weights: Array) -> Array:
            return jax.tree.map(jnp.square, rows).total(weights)

        return in_blocks(of_block, self, weights).sum(axis=0)

    def products(self, weights: Array) -> Array:
        """Σ weight·row·rowᵀ."""
        own = [self.scales, *self.further]
        corner = [(weights * one) @ other for one in self.further for other in self.further]
        return chained(self.columns, [weights * self.scales * one for one in own], corner)

    def forms(self, matrix: Array) -> Array:
        """rowᵀ·matrix·row for each row, for a symmetric matrix."""
        size = self.columns.shape[1]

        def of_block(rows: Slopes) -> Array:
            images = matmul(rows.columns, matrix[:size, :size])
            total = rows.scales**2 * row_sums(images * rows.columns)
            for j, one in enumerate(rows.further, size):
                pull = sum(matrix[j, k] * other for k, other in enumerate(rows.further, size))
                total += one * (pull + 2 * rows.scales * (rows.columns @ matrix[:size, j]))
            return total

        return in_blocks(of_block, self).ravel()


def chained(columns: Array, first_row: list[Array], corner: PyTree) -> Array:
    """A sum of symmetric matrices in a predictor and the further parameters, as a matrix in θ.

    Each row's has that ``first_row``, and the rest of them adds up to ``corner``.
    """

    def of_block(columns: Array, own: Array, *shared: Array) -> Array:
        leading = inner(own[:, None] * columns, columns)
        return jnp.vstack([leading, *(one @ columns for one in shared)])

    top = in_blocks(of_block, columns, *first_row).sum(axis=0)
    corner = jnp.array(corner).reshape(2 * [len(first_row) - 1])
    return jnp.column_stack([top, jnp.concatenate([top[columns.shape[1] :].T, corner])])
