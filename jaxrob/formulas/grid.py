"""The reference grid that marginal means average over."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxrob.formulas.fixed import FixedPart
from jaxrob.formulas.nesting import nestings
from jaxrob.formulas.syntax import Node
from jaxrob.formulas.variables import Factor, Numeric
from jaxrob.tables.columns import Table, read_table

_LARGEST_GRID = 200_000
_SLOPE_STEP = 1e-4  # in standard deviations; it balances rounding against curvature


class Averages(NamedTuple):
    """For each level, a row of the model matrix with all its columns, and the offset."""

    levels: pd.Index
    rows: NDArray
    offsets: NDArray


@dataclass(frozen=True)
class Grid:
    """Every combination of the values on its axes.

    An axis is a column, or a factor that the formula makes, like ``factor(days > 5)``. Such a
    factor counts as if it were a column, unless the grid sets the columns that it is made from.
    """

    fixed: FixedPart
    table: Table
    by: list[str]
    axes: dict[str, list[Any]]
    made: dict[str, Factor]  # the factors that are axes

    @classmethod
    def of(cls, fixed: FixedPart, table: Table, by: Sequence[str], at: Mapping[str, Any]) -> Grid:
        """The axes ``by`` come first, and ``at`` gives the values of some."""
        variables = [*fixed.matrix.variables.values(), *fixed.offsets]
        factors = fixed.matrix.factors
        known = [name for v in variables for name in v.columns] + [f.label for f in factors]
        named = [*by, *at]
        for name in named:
            if name not in known:
                raise ValueError(
                    f"{name!r} is not in the fixed part. Average by or at one of "
                    f"{', '.join(map(repr, dict.fromkeys(known)))}."
                )
        if not by or len(set(by)) < len(by):
            raise ValueError(f"by is {list(by)}. Name columns of the fixed part, each once.")

        plain = {f.columns[0]: f for f in factors if _only_relabels(f, table)}
        made = {
            factor.label: factor
            for factor in factors
            if not set(factor.columns) <= plain.keys() and not set(factor.columns) & set(named)
        }
        by_label = {f.label: f for f in factors if f.expression and f.label in named}
        made |= by_label
        read = [name for v in variables if v.label not in made for name in v.columns]
        coded = {name for f in factors if f.label not in made for name in f.columns}

        axes = {}
        for name in dict.fromkeys([*named, *read, *made]):
            if name in at:
                axes[name] = list(dict.fromkeys(np.atleast_1d(at[name]).tolist()))
            elif name in made:
                axes[name] = made[name].levels.tolist()
            elif name in plain:  # in the factor's own order
                first_rows = np.unique(plain[name].values, return_index=True)[1]
                axes[name] = table.series(name).iloc[first_rows].tolist()
            else:
                axes[name] = _usual_values(table, name, in_full=name in by and name in coded)
        if not 0 < math.prod(map(len, axes.values())) <= _LARGEST_GRID:
            raise ValueError(
                f"The grid needs from 1 to {_LARGEST_GRID:,} combinations. Set factors with at=."
            )
        return cls(fixed, table, list(by), axes, made)

    @property
    def held(self) -> str:
        """What was done with the other axes, in words."""

        def describe(name: str, values: list[Any]) -> str:
            if len(values) > 1:
                return f"{name} averaged"
            return (
                f"{name} = {values[0]:.5g}"
                if isinstance(values[0], float)
                else f"{name} = {values[0]}"
            )

        return ", ".join(describe(n, values) for n, values in self.axes.items() if n not in self.by)

    def means(self) -> Averages:
        """The mean design at each level of ``by``."""
        points = self._points()
        codes = self._factor_values(points)
        return self._averaged(codes, *self._design(points, codes))

    def slopes(self, name: str) -> Averages:
        """Its derivative in a numeric column, while the factors keep their levels."""
        variables = [*self.fixed.matrix.variables.values(), *self.fixed.offsets]
        numeric = [n for v in variables if isinstance(v, Numeric) for n in v.columns]
        # A logical column's slope is the difference of its two levels.
        numeric += [f.label for f in self.fixed.matrix.factors if f.label in self.table.logical]
        if name not in numeric or name not in self.axes:
            choices = ", ".join(map(repr, dict.fromkeys(numeric))) or "none here"
            raise ValueError(f"slope is {name!r}. Use a numeric covariate: {choices}.")
        points = self._points()
        codes = self._factor_values(points)
        held = {node: values for node, values in codes.items() if node.label != name}
        step = _SLOPE_STEP * self.table.numbers(name).std()
        ends = [points[name].to_numpy(float) + sign * step for sign in (1, -1)]
        above, below = (self._design(points.assign(**{name: end}), held) for end in ends)
        width = ends[0] - ends[1]
        rows = (above[0] - below[0]) / width[:, None]
        offsets = (above[1] - below[1]) / width
        return self._averaged(codes, rows, offsets)

    def _points(self) -> pd.DataFrame:
        return pd.MultiIndex.from_product(self.axes.values(), names=self.axes).to_frame(index=False)

    def _read(self, points: pd.DataFrame) -> Table:
        declared = self.table.declared_levels.keys() & set(points)
        types = {name: self.table.series(name).dtype for name in declared}
        # A value that is not a level stays as it is, for the factor to refuse by name.
        types = {name: t for name, t in types.items() if points[name].isin(t.categories).all()}
        table = read_table(points.astype(types), list(points))
        if not table.kept.all():
            raise ValueError("at has a missing value. Give numbers or levels.")
        return table

    def _factor_values(self, points: pd.DataFrame) -> dict[Node, NDArray]:
        table = self._read(points)
        return {
            f.node: f.codes_of(points[f.label]) if f.label in self.made else f.read(table)
            for f in self.fixed.matrix.factors
        }

    def _design(self, points: pd.DataFrame, known: dict[Node, NDArray]) -> tuple[NDArray, NDArray]:
        matrix = self.fixed.matrix
        table = self._read(points)
        values = {n: known[n] if n in known else v.read(table) for n, v in matrix.variables.items()}
        return matrix.assemble(values, len(table)), self.fixed.offset(table)

    def _averaged(self, codes: dict[Node, NDArray], rows: NDArray, offsets: NDArray) -> Averages:
        # A site counts only within its own arm, and arms count equally whatever their sites.
        weights: NDArray = np.ones(len(rows))
        for inner, outer, parents in nestings(self.fixed.matrix):
            family = parents[codes[inner.node].astype(int)]
            weights *= (family == codes[outer.node]) / np.bincount(parents)[family]
        levels = pd.MultiIndex.from_product([self.axes[name] for name in self.by], names=self.by)
        weights = weights.reshape(len(levels), -1)
        exists = weights.any(axis=1)
        if not exists.any():
            raise ValueError("at sets a nested factor to a level outside the factor that holds it.")
        shares = weights[exists] / weights[exists].sum(axis=1, keepdims=True)
        both = np.column_stack([rows, offsets]).reshape(*weights.shape, -1)[exists]
        means = np.einsum("lk,lkj->lj", shares, both)
        index = levels if len(self.by) > 1 else levels.get_level_values(0)
        return Averages(index[exists], means[:, :-1], means[:, -1])


def _only_relabels(factor: Factor, table: Table) -> bool:
    """Whether it has a level for each value of one column."""
    if len(factor.columns) != 1 or table.columns[factor.columns[0]].ndim > 1:
        return False
    return len(factor.levels) == len(pd.unique(table.columns[factor.columns[0]]))


def _usual_values(table: Table, name: str, in_full: bool) -> list[Any]:
    """A covariate's mean. As in emmeans, a column of two values is a factor."""
    column = table.series(name)
    if column.ndim > 1:
        raise ValueError(f"Column {name!r} is a matrix, so it has no grid. Use contrast().")
    distinct = column.drop_duplicates().sort_values().tolist()
    is_covariate = column.dtype.kind in "iufMm" and len(distinct) != 2
    return [column.mean()] if is_covariate and not in_full else distinct
