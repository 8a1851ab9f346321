"""Calculations on columns. New rows get whatever the fitted rows gave for a summary."""

import contextlib
import copy
import difflib
import functools
import inspect
import warnings
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
lazy from formulaic.transforms import TRANSFORMS

from jaxrob.formulas import functions
from jaxrob.formulas.functions import CONSTANTS, CONTRASTS, FUNCTIONS, OPERATORS, PREFIXES, State
from jaxrob.formulas.syntax import Attribute, Call, Constant, Name, Node, Operation, Python
from jaxrob.tables.columns import Table, require_column

_LARGEST_EXACT = 2.0**53  # a float holds every whole number up to here


@dataclass
class _Memory:
    """What the fitted rows gave."""

    summaries: dict[Node, Any] = field(default_factory=dict)
    states: dict[Node, State] = field(default_factory=dict)
    by_row: bool = True  # whether a row's value is known to depend on that row alone


@dataclass(frozen=True)
class Expression:
    """A calculation that has been done on the fitted rows, and can be done on others."""

    node: Node
    columns: list[str]
    table: Table
    memory: _Memory

    @classmethod
    def fit(cls, node: Node, table: Table) -> tuple[Expression, Any]:
        """The expression, and its value for each of the table's rows."""
        columns = columns_read(node, table.columns)
        for name in columns:
            table.check_values(name)
        expression = cls(node, columns, table, _Memory())
        given = {name: table.series(name) for name in columns}
        return expression, expression._run(given, table, is_fitting=True)

    @property
    def has_summaries(self) -> bool:
        """Whether a row's value depends on the other fitted rows."""
        memory = self.memory
        return bool(memory.summaries) or any(memory.states.values()) or not memory.by_row

    def __call__(self, table: Table) -> Any:
        """The value for each row of another table."""
        new = {name: table.series(name) for name in self.columns}
        values = self._run(new, table)
        if not self.memory.by_row:
            self._require_by_row(new, table, values)
        return values

    def _require_by_row(self, new: dict[str, pd.Series], table: Table, values: Any) -> None:
        """Any method may be called, so see whether old and new rows change each other's values."""
        old = {name: self.table.series(name) for name in self.columns}
        both = {name: pd.concat([old[name], new[name]], ignore_index=True) for name in old}
        apart = np.concatenate([np.asarray(self._run(old, self.table)), np.asarray(values)])
        together = np.asarray(self._run(both, table))
        is_numeric = apart.dtype.kind == together.dtype.kind == "f"
        agree = np.isclose(apart, together, 1e-9, 0, True) if is_numeric else apart == together
        if not agree.all():
            raise ValueError(
                f"The formula's {self.node.label!r} gives a row a value that depends on the other "
                "rows, so it has none for new rows. Make it a column of the table, and fit again."
            )

    def _run(self, columns: dict[str, pd.Series], table: Table, is_fitting: bool = False) -> Any:
        rows = max(map(len, columns.values()), default=len(table))
        evaluator = _Evaluator(columns, rows, self.memory, is_fitting)
        try:
            # Values that are not finite are reported afterwards, by column and row.
            with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
                values = evaluator.value(self.node)
        except Exception as error:  # a formula is code, so it can fail in any way
            if evaluator.suspect is not None:
                table.numbers(evaluator.suspect)
            cause = str(error).rstrip(".") or type(error).__name__
            raise ValueError(f"The formula's {self.node.label!r} fails. {cause}.") from None
        if not isinstance(values, pd.Series | pd.DataFrame | np.ndarray) or (
            values.ndim not in (1, 2) or len(values) != rows or not values.size
        ):
            raise ValueError(
                f"The formula's {self.node.label!r} does not give a value for each row. A function "
                "like max() summarises a column, where pmax() works row by row."
            )
        return values


def columns_read(node: Node, available: Collection[str]) -> list[str]:
    """The columns that a calculation reads. An unknown column or function is an error."""
    return list(dict.fromkeys(_columns(node, available)))


