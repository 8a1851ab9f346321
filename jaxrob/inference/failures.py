"""Says why a minimisation failed, and what to try."""

import jax
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxrob.inference.checks import FitError
from jaxrob.inference.kernel import DIVERGES, IMPOSSIBLE, Solved
from jaxrob.inference.objective import Objective
from jaxrob.inference.search import FITS_TOO_FEW
from jaxrob.numerics.compiling import compiled
from jaxrob.numerics.newton import Outcome


def explain_failure(objective: Objective, solved: Solved, start: NDArray, rows: pd.Index) -> str:
    """Raise a `FitError` if the cause is known. Otherwise return the text of a warning."""
    labels, space = np.array(objective.space.labels), objective.space
    losses, slopes, densities, hessian = jax.device_get(_evidence(objective, start, solved.eta))
    if solved.outcome == IMPOSSIBLE:
        raise FitError(
            f"The response in row {rows[np.isfinite(densities).argmin()]} is impossible under the "
            "model. Correct that value, or use another family."
        )
    if solved.outcome == DIVERGES:
        raise FitError(
            "The score has infinite variance at the estimate: a power integral diverges, as for a "
            "gamma or beta shape below 1 − 1/(2γ − 1). Use a smaller γ, or scores.log."
        )
    unit, name = "row", "The estimating function" if objective.functions.equations else "The loss"
    if objective.pairs is not None:
        pairs = np.asarray(objective.pairs)[: np.flatnonzero(objective.weights)[-1] + 1]
        unit, rows = "pair", rows[pairs[:, 0]]
    for values, what in ((losses, name), (slopes, f"The gradient of {name.lower()}")):
        broken = ~np.isfinite(values.reshape(len(values), -1)).all(axis=1)[: len(rows)]
        if broken.any():
            raise FitError(
                f"{what} is not finite at the starting values, in {broken.sum()} of {len(rows)} "
                f"{unit}s (the first at row {rows[broken.argmax()]}). "
                "Check that those rows are "
                "possible under the model, and give another init, with positive() or between() "
                "for a bounded parameter. A power integral may also diverge there."
            )
    if objective.functions.equations is not None:
        raise FitError(
            "The equations have no isolated solution near the starting values. Check that none "
            "repeats the others and that they are smooth, or give another init."
        )
    at_edge = space.bounded & (np.abs(solved.eta - space.unconstrain(start)) > 12)
    if at_edge.any():
        raise FitError(
            f"There is no interior minimum: the loss keeps falling as {_listed(labels[at_edge])} "
            "goes to the edge of its range. A scale does so when many rows are fitted exactly or "
            "tied. Try a less robust rule (a smaller γ), or a model without that parameter."
        )
    if solved.outcome == FITS_TOO_FEW:
        raise FitError(
            "No minimum fits at least half of the rows. Check that the model suits the bulk of the "
            "data, or try a less robust rule (a smaller γ)."
        )
    vanished = abs(solved.value) < 1e-30 * np.abs(losses).sum() and np.abs(hessian).max() < 1e-20
    if solved.outcome == Outcome.RUNS_AWAY or vanished:
        raise FitError(
            "There is no finite minimum: the loss keeps falling as a parameter grows, as it does "
            "for separated binary data, or where a robust rule rejects the few rows that overlap. "
            "Drop the term that separates them, use a smaller γ, or add a penalty."
        )
    if solved.outcome == Outcome.FLAT or (np.diag(hessian) == 0).any():
        raise FitError(
            f"The loss has no curvature in {_listed(labels[_flat_directions(hessian)])}, so the "
            "data do not identify it there. Drop or fix a redundant parameter, make the loss "
            "smooth, or start nearer the data."
        )
    return (
        "The fit did not converge, so its results are not estimates. Check that the loss is "
        "smooth and bounded below, or give an init nearer the minimum."
    )


@compiled()
def _evidence(objective: Objective, start: jax.Array, eta: jax.Array) -> tuple[jax.Array, ...]:
    loss = objective.functions.loss or objective.functions.equations
    log_density = objective.functions.log_density or loss
    assert loss is not None
    densities = objective.each(log_density, objective.space.constrain(eta))
    return (
        objective.each(loss, start),
        objective.each(jax.jacfwd(loss), start),
        densities,
        objective.expansion(eta).hessian,
    )


def _flat_directions(hessian: NDArray) -> NDArray:
    hessian = np.nan_to_num(hessian)
    units = np.sqrt(np.abs(np.diag(hessian)))
    if not units.all():
        return units == 0
    return np.abs(np.linalg.eigh(hessian / np.outer(units, units))[1][:, 0]) > 0.01


def _listed(labels: NDArray) -> str:
    return " and ".join(repr(str(label)) for label in labels[:6])
