"""Batches of refits, and the bootstrap."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import pandas as pd
from jax import Array
from jax.tree_util import Partial
from numpy.typing import NDArray

from jaxrob.checks import fitted_rows, require_count
from jaxrob.inference.kernels import kernel
from jaxrob.inference.kernels.kernel import Solved
from jaxrob.inference.kernels.objective import Objective
from jaxrob.numerics.arrays import AnyArray, PyTree
from jaxrob.numerics.compiling import compiled
from jaxrob.parameters import Space
from jaxrob.results.batch import Batch
from jaxrob.results.bootstrap import Bootstrap, acceleration_of_draws, acceleration_of_units
from jaxrob.simulation.devices import ItemFunction
from jaxrob.simulation.runner import run_batch
from jaxrob.tables.observations import Observations


def read_outcomes(
    given: Any, observations: Observations, response: str | None, *, batched: bool
) -> PyTree:
    """New responses or data, checked against the fitted ones."""

    def conform(name: str, new: Any, old: NDArray) -> AnyArray:
        new = fitted_rows(new, observations.table.kept, old.shape, name, batched=batched)
        if new.dtype.kind == "f" and old.dtype.kind != "f":
            raise ValueError(
                f"{name} has floats, but was fitted as whole numbers. Fit it as floats."
            )
        return new if new.dtype == old.dtype else new.astype(old.dtype)

    data = observations.data
    if response is not None or not isinstance(data, dict):
        return conform("y", given, data if response is None else data[response])
    offered = getattr(given, "columns", given if isinstance(given, Mapping) else ())
    if missing := [name for name in data if name not in offered]:
        raise ValueError(f"The new data lack {missing[0]!r}. Give a dict with {', '.join(data)}.")
    return {name: conform(repr(name), given[name], old) for name, old in data.items()}


def refit(objective: Objective, solved: Solved, outcomes: PyTree, search: bool) -> Batch:
    """Fit each of the outcomes."""
    function = _refit_with_search if search else _refit_nearby
    results = _run_refits(function, (objective, solved.eta), jax.tree.map(np.asarray, outcomes))
    return Batch.of(objective.space.labels, *results)


def parametric_bootstrap(objective: Objective, solved: Solved, outcomes: PyTree) -> Bootstrap:
    """Refit to outcomes that were drawn from the fit."""
    results = _run_refits(_refit_with_search, (objective, solved.eta), outcomes)
    changes = run_batch(_first_order_change, (objective, solved), outcomes)
    return _bootstrap(
        "parametric", objective.space, solved, results, acceleration_of_draws(changes)
    )


def nonparametric_bootstrap(
    objective: Objective, solved: Solved, count: int, seed: int
) -> Bootstrap:
    """Refit to resamples of the independent clusters."""
    require_count(count)
    shared = (objective, solved.eta, jax.random.key(seed))
    results = _run_refits(_refit_resample, shared, np.arange(count))
    acceleration = acceleration_of_units(*jax.device_get(_cluster_changes(objective, solved)))
    return _bootstrap("nonparametric", objective.space, solved, results, acceleration)


def _run_refits(refit: ItemFunction, shared: tuple[Any, ...], items: PyTree) -> tuple[Any, ...]:
    """Estimates, standard errors and flags. Errors that need a simulation wait to be asked for."""
    objective, *rest = shared
    shared = objective.unnamed, *rest
    if not objective.is_simulated:
        return run_batch(refit, shared, items)
    params, converged = run_batch(_without_errors, (Partial(refit), shared), items)
    items = jax.tree.map(np.array, items)  # a copy, which the user cannot change meanwhile
    return params, functools.partial(_errors_of, refit, shared, items), converged


def _without_errors(both: tuple[ItemFunction, PyTree], item: PyTree) -> tuple[Array, Array]:
    refit, shared = both
    params, _, converged = refit(shared, item)
    return params, converged


def _errors_of(refit: ItemFunction, shared: PyTree, items: PyTree) -> NDArray:
    return run_batch(refit, shared, items)[1]


def _bootstrap(
    kind: str, space: Space, solved: Solved, results: tuple[Any, ...], acceleration: NDArray
) -> Bootstrap:
    return Bootstrap.of(
        space.labels,
        *results,
        kind=kind,
        fitted_params=pd.Series(space.reported(np.array(solved.theta)), space.labels),
        acceleration=pd.Series(acceleration, space.labels),
    )


def _refit(shared: tuple[Objective, Array], outcomes: PyTree, thorough: bool) -> tuple[Array, ...]:
    objective, start = shared
    solved = kernel.fit(objective.with_outcomes(outcomes), start, thorough=thorough)
    return *solved.reported(objective.space), solved.converged


# Each is the key of a compiled program, so it is made only once.
_refit_with_search = functools.partial(_refit, thorough=True)
_refit_nearby = functools.partial(_refit, thorough=False)


def _refit_resample(shared: tuple[Objective, Array, Array], index: Array) -> tuple[Array, ...]:
    objective, start, key = shared
    solved = kernel.fit(objective.resampled(jax.random.fold_in(key, index)), start, thorough=True)
    return *solved.reported(objective.space), solved.converged


def _first_order_change(shared: tuple[Objective, Solved], outcomes: PyTree) -> Array:
    objective, solved = shared
    drawn = objective.units.with_outcomes(outcomes)
    score = drawn.weights @ objective.scores_of(drawn, solved.theta)
    return solved.moves(score) @ objective.space.contrasts(solved.theta).T


@compiled()
def _cluster_changes(objective: Objective, solved: Solved) -> tuple[Array, Array]:
    """How one copy of each cluster moves the estimate, and how often it counts."""
    scores, counts = objective.units.by_cluster(objective.scores_of(objective.units, solved.theta))
    return solved.moves(scores) @ objective.space.contrasts(solved.theta).T, counts
