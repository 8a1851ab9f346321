"""How far the coefficients move when a row or a level is left out.

Each is one Newton step on the effects' equations, with σ and the covariances held. Under REML that
is exact for a row, and for a level of a factor that all the others nest in.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxrob.mixed import blocks, effects
from jaxrob.mixed.design import level_products, level_sums
from jaxrob.mixed.kernel import Details, Model, Parameters
from jaxrob.numerics.arrays import AnyArray
from jaxrob.numerics.compiling import compiled
from jaxrob.tables.groups import parents_of


@dataclass(frozen=True)
class Influence:
    """The effect of leaving out each row, or each level."""

    dfbeta: pd.DataFrame  # the coefficients with it, less those without it
    cooks_distance: pd.Series

    @classmethod
    def of(cls, changes: NDArray, covariance: pd.DataFrame, index: pd.Index) -> "Influence":
        """Label the changes, and measure them against the coefficients' covariance."""
        distances = np.sum(changes * np.linalg.solve(covariance, changes.T).T, axis=1) / len(
            covariance
        )
        return cls(pd.DataFrame(changes, index, covariance.index), pd.Series(distances, index))


class _Linearised(NamedTuple):
    forces: AnyArray  # σψ for each row
    slopes: AnyArray  # ψ′
    leverage: AnyArray  # with those slopes as weights
    reach: AnyArray  # (rows, coefficients): the move in β for a unit force on a row
    priors: list[AnyArray]  # for each term, the move in β that each level's prior causes
    corner: AnyArray  # P_ββ


@compiled()
def _linearise(model: Model, fitted: Parameters, details: Details) -> _Linearised:
    problem, layout = model.problem, model.problem.layout
    covariances = [spectrum.inner_covariance for spectrum in fitted.spectra]
    x = details.residuals * model.coordinates.root_weights / fitted.sigma
    rows, levels = effects.tangents(problem, covariances, x, details.loads)
    system = effects.factorise(problem, covariances, rows, levels)
    inverse = blocks.selected_inverse(layout, system)
    columns = blocks.scale(system.covariances, inverse.fixed_columns)
    priors = [
        -fitted.sigma
        * effects.stiffness(problem, term)
        * jnp.sum(term.of(columns) * level.weight * level.anchor, axis=1)
        for term, level in zip(problem.terms, levels, strict=True)
    ]
    forces, slopes = problem.weighted(fitted.sigma * rows.weight * x), problem.weighted(rows.slope)
    return _Linearised(
        forces, slopes, slopes * inverse.leverage, layout.predict(columns), priors, columns[-1][0]
    )


def row_changes(model: Model, fitted: Parameters, details: Details) -> NDArray:
    """For each of the kernels' rows; NaN for one without which a coefficient has no estimate."""
    forces, _, leverage, reach, *_ = jax.device_get(_linearise(model, fitted, details))
    size = forces / np.where(model.problem.free, 1 - leverage, np.nan)
    return size[:, None] * reach @ model.coordinates.fixed.T


class Deletions(NamedTuple):
    """For each cluster; NaN for one without which a coefficient has no estimate."""

    changes: NDArray  # in β
    variances: NDArray  # of those changes under the model, up to a common factor


def cluster_deletions(
    model: Model, fitted: Parameters, details: Details, clusters: NDArray
) -> Deletions:
    """Leave out each cluster of the user's rows, which are numbered from 0."""
    forces, slopes, _, reach, priors, corner = jax.device_get(_linearise(model, fitted, details))
    layout, real, count = model.problem.layout, slice(len(clusters)), clusters.max() + 1
    clusters, x, reach = (
        clusters[model.coordinates.order[real]],
        layout.columns[-1][real],
        reach[real],
    )
    moves = level_sums(forces[real, None] * reach, clusters, count)
    for term, prior in zip(model.problem.terms, priors, strict=True):
        # The levels that nest in a cluster leave with it.
        if (parents := parents_of(layout.levels[term.factor][real], clusters)) is not None:
            moves += level_sums(prior[: len(parents)], parents, count)
    needed = np.linalg.eigvalsh(level_products(x, x, clusters, count))[:, -1:, None] > 1 - 1e-9
    shares = level_products(slopes[real, None] * reach, x, clusters, count)
    inflation = np.linalg.inv(np.eye(x.shape[1]) - np.where(needed, 0.0, shares))
    transform = model.coordinates.fixed
    inflation = transform @ np.where(needed, np.nan, inflation)
    return Deletions(
        (inflation @ moves[..., None])[..., 0], inflation @ shares @ corner @ transform.T
    )
