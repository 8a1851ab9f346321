"""Contrasts that do not depend on how the factors are coded: terms, and marginal means."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxrob.inference.checks import require_choice
from jaxrob.mixed.contrasts import Coefficients
from jaxrob.mixed.frame import Frame
from jaxrob.report.summary import Summarised, Summary
from jaxrob.tables.columns import read_table
from jaxrob.tables.matrices import required_columns

_LARGEST_GRID = 200_000


def term_hypotheses(frame: Frame) -> dict[str, NDArray]:
    """Type III hypotheses: each term's coefficients are zero, when the factors sum to zero."""
    recoded, spans = frame.fixed.with_sum_coding(frame.table)
    units = np.linalg.norm(recoded, axis=0)
    change = np.linalg.lstsq(recoded / units, frame.fixed.values)[0] / units[:, None]
    # The df depend a little on the basis. Take lmerTest's, in the term's own coefficients.
    return {name: np.linalg.solve(change[span, span], change[span]) for name, span in spans.items()}


@dataclass(frozen=True, repr=False)
class MarginalMeans(Summarised):
    """Population means or slopes, averaged with equal weights over the other factors."""

    title: str
    held: str
    coefficients: Coefficients
    contrasts: NDArray
    levels: pd.Index
    offset: float
    alpha: float

    @property
    def table(self) -> pd.DataFrame:
        """A row for each level, with its interval."""
        return self.coefficients.t_tests(self.contrasts, self.levels, self.alpha, self.offset)

    def pairwise(self, adjust: str = "tukey") -> pd.DataFrame:
        """Every difference of two rows, with "tukey" p-values and intervals, or with "none"."""
        require_choice("adjust", adjust, ("tukey", "none"))
        first, second = (
            np.array(list(combinations(range(len(self.levels)), 2)), int).reshape(-1, 2).T
        )
        differences = self.contrasts[first] - self.contrasts[second]
        if (
            not len(differences)
            or (np.abs(differences) <= 1e-8 * np.abs(self.contrasts).max(axis=0)).all(axis=1).any()
        ):
            raise ValueError(
                "The model gives some of these rows the same value. Add their interaction."
            )
        names = [
            " ".join(map(str, level)) for level in self.levels.to_frame().itertuples(index=False)
        ]
        labels = [f"{names[i]} - {names[j]}" for i, j in zip(first, second, strict=True)]
        table = self.coefficients.t_tests(differences, labels, self.alpha)
        if adjust == "none" or len(names) == 2:
            return table
        from scipy.stats import studentized_range

        dfs, which = np.unique(table["df"].round(6), return_inverse=True)
        margin = table["se"] * studentized_range.isf(self.alpha, len(names), dfs)[which] / 2**0.5
        return table.assign(
            p=studentized_range.sf(table["t"].abs() * 2**0.5, len(names), table["df"]),
            lower=table["estimate"] - margin,
            upper=table["estimate"] + margin,
        )

    def summary(self) -> Summary:
        """The table, and where the other covariates are held."""
        facts = {
            "Other covariates": self.held or "none",
            "Intervals": f"{100 * (1 - self.alpha):g}%",
        }
        return Summary(self.title, facts, {"Estimates": self.table})


def marginal_means(
    frame: Frame,
    coefficients: Coefficients,
    by: str | Sequence[str],
    at: Mapping[str, Any],
    slope: str | None,
    alpha: float,
) -> MarginalMeans:
    """Average the fixed part over a grid of every factor's levels and each covariate's mean."""
    by = [by] if isinstance(by, str) else list(by)
    columns, factors = required_columns(frame.parts.fixed, frame.table.columns), frame.fixed.levels
    for name in [*by, *at]:
        require_choice("A column to average by or at", name, columns)
    if not by:
        raise ValueError("by is empty. Name a column of the fixed part.")
    grid: dict[str, Any] = {}
    for name in dict.fromkeys([*by, *columns]):
        if name in at or name in factors:
            grid[name] = (
                list(dict.fromkeys(np.atleast_1d(at[name]).tolist()))
                if name in at
                else factors[name]
            )
        else:
            values = np.unique(frame.table.numbers(name))
            # As in emmeans, a column of two values is a factor.
            grid[name] = values if len(values) == 2 else [frame.table.numbers(name).mean()]
    if np.prod([float(len(values)) for values in grid.values()]) > _LARGEST_GRID:
        raise ValueError(
            f"The factors have over {_LARGEST_GRID:,} combinations. Fix some with at=."
        )
    points = pd.MultiIndex.from_product(grid.values(), names=list(grid)).to_frame(index=False)

    def design(points: pd.DataFrame) -> NDArray:
        return frame.fixed.rebuild(read_table(points, columns))

    if slope is None:
        rows, title, offset = design(points), "Marginal means", frame.offset.mean()
    else:
        require_choice("slope", slope, [name for name in columns if name not in factors])
        step = 1e-5 * frame.table.numbers(slope).std()
        above, below = (points.assign(**{slope: points[slope] + s}) for s in (step, -step))
        rows = (design(above) - design(below)) / (above[slope] - below[slope]).to_numpy()[:, None]
        title, offset = f"Marginal slopes in {slope}", 0.0
    levels = pd.MultiIndex.from_product([grid[name] for name in by], names=by)
    held = ", ".join(
        f"{name} averaged"
        if len(values) > 1
        else f"{name} = {values[0]:{'.5g' * isinstance(values[0], float)}}"
        for name, values in grid.items()
        if name not in by
    )
    contrasts = rows.reshape(len(levels), -1, rows.shape[1]).mean(axis=1)
    index = levels if len(by) > 1 else levels.get_level_values(0)
    return MarginalMeans(title, held, coefficients, contrasts, index, offset, alpha)
