"""Works out why a minimisation failed. A kernel's status only says how its solver ended."""

from itertools import compress
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
from jax import Array
from numpy.typing import NDArray

from jaxrob.checks import FitError
from jaxrob.inference.kernels.equations import Equations
from jaxrob.inference.kernels.kernel import Solved
from jaxrob.inference.kernels.objective import Objective
from jaxrob.inference.kernels.sum_of_losses import SumOfLosses
from jaxrob.inference.kernels.units import for_each
from jaxrob.numerics.compiling import compiled
from jaxrob.parameters import Space
from jaxrob.status import Status

_NEAR_BOUND = 12  # on a log or logit scale; no fit moves a factor of 10⁵ from a sensible start
# A bounded loss has run away where it, relative to its start, and its curvature are this small.
_VANISHED_LOSS = 1e-30
_VANISHED_CURVATURE = 1e-20
_INVOLVED = 0.01  # a parameter's least part in a flat direction, for it to be named
_MOST_NAMED = 6


class _Evidence(NamedTuple):
    values: Array  # of each unit's own function at the start
    slopes: Array  # and their derivatives
    hessian: Array  # where the solver ended


def explain_failure(objective: Objective, solved: Solved, start: NDArray, rows: pd.Index) -> str:
    """Raise a `FitError` if the cause is known. Otherwise return the text of a warning."""
    status = Status(int(solved.status))
    if status == Status.IMPOSSIBLE:
        raise FitError(status.message.format(row=rows[_impossible_row(objective, solved)]))
    if status == Status.BAD_INTEGRAL:
        raise FitError(f"The density does not integrate to 1. {status.message}")
    if status == Status.DIVERGES:
        raise FitError(status.message)
    evidence = jax.device_get(_evidence(objective, start, solved.eta))
    _require_finite_start(objective, evidence, rows)
    if isinstance(objective, Equations):
        raise FitError(Status.NO_SOLUTION.message)

    space = objective.space
    on_bound = space.bounded & (np.abs(solved.eta - space.unconstrain(start)) > _NEAR_BOUND)
    if on_bound.any():
        raise FitError(Status.ON_BOUND.message.format(parameters=_named(space, on_bound)))
    if status == Status.FITS_TOO_FEW:
        raise FitError(status.message)
    has_vanished = abs(solved.value) < _VANISHED_LOSS * np.abs(evidence.values).sum()
    has_vanished &= np.abs(evidence.hessian).max() < _VANISHED_CURVATURE
    if status == Status.RUNS_AWAY or has_vanished:
        raise FitError(Status.RUNS_AWAY.message)
    if status == Status.FLAT or (np.diag(evidence.hessian) == 0).any():
        flat = _flat_directions(evidence.hessian)
        raise FitError(Status.FLAT.message.format(parameters=_named(space, flat)))
    return (
        f"The fit did not converge, so its results are not estimates. {status.message} Check that "
        "the loss is continuous and bounded below, or give an init nearer the minimum."
    )


@compiled()
def _evidence(objective: Objective, start: Array, eta: Array) -> _Evidence:
    values = objective.units.each(objective.function, start)
    slopes = objective.units.each(jax.jacfwd(objective.function), start)
    if isinstance(objective, SumOfLosses) and objective.has_kinks:  # J is flat wherever K is
        return _Evidence(values, slopes, objective.axes(eta).variability)
    return _Evidence(values, slopes, objective.expansion(eta).hessian)


def _impossible_row(objective: Objective, solved: Solved) -> int:
    assert isinstance(objective, SumOfLosses) and objective.density is not None
    densities = for_each(objective.units, objective.density.log_density, solved.theta)
    return int(np.isfinite(densities).argmin())


def _require_finite_start(objective: Objective, evidence: _Evidence, rows: pd.Index) -> None:
    first_rows = objective.units.members[:, 0]
    labels = rows[first_rows[first_rows < len(rows)]]
    parts = {
        f"The {objective.noun}": evidence.values,
        f"The gradient of the {objective.noun}": evidence.slopes,
    }
    for what, values in parts.items():
        broken = ~np.isfinite(np.reshape(values, (len(values), -1)))[: len(labels)].all(axis=1)
        if np.any(broken):
            count = f"{broken.sum()} of {len(labels)} {objective.units.noun}s"
            where = f"{count} (the first at row {labels[broken.argmax()]})"
            raise FitError(Status.NOT_FINITE_AT_START.message.format(what=what, where=where))


def _flat_directions(hessian: NDArray) -> NDArray:
    hessian = np.nan_to_num(hessian)
    scales = np.sqrt(np.abs(np.diag(hessian)))
    if not scales.all():
        return scales == 0
    flattest = np.linalg.eigh(hessian / np.outer(scales, scales))[1][:, 0]
    return np.abs(flattest) > _INVOLVED


def _named(space: Space, chosen: NDArray) -> str:
    labels = dict.fromkeys(compress(space.coordinate_labels, chosen))
    return " and ".join(map(repr, list(labels)[:_MOST_NAMED]))
