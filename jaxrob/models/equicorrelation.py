"""Normal clusters whose members all have the same correlation."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from numpy.typing import NDArray

from jaxrob import scores
from jaxrob.checks import require_choice
from jaxrob.families import MultivariateNormal
from jaxrob.inference.kernels.expectation import Exact
from jaxrob.inference.kernels.loss import Loss
from jaxrob.inference.kernels.sum_of_losses import SumOfLosses
from jaxrob.inference.kernels.units import Function, Units
from jaxrob.inference.result import Fit
from jaxrob.inference.setup.assembly import rows_of, with_information
from jaxrob.inference.setup.paired import pair_losses
from jaxrob.inference.setup.solving import solve
from jaxrob.inference.setup.source import Source
from jaxrob.inference.setup.user_functions import ExactFunction
from jaxrob.numerics.arrays import PyTree
from jaxrob.numerics.precision import require_float64
from jaxrob.parameters import between, positive, read_init
from jaxrob.scores.rules import Rule
from jaxrob.tables.observations import read_matrix
from jaxrob.tables.sealing import entry_point

_DEVIATIONS_PER_MEDIAN = 1.4826  # for a normal sample


@entry_point
def equicorrelated(
    matrix: Any,
    *,
    likelihood: str = "pairwise",
    information: str | ExactFunction | None = None,
    score: Rule = scores.log,
) -> Fit:
    """The mean "mu", variance "sigma2" and correlation "rho" of normal clusters, one to a row.

    The "pairwise" and the "full" ``likelihood`` have the same maximum, but other tests. Expected
    K and J are exact. A row that misses a value is dropped; `jaxrob.fit_pairwise` can keep it.

    A ``score`` such as ``scores.tsallis(1.3)`` scores each pair, so a wild value spoils only its
    own. Its expected K and J are simulated.

    >>> rows = [[1.0, 2.0, 3.0], [4.0, 6.0, 5.0], [9.0, 7.0, 8.0], [2.0, 2.0, 5.0]]
    >>> equicorrelated(rows).params.round(2).to_dict()
    {'mu': 4.5, 'sigma2': 6.25, 'rho': 0.76}
    """
    require_float64()
    is_full = require_choice("likelihood", likelihood, ("pairwise", "full")) == "full"
    observations = read_matrix(matrix)
    values = observations.data
    size = values.shape[1]
    if size < 2 or not np.ptp(values, axis=1).any() or not np.ptp(values.mean(axis=1)):
        raise ValueError(
            "matrix needs a row for each cluster and at least two columns, with values that vary "
            "both within the rows and between them."
        )
    rho = (size * values.mean(axis=1).var() / values.var() - 1) / (size - 1)
    init = {"mu": values.mean(), "sigma2": positive(values.var())}
    space, start = read_init(init | {"rho": between(-1 / (size - 1), 1, rho)})
    loss = (
        Loss(Partial(_full_loss))
        if is_full
        else Loss(Partial(_pairwise_loss), Partial(_pair_losses))
    )
    exact = Exact(Partial(_exact, Loss(loss.function)))
    objective = SumOfLosses(space, rows_of(observations), Partial(_sample), loss, exact)
    source = Source(f"Equicorrelated normal: {likelihood} likelihood", observations)
    if score != scores.log:
        if is_full:
            raise ValueError("score= scores the pairs, so it needs likelihood='pairwise'.")
        shapes = jax.ShapeDtypeStruct((3,), float), {"y": jax.ShapeDtypeStruct((), float)}
        of_pair = pair_losses(Partial(_pair_distribution), score, "y", *shapes)[0].function
        scored = Loss(Partial(_total_score, of_pair), Partial(_pair_scores, of_pair))
        objective = replace(objective, loss=scored, known=None, pilot=loss)
        start = np.array([np.median(values), robust_spread(values) ** 2, max(rho, 0.0)])
        title = f"Equicorrelated normal: pairwise {getattr(score, '__name__', repr(score))}"
        source = Source(title, observations, rule=score, loss=scored.function)
    return Fit(*solve(with_information(objective, information), start, source))


def robust_spread(values: NDArray) -> float:
    """A standard deviation from the median absolute deviation, unless most values tie."""
    return float(
        _DEVIATIONS_PER_MEDIAN * np.median(np.abs(values - np.median(values))) or values.std()
    )


def normal_pair(means: Array, variance: Array, covariance: Array) -> MultivariateNormal:
    """Two normals with the same variance."""
    return MultivariateNormal(means, jnp.where(np.eye(2, dtype=bool), variance, covariance))


def normal_loss(size: int, between: Array, within: Array, variance: Array, rho: Array) -> Array:
    """−log f of equicorrelated normals, from their sums of squares along the mean and across it."""
    along = variance * (1 + (size - 1) * rho)
    across = variance * (1 - rho)
    volume = jnp.log(2 * np.pi * along) + (size - 1) * jnp.log(2 * np.pi * across)
    return (volume + between / along + within / across) / 2


def pair_loss(first: Array, second: Array, variance: Array, rho: Array) -> Array:
    """The same for a pair of residuals."""
    return normal_loss(2, (first + second) ** 2 / 2, (first - second) ** 2 / 2, variance, rho)


def _full_loss(theta: Array, y: Array) -> Array:
    return normal_loss(len(y), len(y) * (y.mean() - theta[0]) ** 2, len(y) * y.var(), *theta[1:])


def _pair_losses(theta: Array, y: Array) -> Array:
    first, second = (y[index] - theta[0] for index in np.triu_indices(len(y), 1))
    return pair_loss(first, second, *theta[1:])


def _pair_distribution(theta: Array, row: PyTree, other: PyTree) -> MultivariateNormal:
    mu, sigma2, rho = theta
    return normal_pair(jnp.full(2, mu), sigma2, sigma2 * rho)


def _pair_scores(of_pair: Function, theta: Array, y: Array) -> Array:
    pairs = tuple({"y": y[index]} for index in np.triu_indices(len(y), 1))
    return jax.vmap(of_pair, (None, 0))(theta, pairs)


def _total_score(of_pair: Function, theta: Array, y: Array) -> Array:
    return jnp.sum(_pair_scores(of_pair, theta, y))


def _pairwise_loss(theta: Array, y: Array) -> Array:
    """The sum of `_pair_losses`, from the mean squares of the pairs."""
    size = len(y)
    within = y.var() * size / (size - 1)
    between = 2 * (y.var() + (y.mean() - theta[0]) ** 2) - within
    return size * (size - 1) / 2 * normal_loss(2, between, within, *theta[1:])


def _from_parts(theta: Array, level: Array, contrasts: Array) -> Array:
    """A cluster, from a standard normal mean and standard normal deviations from a mean."""
    mu, sigma2, rho = theta
    size = len(contrasts)
    along = level * jnp.sqrt((1 + (size - 1) * rho) / size)
    return mu + jnp.sqrt(sigma2) * (along + jnp.sqrt(1 - rho) * contrasts)


def _sample(key: Array, theta: Array, y: Array) -> Array:
    z = jax.random.normal(key, y.shape)
    return _from_parts(theta, z.mean() * np.sqrt(len(y)), z - z.mean())


def _exact(loss: Loss, theta: Array, units: Units) -> tuple[Array, Array, Array]:
    """A score is quadratic in the mean and linear in the sum of squares, so six nodes are exact.

    Each component is a likelihood, so M is K.
    """
    size = units.data.shape[1]
    # Gauss and Laguerre's two nodes for the sum of squares, which is χ² on size − 1 df.
    root = np.sqrt((size + 1) / 2)
    squares = 2 * root * (root + np.array([-1, 1]))
    square_masses = (1 + np.array([1, -1]) / root) / 2
    # Gauss and Hermite's three for the mean.
    levels = np.sqrt(3) * np.array([-1, 0, 1])
    level_masses = np.array([1, 4, 1]) / 6
    contrasts = np.sqrt(squares / 2)[:, None] * (np.eye(size)[0] - np.eye(size)[1])
    nodes = jax.vmap(_from_parts, (None, 0, 0))(
        theta, jnp.repeat(levels, 2), jnp.tile(contrasts, (3, 1))
    )
    weights = jnp.sum(units.weights) * np.outer(level_masses, square_masses).ravel()
    sensitivity, variability = loss.observed(replace(units, data=nodes, weights=weights), theta)
    return sensitivity, variability, sensitivity
