"""What a method returned for one data set, with the interface of a compiled estimate."""

import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxrob.inference.checks import FitError
from jaxrob.inference.fitted import Fitted
from jaxrob.mixed.result import MixedFit
from jaxrob.studies.methods import OUTPUTS, Interval, Outcomes, Question, Test, checked, elements

_RETURNS = (
    "Return a jaxrob or statsmodels fit; a number or a SciPy test, if there is one target; or a "
    "dict by target, of estimates or of dicts with some of 'estimate', 'lower' and 'upper'."
)


def outcomes_of(result: Any, method: Interval, question: Question) -> Outcomes:
    """For the targets that the result has."""
    if not getattr(result, "converged", True):
        raise FitError("The fit did not converge.")
    if isinstance(result, Fitted):
        return _analysed(_ScoringFit(result), method, question)
    if isinstance(result, MixedFit):
        return _analysed(_MixedFit(result), method, question)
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


def _analysed(fit: Any, method: Interval, question: Question) -> Outcomes:
    known = elements(fit.params | getattr(fit, "components", {}))
    targets = {n: t for n, t in question.targets.items() if callable(t) or t in known}
    if not targets or (isinstance(method, Test) and targets != question.targets):
        raise ValueError(f"Its fit lacks a target. It has {', '.join(map(repr, known))}.")
    return method.analyse(fit, question._replace(targets=targets))


def _outputs(value: Any, label: str, question: Question) -> Mapping[str, Any]:
    if isinstance(value, Mapping | pd.Series):
        return dict(value)
    if isinstance(value, numbers.Real) or getattr(value, "shape", None) == ():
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


def _as_arrays(values: Any) -> dict[str, Any]:
    return {name: np.asarray(value) for name, value in values.items()}


def _renamed(values: Any) -> dict[str, Any]:
    """statsmodels calls the intercept "const" where there is no formula."""
    return {"Intercept" if name == "const" else name: value for name, value in values.items()}


class _ScoringFit(NamedTuple):
    """A parameter that the data leave without an interval has NaN, and spares the others."""

    fit: Any

    @property
    def params(self) -> dict[str, Any]:
        return _as_arrays(self.fit._objective.space.for_users(self.fit._solved.theta))

    def pvalue(self, target: Any, value: float, **options: Any) -> float:
        try:
            return self.fit.confidence(target, **options).pvalue(value)
        except FitError:
            return np.nan

    def interval(self, target: Any, level: float, **options: Any) -> tuple[float, float]:
        try:
            return self.fit.confidence(target, **options).interval(level)
        except FitError:
            return np.nan, np.nan

    def test(self, null: Mapping[str, float], **options: Any) -> Any:
        return self.fit.test(null, **options)


class _MixedFit(NamedTuple):
    fit: MixedFit

    @property
    def params(self) -> dict[str, Any]:
        return _as_arrays(self.fit.params)

    @property
    def components(self) -> dict[str, Any]:
        return _as_arrays(self.fit.components)

    def pvalue(self, name: str, value: float) -> Any:
        return self.fit.test({name: value}).pvalue

    def interval(self, name: str, level: float) -> Any:
        return self.fit.conf_int(1 - level).loc[name].to_numpy()

    def test(self, null: Mapping[str, float]) -> Any:
        return self.fit.test(null)


class _Tested(NamedTuple):
    pvalue: float


class _StatsmodelsFit(NamedTuple):
    """Its own Wald intervals and tests, against t and F where it uses those."""

    fit: Any

    @property
    def params(self) -> dict[str, Any]:
        return _as_arrays(_renamed(self.fit.params))

    def pvalue(self, name: Any, value: float) -> float:
        return self.test({name: value}).pvalue

    def interval(self, name: Any, level: float) -> Any:
        return np.asarray(self.fit.conf_int(1 - level))[self._positions([name])[0]]

    def test(self, null: Mapping[Any, float]) -> _Tested:
        from scipy.special import chdtrc, fdtrc

        places = self._positions(list(null))
        gap = self.fit.params.to_numpy()[places] - list(null.values())
        wald = gap @ np.linalg.solve(np.asarray(self.fit.cov_params())[np.ix_(places, places)], gap)
        if not self.fit.use_t:
            return _Tested(chdtrc(len(gap), wald))
        df = getattr(self.fit, "df_resid_inference", self.fit.df_resid)
        return _Tested(fdtrc(len(gap), df, wald / len(gap)))

    def _positions(self, names: list[Any]) -> list[int]:
        if any(map(callable, names)):
            raise ValueError("A statsmodels fit has no interval for a function. Return a dict.")
        return [list(self.params).index(name) for name in names]
