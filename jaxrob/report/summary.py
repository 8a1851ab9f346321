"""Summaries that print as text, and show as HTML in a notebook."""

import html
import textwrap
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

SMALLEST_P = 1e-4  # that is printed as a number
_WIDTH = 88  # of a note
_MOST_ROWS = 1000  # of a table that is printed whole


@dataclass(frozen=True, repr=False)
class Summary:
    """A title, a few facts, some tables and notes."""

    title: str
    facts: dict[str, str]
    tables: dict[str, pd.DataFrame]
    notes: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        width = max(map(len, self.facts), default=0) + 1
        facts = [f"{name + ':':<{width}} {value}" for name, value in self.facts.items()]
        parts = ["\n".join([self.title, "=" * len(self.title), *facts])]
        for name, table in self._shown_tables().items():
            lines = table.to_string(index_names=False, max_rows=_MOST_ROWS).splitlines()
            body = "\n".join(f"  {line}".rstrip() for line in lines)
            parts.append(f"{name}\n{body}" if name else body)
        return "\n\n".join(parts + [textwrap.fill(note, _WIDTH) for note in self.notes])

    def _repr_html_(self) -> str:
        facts = pd.Series(self.facts).to_frame()
        with pd.option_context("display.max_colwidth", None):
            parts = [f"<h3>{html.escape(self.title)}</h3>", facts.to_html(header=False)]
            for name, table in self._shown_tables().items():
                parts += [f"<h4>{html.escape(name)}</h4>"] if name else []
                parts += [table.to_html(index_names=False, max_rows=_MOST_ROWS)]
        return "\n".join(parts + [f"<p>{html.escape(note)}</p>" for note in self.notes])

    def _shown_tables(self) -> dict[str, pd.DataFrame]:
        return {name: _formatted(table) for name, table in self.tables.items() if len(table)}


class Summarised(ABC):
    """A result that shows itself as its summary."""

    @abstractmethod
    def summary(self) -> Summary:
        """The result, for reading."""

    def __repr__(self) -> str:
        return repr(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()


class ResultTable(pd.DataFrame):
    """A DataFrame that prints as a summary. Whatever is made from it is a plain one."""

    _metadata: ClassVar[list[str]] = ["_heading"]  # which pandas pickles with it
    _heading = Summary("", {}, {})

    @classmethod
    def of(cls, table: pd.DataFrame, title: str, facts: dict[str, str], notes: list[str]) -> Self:
        """The table, under a title and facts and above some notes."""
        result = cls(table)
        result._heading = Summary(title, facts, {}, notes)
        return result

    def summary(self) -> Summary:
        """What it prints as."""
        return replace(self._heading, tables={"": pd.DataFrame(self)})

    def __repr__(self) -> str:
        return repr(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()


def interval_table(lower: Any, upper: Any, index: pd.Index) -> pd.DataFrame:
    """Intervals with statsmodels' column labels, 0 and 1."""
    return pd.DataFrame({0: lower, 1: upper}, index=index)


def interval_columns(intervals: pd.DataFrame, alpha: float) -> dict[str, pd.Series]:
    """The ends of intervals under the headings that a summary gives them."""
    return {f"{50 * alpha:g}%": intervals[0], f"{100 - 50 * alpha:g}%": intervals[1]}


def _formatted(table: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame(
        {name: [_cell(name, value) for value in column] for name, column in table.items()},
        index=table.index,
    )


def _cell(column: object, value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    if np.isnan(value):
        return ""
    if column == "p":
        return f"<{SMALLEST_P:.4f}" if value < SMALLEST_P else f"{value:.4f}"
    if str(column).endswith("df"):
        return f"{value:.1f}"
    if column in ("t", "F") and abs(value) < 1e6:
        return f"{value:.2f}"
    if column == "weight":
        return f"{value:.3f}"
    if value == 0:
        return "0"
    return f"{value:.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:#.5g}"
