"""Data sets from a fitted model."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxrob.checks import require_count
from jaxrob.inference.kernels.objective import Objective
from jaxrob.inference.setup.scored import Scored
from jaxrob.inference.setup.source import Source
from jaxrob.numerics.arrays import AnyArray, PyTree, for_kernel
from jaxrob.results.generation import ROW, Generator
from jaxrob.simulation.runner import run_batch
from jaxrob.tables.observations import Observations

_DRAWS_FOR_CENTRE = 4096  # which place a mean within 2% of a standard deviation


def simulate(
    objective: Objective,
    theta: Array,
    observations: Observations,
    count: int,
    seed: int,
    params: Mapping[str, Any] | None = None,
) -> PyTree:
    """Outcomes from the model at ``theta``, or else resampled units."""
    require_count(count)
    rows = len(observations.table)
    if objective.sampler is None:
        if objective.units.response is not None:
            raise ValueError(
                "The fit has no distribution with a sample(key) method. Give its model one, or use "
                "bootstrap()."
            )
        if params is not None or np.ptp(observations.weights) or observations.clusters is not None:
            raise ValueError(
                "Simulating with params=, case weights or clusters needs a sampler. Fit with "
                "sample=, or use bootstrap()."
            )
        chosen = np.random.default_rng(seed).integers(rows, size=(count, rows))
        return jax.tree.map(lambda column: column[chosen], observations.data)
    shared = (objective, objective.space.replaced(theta, params), jax.random.key(seed))
    draws = run_batch(_draw, shared, np.arange(count), result=objective.units.outcomes)
    draws = jax.tree.map(lambda column: column[:, :rows], draws)
    if any(np.isnan(column).any() for column in jax.tree.leaves(draws)):
        raise ValueError(
            "The sampler returns NaN: these parameters give no joint distribution, as when "
            "correlations are not positive definite. Give others with params=."
        )
    return draws


def generator(
    objective: Objective, theta: Array, source: Source, params: Mapping[str, Any] | None
) -> Generator:
    """The model at ``theta``, with other values for ``params``."""
    if objective.sampler is None:
        raise ValueError("Drawing data needs a model or a sampler. Fit with sample=.")
    at = for_kernel(np.asarray(objective.space.replaced(theta, params)))
    rows = len(source.index)
    traits = source.modelled and source.modelled.traits
    groups = {
        "cluster": source.observations.codes if source.observations.clusters else np.arange(rows)
    }

    def draw(key: Array) -> PyTree:
        return jax.tree.map(lambda column: column[:rows], objective.draw(key, at))

    @functools.cache
    def centre() -> AnyArray:
        """What a change of scale keeps in place: the end of the support, or else the middle."""
        if traits and traits.support and traits.support[0] == 0:
            return 0.0
        with jax.ensure_compile_time_eval():
            if traits and "loc" in traits.offers:
                middle = source.require_model("Contamination").function(
                    Scored.location, source.rule
                )
                return np.asarray(objective.units.each(middle, at))[:rows]
            keys = jax.random.split(jax.random.key(0), _DRAWS_FOR_CENTRE)
            return jax.vmap(draw)(keys).mean(axis=0)

    def deviations(key: Array) -> dict[str, Array]:
        return dict.fromkeys([ROW, *groups], draw(key) - centre())

    truth = objective.space.for_users(at)
    is_discrete = bool(traits and traits.is_discrete)
    labels = objective.space.labels if objective.space.has_structures else None
    return Generator(truth, draw, deviations, groups, is_discrete, labels)


def _draw(shared: tuple[Objective, Array, Array], index: Array) -> PyTree:
    objective, theta, key = shared
    return objective.draw(jax.random.fold_in(key, index), theta)
