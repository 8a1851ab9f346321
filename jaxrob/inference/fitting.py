"""The three ways in: a model with a scoring rule, a bare loss, and a composite likelihood."""

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrob import scores
from jaxrob.inference import kernel
from jaxrob.inference.checks import ConvergenceWarning, require_choice
from jaxrob.inference.failures import explain_failure
from jaxrob.inference.information import KINDS
from jaxrob.inference.objective import Objective
from jaxrob.inference.parameters import Space, read_init
from jaxrob.inference.result import Fit
from jaxrob.inference.user_functions import (
    Model,
    Parameters,
    explained,
    trace_model,
    trace_sampler,
    trace_scalar,
)
from jaxrob.numerics.padding import bucket, pad
from jaxrob.numerics.precision import require_float64
from jaxrob.scores.rules import Rule
from jaxrob.tables.units import Units, read_units

Loss = Callable[[Parameters, Any], Any]
Sampler = Callable[[Array, Parameters, Any], Any]


def fit(
    model: Model,
    data: Any,
    *,
    response: str,
    init: Mapping[str, Any],
    score: Rule = scores.log,
    weights: Any = None,
    information: str | None = None,
) -> Fit:
    """Minimise a scoring rule, S(θ) = Σ score(model(θ, row), row[response]).

    Args:
        model: ``model(p, row)`` returns the distribution of one row's response.
        data: A pandas or polars table, or a dict of arrays. Rows that miss a value are dropped.
        response: The response's column.
        init: Starting values by name: numbers, arrays, `positive` or `between`.
        score: ``score(distribution, y)`` returns the loss.
        weights: Case weights, as a column's name or an array.
        information: How K and J are found. "expected" takes them under the model; "weighted", the
            default, does so too but leaves out the rows that the rule rejects; "empirical" takes
            the Hessian and the outer products of the scores.

    >>> from jaxrob import datasets, families, positive
    >>> result = fit(
    ...     lambda p, row: families.Normal(p["mu"], p["sigma"]),
    ...     datasets.newcomb(),
    ...     response="y",
    ...     score=scores.tsallis(1.25),
    ...     init={"mu": 0.0, "sigma": positive(1.0)},
    ... )
    >>> result.params.round(2).to_dict()
    {'mu': 27.64, 'sigma': 5.04}
    """
    require_float64()
    space, start = read_init(init)
    seen: list[Any] = []
    with explained("The model"):
        units = read_units(
            data, weights, lambda row: seen.append(model(_placeholders(space), row)), response
        )
    _require_support(getattr(seen[0], "support", None), units, response)
    functions = functools.partial(trace_model, model, response, space, _examples(space, units))
    name = getattr(score, "__name__", repr(score))
    return _fit(
        f"Scoring rule fit: {name}",
        space,
        start,
        units,
        response,
        information,
        functions(score),
        functions,
    )


def fit_loss(
    loss: Loss,
    data: Any,
    *,
    init: Mapping[str, Any],
    sample: Sampler | None = None,
    weights: Any = None,
    information: str | None = None,
) -> Fit:
    """Minimise S(θ) = Σ loss(θ, row), at the minimum that ``init`` leads to.

    ``data`` may also be one array, whose first axis runs over the rows. With
    ``sample(key, p, row)``, which draws a row from the model, K and J are expected by simulation;
    without it they are empirical. The other arguments are those of `fit`.
    """
    return _fit_bare("Minimum loss fit", "The loss", loss, data, init, sample, weights, information)


def fit_composite(
    loglik: Loss,
    data: Any,
    *,
    init: Mapping[str, Any],
    sample: Sampler | None = None,
    weights: Any = None,
    information: str | None = None,
) -> Fit:
    """Maximise a composite log-likelihood, summed over independent clusters.

    ``loglik(p, cluster)`` returns one cluster's components, in an array of any shape, and
    ``sample(key, p, cluster)`` draws a cluster. Otherwise this is `fit_loss`, with S = −cℓ.
    """

    def loss(p: Parameters, cluster: Any) -> Array:
        return -sum(map(jnp.sum, jax.tree.leaves(loglik(p, cluster))), jnp.zeros(()))

    title = "Composite likelihood fit"
    return _fit_bare(title, "The log-likelihood", loss, data, init, sample, weights, information)


def _fit_bare(
    title: str,
    what: str,
    loss: Loss,
    data: Any,
    init: Mapping[str, Any],
    sample: Sampler | None,
    weights: Any,
    information: str | None,
) -> Fit:
    require_float64()
    space, start = read_init(init)

    def reader(row: Any) -> None:
        loss(_placeholders(space), row)
        if sample:
            sample(jax.random.key(0), _placeholders(space), row)

    with explained(what):
        units = read_units(data, weights, reader)
    examples = _examples(space, units)
    functions: dict[str, Any] = {
        "loss": trace_scalar(what, lambda theta, row: loss(space.named(theta), row), *examples)
    }
    if sample:
        functions["sampler"] = trace_sampler(
            lambda key, t, row: sample(key, space.named(t), row), examples[1], examples
        )
    return _fit(title, space, start, units, None, information, functions, None)


def _fit(
    title: str,
    space: Space,
    start: Any,
    units: Units,
    response: str | None,
    information: str | None,
    functions: dict[str, Any],
    rescore: Callable[[Rule], dict[str, Any]] | None,
) -> Fit:
    modelled = bool(functions.get("quadrature") or functions.get("sampler"))
    if information is None:
        information = "empirical" if not modelled else "weighted" if response else "expected"
    if require_choice("information", information, KINDS) != "empirical" and not modelled:
        raise ValueError(
            f"information={information!r} needs a model to take expectations under. Give a way to "
            "sample from it, or use information='empirical'."
        )
    counted = np.count_nonzero(units.weights)
    if information == "empirical" and counted <= len(start):
        raise ValueError(
            f"The variability of {len(start)} parameters cannot be estimated from {counted} "
            "independent units. Give more units, or a sampler with sample=."
        )
    size = bucket(len(units.weights))
    data = jax.tree.map(lambda column: pad(column, size, column[-1]), units.data)
    objective = Objective(
        space,
        data,
        pad(units.weights, size),
        response=response,
        information=information,
        **functions,
    )
    objective = jax.device_put(objective)
    solved = jax.device_get(kernel.fit(objective, space.unconstrain(start)))
    if not solved.converged:
        message = explain_failure(objective, solved, start, units.table.index)
        warnings.warn(message, ConvergenceWarning, stacklevel=3 if response else 4)
    return Fit(title, objective, solved, units, rescore)


def _require_support(support: Any, units: Units, response: str) -> None:
    """A robust rule would take an impossible value for an outlier, and hide the wrong family."""
    if isinstance(support, tuple) and all(isinstance(end, float | int) for end in support):
        y = units.data[response]
        for where in np.argwhere((y < support[0]) | (y > support[1]))[:1]:
            raise ValueError(
                f"{response!r} is {y[tuple(where)]:g} in row {units.table.index[where[0]]}, "
                f"outside the distribution's support {support}. Correct that value, or use "
                "another family."
            )


def _placeholders(space: Space) -> Parameters:
    return space.named(jnp.ones(len(space.lows)))


def _examples(space: Space, units: Units) -> tuple[Any, Any]:
    """The shapes of θ and of one unit."""
    row = jax.tree.map(
        lambda column: jax.ShapeDtypeStruct(column.shape[1:], column.dtype), units.data
    )
    return jax.ShapeDtypeStruct((len(space.lows),), float), row
