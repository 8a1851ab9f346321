"""A formula's fixed part, read from a table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxrob.formulas.fixed import FixedPart, columns_of, predictors
from jaxrob.formulas.terms import Formula
from jaxrob.linear.left_sides import Counts, LeftSide, as_event, split_counts
from jaxrob.results.generation import Replication
from jaxrob.tables.columns import (
    ColumnLike,
    Table,
    TableLike,
    column_names,
    read_new_rows,
    require_column,
    row_labels,
    spread_over,
)
from jaxrob.tables.groups import Grouping
from jaxrob.tables.observations import read_clustered


@dataclass(frozen=True)
class Design:
    """The rows that miss no value, in the user's own order, units and names."""

    parts: Formula
    table: Table
    weights: NDArray
    clusters: Grouping | None
    fixed: FixedPart
    counts: Counts | None  # where the left side is a ``cbind``, whose successes are the response

    @property
    def trials(self) -> NDArray | float:
        """Of each row, where its response counts successes."""
        return 1.0 if self.counts is None else self.counts.totals

    @property
    def observed_means(self) -> NDArray:
        """What the fitted values estimate: the left side, or each row's share of successes."""
        trials = np.where(self.trials > 0, self.trials, np.nan)
        return self.fixed.y / trials

    @property
    def mean_name(self) -> str:
        """Under a link, what is estimated."""
        return f"{'mean' if self.counts is None else 'share'} of {self.fixed.response.label}"

    @property
    def predictors(self) -> list[str]:
        """The columns that the right side reads."""
        return predictors(self.parts, self.table.columns)

    def with_left_side(self, replication: Replication) -> Replication:
        """For outcomes that are the values of this formula's left side."""
        own = replication.of_formula(self.fixed.response, self.table, self.predictors)
        return own if self.counts is None else self.counts.keeping_trials(own, self.table)

    def rows(self, data: TableLike, also: Sequence[str] = ()) -> DesignRows:
        """The fixed part for ``data``, or for the fitted rows. It ``also`` reads other columns."""
        if data is None:
            kept = np.ones(len(self.table), bool)
            return DesignRows(
                self.table.index, kept, self.table, self.fixed.offset(), self.fixed.values
            )
        names = predictors(self.parts, self.table.columns, effects=False, groups=False)
        table = read_new_rows(data, [*names, *also])
        index = row_labels(data, len(table.kept))
        return DesignRows(
            index, table.kept, table, self.fixed.offset(table), self.fixed.rebuild(table)
        )


@dataclass(frozen=True)
class DesignRows:
    """The model matrix of those of some rows that miss no value."""

    index: pd.Index  # of all the rows
    kept: NDArray
    table: Table
    offset: NDArray
    matrix: NDArray  # with NaN in a row whose mean is not estimable

    def labelled(self, values: NDArray) -> pd.Series:
        """A value for every row."""
        return spread_over(values, self.kept, self.index)


def read_design(
    parts: Formula,
    data: TableLike,
    weights: ColumnLike,
    cluster: ColumnLike,
    reserved: Mapping[str, str],
    also: Sequence[str] = (),
    takes: LeftSide = LeftSide.NUMBERS,
) -> Design:
    """``reserved`` says what the model's other names stand for. It ``also`` reads other columns."""
    available = column_names(data)
    for name in also:
        require_column(name, available, "The model")
    parts, failures = split_counts(parts, takes)
    left = [parts.response] if failures is None else [parts.response, failures]
    names = [*columns_of(left, available), *predictors(parts, available), *also]
    table, row_weights, clusters = read_clustered(data, names, weights, cluster)
    counts = None if failures is None else Counts.of(parts.response, failures, table)
    if counts is not None:
        row_weights = row_weights * (counts.totals > 0)
    elif takes != LeftSide.NUMBERS:
        parts = replace(parts, response=as_event(parts.response, table))
    fixed = FixedPart.of(parts, table, counted=row_weights > 0)
    for name, meaning in reserved.items():
        if name in fixed.names:
            raise ValueError(f"The covariate {name!r} has the name of {meaning}. Rename it.")
    return Design(parts, table, row_weights, clusters, fixed, counts)
