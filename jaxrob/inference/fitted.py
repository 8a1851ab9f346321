"""What every minimum of a loss reports: estimates, confidence distributions and a summary."""

import functools
import warnings
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxrob.checks import ProfileWarning, require_probability
from jaxrob.formulas.fixed import listed
from jaxrob.inference.confidence import OfPivot
from jaxrob.inference.estimate import Estimate
from jaxrob.inference.kernels.kernel import Solved
from jaxrob.inference.kernels.objective import Objective
from jaxrob.inference.kernels.sum_of_losses import SumOfLosses
from jaxrob.inference.kernels.units import Function
from jaxrob.inference.setup.choices import Target
from jaxrob.inference.setup.source import Source
from jaxrob.inference.tabulating import Tabulation
from jaxrob.numerics.arrays import AnyArray
from jaxrob.report.summary import Summary, interval_columns, interval_table
from jaxrob.results.base import Result
from jaxrob.scores.rules import BuiltIn

# With more, the many small kinks make profiles dear, and have long since made them parabolas.
_MOST_KINKED_UNITS = 5120
_ANOTHER_STORY = 2.0  # standard errors, by which a rival minimum must differ to be mentioned


class Fitted(Result):
    """Estimates, with their sandwich covariance and confidence distributions."""

    _failure = "The fit did not converge, so it has no estimates. Give an init nearer the minimum."

    def __init__(self, objective: Objective, solved: Solved, source: Source) -> None:
        self._objective = objective
        self._solved = solved
        self._source = source
        self._observations = source.observations
        self._labels = pd.Index(objective.space.labels)
        self.converged = bool(solved.converged)
        self.nobs = len(source.index)
        self.information = "empirical" if solved.is_contradicted else objective.information_kind

    @property
    def independent_count(self) -> float:
        """The number of independent units or clusters."""
        return self._objective.units.counted_on_host()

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
        """S at the estimate, with nothing taken off for a restricted score."""
        rule = self._source.rule
        constant = 0.0
        if isinstance(rule, BuiltIn) and self._source.modelled is not None:
            constant = rule.constant * self._observations.weights.sum()
        restriction = self._solved.restriction or 0.0
        return float(self._solved.value + restriction + constant - self._objective.baseline)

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
        scale: str | Function | None = None,
        nu: str | None = None,
        reference: str | None = None,
        count: int = 2000,
        seed: int = 0,
    ) -> OfPivot:
        """The confidence distribution of a parameter, or of ``target(p)``.

        Args:
            target: A parameter's name, or a function of the parameters.
            pivot: The adjusted profile "root"; "wald"; "score"; or the root against its
                "simulated" distribution, which is the most accurate in small samples.
            scale: For a Wald pivot: "log", "logit" or a monotone JAX function.
            nu: Where K and J are taken: at the "constrained" estimate or at the "estimate". The
                default is "constrained", except with empirical information.
            reference: "t", the default, allows for a small sample. "normal" is as in print.
            count: The data sets that a simulated root draws at each of five values of the target.
            seed: Of those draws.
        """
        self._require_convergence()
        fit = self._objective, self._solved, self._source
        return OfPivot(*fit, target, pivot, scale, nu, reference, count, seed)

    @property
    def pvalues(self) -> pd.Series:
        """Two-sided p-values for each parameter being zero, from `confidence`."""
        tabulation = self._tabulation()
        pvalues = tabulation.pvalues(list(tabulation.distributions))
        return pd.Series(pvalues, self.params.index, float)

    def conf_int(self, alpha: float = 0.05, *, reference: str | None = None) -> pd.DataFrame:
        """Intervals of level 1 − ``alpha``, from `confidence`."""
        return self._intervals(self._tabulation(reference), alpha)

    def _tabulation(self, reference: str | None = None, is_printed: bool = False) -> Tabulation:
        """Of each parameter that has a standard error."""
        self._require_convergence()
        names = self.bse.dropna().index
        objective = self._objective
        is_dear = objective.has_kinks and len(objective.units.weights) > _MOST_KINKED_UNITS
        pivot = "wald" if is_dear else "root"
        distributions = {n: self.confidence(n, pivot=pivot, reference=reference) for n in names}
        return Tabulation(self._objective, self._solved, distributions, is_printed)

    def _intervals(self, tabulation: Tabulation, alpha: float) -> pd.DataFrame:
        ends = tabulation.intervals(1 - require_probability("alpha", alpha))
        lower, upper = ({name: pair[side] for name, pair in ends.items()} for side in (0, 1))
        return interval_table(lower, upper, self.params.index).astype(float)

    def _heading(self) -> Summary:
        facts = self._facts()
        if self.converged and isinstance(self._objective, SumOfLosses):
            facts["Loss"] = f"{self.loss:.6g}"
        return Summary(self._source.title, facts, {})

    def _tables_and_notes(self, alpha: float) -> tuple[dict[str, pd.DataFrame], list[str]]:
        lows, highs = np.array(self._objective.space.ranges_at(slice(None)))
        tabulation = self._tabulation(is_printed=True)
        distributions = tabulation.distributions
        can_be_zero = self._labels[(lows < 0) & (highs > 0)]
        # What would be a warning is a note here.
        with warnings.catch_warnings(
            record=True, action="always", category=ProfileWarning
        ) as caught:
            columns = interval_columns(self._intervals(tabulation, alpha), alpha)
            pvalues = tabulation.pvalues([name for name in distributions if name in can_be_zero])
        table = self._estimates_table(columns)
        if pvalues:
            table["p"] = pd.Series(pvalues)
        methods = {cd.method for cd in distributions.values()}
        notes = [f"Intervals and p-values are from the {method}." for method in methods]
        notes += [*self._source.notes, *self._leverage_notes()]
        notes += [*self._contradiction_notes(), *self._rival_notes()]
        notes += [note for cd in distributions.values() for note in cd.notes]
        notes += dict.fromkeys(str(warning.message) for warning in caught or ())
        return {"Parameters": table}, notes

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

    def _contradiction_notes(self) -> list[str]:
        found = self._solved.contradiction
        if found is None or not found.is_found:
            return []
        how = "The responses' spread changes with the covariates in a way that the model lacks"
        if found.is_wider or found.is_narrower:
            how = f"The responses vary {'more' if found.is_wider else 'less'} than the model says"
        return [f"{how}, so the standard errors, intervals and tests follow the data."]

    def _rival_notes(self) -> list[str]:
        """Of the rival that differs most, if that is by enough to tell another story."""
        space = self._objective.space
        rivals = [space.reported(np.asarray(space.constrain(eta))) for eta in self._rival_points]
        if not rivals:
            return []
        errors = self._solved.variances(self._contrasts) ** 0.5
        gaps = np.nan_to_num(np.abs(np.array(rivals) - space.reported(self._solved.theta)) / errors)
        rival, place = np.unravel_index(gaps.argmax(), gaps.shape)
        if gaps[rival, place] < _ANOTHER_STORY:
            return []
        return [
            f"The loss has a rival minimum, where {self._labels[place]!r} is "
            f"{rivals[rival][place]:.4g}. That fit is rivals[{rival}]."
        ]

    @property
    def _rival_points(self) -> list[NDArray]:
        rivals = self._solved.rivals
        return (
            [] if rivals is None else [eta for eta in np.asarray(rivals) if np.isfinite(eta).all()]
        )

    @functools.cached_property
    def _contrasts(self) -> NDArray:
        return np.asarray(self._objective.space.contrasts(self._solved.theta))

    @property
    def _rejected(self) -> NDArray:
        return np.asarray(self._solved.is_rejected)[: self.nobs]

    def _facts(self) -> dict[str, str]:
        units = self._objective.units
        facts = {
            "Units" if units.clusters is None else "Rows": self._observations.table.describe_rows()
        }
        if units.clusters is not None:
            facts["Clusters"] = f"{self.independent_count:,.0f}"
        if units.is_composite:
            facts["Pairs"] = f"{np.count_nonzero(units.weights):,}"
            if alone := self.nobs - len(np.unique(units.members)):
                facts["Pairs"] += f" (which leave out {alone:,} of the rows)"
        if self._solved.restriction is not None:
            facts["Score"] = "restricted"
        facts["Information"] = self.information
        if rejected := int(self._rejected.sum()):
            verb = "row counts" if rejected == 1 else "rows count"
            facts["Information"] += f" ({rejected} rejected {verb} for little)"
        return facts

    def _estimate(self) -> Estimate:
        self._require_convergence()
        return Estimate(self._objective, self._solved)

    def _matrix(self, values: AnyArray) -> pd.DataFrame:
        return self._shown(self._shown(np.array(values), self._labels).T).T

    def _shown(self, values: AnyArray, columns: pd.Index | None = None) -> Any:
        """A value or a row for each reported parameter, with NaN for any that has no estimate."""
        if np.ndim(values) == 1:
            labelled = pd.Series(values, self._labels)
        else:
            labelled = pd.DataFrame(values, self._labels, columns)
        limits = self._source.limits
        if limits is None:
            return labelled
        return labelled.loc[limits.index[limits == 0]].reindex(limits.index)
