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
from jaxrob.inference.user_functions import explained, trace_scalar
from jaxrob.numerics.padding import bucket, pad
from jaxrob.numerics.precision import require_float64
from jaxrob.numerics.tracing import Traced, trace
from jaxrob.scores.rules import Rule
from jaxrob.tables.units import Units, read_units

Parameters = dict[str, Array]
Model = Callable[[Parameters, Any], Any]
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
            default, does so too but leaves out the rows that the rule rejects; "empirical" takes the
            Hessian and the outer products of the scores.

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
    space, start = read_init(init)
    with explained("The model"):
        units = read_units(data, weights, lambda row: model(_placeholders(space), row), response)
    functions = functools.partial(_model_functions, model, response, space, _examples(space, units))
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
    space, start = read_init(init)

    def reader(row: Any) -> None:
        loss(_placeholders(space), row)
        if sample:
            sample(jax.random.key(0), _placeholders(space), row)

    with explained(what):
        units = read_units(data, weights, reader)
    examples = _examples(space, units)
    functions = {
        "loss": trace_scalar(what, lambda theta, row: loss(space.named(theta), row), *examples)
    }
    if sample:
        functions["sampler"] = _trace_sampler(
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
    functions: dict[str, Traced | None],
    rescore: Callable[[Rule], dict[str, Traced | None]] | None,
) -> Fit:
    require_float64()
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
            f"The variability of {len(start)} parameters cannot be estimated from {counted} independent "
            "units. Give more units, or a sampler with sample=."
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


def _placeholders(space: Space) -> Parameters:
    return space.named(jnp.ones(len(space.lows)))


def _examples(space: Space, units: Units) -> tuple[Any, Any]:
    """The shapes of θ and of one unit."""
    row = jax.tree.map(
        lambda column: jax.ShapeDtypeStruct(column.shape[1:], column.dtype), units.data
    )
    return jax.ShapeDtypeStruct((len(space.lows),), float), row


def _model_functions(
    model: Model, response: str, space: Space, examples: tuple[Any, Any], score: Rule
) -> dict[str, Traced | None]:
    """Trace the loss, and whatever else the model's distribution can give."""
    if not callable(score) or score is scores.tsallis:
        raise ValueError(
            f"score is {score!r}. Give a rule, such as scores.log or scores.tsallis(1.25)."
        )
    seen = []

    def distribution(theta: Array, row: Any) -> Any:
        seen.append(model(space.named(theta), row))
        if not hasattr(seen[-1], "log_prob"):
            raise ValueError(
                f"The model returns a {type(seen[-1]).__name__}. Return a distribution, such as "
                "families.Normal(mean, sigma), or use fit_loss for a bare loss."
            )
        return seen[-1]

    def scalar(function: Rule) -> Traced:
        return trace_scalar(
            "The rule", lambda t, row: function(distribution(t, row), row[response]), *examples
        )

    def tail(dist: Any, y: Array) -> Array:
        return 2 * jnp.min(jnp.minimum(dist.cdf(y), 1 - dist.cdf(y)))

    functions: dict[str, Traced | None] = dict.fromkeys(["log_density", "tail"])
    functions["loss"] = scalar(score)
    if score is not scores.log:
        functions["log_density"] = scalar(lambda dist, y: jnp.sum(dist.log_prob(y)))
        functions["tail"] = scalar(tail) if hasattr(seen[0], "cdf") else None
    outcome = examples[1][response]
    # One rule of nodes cannot stand in for several independent responses in a row.
    if hasattr(seen[0], "quadrature") and not outcome.shape:
        functions["quadrature"] = trace(
            lambda t, row: distribution(t, row).quadrature(), *examples
        )[0]
    if hasattr(seen[0], "sample"):

        def draw(key: Array, theta: Array, row: Any) -> Array:
            dist = distribution(theta, row)
            own = len(jax.eval_shape(dist.sample, key).shape) if outcome.shape else 0
            extra = outcome.shape[: len(outcome.shape) - own]
            return dist.sample(key, extra) if extra else dist.sample(key)

        functions["sampler"] = _trace_sampler(draw, outcome, examples)
    return functions


def _trace_sampler(draw: Callable[..., Any], outcome: Any, examples: tuple[Any, Any]) -> Traced:
    """Trace a sampler, so that it returns exactly what it replaces."""

    def conform(new: Any, old: Any) -> Array:
        if jnp.size(new) != np.prod(old.shape):
            raise ValueError(
                f"The sampler returns shape {jnp.shape(new)} where the data have {old.shape}."
            )
        if jnp.result_type(new).kind == "f" and old.dtype.kind != "f":
            raise ValueError(
                "The sampler returns floats for whole-number data. Give the data as floats."
            )
        return jnp.asarray(new, dtype=old.dtype).reshape(old.shape)

    def conformed(key: Array, theta: Array, row: Any) -> Any:
        new = draw(key, theta, row)
        if isinstance(outcome, dict):
            if not isinstance(new, Mapping):
                raise ValueError("The sampler must return a dict of columns, like {'y': draw}.")
            new = {name: new.get(name, row[name]) for name in outcome}
        return jax.tree.map(conform, new, outcome)

    with explained("The sampler"):
        return trace(conformed, jax.eval_shape(jax.random.key, 0), *examples)[0]
