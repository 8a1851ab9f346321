"""What a first fit shows of a user's functions, and the objective that then suits them better."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxrob import scores
from jaxrob.checks import FitError
from jaxrob.families.base import MOST_MODES
from jaxrob.inference.kernels.expectation import Exact
from jaxrob.inference.kernels.kernel import Solved
from jaxrob.inference.kernels.objective import Objective
from jaxrob.inference.kernels.sum_of_losses import MASS_ERROR, SumOfLosses
from jaxrob.inference.kernels.units import Function, Units
from jaxrob.inference.setup.modelled import Modelled, is_ours
from jaxrob.inference.setup.roughness import (
    Roughness,
    may_be_rough,
    roughness_in_response,
    roughness_in_theta,
)
from jaxrob.inference.setup.scored import Scored
from jaxrob.inference.setup.source import Source
from jaxrob.numerics.compiling import compiled
from jaxrob.status import Status

_QUICK_MASS_ERROR = 1e-7  # up to which a search for one mode will do
_CHECKED_ROWS = 32  # to find a cause, as the fit itself fails if any row has the wrong mass
_LEAK = 1e-3  # of the mass, as the parameters move by a standard error


def with_enough_modes(modelled: Modelled, units: Units, theta: NDArray) -> Modelled:
    """The same model, or one that searches for all its modes if it needs to."""
    if not modelled.checks_mass or modelled.modes == MOST_MODES:
        return modelled
    worst, _ = _worst_mass(modelled, units, theta, 0 * theta)
    return modelled if abs(worst - 1) < _QUICK_MASS_ERROR else replace(modelled, modes=MOST_MODES)


def require_unit_mass(modelled: Modelled, units: Units, theta: NDArray, errors: NDArray) -> None:
    """At θ, and as that moves by some ``errors``."""
    if not modelled.checks_mass:
        return
    worst, leak = _worst_mass(modelled, units, theta, errors)
    if abs(worst - 1) > MASS_ERROR:
        raise FitError(
            f"The density integrates to {worst:.6g}, not 1. {Status.BAD_INTEGRAL.message}"
        )
    if leak > _LEAK:
        raise FitError(
            "An end of the density moves with the parameters, and it does not fall to zero there. "
            "Give that end in its support, like support=(p['start'], np.inf)."
        )


def reconsidered(
    objective: Objective, solved: Solved, source: Source
) -> tuple[Objective, Source] | None:
    """For a second fit, if the first shows that the user's functions are rougher than it took."""
    modelled = source.modelled
    if modelled is not None:
        better = _reconsidered_model(objective, solved, source, modelled)
        if better is modelled:
            return None
        rescored = better.rescored(objective, source.rule)
        if isinstance(objective, SumOfLosses) and isinstance(objective.known, Exact):
            rescored = replace(rescored, known=objective.known)  # the user's own K and J
        return rescored, replace(source, modelled=better, loss=rescored.function)
    if not _has_kinks(objective.function, objective, solved):
        return None
    assert isinstance(objective, SumOfLosses)
    return replace(objective, loss=replace(objective.loss, has_kinks=True)), source


def _reconsidered_model(
    objective: Objective, solved: Solved, source: Source, modelled: Modelled
) -> Modelled:
    if solved.status == Status.BAD_INTEGRAL and modelled.modes < MOST_MODES:
        modelled = replace(modelled, modes=MOST_MODES)
    modelled = with_enough_modes(modelled, objective.units, np.asarray(solved.theta))
    if objective.has_kinks or not may_be_rough(objective.function):
        return modelled
    is_users_rule = not is_ours(source.rule)
    # The package's own rules are no rougher than the density is.
    suspect = (
        objective.function if is_users_rule else modelled.function(Scored.log_kernel, scores.log)
    )
    if _has_kinks(suspect, objective, solved):
        return replace(modelled, has_kinks=True)
    if is_users_rule and modelled.integrates and not modelled.traits.is_discrete:
        found = roughness_in_response(suspect, objective.units, objective.space, solved)
        if found != Roughness.SMOOTH:
            return replace(modelled, has_jumps=True)
    return modelled


def _has_kinks(function: Function, objective: Objective, solved: Solved) -> bool:
    if objective.has_kinks or not may_be_rough(function):
        return False
    found = roughness_in_theta(function, objective.units, objective.space, solved)
    if found == Roughness.JUMPING:
        advice = "Make it continuous, as minimum(r**2, c**2) is; it may then have kinks."
        if not isinstance(objective, SumOfLosses):
            advice = "Make it continuous, or give fit_loss a loss whose slope it is."
        raise FitError(
            f"The {objective.noun} jumps as the parameters move, so its estimate has no usual "
            f"standard error. {advice}"
        )
    return found == Roughness.KINKED and isinstance(objective, SumOfLosses)


def _worst_mass(
    modelled: Modelled, units: Units, theta: NDArray, errors: NDArray
) -> tuple[float, float]:
    # Along a direction in which no parameters' effects are likely to cancel.
    move = errors * np.sqrt(np.arange(len(theta)) + 2.0) / len(theta)
    mass = modelled.function(Scored.mass, scores.log)
    some = jax.device_get(units).take(lambda column: column[:: len(column) // _CHECKED_ROWS | 1])
    masses, leaks = map(np.asarray, _masses(mass, some, theta, move))
    return float(masses[np.argmax(np.abs(masses - 1))]), float(np.abs(leaks).max())


@compiled()
def _masses(mass: Function, units: Units, theta: Array, move: Array) -> tuple[Array, Array]:
    return jax.jvp(lambda at: jnp.ravel(units.each(mass, at)), (theta,), (move,))
