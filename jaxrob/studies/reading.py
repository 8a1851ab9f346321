"""What a method returned for one data set, with the interface of a compiled estimate."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jax import Array

from jaxrob.checks import FitError
from jaxrob.results.answers import Answers
from jaxrob.results.base import Result
from jaxrob.results.tails import f_tail
from jaxrob.results.tests import TestResult
from jaxrob.studies.methods import OUTPUTS, Interval, Outcomes, Question, Test, checked, elements

_RETURNS = (
    "Return a jaxrob or statsmodels fit; a number or a SciPy test, if there is one target; or a "
    "dict by target, of estimates or of dicts with some of 'estimate', 'lower' and 'upper'."
)


def outcomes_of(result: Any, method: Interval, question: Question) -> Outcomes:
    """For the targets that the result has."""
    # Only other libraries' results have to be recognised by what they offer.
    if hasattr(result, "converged") and not result.converged:
        raise FitError("The fit did not converge.")
    if isinstance(result, Result):
        return _analysed(result.answers(), method, question)
    if hasattr(result, "cov_params") and isinstance(result.params, pd.Series):
        return _analysed(_StatsmodelsFit(result), method, question)
    if isinstance(result, Mapping | pd.Series) and not set(result.keys()) <= set(OUTPUTS):
        found = {
            name: value for name, value in _renamed(result).items() if name in question.targets
        }
    elif len(question.targets) == 1:
        found = dict.fromkeys(question.targets, result)
    else:
        found = {}
    if not found:
        raise ValueError(f"Its {type(result).__name__} names no target. {_RETURNS}")
    return checked({n: _outputs(value, n, question) for n, value in found.items()}, question, np)


def _analysed(fit: Answers, method: Interval, question: Question) -> Outcomes:
    known = elements(fit.params | fit.components)
    targets = {n: t for n, t in question.targets.items() if callable(t) or t in known}
    if not targets or (isinstance(method, Test) and targets != question.targets):
        raise ValueError(f"Its fit lacks a target. It has {', '.join(map(repr, known))}.")
    return method.analyse(fit, question._replace(targets=targets))


def _outputs(value: Any, label: str, question: Question) -> Mapping[str, Any]:
    if isinstance(value, Mapping | pd.Series):
        return dict(value)
    if isinstance(value, numbers.Real) or (hasattr(value, "shape") and value.shape == ()):
        return {"estimate": value}
    outputs = {}
    # SciPy's results do not say which null they tested, so take it for the scenario's.
    if hasattr(value, "pvalue") and label in question.null:
        outputs["null_pvalue"] = value.pvalue
    if hasattr(value, "confidence_interval") and question.level is not None:
        outputs["lower"], outputs["upper"] = value.confidence_interval(question.level)
    if hasattr(value, "confidence_interval") and hasattr(value, "df"):  # a t test
        # At the level ½, a one-sided interval ends at the estimate.
        outputs["estimate"] = np.ma.masked_invalid(value.confidence_interval(0.5)).mean()
    if hasattr(value, "slope"):
        outputs["estimate"] = value.intercept if label == "Intercept" else value.slope
    if not outputs:
        advice = (
            "Give the scenario the null that it tests." if hasattr(value, "pvalue") else _RETURNS
        )
        raise ValueError(f"Its {type(value).__name__} says nothing of {label!r}. {advice}")
    return outputs


def _renamed(values: Any) -> dict[str, Any]:
    """statsmodels calls the intercept "const" where there is no formula."""
    return {"Intercept" if name == "const" else name: value for name, value in values.items()}


@dataclass(frozen=True)
class _StatsmodelsFit(Answers):
    """Its own Wald intervals and tests, against t and F where it uses those."""

    fit: Any

    @property
    def params(self) -> dict[str, Any]:
        return {name: np.asarray(value) for name, value in _renamed(self.fit.params).items()}

    def pvalue(self, name: Any, value: float) -> Array | float:
        return self.test({name: value}).pvalue

    def interval(self, name: Any, level: float) -> Any:
        return np.asarray(self.fit.conf_int(1 - level))[self._positions([name])[0]]

    def test(self, null: Mapping[Any, float]) -> TestResult:
        places = self._positions(list(null))
        gap = self.fit.params.to_numpy()[places] - list(null.values())
        wald = gap @ np.linalg.solve(np.asarray(self.fit.cov_params())[np.ix_(places, places)], gap)
        df = np.inf
        if self.fit.use_t:  # a cluster covariance has degrees of freedom of its own
            is_clustered = hasattr(self.fit, "df_resid_inference")
            df = self.fit.df_resid_inference if is_clustered else self.fit.df_resid
        statistic = wald / len(gap)
        return TestResult.of_f(statistic, len(gap), df, f_tail(statistic, len(gap), df))

    def _positions(self, names: list[Any]) -> list[int]:
        if any(map(callable, names)):
            raise ValueError("A statsmodels fit has no interval for a function. Return a dict.")
        return [list(self.params).index(name) for name in names]
