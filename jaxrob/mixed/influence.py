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
from numpy.typing import NDArray

from jaxrob.mixed import blocks, effects
from jaxrob.mixed.design import level_products, level_sums
from jaxrob.mixed.kernel import Details, Model, Parameters
from jaxrob.numerics.arrays import AnyArray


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


@jax.jit
def _linearise(model: Model, fitted: Parameters, details: Details) -> _Linearised:
    problem, layout = model.problem, model.problem.layout
    covariances = [spectrum.inner_covariance for spectrum in fitted.spectra]
    x = details.residuals * model.coordinates.root_weights / fitted.sigma
    rows, levels = effects.tangents(problem, covariances, x, details.loads)
    system = effects.factorise(problem, covariances, rows, levels)[0]
    inverse = blocks.selected_inverse(layout, system)
    columns = blocks.scale(system.covariances, inverse.fixed_columns)
    priors = [
        -fitted.sigma
        * effects.stiffness(problem, term)
        * jnp.sum(term.of(columns) * level.weight * level.anchor, axis=1)
        for term, level in zip(problem.terms, levels, strict=True)
    ]
    forces: Array = fitted.sigma * rows.weight * x
    return _Linearised(
        forces, rows.slope, rows.slope * inverse.leverage, layout.predict(columns), priors
    )


def row_changes(model: Model, fitted: Parameters, details: Details) -> NDArray:
    """For each of the kernels' rows; NaN for one without which a coefficient has no estimate."""
    forces, _, leverage, reach, _ = jax.device_get(_linearise(model, fitted, details))
    size = forces / np.where(model.problem.free, 1 - leverage, np.nan)
    return size[:, None] * reach @ model.coordinates.fixed.T


def level_changes(model: Model, fitted: Parameters, details: Details, factor: int) -> NDArray:
    """For each level of a factor; NaN for one without which a coefficient has no estimate."""
    forces, slopes, _, reach, priors = jax.device_get(_linearise(model, fitted, details))
    layout = model.problem.layout
    x, levels, count = layout.columns[-1], layout.levels[factor], layout.counts[factor]
    moves = level_sums(forces[:, None] * reach, levels, count)
    for term, prior in zip(model.problem.terms, priors, strict=True):
        # The levels that nest in a level leave with it.
        if term.factor == factor:
            moves += prior
        elif (term.factor, factor) in layout.parents:
            moves += level_sums(prior, layout.parents[term.factor, factor], count)
    identity = np.eye(x.shape[1])
    needed = np.linalg.eigvalsh(level_products(x, x, levels, count))[:, -1] > 1 - 1e-9
    left = identity - level_products(slopes[:, None] * reach, x, levels, count)
    changes = np.linalg.solve(np.where(needed[:, None, None], identity, left), moves[..., None])[
        ..., 0
    ]
    return np.where(needed[:, None], np.nan, changes) @ model.coordinates.fixed.T
