"""The result of a mixed model fit."""

import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxrob.formulas.fixed import predictors
from jaxrob.formulas.grid import Grid
from jaxrob.formulas.hypotheses import term_hypotheses
from jaxrob.inference.checks import FitError, fitted_rows, require_choice
from jaxrob.inference.generation import Generator, Replication
from jaxrob.inference.parameters import read_init
from jaxrob.inference.references import TestResult
from jaxrob.mixed import influence, leverage, prediction, resampling, sandwich, summary
from jaxrob.mixed.bootstrap import MixedBootstrap, bootstrap
from jaxrob.mixed.components import Names
from jaxrob.mixed.contrasts import Coefficients, read_contrasts
from jaxrob.mixed.estimate import MixedEstimate
from jaxrob.mixed.frame import Frame
from jaxrob.mixed.influence import Clustering, Influence
from jaxrob.mixed.kernel import Details, Model, Parameters
from jaxrob.mixed.marginal import MarginalMeans
from jaxrob.mixed.plots import MixedPlots
from jaxrob.mixed.resampling import MixedBatch
from jaxrob.mixed.satterthwaite import Uncertainty, uncertainty
from jaxrob.numerics.precision import require_float64
from jaxrob.report.summary import Summarised, Summary, interval_table

NOT_CONVERGED = (
    "The fit did not converge: the scoring equations do not hold, so its numbers are not "
    "estimates. Try a simpler random part, or another method."
)


