"""The result of a scoring rule, loss or composite likelihood fit."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxrob import scores
from jaxrob.inference import kernel, resampling
from jaxrob.inference.batch import Batch, Bootstrap
from jaxrob.inference.checks import FitError, fitted_rows, require_probability
from jaxrob.inference.confidence import ConfidenceDistribution, ProfileWarning
from jaxrob.inference.efficiency import efficiencies, slopes_of
from jaxrob.inference.estimate import Estimate
from jaxrob.inference.hypotheses import TestResult
from jaxrob.inference.kernel import Solved
from jaxrob.inference.objective import Objective
from jaxrob.inference.pivots import Target
from jaxrob.inference.robustness import Robustness
from jaxrob.inference.source import Source
from jaxrob.numerics.precision import require_float64
from jaxrob.report import plots
from jaxrob.report.summary import Summarised, Summary, interval_columns, interval_table
from jaxrob.scores.rules import Rule, Tsallis

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_NOT_CONVERGED = (
    "The fit did not converge, so it has no estimates. Give an init nearer the minimum."
)


class Fit(Summarised):
    """Estimates, with their sandwich covariance, confidence distributions and tests."""

    def __init__(self, objective: Objective, solved: Solved, source: Source) -> None:
        self._objective, self._solved, self._source = objective, solved, source
        self._units, self._labels = source.units, pd.Index(objective.space.labels)
        self.converged = bool(solved.converged)
        self.nobs = len(source.index)
        self.information = objective.information

    @property
    def score(self) -> Rule:
        """The rule, with the γ that was chosen if it had none."""
        self._source.require_model("score")
        return self._source.rule

    @property
    def independent_count(self) -> float:
        """The number of independent units or clusters."""
        clusters = self._objective.clusters
        counts = np.asarray(self._objective.weights if clusters is None else clusters.repeats)
        return float(max(counts.sum(), np.count_nonzero(counts)))

    @property
    def params(self) -> pd.Series:
        """The estimates. An array's elements are labelled like ``b[0]``."""
        return pd.Series(self._solved.theta, self._labels, copy=True)

    @property
    def bse(self) -> pd.Series:
        """The standard errors."""
        return pd.Series(np.diag(self._solved.covariance), self._labels) ** 0.5

    @property
    def loss(self) -> float:
        """S at the estimate."""
        return float(
            self._solved.value
            + getattr(self._source.rule, "constant", 0.0) * self._units.weights.sum()
        )

    @property
    def sensitivity(self) -> pd.DataFrame:
        """K, a total over the sample."""
        return self._matrix(self._solved.information.sensitivity)

    @property
    def variability(self) -> pd.DataFrame:
        """J, a total over the sample."""
        return self._matrix(self._solved.information.variability)

    def cov_params(self) -> pd.DataFrame:
        """The sandwich, K⁻¹JK⁻¹."""
        return self._matrix(self._solved.covariance)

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
        return pd.Series([self.confidence(name).pvalue(0.0) for name in self._labels], self._labels)

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Intervals of level 1 − ``alpha``, from `confidence`."""
        level = 1 - require_probability("alpha", alpha)
        ends = np.array([self.confidence(name).interval(level) for name in self._labels])
        return interval_table(ends[:, 0], ends[:, 1], self._labels)

    def test(self, null: Mapping[str, Any], statistic: str = "invariant") -> TestResult:
        """Test that some parameters have the values in ``null``.

        ``statistic`` is "invariant", "wald", "score", "first_moment", "satterthwaite" or
        "chandler_bate".
        """
        result = TestResult(*map(float, self._estimate().test(null, statistic)))
        if np.isnan(result.statistic):
            raise FitError("The loss has no minimum under that null. Try statistic='wald'.")
        return result

    @property
    def observation_weights(self) -> pd.Series:
        """How much each row counts, from 1 towards 0."""
        return self._robustness.weights()

    def influence(self, data: Any = None) -> pd.DataFrame:
        """The influence function −(K/n)⁻¹s at each row of ``data``, by default the fitted rows."""
        return self._robustness.influence(data)

    def efficiency(self, target: Target | None = None) -> Any:
        """The likelihood's variance over the rule's, for one target or for each parameter."""
        modelled, theta = self._source.require_model("Efficiency"), self._estimate().solved.theta
        slopes = slopes_of(self._objective.space, target, np.asarray(theta))
        values = efficiencies(self._objective, modelled, np.asarray(theta), slopes)
        return pd.Series(values, self._labels) if target is None else values.squeeze()[()]

    def gamma_path(
        self, target: Target, gammas: ArrayLike | None = None, *, level: float = 0.95
    ) -> pd.DataFrame:
        """The Tsallis estimate and interval at each γ, by default from 1 to 2. NaN if it fails."""
        gammas = np.linspace(1, 2, 21) if gammas is None else np.ravel(gammas)
        rows = []
        for gamma in gammas:
            # Within 1e-6 of 1 the rule is the likelihood, and needs no program of its own.
            rule = Tsallis(1 + 1e-6) if gamma == 1 else scores.tsallis(gamma)
            estimate = self.estimator(score=rule)
            other = Fit(
                estimate.objective,
                jax.device_get(estimate.solved),
                replace(self._source, rule=rule),
            )
            cd = other.confidence(target) if other.converged else None
            rows.append((cd.median, *cd.interval(level)) if cd else (np.nan,) * 3)
        return pd.DataFrame(rows, pd.Index(gammas, name="gamma"), ["estimate", "lower", "upper"])

    def plot_gamma_path(
        self,
        target: Target,
        gammas: ArrayLike | None = None,
        *,
        level: float = 0.95,
        ax: "Axes | None" = None,
    ) -> "Axes":
        """Draw `gamma_path`. Outliers show as estimates that move, and then settle."""
        return plots.path(
            self.gamma_path(target, gammas, level=level), self.confidence(target).name, ax
        )

    def summary(self, alpha: float = 0.05) -> Summary:
        """The estimates with their intervals and p-values."""
        title, facts = self._source.title, self._facts()
        if not self.converged:
            return Summary(title, facts | {"Converged": "NO"}, {}, [_NOT_CONVERGED])
        space = self._objective.space
        testable = (np.array(space.lows) < 0) & (np.array(space.highs) > 0)
        with warnings.catch_warnings(
            record=True, action="always", category=ProfileWarning
        ) as caught:
            intervals = interval_columns(self.conf_int(alpha), alpha)
            pvalues = {name: self.confidence(name).pvalue(0.0) for name in self._labels[testable]}
        table = pd.DataFrame({"estimate": self.params, "std err": self.bse, **intervals})
        if pvalues:
            table["p"] = pd.Series(pvalues)
        notes = [f"Intervals and p-values are from the {self.confidence(self._labels[0]).method}."]
        notes += dict.fromkeys(str(warning.message) for warning in caught or ())
        return Summary(title, facts | {"Loss": f"{self.loss:.6g}"}, {"Parameters": table}, notes)

    def estimator(
        self, y: Any = None, *, score: Rule | None = None, weights: Any = None, search: bool = True
    ) -> Estimate:
        """Fit again, as a pure function that works under ``jit``, ``vmap`` and ``grad``.

        ``y`` is a new response where the fit has a response column, and otherwise new data. With
        ``search=False`` the result is the minimum that this fit's estimate leads to.
        """
        require_float64()
        objective = self._objective
        if score is not None:
            functions = self._source.require_model("score=").functions(score)
            objective = replace(objective, functions=functions)
        if weights is not None:
            shape = self._units.weights.shape
            weights = fitted_rows(weights, self._units.table.kept, shape, "weights", batched=False)
            padding = len(objective.weights) - len(weights)
            objective = replace(objective, weights=jnp.pad(weights.astype(float), (0, padding)))
        if y is not None:
            outcomes = resampling.read_outcomes(y, self._units, objective.response, batched=False)
            objective = objective.with_outcomes(outcomes)
        return Estimate(objective, kernel.fit(objective, self._estimate().solved.eta, search))

    def simulate(
        self, count: int, *, seed: int = 0, params: Mapping[str, Any] | None = None
    ) -> Any:
        """Draw ``count`` responses from the model, or whole data sets where there is no response.

        ``params`` replaces some of the estimates. A fit with no way to sample resamples its units.
        """
        theta = np.asarray(self._estimate().solved.theta)
        return resampling.simulate(self._objective, theta, self._units, count, seed, params)

    def refit(self, y: Any, *, search: bool = True) -> Batch:
        """Fit each of many responses or data sets, stacked as `simulate` returns them."""
        require_float64()
        outcomes = resampling.read_outcomes(y, self._units, self._objective.response, batched=True)
        return resampling.refit(
            self._objective, np.asarray(self._estimate().solved.eta), outcomes, search
        )

    def bootstrap(self, count: int, *, seed: int = 0) -> Bootstrap:
        """Refit to ``count`` data sets from the model, or else to resamples of the clusters."""
        if resampling.can_draw(self._objective):
            return Bootstrap(**vars(self.refit(self.simulate(count, seed=seed))))
        start = np.asarray(self._estimate().solved.eta)
        return Bootstrap(**vars(resampling.refit_resampled(self._objective, start, count, seed)))

    @property
    def _robustness(self) -> Robustness:
        return Robustness(self._objective, self._estimate().solved, self._source)

    def _facts(self) -> dict[str, str]:
        facts = {"Units": self._units.table.describe_rows(), "Information": self.information}
        if self._units.clusters is not None:
            facts = {
                "Rows": facts.pop("Units"),
                "Clusters": f"{self.independent_count:,.0f}",
            } | facts
        if rejected := int(np.sum(self._solved.shares[: self.nobs] < 0.5)):
            verb = "row counts" if rejected == 1 else "rows count"
            facts["Information"] += f" ({rejected} rejected {verb} for little)"
        return facts

    def _estimate(self) -> Estimate:
        if not self.converged:
            raise FitError(_NOT_CONVERGED)
        return Estimate(self._objective, self._solved)

    def _matrix(self, values: Any) -> pd.DataFrame:
        return pd.DataFrame(np.array(values), self._labels, self._labels)
