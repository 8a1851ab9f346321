"""Columns of a user's table, checked and without the rows that miss a value."""

import difflib
import re
import unicodedata
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
lazy import narwhals

from jaxrob.checks import DataWarning, warn

type Column = NDArray | pd.Categorical

# As people type them: with signs, currencies, separators, brackets for a loss, or a limit.
_NUMBER = re.compile(r"[-+−–<>($€£'\s]*[.,]?\d[\d.,'’\s]*([eE][-+]?\d+)?[-%)$€£\s]*")

# A pandas or polars table, or a dict of columns; for some fits, one array. They share no type.
type TableLike = Any
# A column's name, or a value for each row.
type ColumnLike = str | ArrayLike | None


@dataclass(frozen=True)
class Table:
    """Named columns: numbers as NumPy arrays, and anything else as categories."""

    columns: dict[str, Column]
    index: pd.Index  # the user's labels of the rows kept
    kept: NDArray  # True for each of the user's rows that is here
    # Of the columns that came as categories: all their levels, with those that no row has.
    declared_levels: dict[str, pd.Index] = field(default_factory=dict)
    logical: frozenset[str] = frozenset()  # the columns that came as True and False

    def __len__(self) -> int:
        return len(self.index)

    def describe_rows(self) -> str:
        """How many rows there are, and how many were dropped."""
        dropped = len(self.kept) - len(self)
        return f"{len(self):,}" + (f" ({dropped:,} dropped for missing values)" if dropped else "")

    def numbers(self, name: str) -> NDArray:
        """A column that has to hold finite numbers."""
        column = self.columns[name]
        if isinstance(column, pd.Categorical):
            raise ValueError(_not_numbers(name, column.categories))
        return require_finite(column, f"Column {name!r}", self.index)

    def series(self, name: str) -> pd.Series:
        """A column in the type that the user gave it."""
        column = self.columns[name]
        if isinstance(column, pd.Categorical):
            is_factor = name in self.declared_levels
            return pd.Series(column if is_factor else column.categories.take(column.codes))
        if column.ndim > 1:
            return pd.DataFrame(column)
        return pd.Series(column != 0 if name in self.logical else column)

    def check_values(self, name: str) -> None:
        """Refuse infinite numbers, and warn of labels that look mistyped."""
        column = self.columns[name]
        if isinstance(column, pd.Categorical):
            point_out_lookalikes(name, column.categories)
        else:
            self.numbers(name)

    def check_covariate(self, name: str) -> None:
        """Stop a column that was hardly meant as a factor from becoming one."""
        column = self.columns[name]
        if isinstance(column, pd.Categorical) and name not in self.declared_levels:
            self._require_meant_as_factor(name, column)

    def _require_meant_as_factor(self, name: str, column: pd.Categorical) -> None:
        numeric = [bool(_NUMBER.fullmatch(str(value))) for value in column.categories]
        if np.mean(numeric) > 0.5:
            problem = _not_numbers(name, column.categories)
        elif column.categories.inferred_type.startswith(("date", "time")):
            problem = f"Column {name!r} holds dates or times. Convert it to a number, such as days."
        else:
            return
        raise ValueError(f"{problem} If it is a factor, write C({name}).")


def point_out_lookalikes(name: str, labels: pd.Index) -> None:
    """Warn of labels that are blank, or differ only in case, Unicode form or their ends."""
    if labels.inferred_type not in ("string", "mixed", "mixed-integer"):
        return
    seen: dict[str, Any] = {}
    for label in labels.tolist():
        if not (bare := _plainest(label)):
            problem = "a blank label, which counts as a level. If it is missing, make it None."
        elif (first := seen.setdefault(bare, label)) != label:
            # Two forms of one letter print alike, so show their code points.
            is_form = _bare(str(first)) != _bare(str(label))
            shown = ascii if is_form else repr
            cure = ".str.normalize('NFKC')" if is_form else ".str.strip(' .').str.lower()"
            problem = (
                f"both {shown(first)} and {shown(label)}, which count as different levels. If they "
                f"are the same, clean it with {cure}."
            )
        else:
            continue
        warn(f"Column {name.rstrip('=')!r} has {problem}", DataWarning)
        return


