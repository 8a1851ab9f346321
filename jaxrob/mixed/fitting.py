"""The way in to mixed models."""

import warnings
from typing import Any

import jax
import numpy as np

from jaxrob.inference.checks import ConvergenceWarning, FitError, require_choice
from jaxrob.mixed import kernel
from jaxrob.mixed.calibrated import Calibrated
from jaxrob.mixed.das import DasTau, DasVar
from jaxrob.mixed.design import build_problem
from jaxrob.mixed.frame import read_frame
from jaxrob.mixed.methods import Method, Reml
from jaxrob.mixed.problem import Problem
from jaxrob.mixed.result import NOT_CONVERGED, MixedFit
from jaxrob.mixed.solver import Status
from jaxrob.numerics.precision import require_float64
from jaxrob.scores.psi import Huber, Identity, SmoothedHuber

_METHODS = ("calibrated", "DAStau", "DASvar", "REML")
_PSI = {"smoothed_huber": SmoothedHuber(1.345), "huber": Huber(1.345)}
_SCALE_CONSTANTS = {"default": 1.345, "efficient": 2.28}


def fit_mixed(
    formula: str,
    data: Any,
    *,
    method: str = "calibrated",
    weights: Any = None,
    psi: str = "smoothed_huber",
    tuning: str = "default",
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
        psi: The bounding function, "smoothed_huber" or "huber".
        tuning: "efficient" gives scalar variances 95% efficiency, at some cost in robustness.
        seed: Of the calibrated method's draws.

    >>> from jaxrob import datasets
    >>> fit = fit_mixed("Reaction ~ Days + (Days | Subject)", datasets.sleepstudy())
    >>> fit.params.round(1).to_dict()
    {'Intercept': 251.2, 'Days': 10.7}
    """
    require_float64()
    require_choice("method", method, _METHODS)
    bounding = _PSI[require_choice("psi", psi, _PSI)]
    scale_constant = _SCALE_CONSTANTS[require_choice("tuning", tuning, _SCALE_CONSTANTS)]
    frame = read_frame(formula, data, weights)
    problem, coordinates = build_problem(
        frame, Identity(np.inf) if method == "REML" else bounding, scale_constant
    )
    model = kernel.Model(problem, _prepare(method, problem, seed), coordinates)
    y = coordinates.padded(frame.response)
    fitted, details = jax.device_get(kernel.fit(model, y))

    if fitted.status == Status.NO_RESIDUAL_VARIANCE:
        advice = "" if method == "REML" else " If it has many ties, use method='REML'."
        raise FitError(
            "The residual variance falls to zero: the model fits most values of "
            f"{frame.parts.response!r} exactly, or to within 1e-7 of the random effects. Check "
            f"the response.{advice}"
        )
    if not fitted.converged:
        warnings.warn(NOT_CONVERGED, ConvergenceWarning, stacklevel=2)
    settings = (
        ""
        if method == "REML"
        else f" ({psi.replace('_', ' ').replace('huber', 'Huber')} ψ, {tuning} tuning)"
    )
    return MixedFit(frame, model, y, fitted, details, method, settings)


def _prepare(method: str, problem: Problem, seed: int) -> Method:
    if method == "calibrated":
        return Calibrated.draw(problem, seed)
    if method == "DAStau":
        return DasTau.tabulate(problem)
    return DasVar() if method == "DASvar" else Reml()
