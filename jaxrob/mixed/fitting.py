"""The way in to mixed models."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jaxrob.checks import ConvergenceWarning, FitError, require_choice, warn
from jaxrob.mixed.fitted import NOT_CONVERGED
from jaxrob.mixed.kernels import kernel
from jaxrob.mixed.kernels.kernel import Prepared
from jaxrob.mixed.kernels.method import Method
from jaxrob.mixed.kernels.problem import Problem
from jaxrob.mixed.kernels.screening import LEAST_WEIGHT
from jaxrob.mixed.methods.calibrated import Calibrated
from jaxrob.mixed.methods.das import DasTau, DasVar
from jaxrob.mixed.methods.reml import Reml
from jaxrob.mixed.result import MixedFit
from jaxrob.mixed.setup.design import build_problem
from jaxrob.mixed.setup.design_weights import find_remote, leverage_weights
from jaxrob.mixed.setup.frame import Frame, read_frame
from jaxrob.mixed.setup.tuning import RESIDUAL, Tuning
from jaxrob.numerics.arrays import for_kernel
from jaxrob.numerics.precision import require_float64
from jaxrob.progress import is_seen, watching
from jaxrob.scores.psi import Identity
from jaxrob.status import Status
from jaxrob.tables.columns import ColumnLike, TableLike
from jaxrob.tables.sealing import entry_point

_METHODS = ("calibrated", "DAStau", "DASvar", "REML")


@entry_point
def fit_mixed(
    formula: str,
    data: TableLike,
    *,
    method: str = "calibrated",
    weights: ColumnLike = None,
    psi: str | Callable[[Any], Any] = "smoothed_huber",
    tuning: str | float | Mapping[str, str | float] = "default",
    design_weights: bool | None = None,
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
        design_weights: True down-weights every row whose covariates are outlying, and False none.
            By default the calibrated method rejects those whose residuals are outlying too.
        seed: Of the calibrated method's draws.

    >>> from jaxrob import datasets
    >>> fit = fit_mixed("Reaction ~ Days + (Days | Subject)", datasets.sleepstudy())
    >>> fit.params.round(1).to_dict()
    {'Intercept': 251.2, 'Days': 10.7}
    """
    require_float64()
    require_choice("method", method, _METHODS)
    if not isinstance(design_weights, bool | None):
        raise ValueError("design_weights must be True or False. For precisions, use weights=.")
    if design_weights and method != "calibrated":
        raise ValueError(f"design_weights needs method='calibrated', not {method!r}.")
    frame = read_frame(formula, data, weights)
    tuned = Tuning.read(psi, tuning, frame.groupings)
    if method == "REML":
        problem, coordinates = build_problem(frame, Tuning(Identity(np.inf)), sorts=False)
    else:
        problem, coordinates = build_problem(frame, tuned)
    prepared = kernel.Prepared(problem, _method(method, problem, seed), coordinates)
    if design_weights or problem.bounds.psi.redescends:
        prepared = _with_leverage_weights(prepared, frame, bool(design_weights))
    elif design_weights is None and method == "calibrated":
        prepared = _with_screening(prepared, frame, tuned)
    y = coordinates.padded(frame.response)
    solved, details = _run(prepared, y)

    status = Status(int(solved.status))
    if status == Status.NO_RESIDUAL_VARIANCE:
        advice = "" if method == "REML" else " If it has many ties, use method='REML'."
        raise FitError(status.message.format(response=repr(frame.parts.response.label)) + advice)
    if status != Status.CONVERGED:
        warn(f"{NOT_CONVERGED} {status.message}", ConvergenceWarning)
    settings = "" if method == "REML" else f" ({tuned}{', design weights' * bool(design_weights)})"
    return MixedFit(frame, prepared, y, solved, details, method, settings)


def _run(prepared: kernel.Prepared, y: NDArray) -> tuple[kernel.Solved, kernel.Details]:
    # A progress bar would make an accelerator wait for the host, and its program cannot be stored.
    if not (prepared.problem.layout.is_large and jax.default_backend() == "cpu" and is_seen()):
        return jax.device_get(kernel.fit(prepared, y))
    with watching("Fitting") as watcher:
        return jax.device_get(kernel.fit(prepared, y, watcher))


def _with_leverage_weights(prepared: Prepared, frame: Frame, keeps_them: bool) -> Prepared:
    """For the fit itself if it ``keeps_them``, and for the start of a redescending ψ."""
    weights = prepared.coordinates.sorted(leverage_weights(frame))
    problem = replace(prepared.problem, design_weights=for_kernel(weights) if keeps_them else None)
    # Their fourth powers leave a remote row next to nothing.
    pilot = _pilot(problem, weights**4) if problem.bounds.psi.redescends else None
    return prepared._replace(problem=problem, pilot=pilot)


def _with_screening(prepared: Prepared, frame: Frame, tuning: Tuning) -> Prepared:
    """A design with no remote rows stays as it is, and costs no pilot."""
    remote = find_remote(frame, np.asarray(prepared.coordinates.order)[: len(frame.table)])
    if remote is None:
        return prepared
    if (remote.precisions < 1).any():
        problem, coordinates = build_problem(
            replace(frame, weights=frame.weights * remote.precisions), tuning
        )
        prepared = prepared._replace(problem=problem, coordinates=coordinates)
    weights = prepared.coordinates.sorted(remote.pilot_weights)
    return prepared._replace(pilot=_pilot(prepared.problem, weights))


def _pilot(problem: Problem, design_weights: NDArray) -> Problem:
    """The same model with a monotone ψ, and with these weights."""
    monotone = Tuning()
    terms = [replace(term, bounds=monotone.bounds(RESIDUAL, term.size)) for term in problem.terms]
    bounds = monotone.bounds(RESIDUAL, 1)
    return replace(
        problem,
        terms=terms,
        bounds=bounds,
        design_weights=for_kernel(np.maximum(design_weights, LEAST_WEIGHT)),
    )


def _method(method: str, problem: Problem, seed: int) -> Method:
    if method == "calibrated":
        return Calibrated.draw(problem, seed)
    if method == "DAStau":
        return DasTau.tabulate(problem)
    return DasVar() if method == "DASvar" else Reml()
