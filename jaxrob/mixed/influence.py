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
from jax import Array
from jax.ops import segment_sum
from numpy.typing import NDArray

from jaxrob.mixed import blocks, effects
from jaxrob.mixed.design import level_products
from jaxrob.mixed.kernel import Details, Model, Parameters
from jaxrob.numerics.arrays import AnyArray
from jaxrob.numerics.compiling import compiled
from jaxrob.numerics.padding import bucket, pad
from jaxrob.tables.groups import parents_of


@dataclass(frozen=True)
class Influence:
    """The effect of leaving out each row, or each level."""

    dfbeta: pd.DataFrame  # the coefficients with it, less those without it
    cooks_distance: pd.Series

    @classmethod
    def of(
        cls, changes: NDArray, fitted: Parameters, names: list[str], index: pd.Index
    ) -> "Influence":
        """Label changes in the whitened coefficients, and measure them against the covariance."""
        scaled = np.linalg.lstsq(fitted.whitened_covariance, np.nan_to_num(changes).T)[0].T
        distances = np.sum(changes * scaled, axis=1) / len(names)
        dfbeta = pd.DataFrame(changes @ fitted.transform.T, index, names)
        return cls(dfbeta, pd.Series(distances, index))


class Linearised(NamedTuple):
    """The effects' equations near their solution, for the whitened coefficients β."""

    forces: AnyArray  # σψ for each row
    slopes: AnyArray  # ψ′
    leverage: AnyArray  # with those slopes as weights
    reach: AnyArray  # (rows, coefficients): the move in β for a unit force on a row
    priors: list[AnyArray]  # for each term, the move in β that each level's prior causes
    corner: AnyArray  # P_ββ


@compiled()
def linearise(model: Model, fitted: Parameters, details: Details) -> Linearised:
    """At a fit."""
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
    return Linearised(
        forces, slopes, slopes * inverse.leverage, layout.predict(columns), priors, columns[-1][0]
    )


def row_changes(model: Model, fitted: Parameters, details: Details) -> NDArray:
    """For each of the kernels' rows; NaN for one without which a coefficient has no estimate."""
    forces, _, leverage, reach, *_ = jax.device_get(linearise(model, fitted, details))
    size = forces / np.where(model.problem.free, 1 - leverage, np.nan)
    return size[:, None] * reach


class Clustering(NamedTuple):
    """Clusters of the kernels' rows, padded to a usual number."""

    codes: AnyArray  # for each row
    count: AnyArray  # without the padding
    is_needed: AnyArray  # whether a coefficient has no estimate without the cluster
    parents: list[AnyArray]  # for each term, the cluster of each level, or None if they cross

    @classmethod
    def of(cls, model: Model, clusters: NDArray) -> "Clustering":
        """From a code for each of the user's rows, numbered from 0."""
        layout, real, count = model.problem.layout, slice(len(clusters)), clusters.max() + 1
        codes, x = clusters[model.coordinates.order[real]], layout.columns[-1][real]
        # The columns are orthonormal, so an eigenvalue of 1 is a direction that no other row has.
        largest = np.linalg.eigvalsh(level_products(x, x, codes, bucket(int(count))))[:, -1]
        parents = []
        for term in model.problem.terms:
            found = parents_of(layout.levels[term.factor][real], codes)
            parents.append(None if found is None else pad(found, layout.counts[term.factor]))
        return cls(pad(codes, len(model.problem.real)), 1.0 * count, largest > 1 - 1e-9, parents)


class Deletions(NamedTuple):
    """For each cluster; NaN for one without which a coefficient has no estimate."""

    changes: Array  # in β
    variances: Array  # of those changes under the model, up to a common factor


@compiled()
def cluster_deletions(linear: Linearised, model: Model, clustering: Clustering) -> Deletions:
    """Leave out each cluster."""
    x, size = model.problem.layout.columns[-1], len(clustering.is_needed)

    def by_cluster(values: Array) -> Array:
        return segment_sum(values, clustering.codes, size)

    moves = by_cluster(linear.forces[:, None] * linear.reach)
    for prior, parents in zip(linear.priors, clustering.parents, strict=True):
        if parents is not None:  # the levels that nest in a cluster leave with it
            moves += segment_sum(prior, parents, size)
    # A column at a time, so that no array has a matrix for each row.
    shares = jax.lax.map(lambda c: by_cluster((linear.slopes * c)[:, None] * x), linear.reach.T)
    shares, is_needed = shares.swapaxes(0, 1), clustering.is_needed[:, None, None]
    inflation = jnp.linalg.inv(jnp.eye(x.shape[1]) - jnp.where(is_needed, 0.0, shares))
    inflation = jnp.where(is_needed, jnp.nan, inflation)
    return Deletions((inflation @ moves[..., None])[..., 0], inflation @ shares @ linear.corner)
