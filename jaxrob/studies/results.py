"""What a study found."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
lazy from matplotlib.figure import Figure

from jaxrob.checks import require_choice
from jaxrob.report import study_plots
from jaxrob.report.summary import Summarised, Summary
from jaxrob.studies.measures import measures
from jaxrob.studies.methods import OUTPUTS, Question

_KEYS = ["scenario", "method", "target"]


class Study(Summarised):
    """Each replicate's results, and a table of how the methods did."""

    def __init__(
        self,
        results: dict[Any, list[dict[str, dict[str, NDArray]]]],
        questions: dict[Any, Question],
        methods: list[str],
        levels: Sequence[float],
        in_python: Sequence[str],
    ) -> None:
        self.in_python = list(in_python)  # the methods that were called on each data set
        self._questions = questions
        self._levels = levels
        self._outcomes = {
            (scenario, method, target): outcomes[target]
            for scenario, question in questions.items()
            for method, outcomes in zip(methods, results[scenario], strict=True)
            for target in dict.fromkeys([*question.targets, *outcomes])
            if target in outcomes
        }

    @functools.cached_property
    def table(self) -> pd.DataFrame:
        """A row for each scenario, method, target, measure and level: its value and "mc_error".

        Efficiency is the first method's mean squared error over this one's. Failures are counted,
        and the other measures are over the remaining replicates.
        """
        return pd.DataFrame(self._rows(), columns=[*_KEYS, "measure", "level", "value", "mc_error"])

    @property
    def replicates(self) -> pd.DataFrame:
        """A row for each scenario, method, target and replicate. One that failed has NaN."""
        frames = [
            pd.DataFrame(outcome, columns=[name for name in OUTPUTS if name in outcome])
            for outcome in self._outcomes.values()
        ]
        return pd.concat(frames, keys=self._outcomes, names=[*_KEYS, "replicate"]).reset_index()

    def summary(self, level: float = 0.95) -> Summary:
        """The main measures for each target, with Monte Carlo errors in brackets."""
        level = min(self._levels, key=lambda known: abs(known - level))
        table = self.table
        shown = table[
            ~table["measure"].isin(["coverage", "size", "power"]) | (table["level"] == level)
        ]
        shown = shown[shown["measure"] != "median bias"]
        cells = pd.Series(
            map(_with_error, shown["value"], shown["mc_error"], strict=True),
            pd.MultiIndex.from_frame(
                shown[["target", "scenario", "method", "measure"]].astype(str)
            ),
        )
        order = ["bias", "rmse", "efficiency", "coverage", "length", "size", "power", "failures"]
        tables = {}
        for target, part in cells.groupby("target", sort=False):
            wide = part.droplevel("target").unstack(fill_value="")
            rows = part.index.droplevel(["target", "measure"]).unique()
            tables[target] = wide.loc[rows, [name for name in order if name in wide]]
        count = len(next(iter(next(iter(self._outcomes.values())).values())))
        facts = {"Replicates": f"{count:,}", "Level": f"{level:g}"}
        notes = ["In brackets is the Monte Carlo error of the last digits."]
        if self.in_python:
            notes.append(f"Run in Python, on each data set: {', '.join(map(str, self.in_python))}.")
        return Summary("Simulation study", facts, tables, notes)

    def plot_coverage(self, target: str | None = None) -> Figure:
        """Coverage in each scenario, at each level, with bars of two Monte Carlo errors."""
        target = self._target(target, "pvalue")
        table = self.table
        rows = table[(table["measure"] == "coverage") & (table["target"] == target)]
        return study_plots.coverage(rows, target)

    def plot_estimates(self, target: str | None = None) -> Figure:
        """Box plots of the estimates around the truth."""
        target = self._target(target, "estimate")
        truths = {name: question.truth[target] for name, question in self._questions.items()}
        return study_plots.estimates(self._draws(target, "estimate"), truths, target)

    def plot_pvalues(self, target: str | None = None) -> Figure:
        """The distribution of the p-values at the truth, against the uniform."""
        target = self._target(target, "pvalue")
        return study_plots.pvalues(self._draws(target, "pvalue"), target)

    def _rows(self) -> Iterator[tuple[Any, ...]]:
        baselines: dict[tuple[Any, str], NDArray] = {}
        for (scenario, method, target), outcome in self._outcomes.items():
            _, truth, null, level = self._questions[scenario]
            if "estimate" in outcome:
                baselines.setdefault((scenario, target), outcome["estimate"])
            tested = [target] if target in null else null
            is_true = all(
                np.isclose(null[name], truth[name], rtol=1e-12, atol=0) for name in tested
            )
            baseline = baselines.get((scenario, target))
            own = truth.get(target, np.nan)
            for measure in measures(outcome, own, baseline, self._levels, level, is_true):
                yield scenario, method, target, *measure

    def _target(self, target: str | None, output: str) -> str:
        known = [*dict.fromkeys(key[2] for key, o in self._outcomes.items() if output in o)]
        if not known:
            raise ValueError(f"No method of this study gives {output!r}, so there is no such plot.")
        return require_choice("target", target or known[0], known)

    def _draws(self, target: str, output: str) -> dict[Any, dict[str, NDArray]]:
        draws: dict[Any, dict[str, NDArray]] = {}
        for (scenario, method, name), outcome in self._outcomes.items():
            if name == target and output in outcome:
                values = outcome[output]
                draws.setdefault(scenario, {})[method] = values[~np.isnan(values)]
        return draws


def _with_error(value: float, error: float) -> str:
    """Like 0.948(2)."""
    if not error > 1e-9 * abs(value):
        return f"{value:,.0f}" if value % 1 == 0 else f"{value:.4g}"
    digits = max(-int(np.floor(np.log10(error))), 0)
    return f"{value:.{digits}f}({error * 10**digits:.0f})"
