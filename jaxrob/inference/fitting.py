"""The ways in for independent rows: a scoring rule, a loss, a composite likelihood, equations."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial
from numpy.typing import NDArray

from jaxrob import scores
from jaxrob.inference.assembly import build_objective, examples_of, solve, solve_model
from jaxrob.inference.objective import Function, Functions
from jaxrob.inference.parameters import Space, read_init
from jaxrob.inference.result import Fit
from jaxrob.inference.source import Source
from jaxrob.inference.user_functions import (
    Exact,
    Model,
    Parameters,
    as_scalar,
    explained,
    flattened,
    trace_sampler,
)
from jaxrob.numerics.precision import require_float64
from jaxrob.numerics.tracing import trace
from jaxrob.scores.rules import Rule
from jaxrob.tables.sealing import entry_point
from jaxrob.tables.units import Units, read_units

Loss = Callable[[Parameters, Any], Any]
Sampler = Callable[[Array, Parameters, Any], Any]


@entry_point
def fit(
    model: Model,
    data: Any,
    *,
    response: str,
    init: Mapping[str, Any],
    score: Rule = scores.log,
    weights: Any = None,
    cluster: Any = None,
    information: str | Exact | None = None,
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
            data, weights, lambda row: model(space.placeholders(), row), response, cluster
        )

    def of_theta(theta: Array, row: Any) -> Any:
        return model(space.named(theta), row)

    title = "Scoring rule fit"
    return Fit(
        *solve_model(
            title, of_theta, space, start, units, response, score, information, has_init=True
        )
    )


@entry_point
def fit_loss(
    loss: Loss,
    data: Any,
    *,
    init: Mapping[str, Any],
    sample: Sampler | None = None,
    weights: Any = None,
    cluster: Any = None,
    information: str | Exact | None = None,
) -> Fit:
    """Minimise S(θ) = Σ loss(θ, row), at the minimum that ``init`` leads to.

    ``data`` may also be one array, whose first axis runs over the rows. With
    ``sample(key, p, row)``, which draws a row from the model, K and J are expected by simulation;
    without it they are empirical. ``information`` may also be a function of the parameters that
    returns the exact K and J. The other arguments are those of `fit`.
    """
    what = "The loss"

    def read(p: Parameters, row: Any) -> Array:
        return as_scalar(what, loss(p, row))

    problem = _Problem.read(what, read, data, init, sample, weights, cluster)
    return problem.fit("Minimum loss fit", Functions(problem.function), information)


@entry_point
def fit_composite(
    loglik: Loss,
    data: Any,
    *,
    init: Mapping[str, Any],
    sample: Sampler | None = None,
    weights: Any = None,
    cluster: Any = None,
    information: str | Exact | None = None,
) -> Fit:
    """Maximise a composite log-likelihood, summed over independent clusters.

    ``loglik(p, cluster)`` returns one cluster's components, each times its weight, in an array of
    any shape; `jaxrob.composite` builds the usual ones. ``sample(key, p, cluster)`` draws a
    cluster. Otherwise this is `fit_loss`, with S = −cℓ.
    """

    def losses(p: Parameters, cluster: Any) -> Array:
        return -flattened("The log-likelihood", loglik(p, cluster))

    problem = _Problem.read("The log-likelihood", losses, data, init, sample, weights, cluster)
    functions = Functions(Partial(_summed, problem.function), components=problem.function)
    return problem.fit("Composite likelihood fit", functions, information)


@entry_point
def fit_equations(
    equations: Loss,
    data: Any,
    *,
    init: Mapping[str, Any],
    sample: Sampler | None = None,
    weights: Any = None,
    cluster: Any = None,
    information: str | None = None,
) -> Fit:
    """Solve Σ equations(θ, row) = 0, for an unbiased estimating function with no objective.

    With more equations than parameters, it maximises their empirical likelihood. Standard errors
    are the sandwich's, and intervals and tests come from the empirical likelihood. ``sample``
    serves only to simulate. The other arguments are those of `fit_loss`.

    >>> fit = fit_equations(lambda p, y: y - p["mean"], [1.0, 2.0, 4.0, 9.0], init={"mean": 0.0})
    >>> print(f"{fit.params['mean']:.1f} ± {fit.bse['mean']:.2f}")
    4.0 ± 1.54
    """
    what, size = "The estimating function", len(read_init(init)[1])

    def values(p: Parameters, row: Any) -> Array:
        if len(found := flattened(what, equations(p, row))) < size:
            raise ValueError(f"{what} returns {len(found)} values. Give one for each parameter.")
        return found[None]

    problem = _Problem.read(what, values, data, init, sample, weights, cluster)
    functions = Functions(None, equations=problem.function)
    return problem.fit("Estimating equations", functions, information or "empirical")


class _Problem(NamedTuple):
    """A user's function of the parameters and a row, traced, with the rows that it reads."""

    space: Space
    start: NDArray
    units: Units
    function: Function
    sampler: Function | None

    @classmethod
    def read(
        cls,
        what: str,
        function: Loss,
        data: Any,
        init: Mapping[str, Any],
        sample: Sampler | None,
        weights: Any,
        cluster: Any,
    ) -> "_Problem":
        require_float64()
        space, start = read_init(init)

        def reader(row: Any) -> None:
            function(space.placeholders(), row)
            if sample:
                sample(jax.random.key(0), space.placeholders(), row)

        with explained(what):
            units = read_units(data, weights, reader, cluster=cluster)
            examples = examples_of(space, units)
            traced = trace(lambda theta, row: function(space.named(theta), row), *examples)[0]
        sampler = sample and trace_sampler(
            lambda key, theta, row: sample(key, space.named(theta), row), examples
        )
        return cls(space, start, units, traced, sampler)

    def fit(self, title: str, functions: Functions, information: str | Exact | None) -> Fit:
        functions, source = (
            functions._replace(sampler=self.sampler),
            Source(title, self.units, init=self.start),
        )
        objective = build_objective(self.space, self.units, functions, information)
        return Fit(objective, solve(objective, self.start, source, 2), source)


def _summed(components: Function, theta: Array, row: Any) -> Array:
    return jnp.sum(components(theta, row))
