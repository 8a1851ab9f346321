"""The multivariate probit model, by pairwise likelihood."""

from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from numpy.typing import NDArray

from jaxrob import scores
from jaxrob.checks import require_choice
from jaxrob.families import Distribution
from jaxrob.inference.kernels.units import Function
from jaxrob.inference.setup.user_functions import ExactFunction
from jaxrob.linear.left_sides import LeftSide
from jaxrob.linear.responses import BinomialResponse
from jaxrob.linear.scales import PROBIT
from jaxrob.linear.whitened import WhitenedDesign, linear_predictor
from jaxrob.models.predicting import PairModel, PredictingFit, allowing_separation
from jaxrob.numerics.arrays import PyTree
from jaxrob.numerics.bivariate import bivariate_normal_logcdf
from jaxrob.numerics.precision import require_float64
from jaxrob.parameters import BoundedStart, between
from jaxrob.scores.rules import Rule
from jaxrob.tables.columns import ColumnLike, Table, TableLike
from jaxrob.tables.groups import Grouping
from jaxrob.tables.pairs import choose_pairs
from jaxrob.tables.sealing import entry_point

_MOST_OCCASIONS = 20  # which have 190 correlations
_START = 0.3  # of a correlation; at 0 an ar1 series would have no slope beyond the first lag


@entry_point
def pairwise_probit(
    formula: str,
    data: TableLike,
    *,
    cluster: ColumnLike,
    correlation: str = "exchangeable",
    time: str | None = None,
    lag: float | None = None,
    pair_weights: str | None = None,
    weights: ColumnLike = None,
    information: str | ExactFunction | None = "empirical",
    score: Rule = scores.log,
) -> PredictingFit:
    """Binary responses with P(Y = 1, Y′ = 1) = Φ₂(xᵀβ, x′ᵀβ; ρ) for each pair in a cluster.

    Args:
        formula: Its response is 0 or 1, or one of two labels of which the second is the event.
        data: A long table. Clusters may differ in size.
        cluster: A column's name, or a label for each row.
        correlation: Of the latent normals: "exchangeable" or "ar1", with the parameter "rho"; or
            "unstructured", with one like "rho[1,2]" for each two times.
        time: The column of times, which the last two need.
        lag: Keeps only the pairs that are at most this far apart in time.
        pair_weights: "size" weighs the pairs of a cluster of m rows by 1/(m − 1).
        weights: Case weights, the same for each row of a cluster.
        information: "empirical"; "outer", which takes K from the pairs' scores; or "expected".
        score: A rule for each pair's four outcomes, such as ``scores.tsallis(1.3)``.
    """
    require_float64()
    require_choice("correlation", correlation, _STRUCTURES)
    if cluster is None or (time is None and (correlation != "exchangeable" or lag is not None)):
        raise ValueError("Give cluster=, and time= too for a lag or a correlation that needs one.")
    times = [] if time is None else [time]
    design = WhitenedDesign.read(formula, data, weights, cluster, ("rho",), times, LeftSide.EVENTS)
    observations = design.observations
    y = observations.data["y"]
    is_other = (y != 0) & (y != 1)
    if is_other.any():
        row = is_other.argmax()
        raise ValueError(
            f"The response is {y[row]:g} in row {observations.table.index[row]}. Code it as 0 or 1."
        )
    if np.ptp(y) == 0:
        raise ValueError(
            f"The response {design.parts.response.label!r} is constant. Give both values."
        )
    codes = observations.codes
    pairs = choose_pairs(observations.table, codes, times, lag, weights=pair_weights)
    columns = {"cluster": codes}
    init = {"rho": between(-1, 1, _START)}
    if time is not None and correlation != "exchangeable":
        columns["time"], init = _read_times(observations.table, time, pairs.rows, correlation)
    rho_of, latent = map(Partial, _STRUCTURES[correlation])
    # A line through the probit of the mean, with the slope that the probit has there.
    share = y.mean()
    centre = NormalDist().inv_cdf(share)
    linearised = centre + (y - share) / NormalDist().pdf(centre)
    model = PairModel(
        title=f"Pairwise probit of {design.parts.response.label} ({correlation})",
        loss=Partial(_loss, rho_of),
        distribution=Partial(_distribution, rho_of),
        sampler=Partial(_sample, latent),
        exact=None,
        columns=columns,
        init=init,
        response_of=lambda params, design: BinomialResponse(PROBIT),
    )

    def fit(design: WhitenedDesign) -> PredictingFit:
        return model.fit(design, design.least_squares(linearised), pairs, information, score)

    return allowing_separation(fit, design, 2 * y - 1)


def _read_times(
    table: Table, time: str, pairs: NDArray, correlation: str
) -> tuple[NDArray, dict[str, BoundedStart]]:
    """Each row's time as the correlation reads it, and that correlation's parameters."""
    occasions = Grouping.of(table, (time,))
    is_repeated = np.ptp(occasions.codes[pairs], axis=1) == 0
    if is_repeated.any():
        raise ValueError(
            f"The time in row {table.index[pairs[is_repeated.argmax(), 0]]} occurs twice in its "
            f"cluster. Give each row of a cluster its own {time!r}."
        )
    if correlation == "unstructured":
        return occasions.codes, _unstructured_init(occasions, pairs)
    times = table.numbers(time)
    has_fractions = (np.diff(np.unique(times)) % 1).any()  # to which a negative ρ has no power
    shortest = np.ptp(times[pairs], axis=1).min()
    return times, {
        "rho": between(0 if has_fractions else -1, 1, _START ** (1 / max(shortest, 1.0)))
    }


