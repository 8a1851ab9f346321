"""Where a model places each row, and the leverage that this gives the row.

This is the geometry of least squares, for any model of one response. The design matrix becomes the
derivative of each row's centre, in spreads of its own distribution.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrob.inference.kernels.loss import sum_of_squares
from jaxrob.inference.kernels.units import Function, Units
from jaxrob.numerics.arrays import TINY
from jaxrob.numerics.matrices import matmul

# A parameter that moves no centre, like σ, must add nothing to the rank. This is above rounding.
_RIDGE = 1e-12


class Standing(NamedTuple):
    """Of a row's response and distribution, as in `Centring`."""

    fall: Array
    peak: Array
    centre: Array
    spread: Array
    coarseness: Array  # 1/m for successes in m trials, and 0 for any other response

    @property
    def deviance(self) -> Array:
        """The fall, but never negative."""
        return jnp.maximum(self.fall, 0.0)


class Expected(NamedTuple):
    """What the model expects of a row whose deviance counts by `plausibility`."""

    deviance: Array
    variance: Array  # of its plausibility times its deviance's excess over that
    precision: Array  # as in `Centring`


def plausibility(deviances: Array) -> Array:
    """Nearly 1 up to 2.5 spreads from the centre, and nearly 0 from 3.8: an outlier's is 0."""
    return jnp.exp(-(jnp.minimum(deviances / 11, 10.0) ** 6))


class Moves(NamedTuple):
    """The derivatives in θ of each row's centre, in spreads, and of its log spread."""

    centres: Array
    spreads: Array

    @property
    def is_informative(self) -> Array:
        """For each row. One that separation has made certain is not."""
        return jnp.any((self.centres != 0) | (self.spreads != 0), axis=1)

    def hat(self, weights: Array) -> Hat:
        """With each row counted so many times."""
        products = sum_of_squares(self.centres, weights)
        sizes = jnp.diag(products) + weights @ self.spreads**2
        root = jnp.linalg.cholesky(products + jnp.diag(_RIDGE * sizes + TINY))
        whitening = jax.scipy.linalg.solve_triangular(root, jnp.eye(len(root)), lower=True)
        return Hat(products, whitening, matmul(self.centres, whitening.T))


class Hat(NamedTuple):
    """The hat matrix is ``axes`` times its transpose."""

    products: Array  # XᵀWX, for a regression
    whitening: Array  # the inverse of its Cholesky factor
    axes: Array

    @property
    def leverages(self) -> Array:
        """Of one copy of each row."""
        return jnp.sum(self.axes**2, axis=1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Locations:
    """Functions of θ and a row, for a model whose rows each have a distribution of one number."""

    standing: Function
    expected: Function | None  # which only a rule other than the likelihood needs
    is_discrete: bool = field(metadata={"static": True})

    def standings(self, units: Units, theta: Array) -> Standing:
        """Of every row."""
        return Standing(*units.each(self.standing, theta))

    def moves(self, units: Units, theta: Array) -> Moves:
        """Of every row. One whose response is certain does not move."""

        def slopes(part: str) -> Array:
            found = units.gradients(lambda *at: getattr(self.standing(*at), part), theta)
            return jnp.where(jnp.isfinite(found), found, 0.0)

        spreads = self.standings(units, theta).spread + TINY
        return Moves(slopes("centre") / spreads[:, None], -slopes("peak"))