class MixedFit(Summarised):
    """A fitted linear mixed model. Results for rows keep the labels and order of the user's."""

    def __init__(
        self,
        frame: Frame,
        model: Model,
        y: NDArray,
        fitted: Parameters,
        details: Details,
        method: str,
        settings: str,
    ) -> None:
        self._frame, self._model, self._y = frame, model, y
        self._fitted, self._details, self._settings = fitted, details, settings
        self._facts: dict[str, str] = {}
        self._clusterings: sandwich.Clusterings | None = None
        self.aliased = frame.fixed.aliased
        self.formula, self.method = frame.formula, method
        self.converged = bool(fitted.converged)
        self.sigma = float(fitted.sigma)
        self.nobs = len(frame.table)

    @property
    def params(self) -> pd.Series:
        """The coefficients."""
        return pd.Series(self._fitted.beta, self._frame.fixed.names, copy=True)

    @property
    def bse(self) -> pd.Series:
        """Their standard errors."""
        return pd.Series(self._fitted.errors, self._frame.fixed.names)

    def cov_params(self) -> pd.DataFrame:
        """Their covariance."""
        return pd.DataFrame(np.array(self._fitted.cov_beta), *[self._frame.fixed.names] * 2)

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

    def contrast(self, contrasts: Any, alpha: float = 0.05) -> pd.DataFrame:
        """t tests and intervals for linear contrasts of the coefficients.

        Give weights by name, as a dict or as a DataFrame with a row for each contrast, or a matrix.
        """
        return self._coefficients.t_tests(*read_contrasts(contrasts, self._frame.fixed), alpha)

    def anova(self) -> pd.DataFrame:
        """A type III F test for each term of the fixed part; NaN where it is not estimable."""
        return self._coefficients.f_tests(term_hypotheses(self._frame.fixed))

    def marginal_means(
        self,
        by: str | Sequence[str],
        *,
        at: Mapping[str, Any] | None = None,
        slope: str | None = None,
        alpha: float = 0.05,
    ) -> MarginalMeans:
        """The population mean at each level of ``by``, or its derivative in the column ``slope``.

        Other factors are averaged with equal weights, and covariates are held at their means,
        unless ``at`` gives their values.
        """
        fixed = self._frame.fixed
        grid = Grid.of(fixed, self._frame.table, [by] if isinstance(by, str) else by, at or {})
        title = "Marginal means" if slope is None else f"Marginal slopes in {slope}"
        averages = grid.means() if slope is None else grid.slopes(slope)
        return MarginalMeans(title, grid.held, self._coefficients, fixed.aliasing, averages, alpha)

    def test_variance(
        self, group: str, effect: str | None = None, *, count: int = 999, seed: int = 0
    ) -> resampling.VarianceTest:
        """Test that one effect of ``group`` has no variance, by ``count`` simulated refits."""
        return resampling.variance_test(self, self._frame, group, effect, count, seed)

    def test(self, null: Mapping[str, float]) -> TestResult:
        """The F test of the coefficients' values in ``null``. Its df is the denominator's."""
        positions, values = self._names.space.select(null)
        return self._coefficients.f_test(np.eye(len(self.params))[positions], np.asarray(values))

    def with_sandwich(self, cluster: Any = None) -> "MixedFit":
        """This fit, with standard errors and tests that hold if the random part is wrong.

        ``cluster`` is a grouping factor's name or a label for each row. By default it is the
        outermost factor, or all of those that cross. Its refits have the sandwich too.
        """
        self._require_convergence()
        groupings, fit = sandwich.read_clusters(self._frame, cluster), copy.copy(self)
        fit._clusterings = sandwich.Clusterings.of(self._model, groupings)
        fit._fitted, found = jax.device_get(
            sandwich.with_sandwich(self._model, self._fitted, self._details, fit._clusterings)
        )
        fit._coefficients = fit._with_uncertainty(found)
        fit._facts = {"Errors": "cluster sandwich by " + " and ".join(g.name for g in groupings)}
        return fit

    @property
    def cov_re(self) -> dict[str, pd.DataFrame]:
        """The covariance of the random effects, by grouping factor."""
        covariances = self._names.by_group(self._fitted.covariances)
        return {
            name: pd.DataFrame(np.array(c), *[self._frame.effects(name)] * 2)
            for name, c in covariances.items()
        }

    @property
    def components(self) -> pd.Series:
        """The standard deviations and correlations of the random effects, and σ."""
        return self._names.components(self.sigma, self._fitted.covariances).iloc[0].rename(None)

    @property
    def singular(self) -> dict[str, bool]:
        """For each grouping factor, whether a variance is zero or the covariance is singular."""
        spectra = self._fitted.spectra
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
        return self._by_level(leverage.effect_errors(self._model, self._fitted))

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
        return self.resid * np.sqrt(self._frame.weights)

    @property
    def leverage(self) -> pd.Series:
        """The diagonal of the classical hat matrix, at the fitted variances."""
        rows = prediction.read_rows(self._frame, None, random=True, new_levels=False)
        return rows.labelled(
            self._frame.weights * leverage.quadratic_forms(self._model, self._fitted, rows)
        )

    def influence(self, group: str | None = None) -> Influence:
        """The coefficients' change and Cook's distance, for each row or level of ``group``."""
        self._require_convergence()
        model, fitted, names = self._model, self._fitted, self._frame.fixed.names
        if group is None:
            changes = self._in_row_order(influence.row_changes(model, fitted, self._details))
            return Influence.of(changes, fitted, names, self.resid.index)
        levels = self._frame.groupings[require_choice("group", group, self._frame.groupings)]
        linear = influence.linearise(model, fitted, self._details)
        deletions = influence.cluster_deletions(linear, model, Clustering.of(model, levels.codes))
        changes = np.asarray(deletions.changes)[: levels.count]
        return Influence.of(changes, fitted, names, levels.labels)

    def down_weighted(self, count: int = 10, below: float = 0.8) -> pd.DataFrame:
        """Up to ``count`` rows, and levels of each factor, with weights under ``below``."""
        return summary.down_weighted(self, count, below)

    @property
    def plot(self) -> MixedPlots:
        """Diagnostic plots: ``residuals()``, ``qq()`` and ``effects(group)``."""
        return MixedPlots(self)

    @property
    def fittedvalues(self) -> pd.Series:
        """The fitted values, with the offset and the random effects."""
        return self.predict()

    @property
    def observation_weights(self) -> pd.Series:
        """Each row's robustness weight, from 1 down towards 0."""
        return self._by_row(self._details.row_weights)

    @property
    def design_weights(self) -> pd.Series:
        """Each row's weight for how outlying its covariates are: all 1 unless asked for."""
        return self._by_row(self._model.problem.weighted(np.ones(len(self._y))))

    def predict(
        self, data: Any = None, *, random: bool = True, new_levels: bool = False
    ) -> pd.Series:
        """The mean response for each row of ``data``, by default the fitted table.

        ``random=False`` leaves out the random effects. With ``new_levels=True`` a level that the
        fit never saw gets the population value. A row that misses a value gets NaN.
        """
        rows = prediction.read_rows(self._frame, data, random=random, new_levels=new_levels)
        return rows.labelled(
            rows.mean(self._fitted.beta, self._in_formula_order(self._details.effects))
        )

    def predict_interval(
        self,
        data: Any = None,
        *,
        kind: str = "confidence",
        alpha: float = 0.05,
        random: bool = True,
        new_levels: bool = False,
        weights: Any = 1.0,
    ) -> pd.DataFrame:
        """`predict`, with a "confidence" interval for a mean or a "prediction" one for a value.

        ``weights`` are the precisions of those values. With ``random=False`` the mean is the
        population's, and a response comes from new levels.
        """
        require_choice("kind", kind, ("confidence", "prediction"))
        population = not random and kind == "confidence"
        rows = prediction.read_rows(
            self._frame, data, random=random, new_levels=new_levels, slopes=not population
        )
        if population:
            variances = self._coefficients.variances(rows.fixed)
        else:
            variances = leverage.mean_variances(self._model, self._fitted, rows)
        if kind == "prediction":
            variances = variances + self.sigma**2 / rows.precisions(weights)
        mean = rows.mean(self._fitted.beta, self._in_formula_order(self._details.effects))
        return rows.intervals(mean, variances, self._coefficients, alpha)

    def summary(self, alpha: float = 0.05) -> Summary:
        """The coefficients, the variance components, and what was down-weighted."""
        facts = {
            "Formula": self._frame.formula,
            "Method": self.method + self._settings,
            "Rows": self._frame.table.describe_rows(),
            "Groups": ", ".join(
                f"{name} ({g.count:,})" for name, g in self._frame.groupings.items()
            ),
            **self._facts,
        }
        title = "Linear mixed model" if self.method == "REML" else "Robust linear mixed model"
        if not self.converged:
            return Summary(title, facts | {"Converged": "NO"}, {}, [NOT_CONVERGED])
        tables, notes = summary.tables_and_notes(self, self._names, alpha)
        return Summary(title, facts, tables, self._frame.fixed.notes + notes)

    def estimator(self, y: Any = None) -> MixedEstimate:
        """Fit the response ``y``, as a pure function for ``jit``, ``vmap`` and ``grad``."""
        require_float64()
        y = self._y if y is None else self._responses(y, batched=False)
        fitted, spread = resampling.estimate(self._model, self._clusterings, y)
        return MixedEstimate(self._model, y, fitted, spread, self._names)

    def simulate(
        self, count: int, *, seed: int = 0, params: Mapping[str, Any] | None = None
    ) -> NDArray:
        """Draw ``count`` responses, with new random effects, as the rows of an array.

        ``params`` replaces some estimates: coefficients by name, "sigma", and a covariance by the
        name of its grouping factor.
        """
        return resampling.simulate(self._frame, self._truth(params), count, seed)

    def generator(self, params: Mapping[str, Any] | None = None) -> Generator:
        """The model as a pure function: ``generator().draw(key)`` is one response."""
        return resampling.generator(self._frame, self._names, self._truth(params))

    def refit(self, y: Any) -> MixedBatch:
        """Fit each row of ``y`` as a response."""
        require_float64()
        responses = np.asarray(self._responses(y, batched=True))
        return resampling.refit(self._model, self._clusterings, self._names, responses)

    def bootstrap(self, count: int, *, kind: str = "parametric", seed: int = 0) -> MixedBootstrap:
        """Refit to ``count`` responses from `simulate`, or "wild" ones that keep the outliers."""
        return bootstrap(self, self._frame, count, kind, seed)

    @functools.cached_property
    def _coefficients(self) -> Coefficients:
        self._require_convergence()
        spread = uncertainty(self._model, self._y, self._fitted)
        return self._with_uncertainty(jax.device_get(spread))

    def _with_uncertainty(self, spread: Uncertainty | sandwich.Sandwich) -> Coefficients:
        fitted = self._fitted
        return Coefficients(fitted.beta, fitted.transform, fitted.whitened_covariance, spread)

    @functools.cached_property
    def _names(self) -> Names:
        order, terms = self._model.coordinates.term_order, self._frame.terms
        groups = tuple(
            (name, tuple(k for k, i in enumerate(order) if terms[i].grouping.name == name))
            for name in self._frame.groupings
        )
        return Names(
            read_init(dict.fromkeys(self._frame.fixed.names, 0.0))[0],
            groups,
            tuple(tuple(terms[i].names) for i in order),
            tuple(terms[i].pattern for i in order),
        )

    @property
    def _replication(self) -> Replication:
        frame = self._frame
        plain = Replication(
            frame.response, frame.table.kept, lambda y, _: self.estimator(y), None, frame.weights
        )
        covariates = predictors(frame.parts, frame.table.columns)
        return plain.of_formula(frame.fixed.response, frame.table, covariates)

    def _truth(self, params: Mapping[str, Any] | None) -> dict[str, Any]:
        self._require_convergence()
        return resampling.read_truth({**self.params, "sigma": self.sigma, **self.cov_re}, params)

    def _t_tests(self, alpha: float) -> pd.DataFrame:
        names = self._frame.fixed.names
        return self._coefficients.t_tests(np.eye(len(names)), names, alpha)

    def _require_convergence(self) -> None:
        if not self.converged:
            raise FitError(NOT_CONVERGED)

    def _responses(self, y: Any, *, batched: bool) -> Any:
        y = fitted_rows(y, self._frame.table.kept, (self.nobs,), "y", batched=batched)
        return self._model.coordinates.padded(y)

    def _in_formula_order(self, values: list[Any]) -> list[Any]:
        return [values[k] for k in np.argsort(self._model.coordinates.term_order)]

    def _in_row_order(self, values: Any) -> NDArray:
        placed = np.empty(values.shape)
        placed[self._model.coordinates.order] = values
        return placed[: self.nobs]

    def _by_row(self, values: Any) -> pd.Series:
        return pd.Series(self._in_row_order(values), self._frame.table.index)

    def _by_level(self, values: list[Any]) -> dict[str, pd.DataFrame]:
        tables = {}
        for name, terms in self._names.groups:
            labels = self._frame.groupings[name].labels
            columns = np.hstack([values[t][: len(labels)] for t in terms])
            tables[name] = pd.DataFrame(columns, labels, self._frame.effects(name))
        return tables
