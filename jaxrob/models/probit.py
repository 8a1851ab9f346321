"""The multivariate probit model, by pairwise likelihood."""

from dataclasses import replace
from statistics import NormalDist
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from numpy.typing import NDArray

from jaxrob.inference.checks import require_choice
from jaxrob.inference.objective import Function, Functions
from jaxrob.inference.parameters import between
from jaxrob.inference.user_functions import Exact
from jaxrob.models.design import Design, linear_predictor
from jaxrob.models.predicting import PredictingFit, allowing_separation, fit_pairs
from jaxrob.numerics.bivariate import bivariate_normal_logcdf
from jaxrob.numerics.precision import require_float64
from jaxrob.tables.groups import Grouping
from jaxrob.tables.pairs import choose_pairs
from jaxrob.tables.sealing import entry_point

_MOST_OCCASIONS = 20


@entry_point
def pairwise_probit(
    formula: str,
    data: Any,
    *,
    cluster: Any,
    correlation: str = "exchangeable",
    time: str | None = None,
    lag: float | None = None,
    pair_weights: str | None = None,
    weights: Any = None,
    information: str | Exact | None = "empirical",
) -> PredictingFit:
    """Binary responses with P(Y = 1, Y′ = 1) = Φ₂(xᵀβ, x′ᵀβ; ρ) for each pair in a cluster.

    Args:
        formula: Its response is 0 or 1.
        data: A long table. Clusters may differ in size.
        cluster: A column's name, or a label for each row.
        correlation: Of the latent normals: "exchangeable" or "ar1", with the parameter "rho"; or
            "unstructured", with one like "rho[1,2]" for each two times.
        time: The column of times, which the last two need.
        lag: Keeps only the pairs that are at most this far apart in time.
        pair_weights: "size" weighs the pairs of a cluster of m rows by 1/(m − 1).
        weights: Case weights, the same for each row of a cluster.
        information: "empirical"; "outer", which takes K from the pairs' scores; or "expected".
    """
    require_float64()
    require_choice("correlation", correlation, _STRUCTURES)
    if cluster is None or (time is None and (correlation != "exchangeable" or lag is not None)):
        raise ValueError("Give cluster=, and time= too for a lag or a correlation that needs one.")
    times = [] if time is None else [time]
    design = Design.read(formula, data, weights, cluster, ("rho",), times)
    units, y = design.units, design.units.data["y"]
    for row in np.flatnonzero((y != 0) & (y != 1))[:1]:
        raise ValueError(
            f"The response is {y[row]:g} in row {units.table.index[row]}. Code it as 0 or 1."
        )
    if np.ptp(y) == 0:
        raise ValueError(
            f"The response {design.parts.response.label!r} is constant. Give both values."
        )
    codes = units.codes
    pairs = choose_pairs(units.table, codes, times, lag, weights=pair_weights)
    columns, init = {"cluster": codes}, {"rho": between(-1, 1, 0.3)}
    if time is not None and correlation != "exchangeable":
        occasions = Grouping.of(units.table, (time,))
        for row, _ in pairs.rows[np.ptp(occasions.codes[pairs.rows], axis=1) == 0][:1]:
            raise ValueError(
                f"The time in row {units.table.index[row]} occurs twice in its cluster. Give each "
                f"row of a cluster its own {time!r}."
            )
        if correlation == "ar1":
            columns["time"] = units.table.numbers(time)
            if (np.diff(np.unique(columns["time"])) % 1).any():  # ρ < 0 has no fractional power
                init = {"rho": between(0, 1, 0.3)}
            gaps = np.ptp(columns["time"][pairs.rows], axis=1)
            init = {"rho": replace(init["rho"], start=0.3 ** (1 / max(gaps.min(), 1.0)))}
        else:
            columns["time"], init = occasions.codes, _unstructured_init(occasions, pairs.rows)
    rho_of, latent = map(Partial, _STRUCTURES[correlation])
    # A line through the probit of the mean, with the slope that the probit has there.
    share = y.mean()
    centre = NormalDist().inv_cdf(share)
    linearised = centre + (y - share) / NormalDist().pdf(centre)
    functions = Functions(Partial(_loss, rho_of), Partial(_sample, latent))
    title = f"Pairwise probit of {design.parts.response.label} ({correlation})"

    def fit(design: Design) -> PredictingFit:
        beta = design.least_squares(linearised)
        return fit_pairs(title, design, columns, beta, init, functions, pairs, information, _cdf)

    return allowing_separation(fit, design, 2 * y - 1)


