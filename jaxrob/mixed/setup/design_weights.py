"""How outlying each row's covariates are."""

from itertools import compress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy from scipy.special import chdtrc, chdtri

from jaxrob.formulas.variables import Numeric
from jaxrob.mixed.setup.frame import Frame
from jaxrob.numerics.distances import OUTLYING, robust_squared_distances

_SAMPLED_ROWS = 1024  # enough to place the bulk of the covariates
_REMOTE = 0.01  # the tail of χ² from which a row counts for nothing in the pilot
# A row that is further out counts as less precise, since rounding would hide the others beside it.
_FARTHEST = 1000.0
# Covariates are unusual if a tail holds more rows than this many times its normal share would give
# once in so many samples.
_EXCESS = 2
_CHANCE = 1e-3
_HARMLESS = 0.25  # standard errors; rows that could move a coefficient no more are left alone
_SMALL_SAMPLE = 10  # robust distances are too large by about so many parts in n, for each column


def leverage_weights(frame: Frame) -> NDArray:
    """min(1, c/d²), for a row's robust distance d and the 97.5% point c of χ².

    Factors do not count, nor do covariates with two values or one value in most rows.
    """
    numeric = (column for variable in _numeric_variables(frame) for column in variable.values.T)
    columns = [column for column in numeric if _has_three_values(column) and _spread(column) > 0]
    if not columns:
        return np.ones(len(frame.table))
    limit = chdtri(len(columns), OUTLYING)
    return limit / np.maximum(robust_squared_distances(np.column_stack(columns)), limit)


class Remote(NamedTuple):
    """For each row of a design in which some lie further out than a normal sample's would."""

    pilot_weights: NDArray  # from 1 for a usual row to 0
    precisions: NDArray  # a factor on its own, which is 1 unless it is extremely far out


def find_remote(frame: Frame, order: NDArray) -> Remote | None:
    """None if the covariates are as a normal sample's. ``order`` sorts the rows by their design."""
    columns = list(filter(_has_three_values, _one_column_for_each_covariate(frame)))
    if not columns:
        return None
    sampled = order[:: len(order) // _SAMPLED_ROWS | 1]
    # Where most rows of a column tie, the others set its scale.
    is_tied = [not _spread(column[sampled]) for column in columns]
    spread_out = [column for column, ties in zip(columns, is_tied, strict=True) if not ties]
    size = max(len(spread_out), 1)
    squared = np.zeros(len(order))
    if spread_out:
        squared = robust_squared_distances(np.column_stack(spread_out), sampled)
    for column in compress(columns, is_tied):
        gaps = np.abs(column - np.median(column[sampled]))
        squared = np.maximum(squared, (gaps / np.median(gaps[gaps > 0])) ** 2)

    limits = chdtri(size, [OUTLYING, _REMOTE])
    outlying = np.sort(squared[squared > limits[0]])[::-1]
    inflation = 1 + _SMALL_SAMPLE * (size + 1) / len(sampled)
    expected = _EXCESS * len(order) * chdtrc(size, outlying / inflation)
    # The chance of a Poisson count as large as each one's rank is a χ² probability.
    chances = 1 - chdtrc(2 * np.arange(1, len(outlying) + 1), 2 * expected)
    # A bounded residual at the distance d moves a coefficient by about d/√n standard errors.
    could_matter = np.cumsum(np.sqrt(outlying)) > _HARMLESS * np.sqrt(len(order))
    if not (could_matter & (chances < _CHANCE)).any():
        return None
    precisions = _FARTHEST**2 / np.maximum(squared, _FARTHEST**2)
    return Remote(np.interp(squared, limits, [1.0, 0.0]), precisions)


def _numeric_variables(frame: Frame) -> list[Numeric]:
    matrices = [frame.fixed.matrix, *(term.matrix for term in frame.terms)]
    variables = {v.label: v for matrix in matrices for v in matrix.variables.values()}
    return [v for _, v in sorted(variables.items()) if isinstance(v, Numeric)]


def _one_column_for_each_covariate(frame: Frame) -> list[NDArray]:
    """x stands for its powers and splines too, whose own tails are long even in a normal sample."""
    found: dict[tuple[str, ...], list[NDArray]] = {}
    for variable in sorted(_numeric_variables(frame), key=lambda variable: len(variable.label)):
        columns = list(variable.values.T)
        if len(columns) > 1 and variable.expression is not None:
            read = (frame.table.columns[name] for name in variable.columns)
            columns = [np.asarray(c, float) for c in read if c.ndim == 1 and c.dtype.kind in "iuf"]
        found.setdefault(tuple(sorted(variable.columns)), columns)
    return [column for columns in found.values() for column in columns]


def _spread(column: NDArray) -> float:
    return float(np.median(np.abs(column - np.median(column))))


def _has_three_values(column: NDArray) -> bool:
    return bool(((column > column.min()) & (column < column.max())).any())
