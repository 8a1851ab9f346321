"""From checked rows and functions to a solved objective, with a reason if that fails."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from numpy.typing import NDArray

from jaxrob import scores
from jaxrob.families import Distribution
from jaxrob.inference import kernel
from jaxrob.inference.checks import ConvergenceWarning, FitError
from jaxrob.inference.efficiency import choose_gamma
from jaxrob.inference.failures import explain_failure
from jaxrob.inference.information import has_model, read_kind
from jaxrob.inference.kernel import Solved
from jaxrob.inference.objective import Clusters, Function, Functions, Objective
from jaxrob.inference.parameters import Space
from jaxrob.inference.robustness import each
from jaxrob.inference.scored import Modelled, Scored, Traits
from jaxrob.inference.source import Source
from jaxrob.inference.user_functions import Exact, explained
from jaxrob.numerics.matrices import congruence
from jaxrob.numerics.padding import bucket, pad
from jaxrob.numerics.tracing import trace
from jaxrob.scores.rules import Rule, TsallisToChoose
from jaxrob.tables.pairs import Pairs
from jaxrob.tables.units import Units


def examples_of(space: Space, units: Units) -> tuple[Any, Any]:
    """The shapes of θ and of one row."""
    row = jax.tree.map(
        lambda column: jax.ShapeDtypeStruct(column.shape[1:], column.dtype), units.data
    )
    return jax.ShapeDtypeStruct((len(space.lows),), float), row


def build_objective(
    space: Space,
    units: Units,
    functions: Functions,
    information: str | Exact | None,
    response: str | None = None,
    samples: NDArray | None = None,
    pairs: Pairs | None = None,
    has_leverage: bool = False,
) -> Objective:
    """Pad the rows, and settle how K and J are found.

    A composite likelihood keeps its published J, unless it ``has_leverage`` or too few clusters.
    """
    weights, codes = units.weights, units.codes
    if pairs is not None:
        first = pairs.rows[:, 0]
        weights, codes = weights[first] * pairs.weights, codes[first]
    size, rows, clusters, counts = bucket(len(weights)), bucket(len(units.table)), None, weights
    if units.clusters is not None or pairs is not None:
        counts = 1.0 * (np.bincount(codes, weights) > 0)
        if pairs is not None:
            counts[codes] *= units.weights[first]
        clusters = Clusters(pad(codes, size), pad(counts, bucket(len(counts))))
    if callable(information):
        exact = Partial(_in_proportion, _trace_exact(information, space), weights.sum())
        functions, information = functions._replace(exact=exact), "expected"
    if information is None:
        is_modelled = has_model(functions) and (clusters is None or pairs is not None)
        is_weighted = response is not None and pairs is None
        information = "weighted" if is_weighted else "expected"
        information = information if is_modelled else "empirical"
    independent = int(np.count_nonzero(counts))
    is_composite = pairs is not None or functions.components is not None or functions.exact
    has_leverage |= not is_composite or independent <= len(space.lows)
    objective = Objective(
        space,
        jax.tree.map(lambda column: pad(column, rows, column[-1]), units.data),
        pad(weights, size),
        functions,
        response,
        read_kind(information, functions),
        clusters,
        None if samples is None else pad(samples, size),
        None if pairs is None else pad(pairs.rows, size, pairs.rows[-1]),
        corrects_leverage=bool(has_leverage) and functions.equations is None,
    )
    # Few clusters can still determine some coefficients, but equations are weighted by J⁻¹.
    has_parts = clusters is not None and functions.equations is None
    if objective.has_empirical_variability and independent <= (1 if has_parts else len(space.lows)):
        raise ValueError(
            f"The variability J of {len(space.lows)} parameters cannot be estimated from "
            f"{independent} independent units. Give more units or clusters; a single series or "
            "field needs a sampler, with sample=."
        )
    return jax.device_put(objective)


def _trace_exact(exact: Exact, space: Space) -> Function:
    size = len(space.lows)

    def matrices(theta: Array) -> list[Array]:
        found = exact(space.for_users(theta))
        found = [jnp.asarray(m, float) for m in found] if isinstance(found, tuple | list) else []
        if len(found) not in (2, 3) or any(matrix.size != size**2 for matrix in found):
            raise ValueError(f"information must return K and J, each of shape ({size}, {size}).")
        found = [matrix.reshape(size, size) for matrix in found]
        return found if space.basis is None else [congruence(space.basis, m) for m in found]

    with explained("information"):
        return trace(matrices, jax.ShapeDtypeStruct((size,), float))[0]


def _in_proportion(exact: Function, total: Array, theta: Array, objective: Objective) -> Any:
    """The user's matrices are for the weights that were fitted."""
    return [matrix * jnp.sum(objective.weights) / total for matrix in exact(theta)]


