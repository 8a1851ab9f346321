"""A pairwise likelihood or score from a long table. Its units are the pairs that are present."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrob import scores
from jaxrob.inference.kernels.loss import Loss
from jaxrob.inference.kernels.sum_of_losses import SumOfLosses
from jaxrob.inference.kernels.units import Function
from jaxrob.inference.result import Fit
from jaxrob.inference.setup.assembly import examples_of, pairs_of, with_information
from jaxrob.inference.setup.modelled import reading_all
from jaxrob.inference.setup.paired import pair_losses
from jaxrob.inference.setup.solving import solve
from jaxrob.inference.setup.source import Source
from jaxrob.inference.setup.user_functions import (
    ExactFunction,
    Parameters,
    conformed,
    explained,
    trace_scalar,
)
from jaxrob.numerics.arrays import PyTree
from jaxrob.numerics.padding import bucket
from jaxrob.numerics.precision import require_float64
from jaxrob.numerics.tracing import trace
from jaxrob.parameters import Space, read_init
from jaxrob.scores.rules import Rule
from jaxrob.tables.columns import ColumnLike, TableLike, column_names, read_table, require_column
from jaxrob.tables.observations import Observations, read_observations
from jaxrob.tables.pairs import choose_pairs
from jaxrob.tables.sealing import entry_point


@entry_point
def fit_pairwise(
    loglik: Callable[[Parameters, Any, Any], Any],
    data: TableLike,
    *,
    init: Mapping[str, Any],
    response: str | None = None,
    score: Rule = scores.log,
    cluster: ColumnLike = None,
    coordinates: str | Sequence[str] = (),
    distance: float | None = None,
    pairs: Any = None,
    pair_weights: Any = None,
    sample: Callable[[Array, Parameters, Any], Any] | None = None,
    weights: ColumnLike = None,
    information: str | ExactFunction | None = None,
) -> Fit:
    """Maximise Σ loglik(θ, row, other) over pairs of rows in the same cluster, or a rule's score.

    Args:
        loglik: The log-likelihood of one pair. With ``response`` it is a model, which returns the
            distribution of the vector of the pair's two responses.
        data: A long table, with a row for each member. A row that misses a value is dropped.
        init: Starting values, as in `fit`.
        response: The response's column.
        score: A rule for that distribution. Under a robust one, a wild value spoils only its pairs.
        cluster: A column's name, or a label for each row. Without it the data are one series or
            field, which needs ``sample`` or exact ``information``.
        coordinates: The columns of time or place.
        distance: Keeps only the pairs whose coordinates are at most this far apart.
        pairs: In place of that, a list of pairs of positions in the table.
        pair_weights: One for each pair in that list, or "size" for 1/(m − 1) in a cluster of m.
        sample: ``sample(key, p, table)`` returns a dict of columns drawn for all rows at once. In
            its table, the cluster column holds the codes 0, 1, 2, ….
        weights: Case weights, the same for each row of a cluster.
        information: As in `fit_loss`.
    """
    require_float64()
    space, start = read_init(init)
    coordinates = [coordinates] if isinstance(coordinates, str) else list(coordinates)
    for name in coordinates:
        require_column(name, column_names(data), "coordinates=")
    if response is None and score != scores.log:
        raise ValueError(
            "score= needs response=, and a model that returns the pair's distribution."
        )
    label = cluster if isinstance(cluster, str) else "cluster"

    def reader(row: PyTree) -> None:
        returned = loglik(space.placeholders(), row, row)
        if response is not None:
            reading_all(returned, jnp.zeros(2 * row[response].size))
        for name in coordinates:
            row[name]
        if sample:
            sample(jax.random.key(0), space.placeholders(), _WholeColumns(data, row, label))

    with explained("The log-likelihood"):
        observations = read_observations(data, weights, reader, response, cluster)
    chosen = choose_pairs(
        observations.table, observations.codes, coordinates, distance, pairs, pair_weights
    )
    units = pairs_of(observations, chosen)
    theta, row = examples_of(space, observations)

    def of_theta(theta: Array, row: PyTree, other: PyTree) -> Any:
        return loglik(space.for_users(theta), row, other)

    source = Source("Pairwise likelihood fit", observations, init=start)
    pilot = None
    if response is None:
        loss = Loss(trace_scalar("The log-likelihood", _negated(of_theta), theta, (row, row)))
    else:
        loss, pilot = pair_losses(of_theta, score, response, theta, row)
        title = f"Pairwise scoring rule fit: {getattr(score, '__name__', repr(score))}"
        source = replace(source, title=title, rule=score, loss=loss.function)
    sampler = sample and _trace_sampler(sample, space, observations, label)
    objective = SumOfLosses(space, units, sampler, loss, pilot=pilot)
    return Fit(*solve(with_information(objective, information), start, source))


def _negated(loglik: Callable[..., Any]) -> Callable[[Array, PyTree], Array]:
    def loss(theta: Array, pair: PyTree) -> Array:
        value = loglik(theta, *pair)
        if hasattr(value, "log_prob"):
            raise ValueError("The function returns a distribution. Name its column in response=.")
        return -jnp.asarray(value)

    return loss


class _WholeColumns(Mapping[str, Any]):
    """Stands in for the table that a sampler reads, and passes on which columns it reads."""

    def __init__(self, data: TableLike, row: PyTree, label: str) -> None:
        self.row = row
        self.label = label
        self.count = len(read_table(data, []))

    def __getitem__(self, name: str) -> Any:
        cell = jnp.zeros((), int) if name == self.label else self.row[name]
        return jnp.broadcast_to(cell, (self.count, *cell.shape))

    def __iter__(self) -> Iterator[str]:
        return iter(self.row)

    def __len__(self) -> int:
        return len(self.row)


def _trace_sampler(
    sample: Callable[..., Any], space: Space, observations: Observations, label: str
) -> Function:
    """The user's sampler sees no padding, which would repeat a time or a place."""
    count = len(observations.table)
    codes = {label: observations.codes} if observations.clusters else {}

    def draw(key: Array, theta: Array, padded: PyTree) -> PyTree:
        table = jax.tree.map(lambda column: column[:count], padded)
        return conformed(sample(key, space.for_users(theta), table | codes), table)

    padded = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct((bucket(count), *a.shape[1:]), a.dtype), observations.data
    )
    with explained("The sampler"):
        return trace(draw, jax.random.key(0), examples_of(space, observations)[0], padded)[0]
