"""The ingredients of terms: numbers, or a factor with its coding."""

import inspect
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
lazy from formulaic.transforms.contrasts import Contrasts, CustomContrasts

from jaxrob.formulas.expressions import Expression
from jaxrob.formulas.functions import level_codes
from jaxrob.formulas.syntax import Call, Name, Node
from jaxrob.formulas.terms import FACTOR_FUNCTIONS, MOST_COLUMNS
from jaxrob.tables.columns import Table, require_finite


@dataclass(frozen=True, eq=False)
class Variable(ABC):
    """A column or a calculation, as it was in the fitted rows."""

    node: Node
    expression: Expression | None  # None for a bare column
    values: NDArray  # for the fitted rows, as `read` gives them

    @property
    def label(self) -> str:
        """Its name in results."""
        return self.node.label

    @property
    def columns(self) -> list[str]:
        """The table's columns that it reads."""
        return [self.label] if self.expression is None else self.expression.columns

    @abstractmethod
    def read(self, table: Table) -> NDArray:
        """Its values in another table."""

    @abstractmethod
    def names(self, reduced: bool) -> list[str]:
        """The names of its columns in a model matrix. A ``reduced`` factor has its contrasts."""

    @abstractmethod
    def encode(self, values: NDArray, reduced: bool) -> NDArray:
        """Those columns, each as a row of the result."""

    def _numbers(self, table: Table) -> NDArray:
        if self.expression is None:
            return table.numbers(self.label)
        return _as_numbers(self.expression(table), self.label, table)


@dataclass(frozen=True, eq=False)
class Numeric(Variable):
    """One column of numbers, or several as from ``poly``."""

    suffixes: list[str]

    def read(self, table: Table) -> NDArray:
        return self._numbers(table).reshape(len(table), -1)

    def names(self, reduced: bool) -> list[str]:
        return [self.label + suffix for suffix in self.suffixes]

    def encode(self, values: NDArray, reduced: bool) -> NDArray:
        return values.T


@dataclass(frozen=True, eq=False)
class Factor(Variable):
    """Its values are positions among its levels."""

    levels: pd.Index
    contrasts: NDArray  # (levels, contrasts)
    contrast_names: list[str]
    is_ordered: bool = False  # whether the user chose the order of the levels

    def read(self, table: Table) -> NDArray:
        return self.codes_of(
            self.expression(table) if self.expression else table.columns[self.label]
        )

    def codes_of(self, values: Any) -> NDArray:
        """The positions of some labels."""
        return level_codes(values, self.levels, f"The factor {self.label!r}")

    def names(self, reduced: bool) -> list[str]:
        return self.contrast_names if reduced else [f"{self.label}[{v}]" for v in self.levels]

    def encode(self, values: NDArray, reduced: bool) -> NDArray:
        if reduced:
            return self.contrasts.T[:, values]
        return 1.0 * (np.arange(len(self.levels))[:, None] == values)

    def reordered(self, order: NDArray) -> Factor:
        """With its levels in another order."""
        codes = np.argsort(order)[self.values]
        return replace(
            self, values=codes, levels=self.levels[order], contrasts=self.contrasts[order]
        )


@dataclass(frozen=True, eq=False)
class Logical(Factor):
    """A factor, as in R, whose contrast has the variable's own name. New rows may hold shares."""

    def read(self, table: Table) -> NDArray:
        return self._numbers(table)

    def encode(self, values: NDArray, reduced: bool) -> NDArray:
        shares = np.stack([1.0 - values, values])
        return self.contrasts.T @ shares if reduced else shares


def fit_variable(node: Node, table: Table) -> Variable:
    """Evaluate one ingredient of the right side."""
    values: Any
    if isinstance(node, Name):
        table.check_covariate(node.name)
        expression = None
        values = table.columns[node.name]
        is_logical = node.name in table.logical
    else:
        expression, values = Expression.fit(node, table)
        is_logical = values.ndim == 1 and values.dtype.kind == "b"
    if is_logical:
        levels = pd.Index([False, True])
        codes = np.asarray(values, int)
        _require_usable_levels(node.label, levels[np.unique(codes)], len(table))
        return Logical(node, expression, codes, levels, np.array([[0.0], [1.0]]), [node.label])
    if values.ndim == 1 and values.dtype.kind in "OUST":
        return _fit_factor(node, expression, values, table)

    numbers = table.numbers(node.label) if expression is None else values
    numbers = _as_numbers(numbers, node.label, table).reshape(len(table), -1)
    parts = getattr(values, "columns", range(numbers.shape[1]))
    is_single = values.ndim == 1
    return Numeric(node, expression, numbers, [""] if is_single else [f"[{p}]" for p in parts])


