"""The result of a scoring rule, loss or composite likelihood fit."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from jaxrob.inference import kernel
from jaxrob.inference.batch import Batch, Bootstrap
from jaxrob.inference.checks import FitError, fitted_rows, require_probability
from jaxrob.inference.confidence import ConfidenceDistribution, ProfileWarning
from jaxrob.inference.estimate import Estimate, Target, estimates_and_errors
from jaxrob.inference.hypotheses import TestResult
from jaxrob.inference.kernel import Solved
from jaxrob.inference.objective import Objective
from jaxrob.numerics.precision import require_float64
from jaxrob.report.summary import Summarised, Summary, interval_columns, interval_table
from jaxrob.scores.rules import Rule
from jaxrob.simulation.runner import require_count, run_batch
from jaxrob.tables.units import Units


class Fit(Summarised):
    """Estimates, with their sandwich covariance, confidence distributions and tests."""

    def __init__(
        self,
        title: str,
        objective: Objective,
        solved: Solved,
        units: Units,
        rescore: Callable[[Rule], dict[str, Any]] | None,
    ) -> None:
        self._title, self._objective, self._solved = title, objective, solved
        self._units, self._rescore = units, rescore
        self._labels = pd.Index(objective.space.labels)
        self.converged = bool(solved.converged)
        self.nobs = len(units.table)
        self.information = objective.information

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
        return float(self._solved.value)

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

    def confidence(self, target: Target, *, nu: str | None = None) -> ConfidenceDistribution:
        """The confidence distribution of a parameter, or of ``target(p)``.

        ``nu`` says where the root's scaling ν is taken: at the "constrained" estimate or at the
        "estimate". The default is "constrained", except with empirical information.
        """
        return ConfidenceDistribution(self._estimate(), target, nu)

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

    def summary(self, alpha: float = 0.05) -> Summary:
        """The estimates with their intervals and p-values."""
        facts = {"Units": self._units.table.describe_rows(), "Information": self.information}
        if not self.converged:
            return Summary(self._title, facts | {"Converged": "NO"}, {}, [_NOT_CONVERGED])
        space = self._objective.space
        with warnings.catch_warnings(
            record=True, action="always", category=ProfileWarning
        ) as caught:
            intervals, pvalues = self.conf_int(alpha), self.pvalues
        testable = (np.array(space.lows) < 0) & (np.array(space.highs) > 0)
        columns = {
            "estimate": self.params,
            "std err": self.bse,
            **interval_columns(intervals, alpha),
        }
        table = pd.DataFrame(columns | {"p": pvalues.where(testable)})
        if rejected := int(np.sum(self._solved.shares[: self.nobs] < 0.5)):
            facts["Information"] += (
                f" ({rejected} rejected {'row counts' if rejected == 1 else 'rows count'} for "
                "little)"
            )
        notes = ["Intervals and p-values are from the adjusted profile root."]
        notes += dict.fromkeys(str(warning.message) for warning in caught or ())
        return Summary(
            self._title, facts | {"Loss": f"{self.loss:.6g}"}, {"Parameters": table}, notes
        )

    def estimator(
        self, y: Any = None, *, score: Rule | None = None, weights: Any = None
    ) -> Estimate:
        """Fit again, as a pure function that works under ``jit``, ``vmap`` and ``grad``.

        ``y`` is a new response where the fit has a response column, and otherwise new data.
        """
        require_float64()
        objective = self._objective
        if score is not None:
            if self._rescore is None:
                raise ValueError(
                    "score= needs a model, and this fit has a bare loss. Use jaxrob.fit."
                )
            objective = replace(objective, **self._rescore(score))
        if weights is not None:
            weights = fitted_rows(
                weights, self._units.table.kept, (self.nobs,), "weights", batched=False
            )
            padding = len(objective.weights) - self.nobs
            objective = replace(objective, weights=jnp.pad(weights.astype(float), (0, padding)))
        if y is not None:
            objective = _with_outcomes(objective, self._outcomes(y, batched=False))
        return Estimate(objective, kernel.fit(objective, self._estimate().solved.eta))

    def simulate(
        self, count: int, *, seed: int = 0, params: Mapping[str, Any] | None = None
    ) -> Any:
        """Draw ``count`` responses from the model, or whole data sets where there is no response.

        ``params`` replaces some of the estimates. A fit with no way to sample resamples its units.
        """
        require_count(count)
        objective, theta = self._objective, np.array(self._estimate().solved.theta)
        if objective.sampler is None:
            if params is not None or np.ptp(self._units.weights):
                raise ValueError(
                    "Simulating with params= or with case weights needs a sampler. Fit with "
                    "sample=."
                )
            rows = np.random.default_rng(seed).integers(self.nobs, size=(count, self.nobs))
            if objective.response is not None:
                raise ValueError("The model's distribution has no sample(key) method. Give it one.")
            return jax.tree.map(lambda column: column[rows], self._units.data)
        if params is not None:
            positions, values = objective.space.select(params)
            theta[positions] = values
        shared = (objective, theta, jax.random.key(seed))
        draws = run_batch(_draw, shared, np.arange(count), result=objective.outcomes)
        return jax.tree.map(lambda column: column[:, : self.nobs], draws)

    def refit(self, y: Any) -> Batch:
        """Fit each of many responses or data sets, stacked as `simulate` returns them."""
        require_float64()
        outcomes = jax.tree.map(np.asarray, self._outcomes(y, batched=True))
        params, bse, converged = run_batch(
            _refit, (self._objective, self._estimate().solved.eta), outcomes
        )
        return Batch(
            pd.DataFrame(params, columns=self._labels),
            pd.DataFrame(bse, columns=self._labels),
            converged,
        )

    def bootstrap(self, count: int, *, seed: int = 0) -> Bootstrap:
        """Refit to ``count`` data sets from `simulate`."""
        return Bootstrap(**vars(self.refit(self.simulate(count, seed=seed))))

    def _estimate(self) -> Estimate:
        if not self.converged:
            raise FitError(_NOT_CONVERGED)
        return Estimate(self._objective, self._solved)

    def _matrix(self, values: Any) -> pd.DataFrame:
        return pd.DataFrame(np.array(values), self._labels, self._labels)

    def _outcomes(self, given: Any, *, batched: bool) -> Any:
        """New responses or data, checked against the fitted ones."""

        def conform(name: str, new: Any, old: Any) -> Any:
            new = fitted_rows(new, self._units.table.kept, old.shape, name, batched=batched)
            if new.dtype.kind == "f" and old.dtype.kind != "f":
                raise ValueError(
                    f"{name} has floats, but was fitted as whole numbers. Fit it as floats."
                )
            return new.astype(old.dtype)

        data, response = self._units.data, self._objective.response
        if response is not None or not isinstance(data, dict):
            return conform("y", given, data if response is None else data[response])
        if missing := [
            name
            for name in data
            if name not in getattr(given, "columns", given if isinstance(given, Mapping) else ())
        ]:
            raise ValueError(
                f"The new data lack {missing[0]!r}. Give a dict with {', '.join(data)}."
            )
        return {name: conform(repr(name), given[name], old) for name, old in data.items()}


_NOT_CONVERGED = (
    "The fit did not converge, so it has no estimates. Give an init nearer the minimum."
)


def _with_outcomes(objective: Objective, outcomes: Any) -> Objective:
    rows = np.arange(len(objective.weights))
    return objective.with_outcomes(
        jax.tree.map(lambda a: a[np.minimum(rows, len(a) - 1)], outcomes)
    )


def _draw(shared: tuple[Objective, Array, Array], index: Array) -> Any:
    objective, theta, key = shared
    return objective.draw(jax.random.fold_in(key, index), theta)


def _refit(shared: tuple[Objective, Array], outcomes: Any) -> tuple[Array, Array, Array]:
    objective, start = shared
    solved = kernel.fit(_with_outcomes(objective, outcomes), start)
    return *estimates_and_errors(solved), solved.converged
