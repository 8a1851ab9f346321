"""A fitted model's random part, for new rows."""

from typing import NamedTuple

import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpy.typing import NDArray

from jaxrob.formulas.fixed import predictors
from jaxrob.linear.design import DesignRows
from jaxrob.mixed.setup.frame import Frame
from jaxrob.tables.columns import Table, TableLike, require_finite
from jaxrob.tables.groups import Grouping

NEW_LEVEL = -1


class TermRows(NamedTuple):
    """One term's columns, and each row's level."""

    columns: NDArray
    levels: NDArray  # `NEW_LEVEL` for one that the fit never saw


class MixedRows(NamedTuple):
    """The model matrices of the rows that miss no value."""

    fixed: DesignRows
    terms: list[TermRows]  # in the formula's order

    def mean(self, beta: NDArray | Array, effects: list[Array]) -> NDArray:
        """Offset + Xβ + Zb."""
        total = self.fixed.offset + self.fixed.matrix @ beta
        for (columns, levels), effect in zip(self.terms, effects, strict=False):
            total += (levels != NEW_LEVEL) * np.einsum("ij,ij->i", columns, effect[levels])
        return total

    def precisions(self, weights: ArrayLike) -> NDArray:
        """From a user's one weight for all the rows, or one for each."""
        kept = self.fixed.kept
        values = require_finite(weights, "weights")
        if values.shape not in ((), kept.shape) or (values <= 0).any():
            raise ValueError("weights must be one positive number, or one for each row.")
        return np.broadcast_to(values, kept.shape)[kept]


def read_rows(
    frame: Frame, data: TableLike, *, random: bool, new_levels: bool, slopes: bool = False
) -> MixedRows:
    """The design of ``data``, or of the fitted rows.

    Without ``random``, the random terms are left out, or with ``slopes`` are kept for new levels.
    """
    terms = frame.terms if random or slopes else []
    if data is None:
        own = [TermRows(t.values, np.where(random, t.grouping.codes, NEW_LEVEL)) for t in terms]
        return MixedRows(frame.rows(None), own)

    names = predictors(frame.parts, frame.table.columns, effects=bool(terms), groups=random)
    fixed = frame.rows(data, also=names)
    table = fixed.table
    levels = dict.fromkeys(frame.groupings, np.full(len(table), NEW_LEVEL))
    if random:
        levels = {name: _locate(g, table, new_levels) for name, g in frame.groupings.items()}
    new = [TermRows(t.matrix.rebuild(table)[:, t.span], levels[t.grouping.name]) for t in terms]
    return MixedRows(fixed, new)


def _locate(grouping: Grouping, table: Table, new_levels: bool) -> NDArray:
    codes = grouping.locate(table)
    if (codes == NEW_LEVEL).any() and not new_levels:
        label = ":".join(str(table.columns[name][codes.argmin()]) for name in grouping.columns)
        raise ValueError(
            f"{grouping.name!r} has the level {label!r}, which the fit never saw. Pass "
            "new_levels=True to give it the population value."
        )
    return codes
