"""Data whose first axis runs over independent units, as the arrays that a user's function reads."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxrob.tables.columns import Table, column_names, read_table, read_weighted, require_column

_ARRAY = "data"


@dataclass(frozen=True)
class Units:
    """An array, or a dict of the columns that are used; and the units' weights."""

    data: Any
    weights: NDArray
    table: Table


class _Recorder(Mapping[str, Any]):
    """A stand-in for one row, which notes the columns that are read from it."""

    def __init__(self, data: Any, whole: bool) -> None:
        self.data, self.names, self.whole = data, column_names(data), whole
        self.read: dict[str, NDArray] = {}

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


def read_units(
    data: Any, weights: Any, reader: Callable[[Any], Any], response: str | None = None
) -> Units:
    """Keep the columns that ``reader(row)`` reads, and the rows that miss none of them."""
    is_array = isinstance(data, list | tuple) or (
        hasattr(data, "shape") and not hasattr(data, "columns")
    )
    if is_array and response is not None:
        raise ValueError(
            f"data is an array, so it has no column {response!r}. Give {{{response!r}: data}}."
        )
    columns = {_ARRAY: data} if is_array else data
    if response is not None:
        require_column(response, column_names(data), "response=")

    def record(whole: bool) -> _Recorder:
        row = _Recorder(columns, whole)

        def read() -> None:
            reader(row[_ARRAY] if is_array else row)

        jax.eval_shape(read)
        return row

    try:
        row = record(whole=False)
    except (TypeError, IndexError):
        # The function may index with a column, or do logic on it.
        row = record(whole=True)
    names = [*row.read, *([] if response is None else [response])]
    if not names:
        raise ValueError("Your function reads no column of the data. Read one, like row['y'].")
    table, case_weights = read_weighted(columns, names, weights)
    arrays = {name: _numbers(table, name, row.whole and name != response) for name in names}
    return Units(arrays[_ARRAY] if is_array else arrays, case_weights, table)


def _numbers(table: Table, name: str, whole: bool) -> NDArray:
    numbers = table.numbers(name)
    return numbers.astype(int) if whole and (numbers == np.round(numbers)).all() else numbers
