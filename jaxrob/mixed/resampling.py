"""Simulated responses, and batches of refits."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from jax import Array
from numpy.typing import NDArray

from jaxrob.inference.batch import Batch
from jaxrob.inference.checks import require_choice
from jaxrob.mixed import kernel
from jaxrob.mixed.components import Names
from jaxrob.mixed.frame import Frame
from jaxrob.mixed.kernel import Model
from jaxrob.simulation.runner import require_count, run_batch
from jaxrob.tables.columns import require_finite

if TYPE_CHECKING:
    from jaxrob.mixed.result import MixedFit


@dataclass(frozen=True, repr=False)
class MixedBatch(Batch):
    """A batch with each refit's σ, and its covariances as an array for each grouping factor."""

    sigma: NDArray
    cov_re: dict[str, NDArray]
    components: pd.DataFrame  # the same, as standard deviations and correlations


@dataclass(frozen=True)
class VarianceTest:
    """A simulated test that a variance is zero."""

    statistic: float  # the effect's standard deviation over σ
    pvalue: float
    failures: int  # refits that failed, which count against rejecting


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
        columns = frame.columns(name)
        for loading, effects in zip(
            (columns @ _root(name, truth[name], columns.shape[1])).T,
            np.moveaxis(source.standard_normal((count, grouping.count, columns.shape[1])), -1, 0),
            strict=True,
        ):
            y += loading * effects[:, grouping.codes]
    return y


def variance_test(
    fit: "MixedFit", frame: Frame, group: str, effect: str | None, count: int, seed: int
) -> VarianceTest:
    """Refit to responses from the fitted model without that effect's variance."""
    covariance = fit.cov_re[require_choice("group", group, fit.cov_re)]
    first = next(term for term in frame.terms if term.grouping.name == group)
    if effect is None and len(covariance) == (len(first.names) if first.shares_variance else 1):
        effect = covariance.index[0]
    j = covariance.index.get_loc(require_choice("effect", effect, covariance.index))
    term = next(t for t in frame.terms if t.grouping.name == group and effect in t.names)
    others = ~covariance.index.isin(term.names if term.shares_variance else [effect])
    null = fit.refit(
        fit.simulate(count, seed=seed, params={group: covariance * np.outer(others, others)})
    )
    statistic = float(covariance.iloc[j, j] ** 0.5 / fit.sigma)
    smaller = np.sum(null.cov_re[group][:, j, j] ** 0.5 / null.sigma < statistic)
    return VarianceTest(statistic, float(1 - smaller / (count + 1)), null.failures)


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
    return MixedBatch(
        params,
        bse,
        converged,
        sigma,
        names.by_group(covariances),
        names.components(sigma, covariances),
    )


def _refit(model: Model, y: Array) -> tuple[Any, ...]:
    fitted = kernel.fit(model, y)[0].masked()
    return fitted.beta, fitted.errors, fitted.converged, fitted.sigma, fitted.covariances
