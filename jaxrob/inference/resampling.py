"""Simulated data, and batches of refits."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import pandas as pd
from jax import Array
from numpy.typing import NDArray

from jaxrob.inference import kernel
from jaxrob.inference.batch import Batch
from jaxrob.inference.checks import fitted_rows
from jaxrob.inference.estimate import estimates_and_errors
from jaxrob.inference.generation import ROW, Generator
from jaxrob.inference.objective import Objective
from jaxrob.inference.scored import Scored
from jaxrob.inference.source import Source
from jaxrob.simulation.runner import require_count, run_batch
from jaxrob.tables.units import Units


def simulate(
    objective: Objective,
    theta: NDArray,
    units: Units,
    count: int,
    seed: int,
    params: Mapping[str, Any] | None,
) -> Any:
    """Outcomes from the model at ``theta``, or else resampled units."""
    require_count(count)
    rows = len(units.table)
    if objective.functions.sampler is None:
        if objective.response is not None:
            raise ValueError("The model's distribution has no sample(key) method. Give it one.")
        if params is not None or np.ptp(units.weights) or units.clusters is not None:
            raise ValueError(
                "Simulating with params=, case weights or clusters needs a sampler. Fit with "
                "sample=, or use bootstrap()."
            )
        chosen = np.random.default_rng(seed).integers(rows, size=(count, rows))
        return jax.tree.map(lambda column: column[chosen], units.data)
    shared = (objective, objective.space.replaced(theta, params), jax.random.key(seed))
    draws = run_batch(_draw, shared, np.arange(count), result=objective.outcomes)
    draws = jax.tree.map(lambda column: column[:, :rows], draws)
    if any(np.isnan(column).any() for column in jax.tree.leaves(draws)):
        raise ValueError(
            "The sampler returns NaN: these parameters give no joint distribution, as when "
            "correlations are not positive definite. Give others with params=."
        )
    return draws


def generator(
    objective: Objective, theta: NDArray, source: Source, params: Mapping[str, Any] | None
) -> Generator:
    """The model at ``theta``, with other values for ``params``."""
    if objective.functions.sampler is None:
        raise ValueError("Drawing data needs a model or a sampler. Fit with sample=.")
    at: Any = np.asarray(objective.space.replaced(theta, params))
    units, traits = source.units, source.modelled and source.modelled.traits

    def draw(key: Array) -> Any:
        return jax.tree.map(lambda column: column[: len(units.table)], objective.draw(key, at))

    @functools.cache
    def centre() -> Any:
        """What a change of scale keeps in place: the end of the support, or else the middle."""
        if traits and traits.support and traits.support[0] == 0:
            return 0.0
        with jax.ensure_compile_time_eval():
            if traits and "loc" in traits.offers:
                middle = source.require_model("Contamination").function(
                    Scored.location, source.rule
                )
                return np.asarray(objective.each(middle, at))[: len(units.table)]
            return jax.vmap(draw)(jax.random.split(jax.random.key(0), 4096)).mean(axis=0)

    def deviations(key: Array) -> dict[str, Array]:
        return dict.fromkeys([ROW, *groups], draw(key) - centre())

    groups = {"cluster": np.arange(len(units.table)) if units.clusters is None else units.codes}
    truth = objective.space.for_users(at)
    return Generator(truth, draw, deviations, groups, bool(traits and traits.is_discrete))


def read_outcomes(given: Any, units: Units, response: str | None, *, batched: bool) -> Any:
    """New responses or data, checked against the fitted ones."""

    def conform(name: str, new: Any, old: Any) -> Any:
        new = fitted_rows(new, units.table.kept, old.shape, name, batched=batched)
        if new.dtype.kind == "f" and old.dtype.kind != "f":
            raise ValueError(
                f"{name} has floats, but was fitted as whole numbers. Fit it as floats."
            )
        return new if new.dtype == old.dtype else new.astype(old.dtype)

    data = units.data
    if response is not None or not isinstance(data, dict):
        return conform("y", given, data if response is None else data[response])
    offered = getattr(given, "columns", given if isinstance(given, Mapping) else ())
    if missing := [name for name in data if name not in offered]:
        raise ValueError(f"The new data lack {missing[0]!r}. Give a dict with {', '.join(data)}.")
    return {name: conform(repr(name), given[name], old) for name, old in data.items()}


def refit(objective: Objective, start: NDArray, outcomes: Any, search: bool) -> Batch:
    """Fit each of the outcomes."""
    function = _refit_with_search if search else _refit_nearby
    return _batch(
        objective, run_batch(function, (objective, start), jax.tree.map(np.asarray, outcomes))
    )


def refit_resampled(objective: Objective, start: NDArray, count: int, seed: int) -> Batch:
    """Fit to resamples of the independent clusters."""
    require_count(count)
    shared = (objective, start, jax.random.key(seed))
    return _batch(objective, run_batch(_refit_resample, shared, np.arange(count)))


def _batch(objective: Objective, results: tuple[NDArray, NDArray, NDArray]) -> Batch:
    params, bse = (pd.DataFrame(values, columns=objective.space.labels) for values in results[:2])
    return Batch(params, bse, results[2])


def _draw(shared: tuple[Objective, Array, Array], index: Array) -> Any:
    objective, theta, key = shared
    return objective.draw(jax.random.fold_in(key, index), theta)


def _refit(shared: tuple[Objective, Array], outcomes: Any, thorough: bool) -> tuple[Array, ...]:
    objective, start = shared
    solved = kernel.fit(objective.with_outcomes(outcomes), start, thorough=thorough)
    return *estimates_and_errors(objective, solved), solved.converged


_refit_with_search, _refit_nearby = (functools.partial(_refit, thorough=t) for t in (True, False))


def _refit_resample(shared: tuple[Objective, Array, Array], index: Array) -> tuple[Array, ...]:
    objective, start, key = shared
    counts = objective.drawn_counts(jax.random.fold_in(key, index), 1)[0]
    solved = kernel.fit(objective.resampled(counts), start, thorough=True)
    return *estimates_and_errors(objective, solved), solved.converged
