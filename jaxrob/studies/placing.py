"""Puts simulated responses into a copy of a scenario's data, whatever form those have."""

import itertools
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
lazy import narwhals

from jaxrob.results.generation import Replication
from jaxrob.tables.columns import TableLike
from jaxrob.tables.sealing import is_container

# Values are nudged by up to this share, to tell tied ones apart. No fit minds so little.
_NUDGE = 1e-9


class NotFound(ValueError):
    """The responses that a fit read are not among the data as they were given."""


@dataclass(frozen=True)
class Placing:
    """The numbers in the data as one vector of cells, and which cells each drawn column fills."""

    data: Any
    model: Replication
    cells: NDArray
    places: list[NDArray]

    @classmethod
    def find(
        cls, data: TableLike, model: Replication, refit: Callable[[Any], Replication]
    ) -> Placing:
        """By the name of a column, or else by the values that ``refit`` reads from the data."""
        arrays = _arrays(data)
        cells = np.concatenate([np.empty(0), *(values.ravel() for _, values in arrays)])
        ends = np.cumsum([values.size for _, values in arrays])
        spans = np.split(np.arange(len(cells)), ends[:-1])
        places = []
        for index, (name, wanted) in enumerate(model.columns()):
            named = [
                span.reshape(values.shape)[model.kept].ravel()
                for (own, values), span in zip(arrays, spans, strict=False)
                if own == name and values.shape == (len(model.kept), *wanted.shape[1:])
            ]
            # A model that winsorises, say, has changed a few.
            named = [place for place in named if _mostly_equal(cells[place], wanted.ravel())]
            if named:
                places.append(named[0])
                continue
            pool = _holding(wanted, cells, spans)
            if not np.array_equal(cells[pool], wanted.ravel()):
                nudged = cells.copy()
                nudged[pool] += _NUDGE * np.abs(cells[pool]).max() * np.linspace(0.5, 1, len(pool))
                read = refit(_filled(data, nudged, pool)).columns()[index][1].ravel()
                order = pd.Index(nudged[pool]).get_indexer(read)
                if len(order) != len(pool) or (order < 0).any():
                    raise NotFound
                pool = pool[order]
            places.append(pool)
        return cls(data, model, cells, places)

    @staticmethod
    def copy_of(data: TableLike) -> Any:
        """For a method that may work in place."""
        return _mapped(data, lambda *_: None)

    def __call__(self, outcomes: Any) -> Any:
        """The data, with these outcomes of the model in place of their own."""
        cells = self.cells.copy()
        for place, (name, values) in zip(self.places, self.model.columns(outcomes), strict=True):
            if np.isnan(values).any():  # the method would drop those rows, and hide that
                raise ValueError(f"A simulated response gives no value of {name!r}.")
            cells[place] = values.ravel()
        return _filled(self.data, cells, np.concatenate(self.places))


def _holding(wanted: NDArray, cells: NDArray, spans: list[NDArray]) -> NDArray:
    """The cells of the arrays that hold just the wanted values between them."""
    missing = Counter(wanted.ravel().tolist())
    pool = [np.empty(0, int)]
    # A column of a few codes may look like a part of the responses, so try the richest first.
    for span in sorted(spans, key=lambda span: -len(np.unique(cells[span]))):
        present = span[~np.isnan(cells[span])]
        if (held := Counter(cells[present].tolist())) <= missing:
            missing -= held
            pool.append(present)
    if missing:
        raise NotFound
    return np.sort(np.concatenate(pool))


def _mostly_equal(first: NDArray, second: NDArray) -> bool:
    return bool(np.isclose(first, second, rtol=1e-9, atol=1e-12 * np.abs(first).max()).mean() > 0.5)


def _filled(data: TableLike, cells: NDArray, changed: NDArray) -> Any:
    """A copy of the data, in which each array that has a changed cell comes from ``cells``."""
    is_changed = np.zeros(len(cells), bool)
    start = 0
    is_changed[changed] = True

    def fill(_: Any, values: NDArray) -> NDArray | None:
        nonlocal start
        span = slice(start, start + values.size)
        start = span.stop
        return cells[span].reshape(values.shape) if is_changed[span].any() else None

    return _mapped(data, fill)


def _arrays(data: TableLike) -> list[tuple[Any, NDArray]]:
    found: list[tuple[Any, NDArray]] = []
    _mapped(data, lambda name, values: found.append((name, values)))
    return found


def _mapped(data: TableLike, change: Callable[[Any, NDArray], Any], name: Any = None) -> Any:
    """A copy, with ``change(name, values)`` for each array of numbers where that is not None."""
    if isinstance(data, Mapping):
        return {key: _mapped(value, change, key) for key, value in data.items()}
    if is_container(data) and not all(map(np.isscalar, data)):
        return type(data)(map(_mapped, data, itertools.repeat(change)))
    if hasattr(data, "columns"):
        return _mapped_table(data, change)
    numbers = _numbers(data)
    new = None if numbers is None else change(name, numbers)
    if new is None:
        return data.copy() if hasattr(data, "copy") else data  # a method may work in place
    return pd.Series(new, data.index, name=data.name) if isinstance(data, pd.Series) else new


def _mapped_table(table: Any, change: Callable[[Any, NDArray], Any]) -> Any:
    numeric = {name: _numbers(table[name]) for name in table.columns}
    new = {name: change(name, values) for name, values in numeric.items() if values is not None}
    new = {name: values for name, values in new.items() if values is not None}
    if isinstance(table, pd.DataFrame):
        table = table.copy()
        for name, values in new.items():
            table[name] = values
        return table
    frame = narwhals.from_native(table, eager_only=True)
    backend = frame.implementation
    columns = [narwhals.new_series(name, values, backend=backend) for name, values in new.items()]
    return frame.with_columns(columns).to_native()


def _numbers(values: Any) -> NDArray | None:
    """As floats, with NaN for what is missing; or None if they are not an array of numbers."""
    array = np.asarray(values)
    if array.dtype == object and array.ndim == 1:
        present = pd.Series(array).dropna().infer_objects()
        is_numeric = present.dtype.kind in "biuf"
        return (
            pd.Series(array).astype("Float64").to_numpy(float, na_value=np.nan)
            if is_numeric
            else None
        )
    return array.astype(float) if array.ndim and array.dtype.kind in "biuf" else None
