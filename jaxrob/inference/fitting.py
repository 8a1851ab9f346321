"""The ways in for independent rows: a scoring rule, a loss, a composite likelihood, equations."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial
from numpy.typing import NDArray

from jaxrob import scores
from jaxrob.inference.kernels.equations import Equations
from jaxrob.inference.kernels.loss import Loss
from jaxrob.inference.kernels.objective import Objective
from jaxrob.inference.kernels.sum_of_losses import SumOfLosses
from jaxrob.inference.kernels.units import Function
from jaxrob.inference.predicting import ModelFit
from jaxrob.inference.result import Fit
from jaxrob.inference.setup.assembly import examples_of, rows_of, with_information
from jaxrob.inference.setup.modelled import reading_all
from jaxrob.inference.setup.scored import reads_row
from jaxrob.inference.setup.solving import solve, solve_model
from jaxrob.inference.setup.source import Source
from jaxrob.inference.setup.user_functions import (
    ExactFunction,
    Model,
    Parameters,
    as_scalar,
    explained,
    flattened,
    trace_sampler,
)
from jaxrob.numerics.arrays import PyTree
from jaxrob.numerics.precision import require_float64
from jaxrob.numerics.tracing import trace
from jaxrob.parameters import Space, read_init
from jaxrob.scores.rules import Rule
from jaxrob.tables.columns import ColumnLike, TableLike
from jaxrob.tables.observations import Observations, read_observations, response_key
from jaxrob.tables.sealing import entry_point

RowFunction = Callable[[Parameters, PyTree], PyTree]
Sampler = Callable[[Array, Parameters, PyTree], PyTree]


@entry_point
def fit(
    model: Model,
    data: TableLike,
    *,
    response: str | Sequence[str],
    init: Mapping[str, Any],
    score: Rule = scores.log,
    weights: ColumnLike = None,
    cluster: ColumnLike = None,
    information: str | ExactFunction | None = None,
    restricted: bool = False,
) -> ModelFit:
    """Minimise a scoring rule, S(θ) = Σ score(model(θ, row), row[response]).

    Args:
        model: ``model(p, row)`` returns the distribution of one row's response.
        data: A pandas or polars table, or a dict of arrays. Rows that miss a value are dropped.
        response: The response's column, or a list of columns for a vector.
        init: Starting values by name: numbers, arrays, dicts of more, or a constraint such as
            `positive`, `between` or `covariance`.
        score: ``score(distribution, y)`` returns the loss. With a third argument it gets the row.
        weights: Case weights, as a column's name or an array.
        cluster: Groups of rows that depend on each other, as a column's name or an array.
        information: How K and J are found. "expected" takes them under the model; "weighted"
            does so too but leaves out the rows that the rule rejects; "empirical" takes the Hessian
            and the outer products of the scores. The default is "weighted", except that a robust
            rule follows the data where they contradict the model.
        restricted: Whether to allow for the rows that the location's parameters use up, as REML
            does. It keeps the scale from shrinking where those parameters are many.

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

    def stand_in(row: PyTree) -> Array:
        return 1.0 * row[response] if isinstance(response, str) else jnp.zeros(len(response))

    def reader(row: PyTree) -> Any:
        return reading_all(model(space.placeholders(), row), stand_in(row))

    def scorer(distribution: Any, row: PyTree) -> None:
        if reads_row(score):
            score(distribution, stand_in(row), row)

    with explained("The model"):
        observations = read_observations(data, weights, reader, response, cluster, scorer)

    def of_theta(theta: Array, row: PyTree) -> Any:
        return model(space.for_users(theta), row)

    solution = solve_model(
        "Scoring rule fit",
        of_theta,
        space,
        start,
        observations,
        response_key(response),
        score,
        information,
        has_init=True,
        finds_leverages=restricted,
    )
    return ModelFit(*solution)


