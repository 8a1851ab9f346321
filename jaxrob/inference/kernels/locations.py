"""Where a model places each row, and the leverage that this gives the row.

This is the geometry of least squares, for any model of one response. The design matrix becomes the
derivative of each row's centre, in spreads of its own distribution.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrob.inference.kernels.slopes import Slopes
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

    centres: Slopes
    spreads: Slopes

    @property
    def is_informative(self) -> Array:
        """For each row. One that separation has made certain is not."""
        return self.centres.is_nonzero | self.spreads.is_nonzero

    def hat(self, weights: Array) -> Hat:
        """With each row counted so many times."""
        products = self.centres.products(weights)
        sizes = jnp.diag(products) + self.spreads.squares(weights)
        root = jnp.linalg.cholesky(products + jnp.diag(_RIDGE * sizes + TINY))
        whitening = jax.scipy.linalg.solve_triangular(root, jnp.eye(len(root)), lower=True)
        return Hat.of(products, whitening, self.centres)


class Hat(NamedTuple):
    """The hat matrix has the products of the rows' *axes*, which are their whitened centres."""

    products: Array  # XᵀWX, for a regression
    whitening: Array  # the inverse of its Cholesky factor
    rows: Slopes  # the axes are these, times the transpose of ``frame``
    frame: Array
    leverages: Array  # of one copy of each row

    @classmethod
    def of(cls, products: Array, whitening: Array, centres: Slopes) -> Hat:
        """A design's columns are well conditioned. Any others are whitened now, for accuracy."""
        frame = whitening
        if not centres.is_design:
            centres = Slopes.of(matmul(centres.matrix, whitening.T))
            frame = jnp.eye(len(whitening))
        return cls(products, whitening, centres, frame, centres.forms(frame.T @ frame))

    def sum_of_squares(self, weights: Array) -> Array:
        """Σ weight·axis·axisᵀ."""
        return self.frame @ self.rows.products(weights) @ self.frame.T

    def forms(self, matrix: Array) -> Array:
        """axisᵀ·matrix·axis for each row."""
        return self.rows.forms(self.frame.T @ matrix @ self.frame)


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

        def slopes(part: str) -> Slopes:
            found = units.slopes(lambda *at: getattr(self.standing(*at), part), theta)
            return found.finite()

        spreads = self.standings(units, theta).spread + TINY
        centres = slopes("centre").scaled(lambda one: one / spreads)
        return Moves(centres, slopes("peak").scaled(jnp.negative))
