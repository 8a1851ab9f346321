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

from jaxrob.mixed.kernels import blocks, effects
from jaxrob.mixed.kernels.kernel import Details, Prepared, Solved
from jaxrob.mixed.setup.design import level_products
from jaxrob.numerics.arrays import for_kernel
from jaxrob.numerics.compiling import compiled
from jaxrob.numerics.padding import bucket, pad
from jaxrob.tables.groups import parents_of

_ROUNDING = 1e-9  # of an eigenvalue of 1


@dataclass(frozen=True)
class Influence:
    """The effect of leaving out each row, or each level."""

    dfbeta: pd.DataFrame  # the coefficients with it, less those without it
    cooks_distance: pd.Series

    @classmethod
    def of(cls, changes: NDArray, solved: Solved, names: list[str], index: pd.Index) -> Influence:
        """Label changes in the whitened coefficients, and measure them against the covariance."""
        scaled = np.linalg.lstsq(solved.whitened_covariance, np.nan_to_num(changes).T)[0].T
        distances = np.sum(changes * scaled, axis=1) / len(names)
        dfbeta = pd.DataFrame(changes @ solved.transform.T, index, names)
        return cls(dfbeta, pd.Series(distances, index))


class Linearised(NamedTuple):
    """The effects' equations near their solution, for the whitened coefficients β."""

    forces: Array  # σψ for each row
    slopes: Array  # ψ′
    leverage: Array  # with those slopes as weights
    reach: Array  # (rows, coefficients): the move in β for a unit force on a row
    priors: list[Array]  # for each term, the move in β that each level's prior causes
    corner: Array  # P_ββ


@compiled()
def linearise(prepared: Prepared, solved: Solved, details: Details) -> Linearised:
    """At a fit."""
    problem = prepared.as_solved(solved).problem
    layout = problem.layout
    covariances = [spectrum.inner_covariance for spectrum in solved.spectra]
    x = details.residuals * prepared.coordinates.root_weights / solved.sigma
    rows, levels = effects.tangents(problem, covariances, x, details.loads)
    system = effects.factorise(problem, covariances, rows, levels)
    inverse = blocks.selected_inverse(layout, system)
    columns = blocks.scale(system.covariances, inverse.fixed_columns)
    priors = [
        -solved.sigma
        * effects.stiffness(problem, term)
        * jnp.sum(term.of(columns) * level.weight * level.anchor, axis=1)
        for term, level in zip(problem.terms, levels, strict=True)
    ]
    slopes = problem.weighted(rows.slope)
    return Linearised(
        forces=problem.weighted(solved.sigma * rows.weight * x),
        slopes=slopes,
        leverage=slopes * inverse.leverage,
        reach=layout.predict(columns),
        priors=priors,
        corner=columns[-1][0],
    )


def row_changes(prepared: Prepared, solved: Solved, details: Details) -> NDArray:
    """For each of the kernels' rows; NaN for one without which a coefficient has no estimate."""
    forces, _, leverage, reach, *_ = jax.device_get(linearise(prepared, solved, details))
    size = forces / np.where(prepared.problem.free, 1 - leverage, np.nan)
    return size[:, None] * reach


class Clustering(NamedTuple):
    """Clusters of the kernels' rows, padded to a usual number."""

    codes: Array  # for each row
    clusters: Array  # how many, without the padding
    is_needed: Array  # whether a coefficient has no estimate without the cluster
    parents: list[Array | None]  # for each term, the cluster of each level, or None if they cross

    @classmethod
    def of(cls, prepared: Prepared, clusters: NDArray) -> Clustering:
        """From a code for each of the user's rows, numbered from 0."""
        layout = prepared.problem.layout
        real = slice(len(clusters))
        count = clusters.max() + 1
        codes = clusters[prepared.coordinates.order[real]]
        x = np.asarray(layout.columns[-1][real])
        # The columns are orthonormal, so an eigenvalue of 1 is a direction that no other row has.
        largest = np.linalg.eigvalsh(level_products(x, x, codes, bucket(int(count))))[:, -1]
        parents = []
        for term in prepared.problem.terms:
            found = parents_of(np.asarray(layout.levels[term.factor][real]), codes)
            parents.append(
                None if found is None else for_kernel(pad(found, layout.counts[term.factor]))
            )
        return cls(
            for_kernel(pad(codes, len(prepared.problem.real))),
            1.0 * count,
            for_kernel(largest > 1 - _ROUNDING),
            parents,
        )


class Deletions(NamedTuple):
    """For each cluster; NaN for one without which a coefficient has no estimate."""

    changes: Array  # in β
    variances: Array  # of those changes under the model, up to a common factor


@compiled()
def cluster_deletions(linear: Linearised, prepared: Prepared, clustering: Clustering) -> Deletions:
    """Leave out each cluster."""
    x = prepared.problem.layout.columns[-1]
    size = len(clustering.is_needed)

    def by_cluster(values: Array) -> Array:
        return segment_sum(values, clustering.codes, size)

    moves = by_cluster(linear.forces[:, None] * linear.reach)
    for prior, parents in zip(linear.priors, clustering.parents, strict=True):
        if parents is not None:  # the levels that nest in a cluster leave with it
            moves += segment_sum(prior, parents, size)
    # Each cluster's leverage on β: a column at a time, so that no array has a matrix for each row.
    leverages = jax.lax.map(lambda c: by_cluster((linear.slopes * c)[:, None] * x), linear.reach.T)
    leverages = leverages.swapaxes(0, 1)
    is_needed = clustering.is_needed[:, None, None]
    inflation = jnp.linalg.inv(jnp.eye(x.shape[1]) - jnp.where(is_needed, 0.0, leverages))
    inflation = jnp.where(is_needed, jnp.nan, inflation)
    return Deletions((inflation @ moves[..., None])[..., 0], inflation @ leverages @ linear.corner)
