"""What a mixed fit has estimated, for its coefficients, levels and rows; and its refits."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import pandas as pd
from jax import Array
from jax.typing import ArrayLike
from numpy.typing import NDArray

from jaxrob.checks import fitted_rows, require_choice
from jaxrob.linear.coefficients import Coefficients
from jaxrob.linear.fit import FormulaFit
from jaxrob.linear.prediction import Prediction
from jaxrob.linear.responses import NormalResponse, Response
from jaxrob.mixed.analysis import influence, leverage, prediction, resampling, sandwich, simulating
from jaxrob.mixed.analysis.component_intervals import noise_variances
from jaxrob.mixed.analysis.components import Names
from jaxrob.mixed.analysis.influence import Clustering, Influence
from jaxrob.mixed.analysis.prediction import MixedRows
from jaxrob.mixed.analysis.resampling import MixedBatch
from jaxrob.mixed.analysis.satterthwaite import satterthwaite
from jaxrob.mixed.estimate import MixedEstimate
from jaxrob.mixed.kernels.kernel import Details, Prepared, Solved
from jaxrob.mixed.setup.frame import Frame
from jaxrob.numerics.precision import require_float64
from jaxrob.report.summary import interval_table
from jaxrob.results.generation import Generator, Replication
from jaxrob.results.tests import TestResult
from jaxrob.results.uncertainty import Uncertainty
from jaxrob.tables.columns import TableLike

NOT_CONVERGED = (
    "The fit did not converge: the scoring equations do not hold, so its numbers are not "
    "estimates. Try a simpler random part, or another method."
)


class MixedFitted(FormulaFit):
    """Results for rows keep the labels and order of the user's."""

    _failure = NOT_CONVERGED
    _design: Frame

    def __init__(
        self,
        frame: Frame,
        prepared: Prepared,
        y: NDArray,
        solved: Solved,
        details: Details,
        method: str,
        settings: str,
    ) -> None:
        self._design = frame
        self._prepared = prepared.as_solved(solved)
        self._y = y
        self._solved = solved
        self._details = details
        self._settings = settings  # of the method, in words
        self._names = Names.of(frame, prepared.coordinates.term_order)
        self._clusterings: sandwich.Clusterings | None = None
        self.formula = frame.formula
        self.method = method
        self.converged = bool(solved.converged)
        self.sigma = float(solved.sigma)
        self.nobs = len(frame.table)

    @property
    def params(self) -> pd.Series:
        """The coefficients."""
        return pd.Series(self._solved.beta, self._design.fixed.names, copy=True)

    @property
    def bse(self) -> pd.Series:
        """Their standard errors."""
        return pd.Series(self._solved.errors, self._design.fixed.names)

    def cov_params(self) -> pd.DataFrame:
        """Their covariance."""
        return pd.DataFrame(np.array(self._solved.cov_beta), *[self._design.fixed.names] * 2)

    @property
    def tvalues(self) -> pd.Series:
        """The coefficients over their standard errors."""
        return self.params / self.bse

    @property
    def df(self) -> pd.Series:
        """Satterthwaite's degrees of freedom for each coefficient."""
        return self._t_tests(0.05)["df"].rename(None)

    @property
    def pvalues(self) -> pd.Series:
        """Two-sided p-values for each coefficient being zero."""
        return self._t_tests(0.05)["p"].rename(None)

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """t intervals of level 1 − ``alpha``."""
        table = self._t_tests(alpha)
        return interval_table(table["lower"], table["upper"], table.index)

    def test(self, null: Mapping[str, float]) -> TestResult:
        """The F test of the coefficients' values in ``null``."""
        positions, values = self._names.space.select(null)
        result = self._coefficients.f_test(np.eye(len(self.params))[positions], np.asarray(values))
        if math.isnan(result.pvalue):
            raise ValueError(
                f"The clusters are too few to test {len(positions)} contrasts at once with a "
                "sandwich. Test fewer, or use the model's own standard errors."
            )
        return jax.tree.map(float, result)

    @property
    def cov_re(self) -> dict[str, pd.DataFrame]:
        """The covariance of the random effects, by grouping factor."""
        covariances = self._names.by_group(self._solved.covariances)
        return {
            name: pd.DataFrame(np.array(c), *[self._design.effects(name)] * 2)
            for name, c in covariances.items()
        }

    @property
    def components(self) -> pd.Series:
        """The standard deviations and correlations of the random effects, and σ."""
        return self._names.components(self.sigma, self._solved.covariances).iloc[0].rename(None)

    @property
    def singular(self) -> dict[str, bool]:
        """For each grouping factor, whether a variance is zero or the covariance is singular."""
        spectra = self._solved.spectra
        return {
            name: any(spectra[t].logs[0] == 0 for t in terms) for name, terms in self._names.groups
        }

    @property
    def random_effects(self) -> dict[str, pd.DataFrame]:
        """The predicted effects of each level, by grouping factor."""
        return self._by_level(self._details.effects)

    @functools.cached_property
    def random_effects_se(self) -> dict[str, pd.DataFrame]:
        """The standard errors with which `random_effects` predicts the true effects."""
        return self._by_level(leverage.effect_errors(self._prepared, self._solved))

    @property
    def group_weights(self) -> dict[str, pd.DataFrame]:
        """Each level's robustness weight, by grouping factor. Correlated effects share theirs."""
        pairs = zip(self._details.level_weights, self._details.effects, strict=True)
        return self._by_level([np.broadcast_to(w[:, None], effects.shape) for w, effects in pairs])

    @property
    def resid(self) -> pd.Series:
        """The response less the fitted values."""
        return self._by_row(self._details.residuals)

    @property
    def wresid(self) -> pd.Series:
        """The residuals times √weight, which all have about the same variance."""
        return self.resid * np.sqrt(self._design.weights)

    @property
    def leverage(self) -> pd.Series:
        """The diagonal of the classical hat matrix, at the fitted variances."""
        rows = prediction.read_rows(self._design, None, random=True, new_levels=False)
        variances = leverage.relative_variances(self._prepared, self._solved, rows)
        return rows.fixed.labelled(self._design.weights * variances)

    def influence(self, group: str | None = None) -> Influence:
        """The coefficients' change and Cook's distance, for each row or level of ``group``."""
        self._require_convergence()
        prepared = self._prepared
        solved = self._solved
        names = self._design.fixed.names
        if group is None:
            changes = self._in_row_order(influence.row_changes(prepared, solved, self._details))
            return Influence.of(changes, solved, names, self.resid.index)
        levels = self._design.groupings[require_choice("group", group, self._design.groupings)]
        linear = influence.linearise(prepared, solved, self._details)
        deletions = influence.cluster_deletions(
            linear, prepared, Clustering.of(prepared, levels.codes)
        )
        changes = np.asarray(deletions.changes)[: levels.count]
        return Influence.of(changes, solved, names, levels.labels)

    @property
    def observation_weights(self) -> pd.Series:
        """Each row's robustness weight, from 1 down towards 0."""
        return self._by_row(self._details.row_weights)

    @property
    def design_weights(self) -> pd.Series:
        """Each row's weight for how outlying its covariates are: 1 for all but remote rows."""
        return self._by_row(self._prepared.problem.weighted(np.ones(len(self._y))))

    def predict(
        self,
        data: TableLike = None,
        *,
        random: bool = True,
        new_levels: bool = False,
        scale: str | None = None,
    ) -> pd.Series:
        """The mean response for each row of ``data``, by default the fitted table.

        ``random=False`` leaves out the random effects. With ``new_levels=True`` a level that the
        fit never saw gets the population value. A row that misses a value gets NaN.
        ``scale="response"`` undoes a left side like ``log(y)``.
        """
        rows = prediction.read_rows(self._design, data, random=random, new_levels=new_levels)
        return self._predicted(rows).means(scale)

    def predict_interval(
        self,
        data: TableLike = None,
        *,
        kind: str = "confidence",
        alpha: float = 0.05,
        random: bool = True,
        new_levels: bool = False,
        weights: ArrayLike = 1.0,
        scale: str | None = None,
    ) -> pd.DataFrame:
        """`predict`, with a "confidence" interval for a mean or a "prediction" one for a value.

        ``weights`` are the precisions of those values. With ``random=False`` the mean is the
        population's, and a response comes from new levels.
        """
        of_population = not random and kind == "confidence"
        rows = prediction.read_rows(
            self._design, data, random=random, new_levels=new_levels, slopes=not of_population
        )
        if of_population:
            errors = self._coefficients.errors(rows.fixed.matrix)
        else:
            errors = np.sqrt(leverage.mean_variances(self._prepared, self._solved, rows))
        response = NormalResponse(self.sigma, rows.precisions(weights))
        return self._predicted(rows).intervals(
            errors, self._coefficients, response, kind, alpha, scale
        )

    def estimator(self, y: Any = None) -> MixedEstimate:
        """Fit the response ``y``, as a pure function for ``jit``, ``vmap`` and ``grad``."""
        require_float64()
        y = self._y if y is None else self._responses(y, batched=False)
        solved, found = resampling.estimate(self._prepared, self._clusterings, y)
        return MixedEstimate(self._prepared, y, solved, found, self._names)

    def simulate(
        self, count: int, *, seed: int = 0, params: Mapping[str, Any] | None = None
    ) -> NDArray:
        """Draw ``count`` responses, with new random effects, as the rows of an array.

        ``params`` replaces some estimates: coefficients by name, "sigma", and a covariance by the
        name of its grouping factor.
        """
        return simulating.simulate(self._design, self._truth(params), count, seed)

    def generator(self, params: Mapping[str, Any] | None = None) -> Generator:
        """The model as a pure function: ``generator().draw(key)`` is one response."""
        return simulating.generator(self._design, self._names, self._truth(params))

    def refit(self, y: Any) -> MixedBatch:
        """Fit each row of ``y`` as a response."""
        require_float64()
        responses = np.asarray(self._responses(y, batched=True))
        return resampling.refit(self._prepared, self._clusterings, self._names, responses)

    def replication(self) -> Replication:
        """What a study needs to repeat this fit on other responses."""
        frame = self._design
        plain = Replication(
            outcomes=frame.response,
            kept=frame.table.kept,
            refit=lambda y, search: self.estimator(y),
            inverse=None,
            weights=frame.weights,
            is_revised=self._prepared.screens,
        )
        return frame.with_left_side(plain)

    @functools.cached_property
    def _coefficients(self) -> Coefficients:
        self._require_convergence()
        return self._with_uncertainty(satterthwaite(self._prepared, self._y, self._solved))

    def _with_uncertainty(self, uncertainty: Uncertainty) -> Coefficients:
        solved = self._solved
        on_host = jax.device_get(uncertainty)
        return Coefficients(solved.beta, solved.transform, solved.whitened_covariance, on_host)

    @property
    def _response(self) -> Response:
        return NormalResponse(self.sigma, self._design.weights)

    @property
    def _robustness_weights(self) -> pd.Series:
        return self.observation_weights * self.design_weights

    def _predicted(self, rows: MixedRows) -> Prediction:
        order = np.argsort(self._prepared.coordinates.term_order)
        effects = [self._details.effects[t] for t in order]
        return Prediction(rows.fixed, rows.mean(self._solved.beta, effects), self._scales)

    def _noises(self) -> dict[str, float]:
        """The variance with which a level shows each effect, by its standard deviation's name."""
        variances = [np.diag(noise) for noise in noise_variances(self._prepared, self._solved)]
        deviations = self._names.components(0.0, variances).iloc[0]
        return {n: value**2 for n, value in deviations.items() if n.startswith(("sd(", "sigma"))}

    def _truth(self, params: Mapping[str, Any] | None) -> dict[str, Any]:
        self._require_convergence()
        return simulating.read_truth({**self.params, "sigma": self.sigma, **self.cov_re}, params)

    def _t_tests(self, alpha: float) -> pd.DataFrame:
        names = self._design.fixed.names
        return self._coefficients.t_tests(np.eye(len(names)), names, alpha)

    def _responses(self, y: Any, *, batched: bool) -> Any:
        y = fitted_rows(y, self._design.table.kept, (self.nobs,), "y", batched=batched)
        return self._prepared.coordinates.padded(y)

    def _in_row_order(self, values: NDArray | Array) -> NDArray:
        placed = np.empty(values.shape)
        placed[self._prepared.coordinates.order] = values
        return placed[: self.nobs]

    def _by_row(self, values: NDArray | Array) -> pd.Series:
        return pd.Series(self._in_row_order(values), self._design.table.index)

    def _by_level(self, values: Sequence[NDArray | Array]) -> dict[str, pd.DataFrame]:
        tables = {}
        for name, terms in self._names.groups:
            labels = self._design.groupings[name].labels
            columns = np.hstack([values[t][: len(labels)] for t in terms])
            tables[name] = pd.DataFrame(columns, labels, self._design.effects(name))
        return tables
