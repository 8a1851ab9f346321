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

    def __init__(self, data: Any) -> None:
        self.data, self.names, self.read = data, column_names(data), dict[str, Any]()

    def __getitem__(self, name: str) -> Any:
        if name not in self.read:
            require_column(name, self.names, "Your function")
            table = read_table(self.data, [name])
            self.read[name] = _numbers(table, name, check=False)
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
    if isinstance(data, list | tuple) or (hasattr(data, "shape") and not hasattr(data, "columns")):
        if response is not None:
            raise ValueError(
                f"data is an array, so it has no column {response!r}. Give {{{response!r}: data}}."
            )
        table, case_weights = read_weighted({_ARRAY: data}, [_ARRAY], weights)
        return Units(_numbers(table, _ARRAY), case_weights, table)
    row = _Recorder(data)
    if response is not None:
        require_column(response, row.names, "response=")
        row[response]

    def read() -> None:
        reader(row)

    jax.eval_shape(read)
    if not row.read:
        raise ValueError("Your function reads no column of the data. Read one, like row['y'].")
    table, case_weights = read_weighted(data, list(row.read), weights)
    columns = {name: _numbers(table, name) for name in row.read}
    if response is not None:
        columns[response] = columns[response].astype(float)
    return Units(columns, case_weights, table)


def _numbers(table: Table, name: str, *, check: bool = True) -> NDArray:
    """Whole numbers stay whole, so that they can index a parameter."""
    column = table.columns[name]
    if isinstance(column, np.ndarray) and (column.dtype.kind == "i" or not check):
        return column
    return table.numbers(name)
