"""Responses that some coefficients can fit exactly, by running off to infinity.

A 0 or a 1 of a binary response is fitted the better the further out its linear predictor is, and
so is a count of 0. If the coefficients can move some of those that way while moving no other row,
there is no finite estimate (Albert and Anderson, 1984). The other rows may still determine a part.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
lazy from scipy.optimize import linprog, nnls

from jaxrob.formulas.aliasing import Aliasing
from jaxrob.numerics.arrays import TINIEST

_MOVES = 1e-6  # the least change in a linear predictor that is not the linear program's rounding


@dataclass(frozen=True, eq=False)
class Separation:
    """The rows that are fitted exactly in the limit, and what the others leave open."""

    rows: NDArray
    aliasing: Aliasing  # of the columns, in the other rows
    pushes: NDArray  # the distinct ways in which the separated rows ask the coefficients to go

    @classmethod
    def of(cls, x: NDArray, sides: NDArray, separated: NDArray, names: list[str]) -> Separation:
        """``sides`` is 1 for a row that asks for a large predictor, and −1 for a small one."""
        aliasing = Aliasing.of(x[~separated], names)
        pushes = aliasing.gaps(x[separated]) * sides[separated, None]
        return cls(separated, aliasing, np.unique(_unit_rows(pushes), axis=0))

    def limits(self, rows: NDArray) -> NDArray:
        """Where each row times the coefficients goes: 0 if it stays finite, ±∞, or else NaN.

        By Farkas's lemma, it must go up if it is a positive combination of the pushes.
        """
        distinct, which = np.unique(
            _unit_rows(self.aliasing.gaps(rows)), axis=0, return_inverse=True
        )
        limits = np.where(distinct.any(axis=1), np.nan, 0.0)
        # A separated row is one of the pushes itself, and there may be very many of those.
        known = {tuple(sign * push): sign * np.inf for push in self.pushes for sign in (1, -1)}
        for i in np.flatnonzero(np.isnan(limits)):
            if tuple(distinct[i]) in known:
                limits[i] = known[tuple(distinct[i])]
                continue
            for sign in (1, -1):
                if nnls(self.pushes.T, sign * distinct[i])[1] < _MOVES:
                    limits[i] = sign * np.inf
        return limits[which.ravel()]


def separated_rows(x: NDArray, sides: NDArray) -> NDArray:
    """Which rows can be fitted exactly. One whose side is 0 has a best predictor that is finite."""
    distinct, which = np.unique(np.column_stack([sides, x]), axis=0, return_inverse=True)
    sides = distinct[:, 0]
    x = distinct[:, 1:] / (np.abs(distinct[:, 1:]).max(axis=0) + TINIEST)
    signed = x * sides[:, None]
    separated = np.zeros(len(x), bool)
    # One direction may not move all of them, so set those aside that it does, and look again.
    while (others := (sides != 0) & ~separated).any():
        found = linprog(
            -signed[others].sum(axis=0),
            A_ub=-signed[others],
            b_ub=np.zeros(others.sum()),
            A_eq=x[sides == 0],
            b_eq=np.zeros(np.sum(sides == 0)),
            bounds=(-1, 1),
        )
        if not found.success or not (moved := others & (signed @ found.x > _MOVES)).any():
            break
        separated |= moved
    return separated[which.ravel()]


def _unit_rows(rows: NDArray) -> NDArray:
    """Rounded, so that rows in the same direction are equal."""
    return (rows / (np.linalg.norm(rows, axis=1, keepdims=True) + TINIEST)).round(9)
