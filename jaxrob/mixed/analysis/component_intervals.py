"""Intervals for standard deviations and correlations, from a parametric bootstrap.

Percentiles of the refits sit too low for a variance v, whose estimate varies more the larger v is.
But the variance v + c of a level's own estimate, where c is its noise, is estimated as a multiple
of χ² whatever v is. The refits show which χ², and the interval inverts it.
"""

import jax
import numpy as np
from numpy.typing import NDArray
lazy from scipy.special import ndtri

from jaxrob.mixed.analysis.leverage import classical_inverse
from jaxrob.mixed.kernels.kernel import Prepared, Solved
from jaxrob.numerics.arrays import TINY
from jaxrob.numerics.matrices import outer, quadratic_forms

_FEWEST_OFF_ZERO = 5  # refits, from which a line through their quantiles can be drawn
_SINGULAR = 1e-8  # an eigenvalue of correlations that is only rounding
_UNSEEN = 1e-8  # a level's precision for an effect that it cannot show, as a share of the mean one


def noise_variances(prepared: Prepared, solved: Solved) -> list[NDArray]:
    """c for each effect of each term, averaged over the levels by how much each tells of v."""
    problem = prepared.problem
    noises = []
    for t, (term, transform) in enumerate(
        zip(problem.terms, prepared.coordinates.terms, strict=True)
    ):
        # Without this term's variance, that of its loads is the precision of each level's estimate.
        spectra = list(solved.spectra)
        spectra[t] = spectra[t]._replace(logs=0 * spectra[t].logs)
        load_variances = jax.device_get(
            classical_inverse(problem, spectra, problem.layout).load_variances
        )
        precisions = np.asarray(term.of(load_variances))[np.asarray(term.ranks) > 0][..., term.span]
        ridge = _UNSEEN * np.trace(precisions.mean(axis=0)) * np.eye(term.size)
        own = solved.sigma**2 * quadratic_forms(
            np.asarray(transform), np.linalg.inv(precisions + ridge)
        )
        totals = own + np.diag(solved.covariances[t])
        noises.append(np.average(own, axis=0, weights=(totals.min(axis=0) / totals) ** 2))
    return noises


def singular_share(covariances: NDArray) -> float:
    """The share of refits in which some correlation, of effects or their combinations, is ±1."""
    covariances = covariances[np.isfinite(covariances).all(axis=(1, 2))]
    deviations = np.sqrt(np.diagonal(covariances, axis1=1, axis2=2)) + TINY
    correlations = covariances / outer(deviations, deviations)
    correlations = np.where(np.eye(covariances.shape[1], dtype=bool), 1.0, correlations)
    return float(np.mean(np.linalg.eigvalsh(correlations)[:, 0] < _SINGULAR))


def deviation_interval(
    draws: NDArray, estimate: float, noise: float, singular: float, alpha: float
) -> NDArray:
    """For a standard deviation. By Wilson and Hilferty, the cube root of χ² is normal."""
    total = estimate**2 + noise
    draws = np.sort(draws)
    roots = np.cbrt((draws**2 + noise) / total)
    levels = (np.arange(len(draws)) + 0.5) / len(draws)
    scores = ndtri(levels)
    # A boundary holds up the lowest refits, so those keep their ranks alone. That is plain where
    # they are zero, and goes on unseen in about as many as are singular.
    is_inside = (draws > 0) & (levels > min(singular, 0.5))
    if is_inside.sum() < _FEWEST_OFF_ZERO:
        raise ValueError("The refits are too few for an interval. Bootstrap at least 100.")
    spread, centre = np.polyfit(scores[is_inside], roots[is_inside], 1)
    ratios = np.maximum(centre + spread * ndtri([1 - alpha / 2, alpha / 2]), 0.0) ** 3
    with np.errstate(divide="ignore"):
        return np.sqrt(np.maximum(total / ratios - noise, 0.0))
