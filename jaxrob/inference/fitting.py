"""The three ways in: a model with a scoring rule, a bare loss, and a composite likelihood."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrob import scores
from jaxrob.inference.assembly import build_objective, examples_of, solve, solve_model
from jaxrob.inference.objective import Functions
from jaxrob.inference.parameters import Space, read_init
from jaxrob.inference.result import Fit
from jaxrob.inference.source import Source
from jaxrob.inference.user_functions import (
    Model,
    Parameters,
    explained,
    trace_sampler,
    trace_scalar,
)
from jaxrob.numerics.precision import require_float64
from jaxrob.scores.rules import Rule
from jaxrob.tables.units import read_units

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
    cluster: Any = None,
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
        cluster: Groups of rows that depend on each other, as a column's name or an array.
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
    with explained("The model"):
        units = read_units(
            data, weights, lambda row: model(_placeholders(space), row), response, cluster
        )

    def of_theta(theta: Array, row: Any) -> Any:
        return model(space.named(theta), row)

    return Fit(
        *solve_model(
            "Scoring rule fit", of_theta, space, start, units, response, score, information
        )
    )


def fit_loss(
    loss: Loss,
    data: Any,
    *,
    init: Mapping[str, Any],
    sample: Sampler | None = None,
    weights: Any = None,
    cluster: Any = None,
    information: str | None = None,
) -> Fit:
    """Minimise S(θ) = Σ loss(θ, row), at the minimum that ``init`` leads to.

    ``data`` may also be one array, whose first axis runs over the rows. With
    ``sample(key, p, row)``, which draws a row from the model, K and J are expected by simulation;
    without it they are empirical. The other arguments are those of `fit`.
    """
    return _fit_bare(
        "Minimum loss fit", "The loss", loss, data, init, sample, weights, cluster, information
    )


def fit_composite(
    loglik: Loss,
    data: Any,
    *,
    init: Mapping[str, Any],
    sample: Sampler | None = None,
    weights: Any = None,
    cluster: Any = None,
    information: str | None = None,
) -> Fit:
    """Maximise a composite log-likelihood, summed over independent clusters.

    ``loglik(p, cluster)`` returns one cluster's components, in an array of any shape, and
    ``sample(key, p, cluster)`` draws a cluster. Otherwise this is `fit_loss`, with S = −cℓ.
    """

    def loss(p: Parameters, cluster: Any) -> Array:
        return -sum(map(jnp.sum, jax.tree.leaves(loglik(p, cluster))), jnp.zeros(()))

    title = "Composite likelihood fit"
    return _fit_bare(
        title, "The log-likelihood", loss, data, init, sample, weights, cluster, information
    )


def _fit_bare(
    title: str,
    what: str,
    loss: Loss,
    data: Any,
    init: Mapping[str, Any],
    sample: Sampler | None,
    weights: Any,
    cluster: Any,
    information: str | None,
) -> Fit:
    require_float64()
    space, start = read_init(init)

    def reader(row: Any) -> None:
        loss(_placeholders(space), row)
        if sample:
            sample(jax.random.key(0), _placeholders(space), row)

    with explained(what):
        units = read_units(data, weights, reader, cluster=cluster)
    examples = examples_of(space, units)
    functions = Functions(
        trace_scalar(what, lambda theta, row: loss(space.named(theta), row), *examples),
        sample and trace_sampler(lambda key, t, row: sample(key, space.named(t), row), examples),
    )
    objective, source = build_objective(space, units, functions, information), Source(title, units)
    return Fit(objective, solve(objective, start, source, 2), source)


def _placeholders(space: Space) -> Parameters:
    return space.named(jnp.ones(len(space.lows)))