@entry_point
def fit_loss(
    loss: RowFunction,
    data: TableLike,
    *,
    init: Mapping[str, Any],
    sample: Sampler | None = None,
    weights: ColumnLike = None,
    cluster: ColumnLike = None,
    information: str | ExactFunction | None = None,
) -> Fit:
    """Minimise S(θ) = Σ loss(θ, row), at the minimum that ``init`` leads to.

    ``data`` may also be one array, whose first axis runs over the rows. With
    ``sample(key, p, row)``, which draws a row from the model, K and J are expected by simulation;
    without it they are empirical. ``information`` may also be a function of the parameters that
    returns the exact K and J. The other arguments are those of `fit`.
    """
    what = "The loss"

    def scalar(p: Parameters, row: PyTree) -> Array:
        return as_scalar(what, loss(p, row))

    read = _UsersFunction.read(what, scalar, data, init, sample, weights, cluster)
    return read.fit("Minimum loss fit", read.sum_of(Loss(read.function)), information)


@entry_point
def fit_composite(
    loglik: RowFunction,
    data: TableLike,
    *,
    init: Mapping[str, Any],
    sample: Sampler | None = None,
    weights: ColumnLike = None,
    cluster: ColumnLike = None,
    information: str | ExactFunction | None = None,
) -> Fit:
    """Maximise a composite log-likelihood, summed over independent clusters.

    ``loglik(p, cluster)`` returns one cluster's components, each times its weight, in an array of
    any shape; `jaxrob.composite` builds the usual ones. ``sample(key, p, cluster)`` draws a
    cluster. Otherwise this is `fit_loss`, with S = −cℓ.
    """

    def losses(p: Parameters, cluster: PyTree) -> Array:
        return -flattened("The log-likelihood", loglik(p, cluster))

    read = _UsersFunction.read("The log-likelihood", losses, data, init, sample, weights, cluster)
    loss = Loss(Partial(_summed, read.function), components=read.function)
    return read.fit("Composite likelihood fit", read.sum_of(loss), information)


@entry_point
def fit_equations(
    equations: RowFunction,
    data: TableLike,
    *,
    init: Mapping[str, Any],
    sample: Sampler | None = None,
    weights: ColumnLike = None,
    cluster: ColumnLike = None,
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
    what = "The estimating function"
    size = read_init(init)[0].size

    def values(p: Parameters, row: PyTree) -> Array:
        if len(found := flattened(what, equations(p, row))) < size:
            raise ValueError(f"{what} returns {len(found)} values. Give one for each parameter.")
        return found[None]

    read = _UsersFunction.read(what, values, data, init, sample, weights, cluster)
    objective = Equations(read.space, rows_of(read.observations), read.sampler, read.function)
    return read.fit("Estimating equations", objective, information)


class _UsersFunction(NamedTuple):
    """A user's function of the parameters and a row, traced, with the rows that it reads."""

    space: Space
    start: NDArray
    observations: Observations
    function: Function
    sampler: Function | None

    @classmethod
    def read(
        cls,
        what: str,
        function: RowFunction,
        data: TableLike,
        init: Mapping[str, Any],
        sample: Sampler | None,
        weights: ColumnLike,
        cluster: ColumnLike,
    ) -> _UsersFunction:
        require_float64()
        space, start = read_init(init)

        def reader(row: PyTree) -> None:
            function(space.placeholders(), row)
            if sample:
                sample(jax.random.key(0), space.placeholders(), row)

        with explained(what):
            observations = read_observations(data, weights, reader, cluster=cluster)
            examples = examples_of(space, observations)
            traced = trace(lambda theta, row: function(space.for_users(theta), row), *examples)[0]
        sampler = sample and trace_sampler(
            lambda key, theta, row: sample(key, space.for_users(theta), row), examples
        )
        return cls(space, start, observations, traced, sampler)

    def sum_of(self, loss: Loss) -> SumOfLosses:
        return SumOfLosses(self.space, rows_of(self.observations), self.sampler, loss)

    def fit(self, title: str, objective: Objective, information: str | ExactFunction | None) -> Fit:
        source = Source(title, self.observations, init=self.start)
        return Fit(*solve(with_information(objective, information), self.start, source))


def _summed(components: Function, theta: Array, row: PyTree) -> Array:
    return jnp.sum(components(theta, row))
