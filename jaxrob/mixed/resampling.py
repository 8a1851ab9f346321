"""Simulated responses, and batches of refits."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import pandas as pd
from jax import Array
from numpy.typing import NDArray

from jaxrob.inference.batch import Batch
from jaxrob.inference.checks import require_choice
from jaxrob.inference.generation import ROW, Generator
from jaxrob.mixed import kernel
from jaxrob.mixed.components import Names
from jaxrob.mixed.frame import Frame
from jaxrob.mixed.kernel import Model, Parameters
from jaxrob.mixed.sandwich import Clusterings, Sandwich, with_sandwich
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


def read_truth(estimates: dict[str, Any], params: Mapping[str, Any] | None) -> dict[str, Any]:
    """The estimates, with other values for ``params``."""
    truth = dict(estimates)
    for name, value in ({} if params is None else params).items():
        require_choice("A name in params", name, estimates)
        truth[name] = require_finite(value, repr(name))
    if truth["sigma"] < 0:
        raise ValueError(f"'sigma' is {truth['sigma']}. Give a value of 0 or more.")
    return truth


def simulate(frame: Frame, truth: dict[str, Any], count: int, seed: int) -> NDArray:
    """Normal responses. Each source has its own stream, so a longer run extends a shorter one."""
    require_count(count)
    streams = np.random.default_rng(seed).spawn(1 + len(frame.groupings))
    parts = _deviations(frame, truth, lambda k, shape: streams[k].standard_normal((count, *shape)))
    return sum((part for _, part in parts), _mean(frame, truth))


def generator(frame: Frame, names: Names, truth: dict[str, Any]) -> Generator:
    """The same model, as pure functions of a key."""

    def deviations(key: Array) -> dict[str, Array]:
        def normal(source: int, shape: tuple[int, ...]) -> Array:
            return jax.random.normal(jax.random.fold_in(key, source), shape)

        return dict(_deviations(frame, truth, normal))

    covariances: list[Any] = [None] * len(names.effects)
    for group, terms in names.groups:
        whole, effects = np.atleast_2d(truth[group]), frame.effects(group)
        _root(group, whole, len(effects))
        for t in terms:
            own = [effects.index(effect) for effect in names.effects[t]]
            covariances[t] = whole[np.ix_(own, own)]
    values = {name: np.asarray(truth[name]) for name in frame.fixed.names}
    return Generator(
        values | names.named_components(np.asarray(truth["sigma"]), covariances),
        lambda key: sum(deviations(key).values(), _mean(frame, truth)),
        deviations,
        {name: grouping.codes for name, grouping in frame.groupings.items()},
    )


def _mean(frame: Frame, truth: dict[str, Any]) -> Any:
    return frame.offset + frame.fixed.values @ [truth[name] for name in frame.fixed.names]


def _deviations(
    frame: Frame, truth: dict[str, Any], normal: Callable[[int, tuple[int, ...]], Any]
) -> Iterator[tuple[str, Any]]:
    """The errors, and what each factor adds, from ``normal(source, shape)``."""
    yield ROW, normal(0, (len(frame.table),)) * (truth["sigma"] / np.sqrt(frame.weights))
    for source, (name, grouping) in enumerate(frame.groupings.items(), 1):
        columns = frame.columns(name)
        loadings = (columns @ _root(name, truth[name], columns.shape[1])).T
        effects = normal(source, (grouping.count, len(loadings)))
        yield name, sum(row * effects[..., grouping.codes, j] for j, row in enumerate(loadings))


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


def estimate(
    model: Model, clusterings: Clusterings | None, y: Array
) -> tuple[Parameters, Sandwich | None]:
    """Fit one padded response, with a sandwich if there are clusters."""
    fitted, details = kernel.fit(model, y)
    if clusterings is None:
        return fitted, None
    return with_sandwich(model, fitted, details, clusterings)


def refit(
    model: Model, clusterings: Clusterings | None, names: Names, responses: NDArray
) -> MixedBatch:
    """Fit each padded response."""
    beta, errors, converged, sigma, covariances = run_batch(_refit, (model, clusterings), responses)
    params, bse = (pd.DataFrame(values, columns=names.space.labels) for values in (beta, errors))
    return MixedBatch(
        params,
        bse,
        converged,
        sigma,
        names.by_group(covariances),
        names.components(sigma, covariances),
    )


def _refit(shared: tuple[Model, Clusterings | None], y: Array) -> tuple[Any, ...]:
    fitted = estimate(*shared, y)[0].masked()
    return fitted.beta, fitted.errors, fitted.converged, fitted.sigma, fitted.covariances
