"""Data whose first axis runs over independent units, as the arrays that a user's function reads."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxrob.tables.columns import (
    ColumnLike,
    Table,
    TableLike,
    column_names,
    read_new_rows,
    read_table,
    read_weighted,
    require_column,
    row_labels,
)
from jaxrob.tables.groups import Grouping

_ARRAY = "data"


@dataclass(frozen=True)
class Observations:
    """An array, or a dict of the columns that are used; and the units' weights."""

    data: Any
    weights: NDArray
    table: Table
    clusters: Grouping | None = None
    stacked: tuple[str, ...] = ()  # the columns of a response that has several
    for_scoring: tuple[str, ...] = ()  # those that only a rule reads, and no prediction needs

    @property
    def has_covariates(self) -> bool:
        """Whether a model reads any column besides its response."""
        return len(self.data) > 1

    @property
    def codes(self) -> NDArray:
        """Each row's cluster, for data that are a single series if they have none."""
        return np.zeros(len(self.table), int) if self.clusters is None else self.clusters.codes


class _Recorder(Mapping[str, Any]):
    """A stand-in for one row, which notes the columns that are read from it."""

    def __init__(self, data: TableLike, whole: bool) -> None:
        self.data = data
        self.names = column_names(data)
        self.whole = whole
        self.read: dict[str, NDArray] = {}
        self.for_scoring: tuple[str, ...] = ()

    def __getitem__(self, name: str) -> Any:
        if name not in self.read:
            require_column(name, self.names, "Your function")
            self.read[name] = _numbers(read_table(self.data, [name]), name, self.whole)
        return jnp.zeros(self.read[name].shape[1:], self.read[name].dtype)

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


def read_observations(
    data: TableLike,
    weights: ColumnLike,
    reader: Callable[[Any], Any],
    response: str | Sequence[str] | None = None,
    cluster: ColumnLike = None,
    scorer: Callable[[Any, Any], Any] | None = None,
) -> Observations:
    """Keep the columns that ``reader(row)`` reads, and the rows that miss none of them.

    ``scorer(what that returned, row)`` may read more.
    """
    is_array = _is_array(data)
    if is_array and response is not None:
        raise ValueError(
            f"data is an array, so it has no column {response!r}. Give {{{response!r}: data}}."
        )
    columns = {_ARRAY: data} if is_array else data
    responses = [response] if isinstance(response, str) else list(response or ())
    if response is not None and not 0 < len(responses) == len(set(responses)):
        raise ValueError(f"response is {response!r}. Give a column's name, or several that differ.")
    for name in responses:
        require_column(name, column_names(data), "response=")

    def record(whole: bool) -> _Recorder:
        row = _Recorder(columns, whole)

        def read() -> None:
            returned = reader(row[_ARRAY] if is_array else row)
            known = set(row.read)
            if scorer is not None:
                scorer(returned, row)
            row.for_scoring = tuple(name for name in row.read if name not in known)

        jax.eval_shape(read)
        return row

    try:
        row = record(whole=False)
    except TypeError, IndexError:
        # The function may index with a column, or do logic on it.
        row = record(whole=True)
    names = [*row.read, *responses]
    if not names:
        raise ValueError("Your function reads no column of the data. Read one, like row['y'].")
    table, case_weights, clusters = read_clustered(columns, names, weights, cluster)
    arrays = {name: _numbers(table, name, row.whole and name not in responses) for name in names}
    stacked = () if isinstance(response, str) else tuple(responses)
    if stacked:
        arrays = {name: arrays[name] for name in row.read} | _stack(table, stacked)
    data = arrays[_ARRAY] if is_array else arrays
    return Observations(data, case_weights, table, clusters, stacked, row.for_scoring)


def response_key(response: str | Sequence[str]) -> str:
    """Under which the rows have it."""
    return response if isinstance(response, str) else f"({', '.join(map(str, response))})"


def read_matrix(matrix: Any) -> Observations:
    """An array, or all the columns of a table, as a row of numbers for each unit."""
    columns = {_ARRAY: matrix} if _is_array(matrix) else matrix
    table = read_table(columns, column_names(columns))
    values = np.column_stack([table.numbers(name) for name in table.columns])
    if values.ndim != 2:
        raise ValueError(f"matrix has shape {values.shape}. Give a row for each cluster.")
    return Observations(values, np.ones(len(table)), table)


def read_clustered(
    data: TableLike, names: list[str], weights: ColumnLike, cluster: Any
) -> tuple[Table, NDArray, Grouping | None]:
    """A table, its weights, and its rows grouped by a column's name or by a label for each."""
    if cluster is None:
        return *read_weighted(data, names, weights), None
    if isinstance(cluster, str):
        require_column(cluster, column_names(data), "cluster=")
        table, values = read_weighted(data, [*names, cluster], weights)
        return table, values, Grouping.of(table, (cluster,))
    table, values = read_weighted(data, names, weights, {"cluster=": cluster})
    return table, values, Grouping.of(table, ("cluster=",))


def read_like(data: TableLike, fitted: Observations) -> Observations:
    """The columns of other data that ``fitted`` has, with the same types."""
    old = fitted.data if isinstance(fitted.data, dict) else {_ARRAY: fitted.data}
    columns = {_ARRAY: data} if _is_array(data) else data
    plain = {name: column for name, column in old.items() if name != response_key(fitted.stacked)}
    for name in [*plain, *fitted.stacked]:
        require_column(name, column_names(columns), "The fit")
    table = read_table(columns, [*plain, *fitted.stacked])
    arrays = {name: table.numbers(name).astype(column.dtype) for name, column in plain.items()}
    arrays |= _stack(table, fitted.stacked) if fitted.stacked else {}
    return Observations(
        arrays if isinstance(fitted.data, dict) else arrays[_ARRAY], np.ones(len(table)), table
    )


def read_covariates(
    data: TableLike, fitted: Observations, response: str
) -> tuple[dict[str, NDArray], NDArray, pd.Index]:
    """Rows to predict, with a stand-in response; which of ``data`` they are; and its labels."""
    unneeded = {response, *fitted.for_scoring}
    old = {name: column for name, column in fitted.data.items() if name not in unneeded}
    table = read_new_rows(data, list(old), "The model")
    rows = {name: table.numbers(name).astype(column.dtype) for name, column in old.items()}
    for name in unneeded & set(fitted.data):
        rows[name] = np.repeat(fitted.data[name][:1], len(table), axis=0)
    return rows, table.kept, row_labels(data, len(table.kept))


def _stack(table: Table, names: tuple[str, ...]) -> dict[str, NDArray]:
    return {response_key(names): np.column_stack([table.numbers(name) for name in names])}


def _is_array(data: TableLike) -> bool:
    return isinstance(data, list | tuple) or (
        hasattr(data, "shape") and not hasattr(data, "columns")
    )


def _numbers(table: Table, name: str, whole: bool) -> NDArray:
    numbers = table.numbers(name)
    return numbers.astype(int) if whole and (numbers == np.round(numbers)).all() else numbers
