"""Grouping factors: a level for each row, and the labels of the levels."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxrob.tables.columns import Column, Table


@dataclass(frozen=True)
class Grouping:
    """The combinations of some columns that occur, in the sorted order of their labels."""

    columns: tuple[str, ...]
    codes: NDArray
    parts: list[pd.Index]  # each level's value in each column

    @classmethod
    def of(cls, table: Table, columns: tuple[str, ...]) -> Grouping:
        """Group the rows of ``table``."""
        codes, labels = _factorise(table.columns[columns[0]])
        parts = [labels]
        for name in columns[1:]:
            inner, labels = _factorise(table.columns[name])
            codes, cells = pd.factorize(codes * len(labels) + inner, sort=True)
            parts = [*(part[cells // len(labels)] for part in parts), labels[cells % len(labels)]]
        for name in columns:
            table.check_values(name)
        return cls(columns, codes, parts)

    @property
    def name(self) -> str:
        """The factor's name in a formula."""
        return ":".join(self.columns)

    @property
    def count(self) -> int:
        """The number of levels."""
        return len(self.parts[0])

    @property
    def labels(self) -> pd.Index:
        """The user's own labels, joined by colons for a combination of columns."""
        if len(self.parts) == 1:
            return self.parts[0].rename(self.name)
        joined = [":".join(map(str, level)) for level in zip(*self.parts, strict=True)]
        return pd.Index(joined, name=self.name)

    def locate(self, table: Table) -> NDArray:
        """The level of each row of another table, or −1 for a new one."""
        wanted = pd.MultiIndex.from_arrays([np.asarray(table.columns[c]) for c in self.columns])
        return pd.MultiIndex.from_arrays(self.parts).get_indexer(wanted)

    def parents_in(self, other: Grouping) -> NDArray | None:
        """The level of ``other`` that holds each level, or None if these do not nest in it."""
        return parents_of(self.codes, other.codes)


def parents_of(inner: NDArray, outer: NDArray) -> NDArray | None:
    """The outer code of each inner code, or None if one has several."""
    parents = np.zeros(inner.max() + 1, dtype=np.int32)
    parents[inner] = outer
    return parents if np.array_equal(parents[inner], outer) else None


def _factorise(column: Column) -> tuple[NDArray, pd.Index]:
    if isinstance(column, pd.Categorical):
        return column.codes.astype(np.int64), column.categories
    codes, labels = pd.factorize(column, sort=True)
    return codes, pd.Index(labels)
