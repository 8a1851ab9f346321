"""What every minimum of a loss reports: estimates, confidence distributions and a summary."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxrob.formulas.fixed import listed
from jaxrob.inference.checks import FitError, require_probability
from jaxrob.inference.confidence import ConfidenceDistribution, ProfileWarning
from jaxrob.inference.estimate import Estimate
from jaxrob.inference.kernel import Solved
from jaxrob.inference.objective import Objective
from jaxrob.inference.pivots import Target
from jaxrob.inference.robustness import Robustness
from jaxrob.inference.source import Source
from jaxrob.report.summary import Summarised, Summary, interval_columns, interval_table

_NOT_CONVERGED = (
    "The fit did not converge, so it has no estimates. Give an init nearer the minimum."
)


class Fitted(Summarised):
    """Estimates, with their sandwich covariance and confidence distributions."""

    def __init__(self, objective: Objective, solved: Solved, source: Source) -> None:
        self._objective, self._solved, self._source = objective, solved, source
        self._units, self._labels = source.units, pd.Index(objective.space.labels)
        self.converged = bool(solved.converged)
        self.nobs = len(source.index)
        self.information = objective.information

    @property
    def independent_count(self) -> float:
        """The number of independent units or clusters."""
        counts = np.asarray(self._objective.counts)
        return float(max(counts.sum(), np.count_nonzero(counts)))

    @property
    def params(self) -> pd.Series:
        """The estimates. An array's elements are labelled like ``b[0]``."""
        params = self._shown(self._objective.space.reported(np.array(self._solved.theta)))
        limits = self._source.limits
        return params if limits is None else params.where(limits == 0, limits)

    @property
    def bse(self) -> pd.Series:
        """The standard errors; NaN where the data cannot show one."""
        return self._shown(self._solved.variances(self._contrasts)) ** 0.5

    @property
    def loss(self) -> float:
        """S at the estimate."""
        constant = getattr(self._source.rule, "constant", 0.0) * self._units.weights.sum()
        return float(self._solved.value + constant - bool(self._objective.functions.equations))

    def cov_params(self) -> pd.DataFrame:
        """The sandwich, K⁻¹JK⁻¹."""
        contrasts = self._contrasts.copy()
        contrasts[np.isnan(self._solved.variances(contrasts))] = np.nan
        return self._matrix(contrasts @ self._solved.covariance @ contrasts.T)

    def confidence(
        self,
        target: Target,
        *,
        pivot: str = "root",
        scale: Any = None,
        nu: str | None = None,
        count: int = 2000,
        seed: int = 0,
    ) -> ConfidenceDistribution:
        """The confidence distribution of a parameter, or of ``target(p)``.

        Args:
            target: A parameter's name, or a function of the parameters.
            pivot: The adjusted profile "root"; "wald"; "score"; or the root against its
                "simulated" distribution, which is the most accurate in small samples.
            scale: For a Wald pivot: "log", "logit" or a monotone JAX function.
            nu: Where K and J are taken: at the "constrained" estimate or at the "estimate". The
                default is "constrained", except with empirical information.
            count: The data sets that a simulated root draws at each of five values of the target.
            seed: Of those draws.
        """
        self._estimate()
        return ConfidenceDistribution(self, target, pivot, scale, nu, count, seed)

    @property
    def pvalues(self) -> pd.Series:
        """Two-sided p-values for each parameter being zero, from `confidence`."""
        pvalues = {name: cd.pvalue(0.0) for name, cd in self._distributions().items()}
        return pd.Series(pvalues, self.params.index, float)

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Intervals of level 1 − ``alpha``, from `confidence`."""
        level = 1 - require_probability("alpha", alpha)
        ends = {name: cd.interval(level) for name, cd in self._distributions().items()}
        lower, upper = ({name: pair[side] for name, pair in ends.items()} for side in (0, 1))
        return interval_table(lower, upper, self.params.index).astype(float)

    def summary(self, alpha: float = 0.05) -> Summary:
        """The estimates with their intervals and p-values."""
        title, facts = self._source.title, self._facts()
        if not self.converged:
            return Summary(title, facts | {"Converged": "NO"}, {}, [_NOT_CONVERGED])
        space, distributions = self._objective.space, self._distributions()
        testable = self._labels[(np.array(space.lows) < 0) & (np.array(space.highs) > 0)]
        with warnings.catch_warnings(
            record=True, action="always", category=ProfileWarning
        ) as caught:
            intervals = interval_columns(self.conf_int(alpha), alpha)
            pvalues = {n: cd.pvalue(0.0) for n, cd in distributions.items() if n in testable}
        table = pd.DataFrame({"estimate": self.params, "std err": self.bse, **intervals})
        if pvalues:
            table["p"] = pd.Series(pvalues)
        methods = {cd.method for cd in distributions.values()}
        notes = [f"Intervals and p-values are from the {method}." for method in methods]
        notes += [*self._source.notes, *self._leverage_notes()]
        notes += [note for cd in distributions.values() for note in cd.notes]
        notes += dict.fromkeys(str(warning.message) for warning in caught or ())
        if not self._objective.functions.equations:
            facts["Loss"] = f"{self.loss:.6g}"
        return Summary(title, facts, {"Parameters": table}, notes)

    def _distributions(self) -> dict[str, ConfidenceDistribution]:
        """Of each parameter that has a standard error."""
        self._estimate()
        return {name: self.confidence(name) for name in self.bse.dropna().index}

    def _leverage_notes(self) -> list[str]:
        leverage = self._solved.leverage
        lone = [] if leverage is None else list(self._labels[leverage.is_lone(self._contrasts)])
        if leverage is None or not lone:
            return []
        if leverage.is_pooled:
            return [
                f"Single rows decide {listed(lone)}, and cannot show their own variance. That of "
                "the other rows stands in."
            ]
        return [
            f"Single clusters decide {listed(lone)}, so the clusters cannot show how those vary, "
            "and they have no standard error."
        ]

    @property
    def _contrasts(self) -> NDArray:
        return np.asarray(self._objective.space.contrasts)

    @property
    def _robustness(self) -> Robustness:
        return Robustness(self._objective, self._estimate().solved, self._source)

    def _facts(self) -> dict[str, str]:
        objective, rows = self._objective, self._units.table.describe_rows()
        facts = {"Units" if objective.clusters is None else "Rows": rows}
        if objective.clusters is not None:
            facts["Clusters"] = f"{self.independent_count:,.0f}"
        if objective.pairs is not None:
            facts["Pairs"] = f"{np.count_nonzero(objective.weights):,}"
            paired = np.unique(np.asarray(objective.pairs))
            if alone := self.nobs - len(paired):
                facts["Pairs"] += f" (which leave out {alone:,} of the rows)"
        facts["Information"] = self.information
        if rejected := int(np.sum(self._solved.shares[: self.nobs] < 0.5)):
            verb = "row counts" if rejected == 1 else "rows count"
            facts["Information"] += f" ({rejected} rejected {verb} for little)"
        return facts

    def _estimate(self) -> Estimate:
        if not self.converged:
            raise FitError(_NOT_CONVERGED)
        return Estimate(self._objective, self._solved)

    def _matrix(self, values: Any) -> pd.DataFrame:
        return self._shown(self._shown(np.array(values), self._labels).T).T

    def _shown(self, values: Any, columns: pd.Index | None = None) -> Any:
        """A value or a row for each reported parameter, with NaN for any that has no estimate."""
        if np.ndim(values) == 1:
            labelled = pd.Series(values, self._labels)
        else:
            labelled = pd.DataFrame(values, self._labels, columns)
        limits = self._source.limits
        if limits is None:
            return labelled
        return labelled.loc[limits.index[limits == 0]].reindex(limits.index)
