"""A rule's efficiency, and the choice of the Tsallis γ."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray
lazy from scipy.optimize import brentq

from jaxrob import scores
from jaxrob.inference.kernels import kernel
from jaxrob.inference.kernels.kernel import Solved
from jaxrob.inference.kernels.objective import Objective
from jaxrob.inference.kernels.sum_of_losses import SumOfLosses
from jaxrob.inference.profiles.interest import Interest
from jaxrob.inference.setup.choices import Target, read_interest
from jaxrob.inference.setup.modelled import Modelled
from jaxrob.numerics.arrays import AnyArray
from jaxrob.numerics.compiling import compiled
from jaxrob.numerics.matrices import quadratic_forms
from jaxrob.parameters import Space
from jaxrob.scores.rules import Rule, Tsallis, TsallisToChoose

# This rule is the likelihood to within 1e-11, and needs no program of its own.
LIKELIHOOD_GAMMA = 1 + 1e-6
_GAMMA_TOLERANCE = 1e-9
_CANDIDATES = np.r_[1.01, np.linspace(1.05, TsallisToChoose.largest, 20)]
# The first of these that has a minimum is the pilot. One that stands for the truth is more robust.
_PILOTS_FOR_EFFICIENCY = (1.25, 1.1)
_PILOTS_FOR_ERROR = (1.5, 1.25, 1.1)


def slopes_of(space: Space, target: Target | Sequence[str] | None, theta: NDArray) -> NDArray:
    """A row ∂ψ/∂θ for a function, for each parameter that is named, or for all of them."""
    if callable(target):
        return np.asarray(_slope(read_interest(space, target), theta))[None]
    contrasts = np.asarray(space.contrasts(theta))
    if target is None:
        return contrasts
    names = [target] if isinstance(target, str) else target
    return contrasts[[i for name in names for i in space.positions(name)]]


def efficiencies(
    objective: Objective, modelled: Modelled, theta: NDArray, slopes: NDArray
) -> NDArray:
    """The likelihood's variance over the rule's, under the model, for each row of ``slopes``."""
    likelihood = modelled.rescored(objective, scores.log)
    return _variances(likelihood, theta, slopes) / _variances(objective, theta, slopes)


def choose_gamma(
    wish: TsallisToChoose, objective: Objective, modelled: Modelled, start: NDArray
) -> Rule:
    """Judge each γ at a robust pilot estimate. If there is none, return a rule that shows why."""

    def scored(gamma: float) -> Objective:
        return modelled.rescored(objective, Tsallis(float(gamma)))

    def fitted(gamma: float, start: AnyArray) -> Solved:
        return jax.device_get(kernel.fit(scored(gamma).unnamed, start, thorough=True))

    pilots = _PILOTS_FOR_EFFICIENCY if wish.efficiency else _PILOTS_FOR_ERROR
    fits = (fitted(gamma, start) for gamma in pilots)
    pilot = next((solved for solved in fits if solved.converged), None)
    if pilot is None:
        return Tsallis(pilots[-1])
    theta = np.asarray(pilot.theta)
    slopes = slopes_of(objective.space, wish.target, theta)
    if wish.efficiency is None:
        errors = [_squared_error(fitted(gamma, pilot.eta), pilot, slopes) for gamma in _CANDIDATES]
        return Tsallis(float(_CANDIDATES[np.argmin(errors)]))

    best = _variances(scored(LIKELIHOOD_GAMMA), theta, slopes)

    def surplus(gamma: float) -> float:
        least = np.min(best / _variances(scored(gamma), theta, slopes))
        return float(np.nan_to_num(least) - wish.efficiency)

    if surplus(wish.largest) > 0:
        return scores.tsallis(wish.largest)
    return scores.tsallis(brentq(surplus, LIKELIHOOD_GAMMA, wish.largest, xtol=_GAMMA_TOLERANCE))


def _squared_error(solved: Solved, pilot: Solved, slopes: NDArray) -> float:
    """Warwick and Jones's estimate, which takes the gap from the pilot for the bias."""
    if not solved.converged:
        return np.inf
    biases = slopes @ (solved.theta - pilot.theta)
    errors = biases**2 + quadratic_forms(slopes, solved.covariance)
    return float(np.sum(errors / quadratic_forms(slopes, pilot.covariance)))


def _variances(objective: Objective, theta: NDArray, slopes: NDArray) -> NDArray:
    if not isinstance(objective, SumOfLosses) or objective.expectation is None:
        raise ValueError("An efficiency needs a distribution that can be integrated or sampled.")
    expected = replace(objective, kind="expected", units=objective.units.unclustered())
    return quadratic_forms(slopes, np.asarray(_sandwich(expected.unnamed, theta)))


@compiled()
def _sandwich(objective: Objective, theta: Array) -> Array:
    return objective.information(theta, jnp.ones_like(objective.units.weights)).sandwich


@compiled()
def _slope(interest: Interest, theta: Array) -> Array:
    return jax.grad(interest.value)(theta)
