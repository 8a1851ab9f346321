"""Marginal means and slopes, and their differences."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from jaxrob.formulas.aliasing import Aliasing
from jaxrob.formulas.grid import Averages
from jaxrob.inference.checks import require_choice
from jaxrob.mixed.contrasts import Coefficients
from jaxrob.report.summary import Summarised, Summary

_ROUNDING = 1e-8  # of an average or a numerical slope, as a share of the largest


@dataclass(frozen=True, repr=False)
class MarginalMeans(Summarised):
    """Population means or slopes, averaged with equal weights over the other factors."""

    title: str
    held: str
    coefficients: Coefficients
    aliasing: Aliasing
    averages: Averages
    alpha: float

    @property
    def table(self) -> pd.DataFrame:
        """A row for each level, with its interval. One that is not estimable is NaN."""
        levels, rows, offsets = self.averages
        return self.coefficients.t_tests(self.aliasing.reduce(rows), levels, self.alpha, offsets)

    def pairwise(self, adjust: str = "tukey") -> pd.DataFrame:
        """Every difference of two rows, with "tukey" p-values and intervals, or with "none"."""
        require_choice("adjust", adjust, ("tukey", "none"))
        levels, rows, offsets = self.averages
        first, second = np.triu_indices(len(levels), 1)
        differences, shifts = rows[first] - rows[second], offsets[first] - offsets[second]
        differences[np.abs(differences) <= _ROUNDING * np.abs(rows).max(axis=0)] = 0.0
        is_shifted = np.abs(shifts) > _ROUNDING * np.abs(offsets).max()
        if not len(differences) or not (differences.any(axis=1) | is_shifted).all():
            raise ValueError(
                "The model gives some of these rows the same value. Add their interaction."
            )
        names = [" ".join(map(str, level)) for level in levels.to_frame().itertuples(index=False)]
        labels = [f"{names[i]} - {names[j]}" for i, j in zip(first, second, strict=True)]
        contrasts = self.aliasing.reduce(differences)
        table = self.coefficients.t_tests(contrasts, labels, self.alpha, shifts)
        if adjust == "none" or len(names) == 2:
            return table
        return _with_tukey(table, len(names), self.alpha)

    def summary(self) -> Summary:
        """The table, and where the other covariates are held."""
        facts = {
            "Other covariates": self.held or "none",
            "Intervals": f"{100 * (1 - self.alpha):g}%",
        }
        table, notes = self.table, []
        if table["estimate"].isna().any():
            notes.append("A blank row is not estimable, as it averages over a cell with no data.")
        return Summary(self.title, facts, {"Estimates": table}, notes)


def _with_tukey(table: pd.DataFrame, count: int, alpha: float) -> pd.DataFrame:
    from scipy.stats import studentized_range

    tested = table["df"].notna().to_numpy()
    estimate, error, df, t = table.loc[tested, ["estimate", "se", "df", "t"]].to_numpy().T
    dfs, which = np.unique(df.round(6), return_inverse=True)
    margin = error * studentized_range.isf(alpha, count, dfs)[which] / 2**0.5
    pvalues = studentized_range.sf(np.abs(t) * 2**0.5, count, df)
    adjusted = table.copy()
    adjusted.loc[tested, ["p", "lower", "upper"]] = np.column_stack(
        [pvalues, estimate - margin, estimate + margin]
    )
    return adjusted
