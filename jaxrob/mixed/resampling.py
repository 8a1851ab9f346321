"""Simulated responses, and batches of refits."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jax import Array
from numpy.typing import NDArray

from jaxrob.inference.batch import Batch, Bootstrap
from jaxrob.inference.checks import require_choice
from jaxrob.mixed import kernel
from jaxrob.mixed.estimate import Names
from jaxrob.mixed.frame import Frame
from jaxrob.mixed.kernel import Model
from jaxrob.simulation.runner import require_count, run_batch
from jaxrob.tables.columns import require_finite


@dataclass(frozen=True, repr=False)
class MixedBatch(Batch):
    """A batch with each refit's σ, and its covariances as an array for each grouping factor."""

    sigma: NDArray
    cov_re: dict[str, NDArray]


@dataclass(frozen=True, repr=False)
class MixedBootstrap(MixedBatch, Bootstrap):
    """Refits to responses that were drawn from a mixed model."""


def simulate(
    frame: Frame, estimates: dict[str, Any], params: Mapping[str, Any] | None, count: int, seed: int
) -> NDArray:
    """Normal responses. Each source has its own stream, so a longer run extends a shorter one."""
    require_count(count)
    truth = dict(estimates)
    for name, value in ({} if params is None else params).items():
        truth[require_choice("A name in params", name, estimates)] = require_finite(
            value, repr(name)
        )
    if truth["sigma"] < 0:
        raise ValueError(f"'sigma' is {truth['sigma']}. Give a value of 0 or more.")
    errors, *sources = np.random.default_rng(seed).spawn(1 + len(frame.groupings))
    y = errors.standard_normal((count, len(frame.table))) * (
        truth["sigma"] / np.sqrt(frame.weights)
    )
    y += frame.offset + frame.fixed.values @ [truth[name] for name in frame.fixed.names]
    for (name, grouping), source in zip(frame.groupings.items(), sources, strict=True):
        columns = np.hstack([term.values for term in frame.terms if term.grouping is grouping])
        for loading, effects in zip(
            (columns @ _root(name, truth[name], columns.shape[1])).T,
            np.moveaxis(source.standard_normal((count, grouping.count, columns.shape[1])), -1, 0),
            strict=True,
        ):
            y += loading * effects[:, grouping.codes]
    return y


def _root(name: str, covariance: Any, size: int) -> NDArray:
    matrix = np.atleast_2d(covariance)
    if (
        matrix.shape == (size, size)
        and np.allclose(matrix, matrix.T, atol=0)
        and (np.diag(matrix) >= 0).all()
    ):
        # The root of the correlations, so that the draws do not depend on the effects' units.
        units = np.sqrt(np.diag(matrix))
        values, vectors = np.linalg.eigh(matrix / np.maximum(np.outer(units, units), 1e-300))
        if values[0] > -1e-8:
            return units[:, None] * (vectors * np.sqrt(np.maximum(values, 0.0))) @ vectors.T
    raise ValueError(f"{name!r} needs a covariance: a positive semidefinite {size}×{size} matrix.")


def refit(model: Model, names: Names, responses: NDArray) -> MixedBatch:
    """Fit each padded response."""
    beta, errors, converged, sigma, covariances = run_batch(_refit, model, responses)
    params, bse = (pd.DataFrame(values, columns=names.space.labels) for values in (beta, errors))
    return MixedBatch(params, bse, converged, sigma, names.by_group(covariances))


def _refit(model: Model, y: Array) -> tuple[Any, ...]:
    fitted = kernel.fit(model, y)[0].masked()
    return fitted.beta, fitted.errors, fitted.converged, fitted.sigma, fitted.covariances
