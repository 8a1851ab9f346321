"""Marginal means and slopes, and their differences."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
lazy from matplotlib.axes import Axes

from jaxrob.checks import require_choice, require_probability
from jaxrob.formulas.fixed import listed
from jaxrob.formulas.grid import Averages, Grid
from jaxrob.linear.adjustments import ADJUSTMENTS, Comparisons, adjusted
from jaxrob.linear.coefficients import Coefficients
from jaxrob.linear.contrasts import level_fact, notes_on
from jaxrob.linear.scales import IDENTITY, Scale, Scales
from jaxrob.report import plots
from jaxrob.report.summary import ResultTable, Summarised, Summary

_ROUNDING = 1e-8  # of an average or a numerical slope, as a share of the largest


@dataclass(frozen=True, repr=False)
class MarginalMeans(Summarised):
    """Population means or slopes, averaged with equal weights over the other factors.

    Averages, tests and intervals are all found on the link scale, and then put on another.
    """

    _averages: Averages
    _held: str
    _slope: str | None
    _coefficients: Coefficients
    _scales: Scales
    _scale: Scale
    alpha: float

    @classmethod
    def of(
        cls,
        coefficients: Coefficients,
        scales: Scales,
        by: str | Sequence[str],
        at: Mapping[str, Any] | None,
        slope: str | None,
        scale: str,
        alpha: float,
    ) -> MarginalMeans:
        """With the arguments of `FormulaFit.marginal_means`."""
        require_probability("alpha", alpha)
        shown = scales.named(require_choice("scale", scale, ("link", "response")))
        if slope is not None and shown.steps:
            raise ValueError(
                f"Slopes are on the link scale ({scales.linear.name}), and have no response scale. "
                f"Leave out scale=, or compare the means at two values of {slope!r} with at=."
            )
        grid = Grid.of(scales.design.fixed, scales.design.table, _names(by), at or {})
        averages = grid.means() if slope is None else grid.slopes(slope)
        return cls(averages, grid.held, slope, coefficients, scales, shown, alpha)

    @property
    def table(self) -> ResultTable:
        """A row for each level, with its interval. One that is not estimable is NaN."""
        levels, rows, offsets = self._averages
        tests = self._coefficients.t_tests(self._estimable(rows), levels, self.alpha, offsets)
        title = "Marginal means" if self._slope is None else f"Marginal slopes in {self._slope}"
        notes = notes_on(tests, self._coefficients)
        facts = self._facts()
        if self._scale.steps:
            facts["Scale"] = self._scale.name
            notes.append(
                f"The averages and intervals are transformed back from the {self._link_scale}, "
                "where t and p test zero."
            )
        return ResultTable.of(self._scale.of_table(tests), title, facts, notes)

    def pairwise(
        self,
        adjust: str | None = None,
        *,
        by: str | Sequence[str] = (),
        control: Any = None,
    ) -> ResultTable:
        """The differences of the rows, with p-values and intervals that hold for all at once.

        On the response scale of a log or a logit they are ratios or odds ratios.

        Args:
            adjust: "tukey", "dunnett", "holm", "bonferroni" or "none". The default is Tukey's, or
                with a ``control`` Dunnett's.
            by: Some of the table's factors. The others are compared within each of their levels,
                as a family of its own.
            control: A level, or a tuple of one for each factor. The others are compared with it
                alone. With ``adjust="dunnett"`` it is by default the first.
        """
        adjust = _read_adjustment(adjust, control)
        ratios = self._scales.ratios(self._scale)
        sign = "-" if ratios is None else "/"
        tables = {}
        for group, positions in _groups(self._averages.levels, _names(by)).items():
            levels = self._averages.levels[positions]
            levels = levels.droplevel(list(_names(by))) if by else levels
            first, second = _compared(levels, control, against_one=adjust == "dunnett")
            labels = [
                f"{_label(levels[i])} {sign} {_label(levels[j])}"
                for i, j in zip(first, second, strict=True)
            ]
            contrasts, shifts = self._differences(positions[first], positions[second])
            tests = self._coefficients.t_tests(contrasts, labels, self.alpha, shifts)
            comparisons = Comparisons(tests, contrasts, np.column_stack([first, second]))
            tables[group] = adjusted(comparisons, self._coefficients, adjust, self.alpha)
        table = pd.concat(tables, names=[*_names(by), "contrast"]) if by else tables[()]
        if table.empty:
            raise ValueError("There is only one row in each group, so nothing to compare.")

        facts = self._facts() | {"Adjustment": _describe(adjust, tables.values(), _names(by))}
        notes = notes_on(table, self._coefficients)
        if adjust == "holm":
            notes.append("Holm's method has no intervals of its own, so these are Bonferroni's.")
        if ratios is not None:
            facts["Scale"] = ratios.name
            notes.append(f"t and p test a ratio of 1, on the {self._link_scale}.")
            table = ratios.of_table(table)
        elif self._scale.steps:
            notes.append(f"Differences stay on the {self._link_scale}, as they are no ratios.")
        title = "means" if self._slope is None else f"slopes in {self._slope}"
        result = ResultTable.of(table, f"Comparisons of marginal {title}", facts, notes)
        result.attrs["adjust"] = adjust
        return result

    def plot(self, x: str | None = None, *, ax: Axes | None = None) -> Axes:
        """Draw the estimates and intervals against ``x``, by default the table's last factor.

        Each level of the other factors has a colour.
        """
        table = self.table
        names = list(table.index.names)
        x = names[-1] if x is None else require_choice("x", x, names)
        name = self._scale.name
        return plots.means(
            table, x, name if self._slope is None else f"slope of {name} in {self._slope}", ax
        )

    def summary(self) -> Summary:
        """The table, with its scale and where the other covariates are held."""
        summary = self.table.summary()
        return replace(summary, tables={"Estimates": summary.tables[""]})

    @property
    def _link_scale(self) -> str:
        link = self._scales.link
        return f"scale of {self._scales.linear.name}" if link == IDENTITY else f"{link.name} scale"

    def _facts(self) -> dict[str, str]:
        held = {"Other covariates": self._held or "none"}
        factors = {"By": ", ".join(self._averages.levels.names)}
        return factors | self._scales.facts | held | level_fact(self.alpha)

    def _estimable(self, rows: NDArray) -> NDArray:
        return self._scales.design.fixed.aliasing.reduce(rows)

    def _differences(self, first: NDArray, second: NDArray) -> tuple[NDArray, NDArray]:
        """The contrasts between some rows, and what the offsets add to those."""
        _, rows, offsets = self._averages
        differences = rows[first] - rows[second]
        differences[np.abs(differences) <= _ROUNDING * np.abs(rows).max(axis=0)] = 0.0
        shifts = offsets[first] - offsets[second]
        is_shifted = np.abs(shifts) > _ROUNDING * np.abs(offsets).max()
        if not (differences.any(axis=1) | is_shifted).all():
            raise ValueError(
                "The model gives some of these rows the same value. Add their interaction."
            )
        return self._estimable(differences), shifts


def _names(by: str | Sequence[str]) -> list[str]:
    return [by] if isinstance(by, str) else list(by or ())


def _label(level: Hashable) -> str:
    return " ".join(map(str, level)) if isinstance(level, tuple) else str(level)


def _read_adjustment(adjust: str | None, control: Any) -> str:
    if adjust is None:
        return "tukey" if control is None else "dunnett"
    if require_choice("adjust", adjust, ADJUSTMENTS) == "tukey" and control is not None:
        raise ValueError("adjust='tukey' is for all pairs. With control=, use 'dunnett' or 'holm'.")
    return adjust


def _groups(levels: pd.Index, by: list[str]) -> dict[tuple[Hashable, ...], NDArray]:
    """The positions of the rows at each level of ``by``, in the table's order."""
    for name in by:
        require_choice("by", name, levels.names)
    if len(set(by)) < len(by) or len(by) == levels.nlevels:
        raise ValueError(
            f"by is {by}. Name each factor once, and leave one to compare, as in "
            "marginal_means(['arm', 'visit']).pairwise(by='visit')."
        )
    groups: dict[tuple[Hashable, ...], list[int]] = {}
    columns = [levels.get_level_values(name) for name in by]
    for position in range(len(levels)):
        groups.setdefault(tuple(column[position] for column in columns), []).append(position)
    return {group: np.array(positions) for group, positions in groups.items()}


def _compared(levels: pd.Index, control: Any, against_one: bool) -> tuple[NDArray, NDArray]:
    """The positions of the first level of each difference, and of the second."""
    if control is None and not against_one:
        first, second = np.triu_indices(len(levels), 1)
        return first, second
    place = 0
    if control is not None:
        wanted = tuple(control) if isinstance(control, list) else control
        matches = [
            i
            for i, level in enumerate(levels)
            if level == wanted or _label(level) == _label(wanted)
        ]
        if not matches:
            raise ValueError(
                f"control is {control!r}. Use one of {listed(list(map(repr, levels.tolist())))}."
            )
        place = matches[0]
    others = np.delete(np.arange(len(levels)), place)
    return others, np.full(len(others), place)


def _describe(adjust: str, groups: Iterable[pd.DataFrame], by: list[str]) -> str:
    if adjust == "none":
        return "none"
    sizes = sorted({int(comparisons["p"].count()) for comparisons in groups})
    count = " or ".join(map(str, sizes)) + (" comparison" if sizes == [1] else " comparisons")
    within = f" in each {' and '.join(by)}" if by else ""
    return f"{ADJUSTMENTS[adjust]}, for {count}{within}"