def _cdf(linear: NDArray) -> NDArray:
    from scipy.special import ndtr

    return ndtr(linear)


def _unstructured_init(occasions: Grouping, rows: NDArray) -> dict[str, Any]:
    labels, seen = occasions.labels, np.zeros((min(occasions.count, _MOST_OCCASIONS),) * 2, bool)
    if occasions.count > _MOST_OCCASIONS:
        raise ValueError(
            f"There are {occasions.count} times, and an unstructured correlation takes at most "
            f"{_MOST_OCCASIONS}. Use correlation='ar1'."
        )
    seen[*np.sort(occasions.codes[rows], axis=1).T] = True
    init = {}
    for later, earlier in zip(*np.tril_indices(len(labels), -1), strict=True):
        name = f"rho[{labels[earlier]},{labels[later]}]"
        if not seen[earlier, later]:
            raise ValueError(f"No pair has both times of {name}. Use another correlation.")
        init[name] = between(-1, 1, 0.3)
    return init


def _loss(rho_of: Function, theta: Array, pair: tuple[Any, Any]) -> Array:
    row, other = pair
    signs = [jnp.select([r["y"] == 1, r["y"] == 0], [1.0, -1.0], jnp.nan) for r in pair]
    h, k = (sign * linear_predictor(theta, r) for sign, r in zip(signs, pair, strict=True))
    rho = rho_of(theta[len(row["x"]) :], row, other)
    return -bivariate_normal_logcdf(h, k, signs[0] * signs[1] * rho)


def _sample(latent: Function, key: Array, theta: Array, rows: Any) -> Array:
    """NaN where the correlations are not those of any normal vector."""
    z = latent(key, theta[rows["x"].shape[1] :], rows)
    return jnp.where(jnp.isnan(z), jnp.nan, linear_predictor(theta, rows) + z > 0)


def _exchangeable(rhos: Array, row: Any, other: Any) -> Array:
    return rhos[0]


def _draw_exchangeable(key: Array, rhos: Array, rows: Any) -> Array:
    codes, real = rows["cluster"], rows["real"]
    z = jax.random.normal(key, codes.shape)
    sums, sizes = (jax.ops.segment_sum(v, codes, len(codes))[codes] for v in (real * z, real))
    mean = sums / sizes
    return jnp.sqrt(1 - rhos[0]) * (z - mean) + jnp.sqrt(1 + (sizes - 1) * rhos[0]) * mean


def _ar1(rhos: Array, row: Any, other: Any) -> Array:
    return rhos[0] ** jnp.abs(row["time"] - other["time"])


def _draw_ar1(key: Array, rhos: Array, rows: Any) -> Array:
    order = jnp.lexsort([rows["time"], rows["cluster"]])
    gaps, changes = (jnp.diff(rows[name][order], prepend=-1) for name in ("time", "cluster"))
    links = jnp.where(changes == 0, rhos[0] ** jnp.where(changes == 0, gaps, 1.0), 0.0)
    shocks = jnp.sqrt(1 - links**2) * jax.random.normal(key, links.shape)

    def advance(last: Array, new: tuple[Array, Array]) -> tuple[Array, Array]:
        value = new[0] * last + new[1]
        return value, value

    z = jax.lax.scan(advance, jnp.zeros(()), (links, shocks))[1]
    return z.at[order].set(z)


def _unstructured(rhos: Array, row: Any, other: Any) -> Array:
    earlier, later = (f(row["time"], other["time"]) for f in (jnp.minimum, jnp.maximum))
    return rhos[later * (later - 1) // 2 + earlier]


def _draw_unstructured(key: Array, rhos: Array, rows: Any) -> Array:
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
