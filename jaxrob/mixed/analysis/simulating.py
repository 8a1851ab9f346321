"""Responses from a fitted mixed model."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxrob.checks import require_choice, require_count
from jaxrob.mixed.analysis.components import Names
from jaxrob.mixed.setup.frame import Frame
from jaxrob.numerics.arrays import TINIEST
from jaxrob.results.generation import ROW, Generator
from jaxrob.tables.columns import require_finite

_ROUNDING = 1e-8  # by which an eigenvalue of a typed, singular correlation matrix may be negative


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
        whole = np.atleast_2d(truth[group])
        effects = frame.effects(group)
        _root(group, whole, len(effects))  # to refuse it now, if it is no covariance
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


def _mean(frame: Frame, truth: dict[str, Any]) -> NDArray:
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


def _root(name: str, covariance: Any, size: int) -> NDArray:
    matrix = np.atleast_2d(covariance)
    if (
        matrix.shape == (size, size)
        and np.allclose(matrix, matrix.T, atol=0)
        and (np.diag(matrix) >= 0).all()
    ):
        # The root of the correlations, so that the draws do not depend on the effects' units.
        deviations = np.sqrt(np.diag(matrix))
        values, vectors = np.linalg.eigh(
            matrix / np.maximum(np.outer(deviations, deviations), TINIEST)
        )
        if values[0] > -_ROUNDING:
            return deviations[:, None] * (vectors * np.sqrt(np.maximum(values, 0.0))) @ vectors.T
    raise ValueError(f"{name!r} needs a covariance: a positive semidefinite {size}×{size} matrix.")
