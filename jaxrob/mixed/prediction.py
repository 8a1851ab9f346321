"""A fitted model's design, for new rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxrob.formulas.fixed import predictors, read_new_rows
from jaxrob.inference.checks import require_probability
from jaxrob.mixed.contrasts import Coefficients
from jaxrob.mixed.frame import Frame
from jaxrob.tables.columns import require_finite, row_labels, spread_over


@dataclass(frozen=True)
class Rows:
    """The model matrices of the rows that miss no value."""

    index: pd.Index  # of all the rows
    kept: NDArray
    offset: NDArray
    fixed: NDArray
    random: list[
        tuple[NDArray, NDArray]
    ]  # each term's columns, and its levels with −1 for a new one

    def mean(self, beta: NDArray, effects: list[NDArray]) -> NDArray:
        """Offset + Xβ + Zb."""
        total = self.offset + self.fixed @ beta
        for (columns, levels), effect in zip(self.random, effects, strict=False):
            total += (levels >= 0) * np.einsum("ij,ij->i", columns, effect[levels])
        return total

    def labelled(self, values: NDArray) -> pd.Series:
        """A value for every row."""
        return spread_over(values, self.kept, self.index)

    def precisions(self, weights: Any) -> NDArray:
        """One weight for all the rows, or one for each."""
        values = require_finite(weights, "weights")
        if values.shape not in ((), self.kept.shape) or (values <= 0).any():
            raise ValueError("weights must be one positive number, or one for each row.")
        return np.broadcast_to(values, self.kept.shape)[self.kept]

    def intervals(
        self, mean: NDArray, variances: NDArray, coefficients: Coefficients, alpha: float
    ) -> pd.DataFrame:
        """t intervals, on the degrees of freedom of each row's population mean."""
        from scipy.special import stdtrit

        # A row whose fixed part is zero borrows the degrees of freedom of the coefficients' sum.
        df = coefficients.df(self.fixed + ~self.fixed.any(axis=1, keepdims=True))
        margin = np.sqrt(variances) * stdtrit(df, 1 - require_probability("alpha", alpha) / 2)
        columns = {
            "estimate": mean,
            "se": np.sqrt(variances),
            "lower": mean - margin,
            "upper": mean + margin,
        }
        return pd.DataFrame(
            {name: self.labelled(values).to_numpy() for name, values in columns.items()}, self.index
        )


def read_rows(
    frame: Frame, data: Any, *, random: bool, new_levels: bool, slopes: bool = False
) -> Rows:
    """The design of ``data``, or of the fitted rows.

    Without ``random``, the random terms are left out, or with ``slopes`` are kept for new levels.
    """
    terms = frame.terms if random or slopes else []
    if data is None:
        own = [(term.values, np.where(random, term.grouping.codes, -1)) for term in terms]
        return Rows(
            frame.table.index,
            np.ones(len(frame.table), bool),
            frame.offset,
            frame.fixed.values,
            own,
        )

    names = predictors(frame.parts, frame.table.columns, effects=bool(terms), groups=random)
    table = read_new_rows(data, names)
    levels = {name: g.locate(table) for name, g in frame.groupings.items() if random}
    for name, codes in levels.items():
        if (codes < 0).any() and not new_levels:
            label = ":".join(
                str(table.columns[c][codes.argmin()]) for c in frame.groupings[name].columns
            )
            raise ValueError(
                f"{name!r} has the level {label!r}, which the fit never saw. Pass new_levels=True "
                "to give it the population value."
            )
    return Rows(
        row_labels(data, len(table.kept)),
        table.kept,
        frame.fixed.offset(table),
        frame.fixed.rebuild(table),
        [
            (
                term.matrix.rebuild(table)[:, term.span],
                levels.get(term.grouping.name, np.full(len(table), -1)),
            )
            for term in terms
        ],
    )
