"""A stationary Gaussian random field, by the likelihood of its near pairs."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from numpy.typing import NDArray
lazy from scipy.spatial import KDTree

from jaxrob import scores
from jaxrob.checks import require_choice
from jaxrob.families import MultivariateNormal
from jaxrob.inference.kernels.expectation import Exact
from jaxrob.inference.kernels.units import Function, Pairs
from jaxrob.inference.setup.user_functions import ExactFunction
from jaxrob.linear.responses import NormalResponse
from jaxrob.linear.whitened import WhitenedDesign, linear_predictor
from jaxrob.models.equicorrelation import normal_pair, pair_loss, robust_spread
from jaxrob.models.predicting import PairModel, PredictingFit
from jaxrob.numerics.arrays import PyTree
from jaxrob.numerics.matrices import scaled_inverse
from jaxrob.numerics.precision import require_float64
from jaxrob.numerics.select import only_if
from jaxrob.parameters import positive
from jaxrob.scores.rules import Rule
from jaxrob.tables.columns import ColumnLike, TableLike
from jaxrob.tables.pairs import choose_pairs, places_of
from jaxrob.tables.sealing import entry_point

_MOST_SITES = 4000  # for the dense covariance that J and the sampler need
_SPARSE = 100  # a dense product is quicker unless at most one in so many possible pairs is used
_NEIGHBOURS = 8  # as on a square grid; farther pairs add little, and can cost efficiency
_ONLY_ROUNDING = 1e-24  # as a share of a sum of squares
_CLIPPED = 2.5  # robust deviations
_JITTER = 1e-10  # on the diagonal, as a smooth field's covariance is singular to rounding
_CORRELATIONS = {
    "exponential": lambda d: jnp.exp(-d),
    "matern32": lambda d: (1 + d) * jnp.exp(-d),
    "matern52": lambda d: (1 + d + d**2 / 3) * jnp.exp(-d),
    "gaussian": lambda d: jnp.exp(-(d**2)),
}


@entry_point
def gaussian_field(
    formula: str,
    data: TableLike,
    *,
    coordinates: str | Sequence[str],
    distance: float | None = None,
    correlation: str = "exponential",
    nugget: bool = False,
    cluster: ColumnLike = None,
    information: str | ExactFunction | None = None,
    score: Rule = scores.log,
) -> PredictingFit:
    """A linear mean, and the covariance "sigma2"·c(d / "range") between places d apart.

    Args:
        formula: The response and its mean.
        data: A row for each place.
        coordinates: The columns of time or place.
        distance: The farthest pairs to use; by default a typical place has eight neighbours.
        correlation: c is "exponential", "matern32", "matern52" or "gaussian".
        nugget: Adds independent noise, with the variance "nugget".
        cluster: Independent replicates of the field, as a column's name or a label for each row.
        information: "expected" is exact, for up to 4,000 rows. It is the default, unless there are
            more rows than that, in replicates.
        score: A rule for each pair, such as ``scores.tsallis(1.3)``. Its K and J are simulated.
    """
    require_float64()
    shape = Partial(_CORRELATIONS[require_choice("correlation", correlation, _CORRELATIONS)])
    names = [coordinates] if isinstance(coordinates, str) else list(coordinates)
    design = WhitenedDesign.read(formula, data, None, cluster, ("sigma2", "range", "nugget"), names)
    observations = design.observations
    rows = observations.data
    codes = observations.codes
    is_small = len(observations.table) <= _MOST_SITES
    if not is_small and cluster is None and not callable(information):
        raise ValueError(
            f"A single field may have {_MOST_SITES:,} places, and this has {len(codes):,}. "
            "Give distant blocks as cluster=, or use fit_pairwise with a sampler of your own."
        )
    places = places_of(observations.table, names)
    distance = _usual_distance(places, codes) if distance is None else distance
    pairs = choose_pairs(observations.table, codes, names, distance)
    offsets = places[pairs.rows[:, 0]] - places[pairs.rows[:, 1]]
    gaps = np.linalg.norm(offsets, axis=1)
    if not nugget and not gaps.all():
        first, second = observations.table.index[pairs.rows[gaps.argmin()]]
        raise ValueError(f"Rows {first} and {second} are at the same place. Use nugget=True.")
    beta = design.least_squares(rows["y"])
    residuals = rows["y"] - linear_predictor(beta, rows)
    if (variance := residuals.var()) <= _ONLY_ROUNDING * np.mean(rows["y"] ** 2):
        raise ValueError(
            f"The mean fits {design.parts.response.label!r} exactly, so there is no field."
        )
    if score != scores.log:  # so that wild values do not choose the start
        limit = _CLIPPED * robust_spread(residuals)
        middle = np.median(residuals)
        beta = design.least_squares(
            rows["y"] - residuals + np.clip(residuals, middle - limit, middle + limit)
        )
        residuals = np.clip(residuals - middle, -limit, limit)
        variance = residuals.var()
    # Start at the range that gives the pairs their mean correlation.
    near = np.clip(residuals[pairs.rows].prod(axis=1).mean() / variance, 0.1, 0.9)
    init = {"sigma2": positive(variance), "range": positive(-gaps.mean() / np.log(near))}
    init |= {"nugget": positive(variance / 5)} if nugget else {}
    response = design.parts.response.label
    model = PairModel(
        title=f"Gaussian field of {response} ({correlation}, pairs within {distance:.4g})",
        loss=Partial(_loss, shape),
        distribution=Partial(_distribution, shape),
        sampler=Partial(_sample, shape) if is_small else None,
        exact=Exact(Partial(_exact, shape), Partial(_ratio, shape)) if is_small else None,
        columns={"place": places, "cluster": codes},
        init=init,
        response_of=lambda params, design: NormalResponse(
            np.sqrt(params["sigma2"] + params.get("nugget", 0))
        ),
    )
    return model.fit(design, beta, pairs, information, score)


def _usual_distance(places: NDArray, codes: NDArray) -> float:
    largest = places[codes == np.bincount(codes).argmax()]
    gaps = KDTree(largest).query(largest, [min(_NEIGHBOURS + 1, len(largest))])[0]
    return float(np.median(gaps)) or 1.0


def _moments(shape: Function, theta: Array, row: PyTree, other: PyTree) -> tuple[Array, Array]:
    """The variance, and the covariance between two different rows."""
    sigma2, reach, *nugget = theta[row["x"].shape[-1] :]
    axes = range(row["place"].shape[-1])
    squares = sum((row["place"][..., axis] - other["place"][..., axis]) ** 2 for axis in axes)
    return sigma2 + sum(nugget), sigma2 * shape(jnp.sqrt(squares) / reach)


def _distribution(shape: Function, theta: Array, row: PyTree, other: PyTree) -> MultivariateNormal:
    means = jnp.stack([linear_predictor(theta, row), linear_predictor(theta, other)])
    return normal_pair(means, *_moments(shape, theta, row, other))


def _loss(shape: Function, theta: Array, pair: tuple[PyTree, PyTree]) -> Array:
    variance, covariance = _moments(shape, theta, *pair)
    first, second = (row["y"] - linear_predictor(theta, row) for row in pair)
    return pair_loss(first, second, variance, covariance / variance)


def _covariance(shape: Function, theta: Array, rows: PyTree) -> Array:
    down = rows | {"place": rows["place"][:, None]}
    variance, covariances = _moments(shape, theta, down, rows | {"place": rows["place"][None]})
    linked = (rows["cluster"][:, None] == rows["cluster"]) * jnp.outer(rows["real"], rows["real"])
    return jnp.where(jnp.eye(len(linked), dtype=bool), variance, linked * covariances)


def _sample(shape: Function, key: Array, theta: Array, rows: PyTree) -> Array:
    covariance = _covariance(shape, theta, rows)
    root = jnp.linalg.cholesky(covariance * (1 + _JITTER * jnp.eye(len(covariance))))
    return linear_predictor(theta, rows) + root @ jax.random.normal(key, (len(root),))


def _exact(shape: Function, theta: Array, units: Pairs) -> tuple[Array, Array, Array]:
    """A score is bᵀe + ½eᵀAe and a constant, for residuals e; so J = bᵀΣb + ½tr(AΣAΣ).

    Each component is a likelihood, so M is K.
    """
    sensitivity, linear, bends = _score_parts(shape, theta, units)
    sigma = _covariance(shape, theta, units.data)
    own = slice(-len(bends), None)
    products = jax.lax.map(lambda bend: _times(units.rows, bend, sigma), bends)
    quadratic = jnp.einsum("aij,bji->ab", products, products) / 2
    return sensitivity, (linear.T @ sigma @ linear).at[own, own].add(quadratic), sensitivity


def _ratio(shape: Function, theta: Array, units: Pairs, contrast: Array) -> Array:
    """uᵀJu/uᵀKu along u = K⁻¹a. That needs one product with Σ, or none for the mean alone."""
    sensitivity, linear, bends = _score_parts(shape, theta, units)
    direction = contrast @ scaled_inverse(sensitivity)
    sigma = _covariance(shape, theta, units.data)
    own = slice(-len(bends), None)

    def quadratic() -> Array:
        product = _times(units.rows, jnp.tensordot(direction[own], bends, 1), sigma)
        return jnp.einsum("ij,ji", product, product) / 2

    shares = direction**2 * jnp.diag(sensitivity)
    is_needed = shares[own].sum() > _ONLY_ROUNDING * shares.sum()
    pull = linear @ direction
    variance = pull @ sigma @ pull + only_if(is_needed, quadratic, jnp.zeros(()))
    return variance / (direction @ contrast)


def _score_parts(shape: Function, theta: Array, units: Pairs) -> tuple[Array, Array, Array]:
    """K; each row's b; and for each of the covariance's parameters, each pair's block of A."""
    rows = units.data
    count = len(rows["y"])
    own = slice(rows["x"].shape[1], None)

    def of_pair(pair: tuple[PyTree, PyTree]) -> tuple[Array, Array, Array]:
        def score(residuals: Array, at: Array = theta) -> Array:
            shifted = zip(pair, residuals, strict=True)
            moved = [row | {"y": linear_predictor(theta, row) + e} for row, e in shifted]
            return jax.grad(_loss, 1)(shape, at, tuple(moved))

        variance, covariance = _moments(shape, theta, *pair)
        axes = jnp.sqrt(variance + np.array([[1], [-1]]) * covariance) * np.array([[1, 1], [1, -1]])
        # The Hessian is quadratic in e too, so these four points give its mean.
        hessians = jax.vmap(jax.jacfwd(score, 1), (0, None))(jnp.concatenate([axes, -axes]), theta)
        zero = jnp.zeros(2)
        return hessians.mean(axis=0), jax.jacfwd(score)(zero), jax.hessian(score)(zero)[own]

    hessians, slopes, bends = (
        (part.T * units.weights).T for part in jax.vmap(of_pair)(units.values)
    )
    linear = jax.ops.segment_sum(jax.lax.collapse(slopes.mT, 0, 2), units.rows.ravel(), count)
    return hessians.sum(axis=0), linear, bends.swapaxes(0, 1)


def _times(pairs: Array, blocks: Array, sigma: Array) -> Array:
    """AΣ, where A is the sum of a 2×2 block for each pair of rows."""
    count = len(sigma)
    if len(pairs) * _SPARSE > count**2:
        return jnp.zeros((count, count)).at[pairs[:, :, None], pairs[:, None]].add(blocks) @ sigma
    diagonal = jnp.zeros(count).at[pairs].add(jnp.diagonal(blocks, axis1=1, axis2=2))

    def add_pair(product: Array, pair: tuple[Array, Array]) -> tuple[Array, None]:
        (first, second), link = pair
        product = product.at[first].set(product[first] + link * sigma[second])
        return product.at[second].set(product[second] + link * sigma[first]), None

    return jax.lax.scan(add_pair, diagonal[:, None] * sigma, (pairs, blocks[:, 0, 1]))[0]