def _unstructured_init(occasions: Grouping, rows: NDArray) -> dict[str, BoundedStart]:
    labels = occasions.labels
    if occasions.count > _MOST_OCCASIONS:
        raise ValueError(
            f"There are {occasions.count} times, and an unstructured correlation takes at most "
            f"{_MOST_OCCASIONS}. Use correlation='ar1'."
        )
    seen = np.zeros((occasions.count, occasions.count), bool)
    seen[*np.sort(occasions.codes[rows], axis=1).T] = True
    init = {}
    for later, earlier in zip(*np.tril_indices(len(labels), -1), strict=True):
        name = f"rho[{labels[earlier]},{labels[later]}]"
        if not seen[earlier, later]:
            raise ValueError(f"No pair has both times of {name}. Use another correlation.")
        init[name] = between(-1, 1, _START)
    return init


@dataclass(frozen=True)
class _BinaryPair(Distribution):
    """Whether each of two correlated normals is above zero."""

    means: tuple[Array, Array]
    rho: Array
    is_discrete: ClassVar[bool] = True
    is_multivariate: ClassVar[bool] = True

    def log_prob(self, y: Any) -> Array:
        signs = [jnp.select([one == 1, one == 0], [1.0, -1.0], jnp.nan) for one in y]
        h, k = (sign * mean for sign, mean in zip(signs, self.means, strict=True))
        return bivariate_normal_logcdf(h, k, signs[0] * signs[1] * self.rho)

    def quadrature(self) -> tuple[Array, Array]:
        outcomes = jnp.array([[0.0, 0.0], [0.0, 1.0], [1.0, 0.0], [1.0, 1.0]])
        return outcomes, jnp.exp(jax.vmap(self.log_prob)(outcomes))


def _distribution(rho_of: Function, theta: Array, row: PyTree, other: PyTree) -> _BinaryPair:
    means = linear_predictor(theta, row), linear_predictor(theta, other)
    return _BinaryPair(means, rho_of(theta[len(row["x"]) :], row, other))


def _loss(rho_of: Function, theta: Array, pair: tuple[PyTree, PyTree]) -> Array:
    return -_distribution(rho_of, theta, *pair).log_prob([row["y"] for row in pair])


def _sample(latent: Function, key: Array, theta: Array, rows: PyTree) -> Array:
    """NaN where the correlations are not those of any normal vector."""
    z = latent(key, theta[rows["x"].shape[1] :], rows)
    return jnp.where(jnp.isnan(z), jnp.nan, linear_predictor(theta, rows) + z > 0)


def _exchangeable(rhos: Array, row: PyTree, other: PyTree) -> Array:
    return rhos[0]


def _draw_exchangeable(key: Array, rhos: Array, rows: PyTree) -> Array:
    codes = rows["cluster"]
    real = rows["real"]
    z = jax.random.normal(key, codes.shape)
    sums, sizes = (jax.ops.segment_sum(v, codes, len(codes))[codes] for v in (real * z, real))
    mean = sums / sizes
    return jnp.sqrt(1 - rhos[0]) * (z - mean) + jnp.sqrt(1 + (sizes - 1) * rhos[0]) * mean


def _ar1(rhos: Array, row: PyTree, other: PyTree) -> Array:
    return rhos[0] ** jnp.abs(row["time"] - other["time"])


def _draw_ar1(key: Array, rhos: Array, rows: PyTree) -> Array:
    order = jnp.lexsort([rows["time"], rows["cluster"]])
    gaps, changes = (jnp.diff(rows[name][order], prepend=-1) for name in ("time", "cluster"))
    links = jnp.where(changes == 0, rhos[0] ** jnp.where(changes == 0, gaps, 1.0), 0.0)
    shocks = jnp.sqrt(1 - links**2) * jax.random.normal(key, links.shape)

    def advance(last: Array, new: tuple[Array, Array]) -> tuple[Array, Array]:
        value = new[0] * last + new[1]
        return value, value

    z = jax.lax.scan(advance, jnp.zeros(()), (links, shocks))[1]
    return z.at[order].set(z)


def _unstructured(rhos: Array, row: PyTree, other: PyTree) -> Array:
    earlier, later = (f(row["time"], other["time"]) for f in (jnp.minimum, jnp.maximum))
    return rhos[later * (later - 1) // 2 + earlier]


def _draw_unstructured(key: Array, rhos: Array, rows: PyTree) -> Array:
    size = int(np.sqrt(2 * len(rhos))) + 1
    lower = jnp.zeros((size, size)).at[np.tril_indices(size, -1)].set(rhos)
    root = jnp.linalg.cholesky(lower + lower.T + jnp.eye(size))
    z = jax.random.normal(key, (len(rows["time"]), size))
    return jnp.sum(root[rows["time"]] * z[rows["cluster"]], axis=1)


_STRUCTURES = {
    "exchangeable": (_exchangeable, _draw_exchangeable),
    "ar1": (_ar1, _draw_ar1),
    "unstructured": (_unstructured, _draw_unstructured),
}