def solve(objective: Objective, start: NDArray, source: Source, depth: int) -> Solved:
    """Fit from θ = ``start``. ``depth`` counts the calls between the user's and this one."""
    eta = objective.space.unconstrain(start)
    solved = jax.device_get(kernel.fit(objective, eta, thorough=True))
    if source.modelled is not None:
        # A fit may have failed for that very reason, and a start of 0 or 1 can hide it.
        _require_unit_mass(
            objective, source.modelled, solved.eta if solved.converged else eta + 0.3
        )
    if not solved.converged:
        message = explain_failure(objective, solved, start, source.index)
        warnings.warn(message, ConvergenceWarning, stacklevel=depth + 3)
    return solved


def solve_model(
    title: str,
    model: Callable[[Any, Any], Any],
    space: Space,
    start: NDArray,
    units: Units,
    response: str,
    rule: Rule,
    information: str | Exact | None,
    samples: NDArray | None = None,
    has_init: bool = False,
) -> tuple[Objective, Solved, Source]:
    """Fit ``model(θ, row)`` by a scoring rule. ``has_init`` says that the start is the user's."""
    modelled = Modelled.of(model, response, examples_of(space, units))
    _require_support(modelled.traits, units, response)
    is_chosen = isinstance(rule, TsallisToChoose)
    first = scores.brier if is_chosen else rule
    objective = build_objective(
        space, units, modelled.functions(first), information, response, samples
    )
    objective = replace(objective, has_init=has_init)
    if isinstance(rule, TsallisToChoose):
        rule = choose_gamma(rule, objective, modelled, space.unconstrain(start))
        functions = modelled.functions(rule)._replace(exact=objective.functions.exact)
        objective = replace(objective, functions=functions)
    title = f"{title}: {getattr(rule, '__name__', repr(rule))}"
    source = Source(
        title, units, modelled, rule, objective.functions.loss, is_rule_chosen=is_chosen
    )
    source = replace(source, init=start if has_init else None)
    return objective, solve(objective, start, source, 2), source


def _require_support(traits: Traits, units: Units, response: str) -> None:
    """A robust rule would take an impossible value for an outlier, and hide the wrong family."""
    if traits.support is None:
        return
    y, (low, high) = units.data[response], traits.support
    is_closed, is_discrete = traits.includes_ends, traits.is_discrete
    outside = (y < low) | (y > high) if is_closed else (y <= low) | (y >= high)
    for where in np.argwhere(outside | (is_discrete and y != np.round(y)))[:1]:
        kind = "whole numbers" if is_discrete else "values" if is_closed else "values strictly"
        upper = "its total" if np.isnan(high) else f"{high:g}"
        raise ValueError(
            f"The response is {y[tuple(where)]:g} in row {units.table.index[where[0]]}, outside "
            f"the distribution's support: {kind} between {low:g} and {upper}. Correct that value, "
            "or use another family."
        )


def _require_unit_mass(objective: Objective, modelled: Modelled, eta: NDArray) -> None:
    """The package's own families need no check."""
    is_users = modelled.shapes is None and issubclass(modelled.traits.kind, Distribution)
    if not (is_users and objective.functions.quadrature):
        return
    mass = modelled.function(Scored.mass, scores.log)
    masses = np.asarray(each(objective, mass, objective.space.constrain(eta)))
    if np.abs(masses - 1).max() > 1e-4:
        raise FitError(
            f"The density integrates to {masses[np.argmax(np.abs(masses - 1))]:.6g}, not 1. Check "
            "its support, and pass normalised=False if it lacks a constant. One with modes that "
            "lie far apart needs a subclass of Distribution with its own quadrature()."
        )
