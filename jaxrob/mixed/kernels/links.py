"""The products that join the levels of one stage of an elimination to a later stage.

A *border* has a matrix for each level: a row for each of its effects, and a column for each effect
of the later stage that it meets. A `Link` keeps all the columns. `Cells` keeps only those that are
not zero, for a level that meets few of the many crossed effects.
"""

from dataclasses import dataclass, field

import jax
from jax import Array
from jax.ops import segment_sum

from jaxrob.numerics.matrices import inner, matmul, outer, stored


def take(values: Array, index: Array) -> Array:
    """``values[index]``, for an index that is known to be in range."""
    return stored(values).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def add_up(values: Array, index: Array, count: int) -> Array:
    """The sums of ``values`` for each of ``count`` places: the transpose of `take`."""
    return segment_sum(values, index, count, mode="promise_in_bounds")


@dataclass(frozen=True)
class Link:
    """To an outer nested factor, or with no ``parents`` to the root."""

    parents: Array | None
    count: int = field(metadata={"static": True})  # of the outer levels, or the root's effects

    def aligned(self, values: Array) -> Array:
        """A matrix for each level, arranged to multiply a border from the left."""
        return values

    def down(self, values: Array) -> Array:
        """The later stage's values, for each level."""
        return values if self.parents is None else take(values, self.parents)

    def up(self, border: Array, values: Array) -> Array:
        """The sum of borderᵀ·values over the levels within each level of the later stage."""
        if self.parents is None:
            return inner(jax.lax.collapse(border, 0, 2), jax.lax.collapse(values, 0, 2))
        return add_up(matmul(border.mT, values), self.parents, self.count)

    def up_with_border(self, border: Array, other: Array) -> Array:
        """The same, where the values are another border."""
        return self.up(border, other)

    def times(self, border: Array, values: Array) -> Array:
        """For each level, its border times the later stage's values."""
        return matmul(border, self.down(values))

    def times_inverse(self, border: Array, entries: Array) -> Array:
        """The border that is this one times a block of the inverse, already brought `down`."""
        return matmul(border, entries)

    def within(self, border: Array, other: Array) -> Array:
        """For each level, border·otherᵀ."""
        return matmul(border, other.mT)

    def last_columns(self, border: Array, width: int) -> Array:
        """Those of the fixed effects."""
        return border[..., border.shape[-1] - width :]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Cells(Link):
    """To the root. A cell is one column of one level's border, which has shape (cells, effects, 1).

    The cells of the fixed effects come first, level by level.
    """

    level_count: int = field(metadata={"static": True})
    levels: Array  # of each cell
    columns: Array  # of each cell, in the root
    of_rows: Array  # each row's cell, for each of its columns in the root
    # Every ordered pair of cells in one level.
    firsts: Array
    seconds: Array

    def total(self, own: Array, others: Array) -> Array:
        """The border ownᵀ·others, from the rows' columns for this stage and for the root."""
        products = jax.lax.collapse(outer(others, own), 0, 2)
        return add_up(products, self.of_rows.ravel(), len(self.levels))[..., None]

    def at_rows(self, border: Array, span: slice) -> Array:
        """The matrix that each row meets, for a ``span`` of its columns in the root."""
        return take(border[..., 0], self.of_rows[:, span]).mT

    def aligned(self, values: Array) -> Array:
        return take(values, self.levels)

    def up(self, border: Array, values: Array) -> Array:
        return add_up(matmul(border.mT, self.aligned(values))[:, 0], self.columns, self.count)

    def up_with_border(self, border: Array, other: Array) -> Array:
        products = matmul(take(border, self.firsts).mT, take(other, self.seconds))[:, 0, 0]
        return add_up(products, self._places, self.count**2).reshape(self.count, self.count)

    def times(self, border: Array, values: Array) -> Array:
        return self._by_level(border * take(values, self.columns)[:, None])

    def times_inverse(self, border: Array, entries: Array) -> Array:
        symmetric = take(entries.ravel(), self._places)[:, None, None]
        return add_up(take(border, self.seconds) * symmetric, self.firsts, len(self.levels))

    def within(self, border: Array, other: Array) -> Array:
        return self._by_level(border * other.mT)

    def last_columns(self, border: Array, width: int) -> Array:
        return border[: self.level_count * width].reshape(self.level_count, width, -1).mT

    @property
    def _places(self) -> Array:
        """Of each pair, in the root's matrix once that is flattened."""
        return take(self.columns, self.firsts) * self.count + take(self.columns, self.seconds)

    def _by_level(self, values: Array) -> Array:
        return add_up(values, self.levels, self.level_count)