def _columns(root: Node, available: Collection[str]) -> Iterator[str]:
    waiting = [root]
    while waiting:
        match node := waiting.pop():
            case Call(Name("Q"), (Constant(str(name)),), ()):
                require_column(name, available, "The formula")
                yield name
            case Call(function, arguments, options):
                _require_function(node, available)
                is_listed = isinstance(function, Name) and function.name in FUNCTIONS
                parts = [*arguments, *(value for _, value in options)]
                waiting += reversed(parts if is_listed else [function, *parts])
            case Operation(_, operands):
                waiting += reversed(operands)
            case Attribute(owner):
                waiting.append(owner)
            case Name(name):
                owner_name = _split_owner(name, available)[0]
                # A bare term is always a column, even one that is called "pi" or "x.max".
                if owner_name is None or node is root:
                    require_column(name, available, "The formula")
                if owner_name in available:
                    yield str(owner_name)


def _require_function(call: Call, available: Collection[str]) -> None:
    name = getattr(call.function, "name", "")
    if {name, name.rpartition(".")[2]} & functions.FOR_MISSING_VALUES:
        raise ValueError(
            f"The formula has {call.text}, but rows that miss a value are dropped before it is "
            "calculated. Fill the column in the table."
        )
    if not isinstance(call.function, Name) or name in FUNCTIONS:
        return
    owner, attributes = _split_owner(name, available)
    if name == "Q":
        raise ValueError("The formula's Q() needs a column's name in quotes, like Q('body mass').")
    if owner is None or (owner in available and not attributes):
        close = difflib.get_close_matches(name, FUNCTIONS, n=1, cutoff=0.75)
        hint = f"Did you mean {close[0]}()?" if close else "Calculate that column in the table."
        raise ValueError(f"The formula calls {name}(), which is no function that it knows. {hint}")


def _split_owner(name: str, available: Collection[str]) -> tuple[str | None, list[str]]:
    """The longest start of a dotted name that is a column or a constant, and the parts after it."""
    parts = name.split(".")
    for end in range(len(parts), 0, -1):
        owner = ".".join(parts[:end])
        if owner in available or owner in CONSTANTS or owner in CONTRASTS:
            return owner, parts[end:]
    return None, []


