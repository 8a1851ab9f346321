"""The result of a scoring rule, loss or composite likelihood fit."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import jax
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
lazy from matplotlib.axes import Axes

from jaxrob import scores
from jaxrob.checks import FitError, fitted_rows, require_choice
from jaxrob.formulas.inverses import Inverse
from jaxrob.inference.analysis import resampling, simulating
from jaxrob.inference.analysis.robustness import Robustness
from jaxrob.inference.estimate import Estimate
from jaxrob.inference.hypotheses import empirical
from jaxrob.inference.hypotheses.statistics import information_at
from jaxrob.inference.kernels import kernel
from jaxrob.inference.kernels.equations import Equations
from jaxrob.inference.kernels.objective import Objective
from jaxrob.inference.kernels.sum_of_losses import SumOfLosses
from jaxrob.inference.likelihoods import LogLikelihood, adjusted
from jaxrob.inference.setup.choices import Target, statistics_of
from jaxrob.inference.setup.efficiency import LIKELIHOOD_GAMMA, efficiencies, slopes_of
from jaxrob.inference.setup.solving import restricted_at
from jaxrob.inference.setup.source import Source
from jaxrob.inference.testing import Tested
from jaxrob.numerics.arrays import AnyArray, PyTree
from jaxrob.numerics.compiling import compiled
from jaxrob.numerics.precision import require_float64
from jaxrob.report import plots
from jaxrob.results.base import Replicable
from jaxrob.results.batch import Batch
from jaxrob.results.bootstrap import Bootstrap
from jaxrob.results.generation import Generator, Replication
from jaxrob.scores.rules import Rule, Tsallis
from jaxrob.tables.columns import ColumnLike, TableLike


class Fit(Tested, Replicable):
    """Estimates, with their sandwich covariance, confidence distributions and tests."""

    @property
    def score(self) -> Rule:
        """The rule, with the γ that was chosen if it had none."""
        if self._source.modelled is None and self._source.loss is None:
            raise ValueError("score needs a model, and this fit has a bare loss. Use jaxrob.fit.")
        return self._source.rule

    @property
    def rivals(self) -> list[Self]:
        """The fits at other minima that the search found, from the most resistant on."""
        estimates = map(self._estimate().at, self._rival_points)
        return [self._at(jax.device_get(estimate.solved)) for estimate in estimates]

    @property
    def sensitivity(self) -> pd.DataFrame:
        """K, a total over the sample."""
        return self.information_at()[0]

    @property
    def variability(self) -> pd.DataFrame:
        """J, a total over the sample."""
        return self.information_at()[1]

    def information_at(
        self, params: Mapping[str, Any] | None = None, information: str | None = None
    ) -> tuple[pd.DataFrame, pd.DataFrame]:
        """K and J, of the fit's kind or another, where ``params`` replaces some estimates."""
        estimate = Estimate(self._objective, self._solved).with_information(information)
        objective = estimate.objective
        solved = estimate.solved
        theta = objective.space.replaced(solved.theta, params)
        if isinstance(objective, Equations):
            own = compiled()(Equations.slopes_and_products)(objective, theta)
            slopes, products = map(np.array, own)
            rows = self._labels if len(slopes) == len(theta) else None
            return pd.DataFrame(slopes, rows, self._labels), pd.DataFrame(products, rows, rows)
        matrices = information_at(solved, objective, theta) if params else solved.information
        inverse = objective.space.from_reported(np.eye(len(theta)))
        if objective.space.has_structures:
            inverse = np.linalg.pinv(objective.space.contrasts(theta))
        sensitivity, variability = (inverse.T @ np.asarray(m) @ inverse for m in matrices)
        return self._matrix(sensitivity), self._matrix(variability)

    @property
    def effective_params(self) -> float:
        """tr(K⁻¹J), which is the number of parameters for a likelihood that is right."""
        return float(np.trace(np.linalg.solve(*self._minimum().information)))

    @property
    def claic(self) -> float:
        """2S + 2·tr(K⁻¹J). Compare it only between fits with the same components or rule."""
        return 2 * self.loss + 2 * self.effective_params

    @property
    def clbic(self) -> float:
        """2S + log n·tr(K⁻¹J), for n clusters, or n observations of a single series or field."""
        count = self.independent_count
        if count == 1:
            lengths = (
                leaf.shape[1] for leaf in jax.tree.leaves(self._observations.data) if leaf.ndim > 1
            )
            count = self.nobs if self.nobs > 1 else max(lengths, default=1)
        return 2 * self.loss + float(np.log(count)) * self.effective_params

    def adjusted_loglik(self, kind: str = "vertical") -> LogLikelihood:
        """Chandler and Bate's log-likelihood, whose curvature at the estimate is the sandwich's.

        ``kind`` is "vertical"; "cholesky" or "spectral", which are horizontal; or "none".
        """
        title = f"Adjusted log-likelihood ({kind})"
        self._require_every_error()
        objective, solved = adjusted(self._objective, self._minimum(), kind)
        return LogLikelihood(objective, solved, Source(title, self._observations), self._facts())

    def empirical_loglik(self) -> LogLikelihood:
        """The empirical log-likelihood ratio of the clusters' scores or estimating functions."""
        require_choice("statistic", "empirical", statistics_of(self._objective))
        self._require_every_error()
        objective, solved = empirical.surface(self._objective, self._estimate().solved, False)
        source = Source("Empirical likelihood", self._observations)
        return LogLikelihood(objective, jax.device_get(solved), source, self._facts())

    @property
    def observation_weights(self) -> pd.Series:
        """How much each row counts, from 1 towards 0."""
        return self._robustness.weights()

    def influence(self, data: TableLike = None) -> pd.DataFrame:
        """The influence function −(K/n)⁻¹s at each row of ``data``, by default the fitted rows."""
        return self._shown(self._robustness.influence(data).T).T

    def efficiency(self, target: Target | None = None) -> pd.Series | NDArray | float:
        """The likelihood's variance over the rule's, for one target or for each parameter."""
        modelled = self._source.require_model("Efficiency")
        theta = np.asarray(self._estimate().solved.theta)
        slopes = slopes_of(self._objective.space, target, theta)
        values = efficiencies(self._objective, modelled, theta, slopes)
        return self._shown(values) if target is None else values.squeeze()[()]

    def gamma_path(
        self, target: Target, gammas: ArrayLike | None = None, *, level: float = 0.95
    ) -> pd.DataFrame:
        """The Tsallis estimate and interval at each γ, by default from 1 to 2. NaN if it fails."""
        gammas = np.linspace(1, 2, 21) if gammas is None else np.ravel(gammas)
        rows = []
        for gamma in gammas:
            rule = Tsallis(LIKELIHOOD_GAMMA) if gamma == 1 else scores.tsallis(gamma)
            estimate = self.estimator(score=rule)
            other = Fit(
                estimate.objective,
                jax.device_get(estimate.solved),
                replace(self._source, rule=rule, loss=estimate.objective.function),
            )
            cd = other.confidence(target) if other.converged else None
            rows.append((cd.estimate, *cd.interval(level)) if cd else (np.nan,) * 3)
        return pd.DataFrame(rows, pd.Index(gammas, name="gamma"), ["estimate", "lower", "upper"])

    def plot_gamma_path(
        self,
        target: Target,
        gammas: ArrayLike | None = None,
        *,
        level: float = 0.95,
        ax: Axes | None = None,
    ) -> Axes:
        """Draw `gamma_path`. Outliers show as estimates that move, and then settle."""
        return plots.path(
            self.gamma_path(target, gammas, level=level), self.confidence(target).name, ax
        )

    def estimator(
        self,
        y: Any = None,
        *,
        score: Rule | None = None,
        weights: ColumnLike = None,
        search: bool = True,
    ) -> Estimate:
        """Fit again, as a pure function that works under ``jit``, ``vmap`` and ``grad``.

        ``y`` is a new response where the fit has a response column, and otherwise new data. With
        ``search=False`` the result is the minimum that this fit's estimate leads to.
        """
        require_float64()
        objective = self._objective
        if score is not None:
            objective = self._source.require_model("score=").rescored(objective, score)
        if y is not None or weights is not None:
            self._require_every_estimate()
        if weights is not None:
            shape = self._observations.weights.shape
            weights = fitted_rows(
                weights, self._observations.table.kept, shape, "weights", batched=False
            )
            objective = replace(objective, units=objective.units.reweighted(weights.astype(float)))
            if isinstance(objective, SumOfLosses) and objective.is_restricted:
                objective = restricted_at(objective, self._solved.theta)
        if y is not None:
            outcomes = resampling.read_outcomes(
                y, self._observations, objective.units.response, batched=False
            )
            objective = objective.with_outcomes(outcomes)
        return Estimate(
            objective, kernel.fit(objective, self._estimate().solved.eta, thorough=search)
        )

    def simulate(
        self, count: int, *, seed: int = 0, params: Mapping[str, Any] | None = None
    ) -> PyTree:
        """Draw ``count`` responses from the model, or whole data sets where there is no response.

        ``params`` replaces some of the estimates. A fit with no way to sample resamples its units.
        """
        theta = self._require_every_estimate().theta
        return simulating.simulate(self._as_named, theta, self._observations, count, seed, params)

    def generator(self, params: Mapping[str, Any] | None = None) -> Generator:
        """The model as a pure function: ``generator().draw(key)`` is one row of `simulate`."""
        theta = self._require_every_estimate().theta
        return simulating.generator(self._as_named, theta, self._source, params)

    def refit(self, y: Any, *, search: bool = True) -> Batch:
        """Fit each of many responses or data sets, stacked as `simulate` returns them."""
        require_float64()
        response = self._objective.units.response
        outcomes = resampling.read_outcomes(y, self._observations, response, batched=True)
        return resampling.refit(self._objective, self._require_every_estimate(), outcomes, search)

    def bootstrap(self, count: int, *, seed: int = 0) -> Bootstrap:
        """Refit to ``count`` data sets from the model, or else to resamples of the clusters.

        Rows that the rule rejects have no weight in data from the model. Where the data contradict
        the model's J, the rows are resampled.
        """
        require_float64()
        solved = self._require_every_estimate()
        if not self._objective.can_draw or solved.is_contradicted:
            return resampling.nonparametric_bootstrap(self._objective, solved, count, seed)
        objective = solved.without_rejected(self._objective)
        draws = simulating.simulate(self._objective, solved.theta, self._observations, count, seed)
        return resampling.parametric_bootstrap(objective, solved, draws)

    def replication(self) -> Replication:
        """What a study needs to repeat this fit on other outcomes."""
        objective = self._objective
        source = self._source

        def refit(y: PyTree, search: bool) -> Estimate:
            """From the user's own start, which decides where a loss with several minima ends."""
            start: AnyArray = self._require_every_estimate().eta
            if search and source.init is not None:
                start = objective.space.unconstrain(source.init)
            drawn = objective.with_outcomes(y)
            return Estimate(drawn, kernel.fit(drawn, start, thorough=search))

        name = objective.units.response
        return Replication(
            outcomes=self._observations.data if name is None else self._observations.data[name],
            kept=self._observations.table.kept,
            refit=refit,
            inverse=None if name is None or self._observations.stacked else Inverse(name),
            weights=self._observations.weights,
            is_repeatable=not (source.is_adapted or objective.space.undetermined),
            is_revised=True,
        )

    @property
    def _as_named(self) -> Objective:
        """Data are drawn from the family that the user named, whatever the fit allowed for."""
        named = self._source.named
        return self._objective if named is None else named.rescored(self._objective, scores.log)

    def _at(self, solved: kernel.Solved) -> Self:
        return type(self)(self._objective, solved, self._source)

    @property
    def _robustness(self) -> Robustness:
        return Robustness(self._objective, self._estimate().solved, self._source)

    def _require_every_estimate(self) -> kernel.Solved:
        if self._objective.space.undetermined:
            raise FitError(
                "The data are separated, so this fit is no model to draw from or to refit. Drop "
                "the term that separates them."
            )
        return self._estimate().solved

    def _require_every_error(self) -> None:
        if self._objective.space.undetermined or not self._solved.scores_span:
            raise FitError(
                "That likelihood needs an estimate of each parameter, more clusters than "
                "parameters, and no row or cluster that decides one alone. Use conf_int or test."
            )

    def _minimum(self) -> kernel.Solved:
        if isinstance(self._objective, Equations):
            raise ValueError("Estimating equations have no loss. Use test() or empirical_loglik().")
        return self._estimate().solved
