"""The way in to mixed models."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jaxrob.inference.checks import ConvergenceWarning, FitError, require_choice
from jaxrob.mixed import kernel
from jaxrob.mixed.calibrated import Calibrated
from jaxrob.mixed.das import DasTau, DasVar
from jaxrob.mixed.design import build_problem
from jaxrob.mixed.design_weights import leverage_weights
from jaxrob.mixed.frame import read_frame
from jaxrob.mixed.methods import Method, Reml
from jaxrob.mixed.problem import Problem
from jaxrob.mixed.result import NOT_CONVERGED, MixedFit
from jaxrob.mixed.solver import Status
from jaxrob.mixed.tuning import RESIDUAL, Tuning
from jaxrob.numerics.precision import require_float64
from jaxrob.report.progress import watching
from jaxrob.scores.psi import Identity
from jaxrob.tables.sealing import entry_point

_METHODS = ("calibrated", "DAStau", "DASvar", "REML")


@entry_point
def fit_mixed(
    formula: str,
    data: Any,
    *,
    method: str = "calibrated",
    weights: Any = None,
    psi: str | Callable[[Any], Any] = "smoothed_huber",
    tuning: str | float | Mapping[str, str | float] = "default",
    design_weights: bool = False,
    seed: int = 0,
) -> MixedFit:
    """Fit a linear mixed model by bounded REML equations, after Koller and Stahel.

    Args:
        formula: As in lme4, such as ``"y ~ x + offset(o) + (x | a) + (1 | b/c)"``. A formula is
            code, so it must not come from untrusted hands.
        data: A pandas or polars table, or a dict of arrays. Rows that miss a value are dropped.
        method: "calibrated" stays consistent for weak variance components. "DAStau" and "DASvar"
            are robustlmm's methods, and "REML" is lme4's, which is not robust.
        weights: Precisions, as a column's name or an array: a row's variance is σ²/weight.
        psi: The bounding function, "smoothed_huber", "huber", "bisquare" or "lqq"; one with your
            own constant, like ``scores.Huber(2.0)``; or a JAX function of one number.
        tuning: "efficient" gives scalar variances 95% efficiency, at some cost in robustness. A
            number is the efficiency of both effects and variances. A dict sets either for
            "residual" and for grouping factors by name.
        design_weights: Whether to down-weight rows whose covariates are outlying.
        seed: Of the calibrated method's draws.

    >>> from jaxrob import datasets
    >>> fit = fit_mixed("Reaction ~ Days + (Days | Subject)", datasets.sleepstudy())
    >>> fit.params.round(1).to_dict()
    {'Intercept': 251.2, 'Days': 10.7}
    """
    require_float64()
    require_choice("method", method, _METHODS)
    if not isinstance(design_weights, bool):
        raise ValueError("design_weights must be True or False. For precisions, use weights=.")
    if design_weights and method != "calibrated":
        raise ValueError(f"design_weights needs method='calibrated', not {method!r}.")
    frame = read_frame(formula, data, weights)
    tuned = Tuning.read(psi, tuning, frame.groupings)
    problem, coordinates = build_problem(
        frame, Tuning(Identity(np.inf)) if method == "REML" else tuned
    )
    pilot = None
    if design_weights or problem.bounds.psi.redescends:
        shares = coordinates.sorted(leverage_weights(frame))
        problem = replace(problem, design_weights=shares if design_weights else None)
        pilot = _pilot(problem, shares) if problem.bounds.psi.redescends else None
    model = kernel.Model(problem, _prepare(method, problem, seed), coordinates, pilot)
    y = coordinates.padded(frame.response)
    fitted, details = _run(model, y)

    if fitted.status == Status.NO_RESIDUAL_VARIANCE:
        advice = "" if method == "REML" else " If it has many ties, use method='REML'."
        raise FitError(
            "The residual variance falls to zero: the model fits most values of "
            f"{frame.parts.response.label!r} exactly, or to within 1e-7 of the random effects. "
            f"Check the response.{advice}"
        )
    if not fitted.converged:
        warnings.warn(NOT_CONVERGED, ConvergenceWarning, stacklevel=3)
    settings = "" if method == "REML" else f" ({tuned}{', design weights' * design_weights})"
    return MixedFit(frame, model, y, fitted, details, method, settings)


def _run(model: kernel.Model, y: NDArray) -> tuple[kernel.Parameters, kernel.Details]:
    # A progress bar would make an accelerator wait for the host.
    if not model.problem.layout.is_large or jax.default_backend() != "cpu":
        return jax.device_get(kernel.fit(model, y))
    with watching("Fitting") as watcher:
        return jax.device_get(kernel.fit(model, y, watcher))


def _pilot(problem: Problem, shares: NDArray) -> Problem:
    """The same model with a monotone ψ, and with next to no weight on outlying covariates."""
    monotone = Tuning()
    terms = [replace(term, bounds=monotone.bounds(RESIDUAL, term.size)) for term in problem.terms]
    bounds = monotone.bounds(RESIDUAL, 1)
    return replace(problem, terms=terms, bounds=bounds, design_weights=np.maximum(shares**4, 1e-12))


def _prepare(method: str, problem: Problem, seed: int) -> Method:
    if method == "calibrated":
        return Calibrated.draw(problem, seed)
    if method == "DAStau":
        return DasTau.tabulate(problem)
    return DasVar() if method == "DASvar" else Reml()
