"""Columns that repeat earlier ones, and what can still be estimated without them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

# What is left of a column beyond the earlier ones, as a share of...
_OF_ITS_SPREAD = 1e-10  # ...its own spread: less is how a sum looks that was typed to ten digits
_ROUNDING = 1e-15  # ...the lengths that cancel in it: less is the rounding of the columns
_FEW_DIGITS = 1e-12  # ...the same: less is real, but leaves under four digits of a coefficient
# The least eigenvalue of the columns' correlations at which cross products keep enough digits.
_WELL_APART = 1e-6
_ESTIMABLE = 1e-7  # the share of its terms by which a row may miss a relation among the columns


@dataclass(frozen=True, eq=False)
class Aliasing:
    """``matrix[:, ~kept]`` is ``matrix[:, kept] @ relations``."""

    kept: NDArray
    relations: NDArray
    products: NDArray  # the cross products of the kept columns

    @classmethod
    def of(cls, matrix: NDArray, names: list[str]) -> Aliasing:
        """Keep each column that adds something to the earlier ones, as lme4 does."""
        width = matrix.shape[1]
        products = matrix.T @ matrix
        if _are_well_apart(products):
            return cls(np.ones(width, bool), np.empty((width, 0)), products)
        # Taking the means out first keeps a far origin from blurring the factorisation.
        means = matrix.mean(axis=0)
        centred = np.asarray(np.linalg.qr(matrix - means, mode="r"))
        compact = np.vstack([np.sqrt(len(matrix)) * means, centred])
        kept, relations = _eliminate(compact, np.linalg.norm(centred, axis=0), names)
        return cls(kept, relations, products[np.ix_(kept, kept)])

    def gaps(self, rows: NDArray) -> NDArray:
        """By how much each row misses each relation, with rounding set to zero."""
        own = rows[:, ~self.kept]
        implied = rows[:, self.kept] @ self.relations
        size = np.abs(own) + np.abs(rows[:, self.kept]) @ np.abs(self.relations)
        return np.where(np.abs(own - implied) > _ESTIMABLE * size, own - implied, 0.0)

    def reduce(self, rows: NDArray) -> NDArray:
        """The kept columns of some rows or contrasts, with NaN for one that is not estimable."""
        if self.kept.all():
            return rows
        return np.where(self.gaps(rows).any(axis=1, keepdims=True), np.nan, rows[:, self.kept])


def triangle_of(matrix: NDArray, products: NDArray | None = None) -> NDArray:
    """The R, with a positive diagonal, of the QR factorisation of independent columns."""
    products = matrix.T @ matrix if products is None else products
    if _are_well_apart(products):
        return np.linalg.cholesky(products).T
    triangle = np.asarray(np.linalg.qr(matrix, mode="r"))
    return triangle * np.sign(np.diag(triangle))[:, None]


def _are_well_apart(products: NDArray) -> bool:
    lengths = np.sqrt(np.diag(products))
    if not (np.isfinite(products).all() and lengths.all()):
        return False
    return bool(np.linalg.eigvalsh(products / np.outer(lengths, lengths))[0] > _WELL_APART)


def _eliminate(columns: NDArray, spreads: NDArray, names: list[str]) -> tuple[NDArray, NDArray]:
    """Gram and Schmidt's method, which passes over a column that has nothing left."""
    height, width = columns.shape
    lengths = np.linalg.norm(columns, axis=0)
    axes = np.zeros((width, height))  # orthonormal, one for each column that is kept
    recipes = np.zeros((width, width))  # each axis as a combination of the columns
    kept = np.zeros(width, bool)
    relations = np.zeros((width, width))
    for j, column in enumerate(columns.T):
        along = axes[:j] @ column
        along += axes[:j] @ (column - along @ axes[:j])  # a second pass takes up the rounding
        left = column - along @ axes[:j]
        weights = along @ recipes[:j]
        size = np.linalg.norm(left)
        cancelled = lengths[j] + np.abs(weights) @ lengths
        if size <= max(_OF_ITS_SPREAD * spreads[j], _ROUNDING * cancelled):
            matters = np.abs(weights) * lengths > _OF_ITS_SPREAD * cancelled
            relations[:, j] = weights * matters
        elif not size > _FEW_DIGITS * cancelled:
            raise ValueError(
                f"The column {names[j]!r} is lost in rounding beside the earlier ones, or too "
                "large to square. Subtract a typical value before taking powers, or use poly()."
            )
        else:
            kept[j] = True
            axes[j] = left / size
            recipes[j] = -weights / size
            recipes[j, j] = 1 / size
    return kept, relations[np.ix_(kept, ~kept)]
