"""A rule's efficiency, and the choice of the Tsallis γ."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxrob import scores
from jaxrob.inference import kernel
from jaxrob.inference.information import information
from jaxrob.inference.interest import Interest
from jaxrob.inference.kernel import Solved
from jaxrob.inference.objective import Objective
from jaxrob.inference.parameters import Space
from jaxrob.inference.pivots import read_interest
from jaxrob.inference.scored import Modelled
from jaxrob.numerics.compiling import compiled
from jaxrob.scores.rules import Rule, Tsallis, TsallisToChoose

_MOST = 2.0
_CANDIDATES = np.r_[1.01, np.linspace(1.05, 2, 20)]


def slopes_of(space: Space, target: Any, theta: NDArray) -> NDArray:
    """A row ∂ψ/∂θ for a function, for each parameter that is named, or for all of them."""
    if callable(target):
        return np.asarray(_slope(read_interest(space, target), theta))[None]
    if target is None:
        return np.asarray(space.contrasts)
    names = [target] if isinstance(target, str) else target
    return np.asarray(space.contrasts)[[i for name in names for i in space.positions(name)]]


def efficiencies(
    objective: Objective, modelled: Modelled, theta: NDArray, slopes: NDArray
) -> NDArray:
    """The likelihood's variance over the rule's, under the model, for each row of ``slopes``."""
    likelihood = replace(objective, functions=modelled.functions(scores.log))
    return _variances(likelihood, theta, slopes) / _variances(objective, theta, slopes)


def choose_gamma(
    wish: TsallisToChoose, objective: Objective, modelled: Modelled, start: NDArray
) -> Rule:
    """Judge each γ at a robust pilot estimate. If there is none, return a rule that shows why."""

    def scored(gamma: float) -> Objective:
        return replace(objective, functions=modelled.functions(Tsallis(float(gamma))))

    pilots = (1.25, 1.1) if wish.efficiency else (1.5, 1.25, 1.1)
    fits = (jax.device_get(kernel.fit(scored(gamma), start, thorough=True)) for gamma in pilots)
    pilot = next((solved for solved in fits if solved.converged), None)
    if pilot is None:
        return Tsallis(pilots[-1])
    slopes = slopes_of(objective.space, wish.target, pilot.theta)
    if wish.efficiency is None:
        errors = [
            _squared_error(
                jax.device_get(kernel.fit(scored(g), pilot.eta, thorough=True)), pilot, slopes
            )
            for g in _CANDIDATES
        ]
        return Tsallis(float(_CANDIDATES[np.argmin(errors)]))

    from scipy.optimize import brentq

    # This is the likelihood to within 1e-11, and needs no program of its own.
    best = _variances(scored(1 + 1e-6), pilot.theta, slopes)

    def surplus(gamma: float) -> float:
        least = np.min(best / _variances(scored(gamma), pilot.theta, slopes))
        return float(np.nan_to_num(least) - wish.efficiency)

    return scores.tsallis(
        _MOST if surplus(_MOST) > 0 else brentq(surplus, 1 + 1e-6, _MOST, xtol=1e-9)
    )


def _squared_error(solved: Solved, pilot: Solved, slopes: NDArray) -> float:
    """Warwick and Jones's estimate, which takes the gap from the pilot for the bias."""
    if not solved.converged:
        return np.inf
    own, unit = (np.sum(slopes @ fit.covariance * slopes, axis=1) for fit in (solved, pilot))
    return float(np.sum(((slopes @ (solved.theta - pilot.theta)) ** 2 + own) / unit))


def _variances(objective: Objective, theta: NDArray, slopes: NDArray) -> NDArray:
    if not (objective.functions.quadrature or objective.functions.sampler):
        raise ValueError("An efficiency needs a distribution that can be integrated or sampled.")
    expected = replace(objective, information="expected", clusters=None)
    return np.sum(slopes @ np.asarray(_sandwich(expected, theta)) * slopes, axis=1)


@compiled()
def _sandwich(objective: Objective, theta: Array) -> Array:
    return information(objective, theta, jnp.ones_like(objective.weights)).sandwich


@compiled()
def _slope(interest: Interest, theta: Array) -> Array:
    return jax.grad(interest.value)(theta)
