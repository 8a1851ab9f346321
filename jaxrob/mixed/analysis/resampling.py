"""Batches of refits."""

from dataclasses import dataclass

import pandas as pd
from jax import Array
from numpy.typing import NDArray

from jaxrob.mixed.analysis.components import Names
from jaxrob.mixed.analysis.sandwich import Clusterings, Sandwich, with_sandwich
from jaxrob.mixed.kernels import kernel
from jaxrob.mixed.kernels.kernel import Prepared, Solved
from jaxrob.numerics.arrays import PyTree
from jaxrob.results.batch import Batch
from jaxrob.simulation.runner import run_batch


@dataclass(frozen=True, repr=False)
class MixedBatch(Batch):
    """A batch with each refit's σ, and its covariances as an array for each grouping factor."""

    sigma: NDArray
    cov_re: dict[str, NDArray]
    components: pd.DataFrame  # the same, as standard deviations and correlations


def estimate(
    prepared: Prepared, clusterings: Clusterings | None, y: Array
) -> tuple[Solved, Sandwich | None]:
    """Fit one padded response, with a sandwich if there are clusters."""
    solved, details = kernel.fit(prepared, y)
    if clusterings is None:
        return solved, None
    return with_sandwich(prepared, solved, details, clusterings)


def refit(
    prepared: Prepared, clusterings: Clusterings | None, names: Names, responses: NDArray
) -> MixedBatch:
    """Fit each padded response."""
    beta, errors, converged, sigma, covariances = run_batch(
        _refit, (prepared, clusterings), responses
    )
    return MixedBatch.of(
        names.space.labels,
        beta,
        errors,
        converged,
        sigma=sigma,
        cov_re=names.by_group(covariances),
        components=names.components(sigma, covariances),
    )


def _refit(shared: tuple[Prepared, Clusterings | None], y: Array) -> PyTree:
    solved = estimate(*shared, y)[0].masked()
    return solved.beta, solved.errors, solved.converged, solved.sigma, solved.covariances
