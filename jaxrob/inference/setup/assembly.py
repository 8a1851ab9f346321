"""From checked rows and functions to an objective: padded units, and how K and J are found."""

from dataclasses import replace
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from numpy.typing import NDArray

from jaxrob.inference.kernels.expectation import Exact
from jaxrob.inference.kernels.objective import Objective
from jaxrob.inference.kernels.sum_of_losses import SumOfLosses
from jaxrob.inference.kernels.units import Clusters, Function, Pairs, Rows, Units
from jaxrob.inference.setup.choices import with_kind
from jaxrob.inference.setup.user_functions import ExactFunction, explained
from jaxrob.numerics.arrays import PyTree, for_kernel
from jaxrob.numerics.matrices import congruence
from jaxrob.numerics.padding import bucket, pad
from jaxrob.numerics.tracing import trace
from jaxrob.parameters import Space
from jaxrob.tables.observations import Observations
from jaxrob.tables.pairs import PairList


def examples_of(space: Space, observations: Observations) -> tuple[PyTree, PyTree]:
    """The shapes of θ and of one row."""
    row = jax.tree.map(
        lambda column: jax.ShapeDtypeStruct(column.shape[1:], column.dtype), observations.data
    )
    return jax.ShapeDtypeStruct((space.size,), float), row


def rows_of(
    observations: Observations,
    response: str | None = None,
    samples: NDArray | None = None,
    leverages: NDArray | None = None,
) -> Rows:
    """Each row as a unit. With ``leverages``, their score is restricted."""
    size = bucket(len(observations.table))
    clusters = None
    if observations.clusters is not None:
        has_weight = np.bincount(observations.codes, observations.weights) > 0
        clusters = _clusters(observations.codes, 1.0 * has_weight)
    return Rows(
        data=padded_rows(observations.data),
        weights=for_kernel(pad(observations.weights, size)),
        clusters=clusters,
        response=response,
        samples=None if samples is None else for_kernel(pad(samples, size)),
        leverages=None if leverages is None else for_kernel(pad(leverages, size)),
    )


def pairs_of(observations: Observations, pairs: PairList, response: str | None = None) -> Pairs:
    """Each of some pairs of rows as a unit. A case weight counts a whole cluster."""
    _require_cluster_weights(observations)
    first = pairs.rows[:, 0]
    codes = observations.codes[first]
    weights = observations.weights[first] * pairs.weights
    repeats = 1.0 * (np.bincount(codes, weights) > 0)
    repeats[codes] *= observations.weights[first]
    return Pairs(
        data=padded_rows(observations.data),
        weights=for_kernel(pad(weights, bucket(len(weights)))),
        clusters=_clusters(codes, repeats),
        response=response,
        rows=padded_rows(pairs.rows),
    )


def with_information(
    objective: Objective, information: str | ExactFunction | None, has_leverage: bool = False
) -> Objective:
    """Settle how K and J are found, and move the objective to the device.

    A composite likelihood keeps its published J, unless it ``has_leverage`` or too few clusters.
    """
    independent = int(np.count_nonzero(objective.units.counts))
    size = objective.space.size
    fewest = size + 1
    if isinstance(objective, SumOfLosses):
        if callable(information):
            objective = replace(objective, known=_read_exact(information, objective))
            information = "expected"
        is_published = objective.is_composite or isinstance(objective.known, Exact)
        corrects_leverage = bool(has_leverage or not is_published or independent <= size)
        follows_data = information is None and _default_kind(objective) == "weighted"
        information = _default_kind(objective) if information is None else information
        objective = replace(objective, corrects_leverage=corrects_leverage)
        # Few clusters can still determine some coefficients. But equations are weighted by J⁻¹.
        fewest = fewest if objective.units.clusters is None else 2
    objective = with_kind(objective, cast(str, information or objective.information_kind))
    if isinstance(objective, SumOfLosses):
        objective = replace(objective, follows_data=follows_data)
    if objective.has_empirical_variability and independent < fewest:
        raise ValueError(
            f"The variability J of {size} parameters cannot be estimated from {independent} "
            "independent units. Give more units or clusters; a single series or field needs a "
            "sampler, with sample=."
        )
    return jax.device_put(objective)


def _default_kind(objective: SumOfLosses) -> str:
    if objective.expectation is None or objective.units.has_unmodelled_clusters:
        return "empirical"
    return "weighted" if objective.units.has_distribution else "expected"


def padded_rows(data: PyTree) -> PyTree:
    """With copies of the last row, for which every function is finite."""
    return jax.tree.map(lambda column: pad(column, bucket(len(column)), column[-1]), data)


def _clusters(codes: NDArray, repeats: NDArray) -> Clusters:
    return Clusters(*(for_kernel(pad(part, bucket(len(part)))) for part in (codes, repeats)))


def _require_cluster_weights(observations: Observations) -> None:
    last = np.zeros(observations.codes.max() + 1)
    last[observations.codes] = observations.weights
    differs = last[observations.codes] != observations.weights
    if differs.any():
        raise ValueError(
            f"The weight in row {observations.table.index[differs.argmax()]} differs from others "
            "in its cluster. Give each cluster one weight, or weigh pairs with pair_weights=."
        )


def _read_exact(exact: ExactFunction, objective: Objective) -> Exact:
    space = objective.space
    size = space.size

    def matrices(theta: Array) -> list[Array]:
        found = exact(space.for_users(theta))
        found = [jnp.asarray(m, float) for m in found] if isinstance(found, tuple | list) else []
        if len(found) not in (2, 3) or any(matrix.size != size**2 for matrix in found):
            raise ValueError(f"information must return K and J, each of shape ({size}, {size}).")
        found = [matrix.reshape(size, size) for matrix in found]
        return found if space.basis is None else [congruence(space.basis, m) for m in found]

    with explained("information"):
        traced, _ = trace(matrices, jax.ShapeDtypeStruct((size,), float))
    return Exact(Partial(_in_proportion, traced, objective.units.weights.sum()))


def _in_proportion(exact: Function, total: Array, theta: Array, units: Units) -> list[Array]:
    """The user's matrices are for the weights that were fitted."""
    return [matrix * jnp.sum(units.weights) / total for matrix in exact(theta)]