@dataclass
class _Evaluator:
    """One pass over the tree."""

    columns: dict[str, pd.Series]
    rows: int
    memory: _Memory
    is_fitting: bool
    suspect: str | None = None  # a column of text that a failed call was given

    def value(self, node: Node) -> Any:
        if node in self.memory.summaries:
            return self.memory.summaries[node]
        by_row = self.memory.by_row
        value = self._calculate(node)
        if self.is_fitting and self._is_summary(node, value):
            self.memory.summaries[node] = value
            self.memory.by_row = by_row  # new rows will never reach the calls inside it
        elif isinstance(value, np.ndarray) and value.shape == (self.rows,) and self._reads(node):
            value = pd.Series(value)
        return value

    def _reads(self, node: Node) -> bool:
        if isinstance(node, Name):
            return _split_owner(node.name, self.columns)[0] in self.columns
        return bool(columns_read(node, self.columns))

    def _is_summary(self, node: Node, value: Any) -> bool:
        if isinstance(value, np.ndarray | pd.Series | pd.Index) and value.ndim:
            is_short = len(value) != self.rows
        else:
            is_short = pd.api.types.is_scalar(value) or isinstance(value, np.ndarray | dict)
        return is_short and self._reads(node)

    def _calculate(self, node: Node) -> Any:
        match node:
            case Constant(value):
                return value
            case Python(source):
                return eval(source, {"np": np})
            case Name(name) | Call(Name("Q"), (Constant(name),)):
                return self._look_up(name)
            case Attribute(owner, name):
                self.memory.by_row = False
                return getattr(self.value(owner), name)
            case Operation("list", operands):
                return [self.value(operand) for operand in operands]
            case Operation(sign, operands):
                signs = PREFIXES if len(operands) == 1 else OPERATORS
                return self._call(signs[sign], operands, {})
        assert isinstance(node, Call)
        if node.calls(*FUNCTIONS):
            function = FUNCTIONS[node.function.label]
        else:
            function = self.value(node.function)
        options = {name: self.value(value) for name, value in node.options}
        if node.calls(*FUNCTIONS) and _keeps_state(function):
            state = self.memory.states.setdefault(node, {})
            options["_state"] = state if self.is_fitting else copy.copy(state)
        return self._call(function, node.arguments, options)

    def _look_up(self, name: str) -> Any:
        owner, attributes = _split_owner(name, self.columns)
        if owner in self.columns:
            value = self.columns[owner].copy()  # a method may work in place
        elif owner in CONTRASTS:
            return functools.reduce(getattr, attributes, TRANSFORMS[owner])
        else:
            value = CONSTANTS[str(owner)]
        value = functools.reduce(getattr, attributes, value)
        if attributes and not isinstance(value, np.ufunc | float):
            self.memory.by_row = False
        return value

    def _call(self, function: Callable[..., Any], nodes: tuple[Node, ...], options: State) -> Any:
        arguments = [self.value(node) for node in nodes]
        try:
            if isinstance(function, np.ufunc):
                arguments = _for_ufunc(function, arguments, options)
            result = function(*arguments, **options)
        except (TypeError, ValueError) as error:
            is_about_numbers = isinstance(error, TypeError) or "convert" in str(error)
            for node, argument in zip(nodes, arguments, strict=True):
                is_column = isinstance(node, Name) and node.name in self.columns
                if is_about_numbers and is_column and _kind(argument) == "O":
                    self.suspect = self.suspect or node.label
            raise
        if _kind(result) in "iu" and "_state" not in options:
            return _without_overflow(result, function, arguments, options)
        return result


def _keeps_state(function: Callable[..., Any]) -> bool:
    return not isinstance(function, np.ufunc) and "_state" in inspect.signature(function).parameters


def _kind(value: Any) -> str:
    """NumPy's letter for a value's type, with "O" for text and categories."""
    if isinstance(value, bool | int | float):
        return np.dtype(type(value)).kind
    is_typed = isinstance(value, pd.Series | np.ndarray | np.generic)
    return value.dtype.kind if is_typed and value.dtype.kind not in "UST" else "O"


def _for_ufunc(function: np.ufunc, arguments: list[Any], options: State) -> list[Any]:
    """NumPy would overwrite a further argument, join text, and add truth values by "or"."""
    if len(arguments) > function.nin or options:
        advice = " For another base, write log(x, base)." if function is np.log else ""
        raise ValueError(f"{function.__name__} takes {function.nin} argument(s).{advice}")
    for argument in arguments:
        if _kind(argument) == "O" and not isinstance(argument, list | pd.DataFrame | pd.Timestamp):
            raise TypeError("It needs numbers, and is given text or a factor.")
    if function is np.invert:
        return arguments
    return [1 * argument if _kind(argument) == "b" else argument for argument in arguments]


def _without_overflow(
    result: Any, function: Callable[..., Any], arguments: list[Any], options: State
) -> Any:
    """Whole numbers stay whole, for the sake of factors' labels, unless they would wrap around."""
    owner = getattr(function, "__self__", None)
    if isinstance(owner, pd.Series) and _kind(owner) == "i":
        function = getattr(owner.astype(float), function.__name__)
    floats = [1.0 * argument if _kind(argument) == "i" else argument for argument in arguments]
    with contextlib.suppress(TypeError, ValueError, IndexError):  # some need whole numbers
        wide = function(*floats, **options)
        if _kind(wide) == "f" and np.max(np.abs(wide)) > _LARGEST_EXACT:
            return wide
    return result