def _plainest(label: object) -> str:
    return _bare(unicodedata.normalize("NFKC", str(label)))


def _bare(label: str) -> str:
    return label.strip().rstrip(".").casefold()


def column_names(data: TableLike) -> list[str]:
    """The names of a pandas or polars table, or of a dict of arrays."""
    return list(_raw_columns(data))


def require_column(name: str, available: Collection[str], role: str) -> None:
    """Raise an error that suggests a column, if ``name`` is not one."""
    if name not in available:
        by_plainest = {_plainest(column): column for column in available}
        close = difflib.get_close_matches(_plainest(name), by_plainest, n=1)
        listed = ", ".join(map(repr, list(available)[:20])) + (", …" if len(available) > 20 else "")
        hint = f"Did you mean {by_plainest[close[0]]!r}?" if close else f"Use one of {listed}."
        forms = (unicodedata.normalize("NFC", str(column)) for column in available)
        if unicodedata.normalize("NFC", str(name)) in forms and close:
            hint = (
                f"They have {by_plainest[close[0]]!a}, which is {name!a} in another Unicode form."
            )
        raise ValueError(f"{role} needs a column {name!r}, which the data lack. {hint}")


def require_finite(values: Any, what: str, index: pd.Index | None = None) -> NDArray:
    """``values`` as floats, or an error that points at the first row that is not finite."""
    values = np.asarray(values, dtype=float)
    if not np.isfinite(values).all():
        where = tuple(np.argwhere(~np.isfinite(values))[0])
        row = "" if not where else f" in row {where[0] if index is None else index[where[0]]}"
        raise ValueError(f"{what} is {values[where]}{row}. Correct that value or drop the row.")
    return values


