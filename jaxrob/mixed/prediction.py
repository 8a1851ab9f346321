"""A fitted model's design, for new rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxrob.mixed.frame import Frame, offset_of, predictors
from jaxrob.tables.columns import column_names, read_table, row_labels


@dataclass(frozen=True)
class Rows:
    """The model matrices of the rows that miss no value."""

    index: pd.Index  # of all the rows
    kept: NDArray
    offset: NDArray
    fixed: NDArray
    random: list[
        tuple[NDArray, NDArray]
    ]  # each term's columns, and its levels with −1 for a new one

    def mean(self, beta: NDArray, effects: list[NDArray]) -> NDArray:
        """Offset + Xβ + Zb."""
        total = self.offset + self.fixed @ beta
        for (columns, levels), effect in zip(self.random, effects, strict=False):
            total += (levels >= 0) * np.einsum("ij,ij->i", columns, effect[levels])
        return total

    def labelled(self, values: NDArray) -> pd.Series:
        """A value for every row."""
        everywhere = np.full(len(self.index), np.nan)
        everywhere[self.kept] = values
        return pd.Series(everywhere, self.index)


def read_rows(frame: Frame, data: Any, *, random: bool, new_levels: bool) -> Rows:
    """The design of ``data``, or of the fitted rows."""
    terms = frame.terms if random else []
    if data is None:
        own = [(term.values, term.grouping.codes) for term in terms]
        return Rows(
            frame.table.index,
            np.ones(len(frame.table), bool),
            frame.offset,
            frame.fixed.values,
            own,
        )

    table = read_table(data, predictors(frame.parts, column_names(data), random=random))
    levels = {name: g.locate(table) for name, g in frame.groupings.items() if random}
    for name, codes in levels.items():
        if (codes < 0).any() and not new_levels:
            label = ":".join(
                str(table.columns[c][codes.argmin()]) for c in frame.groupings[name].columns
            )
            raise ValueError(
                f"{name!r} has the level {label!r}, which the fit never saw. Pass new_levels=True "
                "to give it the population value."
            )
    return Rows(
        row_labels(data, len(table.kept)),
        table.kept,
        offset_of(frame.parts, table),
        frame.fixed.rebuild(table),
        [(term.matrix.rebuild(table)[:, term.span], levels[term.grouping.name]) for term in terms],
    )