def fit_vector(node: Node, table: Table) -> Numeric:
    """Evaluate a response or an offset, which is one number for each row."""
    if isinstance(node, Name):
        expression = None
        numbers = table.numbers(node.name)
    else:
        expression, values = Expression.fit(node, table)
        if values.ndim == 1 and values.dtype.kind in "OUST":
            for name in expression.columns:
                table.numbers(name)
        numbers = _as_numbers(values, node.label, table)
    if numbers.size != len(table):
        raise ValueError(f"{node.label!r} gives several columns, where one is needed.")
    return Numeric(node, expression, numbers.reshape(-1, 1), [""])


def _fit_factor(node: Node, expression: Expression | None, values: Any, table: Table) -> Factor:
    label = node.label
    try:
        given = pd.Categorical(values).remove_unused_categories()
    except TypeError:
        raise ValueError(f"The formula's {label!r} gives neither numbers nor labels.") from None
    if (given.codes < 0).any():
        row = table.index[given.codes.argmin()]
        raise ValueError(f"The formula's {label!r} has no value in row {row}. Give it one.")
    levels = given.categories
    # What is wrong with the levels of C(f) is wrong with f.
    is_wrapped = isinstance(node, Call) and node.calls(*FACTOR_FUNCTIONS) and node.arguments
    source = node.arguments[0].label if isinstance(node, Call) and is_wrapped else label
    _require_usable_levels(source, levels, len(table))
    if expression is None:
        table.check_values(label)
    choice = getattr(values, "attrs", {}).get("contrasts")
    if choice is None:
        contrasts = np.eye(len(levels))[:, 1:]
        names = [f"{label}[T.{v}]" for v in levels[1:]]
    else:
        contrasts, names = _chosen_contrasts(choice, label, levels.tolist())
    return Factor(node, expression, given.codes, levels, contrasts, names, bool(given.ordered))


def _require_usable_levels(label: str, levels: pd.Index, rows: int) -> None:
    if len(levels) == 1:
        raise ValueError(
            f"The factor {label!r} has one level, {levels.tolist()[0]!r}. Drop it from the formula."
        )
    if len(levels) == rows > 2:
        raise ValueError(
            f"The factor {label!r} has one row for each level, so it fits any response exactly. "
            "Drop it from the formula."
        )
    if len(levels) > MOST_COLUMNS:
        raise ValueError(
            f"The factor {label!r} has {len(levels):,} levels, and the limit is {MOST_COLUMNS:,}. "
            f"Merge rare levels, or make it a random term of a mixed model, like (1 | {label})."
        )


def _chosen_contrasts(choice: Any, label: str, levels: list[Any]) -> tuple[NDArray, list[str]]:
    try:
        coding = choice() if inspect.isclass(choice) else choice
        coding = coding if isinstance(coding, Contrasts) else CustomContrasts(coding)
        matrix = coding.get_coding_matrix(levels)
    except (TypeError, ValueError, IndexError) as error:
        raise ValueError(
            f"The contrasts of {label!r} do not suit its levels: {error}. Write them like "
            "C(f, contr.sum) or C(f, contr.treatment('b'))."
        ) from None
    shape = coding.get_factor_format(levels)
    names = [shape.format(name=label, field=column) for column in matrix.columns]
    return require_finite(matrix, f"A contrast of {label!r}"), names


def _as_numbers(values: Any, label: str, table: Table) -> NDArray:
    values = np.asarray(values)
    if values.dtype.kind not in "biuf":
        raise ValueError(
            f"The formula's {label!r} gives text, dates or a factor, where numbers are needed. "
            "Convert it with as.numeric()."
        )
    return require_finite(values, f"The formula's {label!r}", table.index)