def read_table(
    data: TableLike, names: Collection[str], extra: Mapping[str, Any] | None = None
) -> Table:
    """Copy the named columns, and ``extra`` ones that were given as arrays."""
    raw = _raw_columns(data)
    columns = {name: _as_column(name, raw[name]) for name in names}
    for name, values in (extra or {}).items():
        labelled = isinstance(values, pd.Series) and isinstance(data, pd.DataFrame)
        if labelled and not values.index.equals(data.index):
            raise ValueError(
                f"{name.rstrip('=')} has another index than the data. Give a column's name or an "
                "array."
            )
        columns[name] = _as_column(name, values)
    lengths = {name: len(column) for name, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The columns differ in length: {lengths}. Give each one value a row.")
    length = max(lengths.values()) if lengths else max((len(raw[name]) for name in raw), default=0)
    if length == 0:
        raise ValueError("The data have no rows. Check the filter or the file that made them.")

    missing = {n: pd.isna(c).any(axis=tuple(range(1, c.ndim))) for n, c in columns.items()}
    kept = ~np.any([np.zeros(length, dtype=bool), *missing.values()], axis=0)
    if not kept.any():
        worst = max(missing, key=lambda name: missing[name].sum())
        raise ValueError(
            f"Every row misses a value: {worst!r} is missing in {missing[worst].sum()} of "
            f"{length}. Fill that column in, or leave it out of the model."
        )
    index = row_labels(data, length)
    if not kept.all():
        index = index[kept]
        columns = {name: _without_unused(column[kept]) for name, column in columns.items()}
    declared = {
        name: raw[name].dtype.categories
        for name in names
        if isinstance(getattr(raw[name], "dtype", None), pd.CategoricalDtype)
    }
    logical = frozenset(name for name in names if _is_logical(raw[name], columns[name]))
    return Table(columns, index, kept, declared, logical)


def row_labels(data: TableLike, length: int) -> pd.Index:
    """The labels of all the user's rows."""
    return data.index if isinstance(data, pd.DataFrame) else pd.RangeIndex(length)


def spread_over(values: NDArray, kept: NDArray, index: pd.Index) -> pd.Series:
    """The values of the kept rows, with NaN for the others."""
    everywhere = np.full(len(index), np.nan)
    everywhere[kept] = values
    return pd.Series(everywhere, index)


def read_weighted(
    data: TableLike, names: list[str], weights: ColumnLike, extra: Mapping[str, Any] | None = None
) -> tuple[Table, NDArray]:
    """`read_table` with weights, which are a column's name, an array, or None for all ones."""
    if weights is None:
        table = read_table(data, names, extra)
        return table, np.ones(len(table))
    if isinstance(weights, str):
        require_column(weights, column_names(data), "weights=")
        name = weights
        table = read_table(data, [*names, weights], extra)
    else:
        name = "weights"
        table = read_table(data, names, {**(extra or {}), "weights=": weights})
    values = table.numbers(weights if isinstance(weights, str) else "weights=")
    if values.ndim != 1:
        raise ValueError(f"The weights have shape {values.shape}. Give one for each row.")
    if (values < 0).any() or not values.any():
        row = np.argmin(values)
        raise ValueError(
            f"{name!r} is {values[row]} in row {table.index[row]}. Weights cannot be negative, or "
            "all zero."
        )
    return table, values


def _raw_columns(data: TableLike) -> Any:
    if isinstance(data, pd.DataFrame | Mapping):
        return data
    frame = narwhals.from_native(data, eager_only=True, pass_through=True)
    if not isinstance(frame, narwhals.DataFrame):
        raise ValueError(
            f"data is a {type(data).__name__}. Give a pandas or polars table, or a dict of arrays."
        )
    columns: dict[str, Any] = frame.to_dict()
    for name, dtype in frame.schema.items():
        if isinstance(dtype, narwhals.Enum):  # whose levels have an order of their own
            columns[name] = pd.Categorical(columns[name].to_list(), dtype.categories, ordered=True)
    return columns


def _is_logical(given: Any, column: Column) -> bool:
    if isinstance(column, pd.Categorical) or column.ndim > 1 or column[0] not in (0, 1):
        return False
    values = given if isinstance(given, pd.Series) else np.asarray(given)
    return pd.api.types.infer_dtype(values) == "boolean"


def _as_column(name: str, values: Any) -> Column:
    if isinstance(values, pd.DataFrame):
        raise ValueError(f"The data have several columns named {name!r}. Rename all but one.")
    if not isinstance(values, pd.Series | pd.Categorical):
        given = values
        values = np.asarray(values)
        if values.dtype.kind == "U":  # NumPy has made text of any NaN among strings
            values = np.asarray(given, dtype=object)
        if values.ndim == 0:
            raise ValueError(f"{name!r} is a single value. Give one for each row.")
    if values.dtype == object and pd.api.types.infer_dtype(values) in _BOXED_NUMBERS:
        values = pd.Series(values).astype("Float64")
    if values.dtype.kind not in "biuf":
        return _without_unused(pd.Categorical(values))
    if not isinstance(values.dtype, np.dtype):
        complete = not values.isna().any() and values.dtype.kind != "f"
        return values.to_numpy(np.int64) if complete else values.to_numpy(float, na_value=np.nan)
    return np.array(values, dtype=float if values.dtype.kind == "f" else np.int64)


_BOXED_NUMBERS = {"floating", "integer", "mixed-integer-float", "boolean", "decimal", "empty"}


def _without_unused(column: Column) -> Column:
    if isinstance(column, pd.Categorical):
        used = np.bincount(column.codes + 1, minlength=len(column.categories) + 1)[1:]
        return column if used.all() else column.remove_unused_categories()
    return column


def _not_numbers(name: str, values: pd.Index) -> str:
    unreadable = values[pd.isna(pd.to_numeric(values.astype(str), errors="coerce"))]
    example = (unreadable if len(unreadable) else values).tolist()[0]
    return (
        f"Column {name!r} holds text or categories, such as {example!r}, where numbers are needed. "
        "Convert it, for example with pandas.to_numeric."
    )


def read_new_rows(data: TableLike, names: list[str], reader: str = "The formula") -> Table:
    """The columns of other data that a fit read."""
    available = column_names(data)
    for name in names:
        require_column(name, available, reader)
    return read_table(data, names)
