"""The result of a mixed model fit."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass

import jax
import numpy as np
import pandas as pd
from jax import Array
from numpy.typing import NDArray

from jaxrob.mixed import summary
from jaxrob.mixed.analysis import sandwich
from jaxrob.mixed.bootstrap import MixedBootstrap, bootstrap
from jaxrob.mixed.fitted import MixedFitted
from jaxrob.mixed.plots import MixedPlots
from jaxrob.mixed.variances import VarianceTest, variance_test
from jaxrob.report.summary import Summary, interval_columns, interval_table
from jaxrob.results.answers import Answers
from jaxrob.results.tests import TestResult
from jaxrob.tables.columns import ColumnLike


class MixedFit(MixedFitted):
    """A fitted linear mixed model. Results for rows keep the labels and order of the user's."""

    _sandwich_by = ""  # the clusters, if its standard errors are a sandwich's

    def with_sandwich(self, cluster: ColumnLike = None) -> MixedFit:
        """This fit, with standard errors and tests that hold if the random part is wrong.

        ``cluster`` is a grouping factor's name or a label for each row. By default it is the
        outermost factor, or all of those that cross. Its refits have the sandwich too.
        """
        self._require_convergence()
        groupings = sandwich.read_clusters(self._design, cluster)
        fit = copy.copy(self)
        fit._clusterings = sandwich.Clusterings.of(self._prepared, groupings)
        fit._solved, found = jax.device_get(
            sandwich.with_sandwich(self._prepared, self._solved, self._details, fit._clusterings)
        )
        fit._coefficients = fit._with_uncertainty(found)
        fit._sandwich_by = " and ".join(grouping.name for grouping in groupings)
        return fit

    def test_variance(
        self, group: str, effect: str | None = None, *, count: int = 999, seed: int = 0
    ) -> VarianceTest:
        """Test that one effect of ``group`` has no variance, by ``count`` simulated refits."""
        return variance_test(self, self._design, group, effect, count, seed)

    def bootstrap(self, count: int, *, kind: str = "parametric", seed: int = 0) -> MixedBootstrap:
        """Refit to ``count`` responses from `simulate`, or "wild" ones that keep the outliers."""
        # Redrawn, a bad leverage point would be a good one, and make the intervals too short.
        rejected = (1 - self.design_weights) * self._prepared.screens
        lasting = (rejected * self.resid).to_numpy()
        # A wild bootstrap gives no intervals for the components, which are all that need these.
        noises = self._noises() if kind == "parametric" else {}
        return bootstrap(self, self._design, noises, lasting, count, kind, seed)

    def down_weighted(self, count: int = 10, below: float = 0.8) -> pd.DataFrame:
        """Up to ``count`` rows, and levels of each factor, with weights under ``below``."""
        return summary.down_weighted(self, count, below)

    @property
    def plot(self) -> MixedPlots:
        """Diagnostic plots: ``residuals()``, ``qq()`` and ``effects(group)``."""
        return MixedPlots(**vars(super().plot), _fit=self)

    def answers(self) -> Answers:
        """This fit, as a study reads it."""
        return _Answers(self)

    def _heading(self) -> Summary:
        groupings = self._design.groupings.values()
        facts = {
            "Formula": self.formula,
            "Method": self.method + self._settings,
            "Rows": self._design.table.describe_rows(),
            "Groups": ", ".join(f"{grouping.name} ({grouping.count:,})" for grouping in groupings),
        }
        if self._sandwich_by:
            facts["Errors"] = f"cluster sandwich by {self._sandwich_by}"
        title = "Linear mixed model" if self.method == "REML" else "Robust linear mixed model"
        return Summary(title, facts, {})

    def _tables_and_notes(self, alpha: float) -> tuple[dict[str, pd.DataFrame], list[str]]:
        tests = self._t_tests(alpha)
        intervals = interval_table(tests["lower"], tests["upper"], tests.index)
        columns = {**tests[["df", "t", "p"]], **interval_columns(intervals, alpha)}
        tables, notes = summary.random_part(self, self._names)
        fixed = {"Fixed effects": self._estimates_table(columns)}
        return fixed | tables, self._design.fixed.notes + notes


@dataclass(frozen=True)
class _Answers(Answers):
    fit: MixedFit

    @property
    def params(self) -> dict[str, NDArray]:
        return {name: np.asarray(value) for name, value in self.fit.params.items()}

    @property
    def components(self) -> dict[str, NDArray]:
        return {name: np.asarray(value) for name, value in self.fit.components.items()}

    def pvalue(self, name: str, value: float) -> Array | float:
        return self.fit.test({name: value}).pvalue

    def interval(self, name: str, level: float) -> NDArray:
        return self.fit.conf_int(1 - level).loc[name].to_numpy()

    def test(self, null: Mapping[str, float]) -> TestResult:
        return self.fit.test(null)
