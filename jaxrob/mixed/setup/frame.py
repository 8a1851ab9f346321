"""A formula and a table, as checked matrices in the user's own rows, units and names."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from jaxrob.formulas.matrices import INTERCEPT, ModelMatrix
from jaxrob.formulas.terms import Pattern, RandomTerm, parse_formula
from jaxrob.formulas.times import level_times
from jaxrob.linear.design import Design, read_design
from jaxrob.tables.columns import ColumnLike, Table, TableLike
from jaxrob.tables.groups import Grouping

# A covariance of m effects has up to m²/2 unknowns, and each sweep takes the cube of m a level.
_MOST_EFFECTS = 200


@dataclass(frozen=True)
class FrameTerm:
    """One covariance block: some columns of a model matrix, for each level of a grouping."""

    grouping: Grouping
    matrix: ModelMatrix
    span: slice
    pattern: Pattern | None

    @property
    def names(self) -> list[str]:
        """The names of its effects."""
        return self.matrix.names[self.span]

    @property
    def shares_variance(self) -> bool:
        """Whether its effects all have one variance."""
        return self.pattern is not None and self.pattern.equal

    @property
    def values(self) -> NDArray:
        """Its columns."""
        return self.matrix.values[:, self.span]


@dataclass(frozen=True)
class Frame(Design):
    """What a formula with random terms makes of a table. Its weights are precisions."""

    formula: str
    offset: NDArray
    terms: list[FrameTerm]

    @property
    def response(self) -> NDArray:
        """The values of the left side."""
        return self.fixed.y

    @property
    def groupings(self) -> dict[str, Grouping]:
        """The grouping factors by name, in the formula's order."""
        return {term.grouping.name: term.grouping for term in self.terms}

    @property
    def outermost(self) -> list[Grouping]:
        """The factors that nest in no other, from most levels to fewest. Several are crossed."""
        found: list[Grouping] = []
        for grouping in sorted(self.groupings.values(), key=lambda g: (g.count, g.name)):
            if all(grouping.parents_in(outer) is None for outer in found):
                found.append(grouping)
        return found[::-1]

    def columns(self, group: str) -> NDArray:
        """The columns of a grouping factor's effects."""
        return np.hstack([term.values for term in self.terms if term.grouping.name == group])

    def effects(self, group: str) -> list[str]:
        """The names of a grouping factor's effects."""
        return [name for term in self.terms if term.grouping.name == group for name in term.names]


def read_frame(formula: str, data: TableLike, weights: ColumnLike) -> Frame:
    """Evaluate ``formula`` on ``data``."""
    parts = parse_formula(formula)
    if not parts.random:
        raise ValueError(
            f"The formula {formula!r} has no random term. Add one, like + (1 | group)."
        )
    design = read_design(parts, data, weights, None, reserved={"sigma": "the residual scale"})
    table = design.table
    fixed = design.fixed
    if not design.weights.all():
        raise ValueError(
            f"The weight of row {table.index[np.argmin(design.weights)]} is zero. Weights are "
            "precisions here, so drop such rows from the data."
        )

    groupings: dict[frozenset[str], Grouping] = {}
    terms = []
    for term in parts.random:
        key = frozenset(term.groups)
        if key not in groupings:
            groupings[key] = Grouping.of(table, term.groups)
        is_same = term.effects == parts.fixed
        matrix = fixed.matrix if is_same else ModelMatrix.of(term.effects, table)
        terms += _frame_terms(term, groupings[key], matrix, table)

    frame = Frame(**vars(design), formula=formula, offset=fixed.offset(), terms=terms)
    _check_response(frame)
    _check_groupings(frame)
    return frame


def _frame_terms(
    term: RandomTerm, grouping: Grouping, matrix: ModelMatrix, table: Table
) -> list[FrameTerm]:
    size = len(matrix.names)
    pattern = term.pattern
    if not size:
        raise ValueError(f"({term.text}) has no effect. Write (1 | {term.name}).")
    if size > _MOST_EFFECTS:
        raise ValueError(
            f"({term.text}) has {size:,} effects for each level, and the limit is {_MOST_EFFECTS}. "
            f"For a factor f with many levels, write (1 | {term.name}:f)."
        )
    if pattern and pattern.name == "ar1" and INTERCEPT in matrix.names:
        raise ValueError(
            f"ar1({term.text}) has an intercept among its effects, which are a series. Write it "
            f"like ar1(0 + C(time) | {term.name})."
        )
    if pattern and pattern.name != "diag" and size == 1:
        raise ValueError(
            f"{pattern.name}({term.text}) has one effect, so nothing to correlate. If that column "
            "is a factor, write it inside C()."
        )
    if pattern and pattern.name == "ar1":
        matrix, times = _in_time_order(term, matrix, table)
        pattern = pattern._replace(times=tuple(times.tolist()))
    spans = [slice(0, size)] if term.correlated else [slice(j, j + 1) for j in range(size)]
    return [FrameTerm(grouping, matrix, span, pattern if size > 1 else None) for span in spans]


def _in_time_order(
    term: RandomTerm, matrix: ModelMatrix, table: Table
) -> tuple[ModelMatrix, NDArray]:
    """The effects of a series, and their times. Numeric columns are one step apart, as written."""
    if not matrix.factors:
        return matrix, np.arange(len(matrix.names), dtype=float)
    factor, *others = matrix.factors
    if others or len(matrix.names) != len(factor.levels):
        raise ValueError(
            f"ar1({term.text}) has effects that are not one series. Give it one factor of times, "
            f"like ar1(0 + C(time) | {term.name})."
        )
    times = level_times(factor, table)
    variables = matrix.variables | {factor.node: factor.reordered(np.argsort(times))}
    return ModelMatrix.from_variables(term.effects, variables, table), np.sort(times)


def _check_response(frame: Frame) -> None:
    name = frame.parts.response.label
    y = frame.response
    if np.ptp(y - frame.offset) == 0:
        raise ValueError(f"The response {name!r} is constant, so it has no variance to split.")
    if ((y == y.min()) | (y == y.max())).all() and len(y) > 2 and not frame.offset.any():
        raise ValueError(
            f"The response {name!r} takes only two values, and a linear mixed model does not suit "
            "it. Fit a model for binary data with models.pairwise_probit, or with "
            "models.regression(family='logistic', cluster=)."
        )


def _check_groupings(frame: Frame) -> None:
    rows = len(frame.table)
    for name, grouping in frame.groupings.items():
        effects = frame.effects(name)
        if grouping.count < 2:
            raise ValueError(
                f"{name!r} has one level, so its variance cannot be estimated. Drop its term."
            )
        if grouping.count == rows:
            raise ValueError(
                f"{name!r} has one row for each level, so its variance cannot be told from the "
                "residual's. Drop its term, or group by a coarser column."
            )
        if len(set(effects)) < len(effects):
            twice = max(effects, key=effects.count)
            raise ValueError(
                f"The effect {twice!r} is in two terms for {name!r}. Keep it in one; (0 + x | "
                f"{name}) leaves out the intercept."
            )
