"""A formula without random terms, as the whitened rows that the engine's models read."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxrob.checks import FitError
from jaxrob.formulas.aliasing import triangle_of
from jaxrob.formulas.fixed import listed
from jaxrob.formulas.terms import parse_formula
from jaxrob.linear.design import Design, read_design
from jaxrob.linear.left_sides import LeftSide
from jaxrob.linear.separation import Separation, separated_rows
from jaxrob.linear.whitening import whitening
from jaxrob.numerics.arrays import PyTree, Values, for_kernel
from jaxrob.parameters import Space, read_init
from jaxrob.tables.columns import ColumnLike, TableLike
from jaxrob.tables.observations import Observations

_CERTAIN = 50.0  # a linear predictor at which a response is as good as certain, on any link


@dataclass(frozen=True)
class WhitenedDesign(Design):
    """Its ``observations`` rows have the whitened columns "x", an "offset" and a response "y"."""

    observations: Observations
    triangle: NDArray  # the R of the QR factorisation of "x"
    basis: NDArray | None  # the formula's coefficients are this times those of "x"
    separation: Separation | None = None

    @classmethod
    def read(
        cls,
        formula: str,
        data: TableLike,
        weights: ColumnLike,
        cluster: ColumnLike,
        reserved: tuple[str, ...],
        also: Sequence[str] = (),
        takes: LeftSide = LeftSide.NUMBERS,
    ) -> WhitenedDesign:
        """``reserved`` are the model's other parameters, and ``also`` more columns to read."""
        parts = parse_formula(formula)
        if parts.random:
            raise ValueError(
                f"The formula {formula!r} has a random term. Use jaxrob.fit_mixed, or drop the "
                "term and pass cluster=."
            )
        design = read_design(
            parts, data, weights, cluster, dict.fromkeys(reserved, "a parameter"), also, takes
        )
        fixed = design.fixed
        x, triangle, basis = _whitened(fixed.values, fixed.aliasing.products)
        rows = {"x": x, "offset": fixed.offset(), "y": fixed.y}
        if design.counts is not None:
            rows["trials"] = design.counts.totals
        observations = Observations(rows, design.weights, design.table, design.clusters)
        return cls(**vars(design), observations=observations, triangle=triangle, basis=basis)

    @property
    def leverages(self) -> NDArray:
        """The diagonal of the hat matrix."""
        return np.sum((self.observations.data["x"] @ np.linalg.inv(self.triangle)) ** 2, axis=1)

    def leverages_at(self, counts: NDArray) -> NDArray:
        """Of one copy of each row, where the rows have these numbers of copies."""
        if np.all(counts == 1):
            return self.leverages
        x = self.observations.data["x"]
        inverse = np.linalg.pinv(x.T @ (counts[:, None] * x), hermitian=True)
        return np.sum(x @ inverse * x, axis=1)

    @property
    def names(self) -> list[str]:
        """The coefficients that are fitted."""
        if self.separation is None:
            return self.fixed.names
        return list(compress(self.fixed.names, self.separation.aliasing.kept))

    @functools.cached_property
    def limits(self) -> pd.Series:
        """For each coefficient that separation leaves without an estimate, where it goes."""
        if self.separation is None:
            return pd.Series(dtype=float)
        limits = pd.Series(self.separation.limits(np.eye(len(self.fixed.names))), self.fixed.names)
        return limits[limits != 0]

    @property
    def notes(self) -> list[str]:
        """What a summary says of columns that have no estimate."""
        if self.separation is None:
            return self.fixed.notes
        separated = (
            f"The data are separated: {self.separation.rows.sum():,} rows can be fitted exactly, "
            f"so there is no finite estimate of {listed(list(self.limits.index))}. The other "
            "parameters come from the other rows."
        )
        return [*self.fixed.notes, separated]

    def parameters(self, beta: NDArray, further: Mapping[str, Any]) -> tuple[Space, NDArray]:
        """The coefficients of "x", from the start ``beta``, and then the other parameters."""
        space, start = read_init(dict(zip(self.names, beta, strict=True)) | dict(further))
        space = replace(space, undetermined=tuple(self.limits.index))
        if self.basis is not None:
            basis = np.eye(len(start))
            basis[: len(beta), : len(beta)] = self.basis
            space = replace(space, basis=for_kernel(basis))
        return space, start

    def least_squares(self, values: NDArray) -> NDArray:
        """The coefficients of "x" that fit ``values`` less the offset."""
        right = (values - self.observations.data["offset"]) @ self.observations.data["x"]
        return np.linalg.solve(self.triangle, np.linalg.solve(self.triangle.T, right))

    def without_separated(self, sides: NDArray) -> WhitenedDesign | None:
        """The design in the limit where separated rows are certain, if there are any."""
        counted = self.observations.weights > 0
        rows = ~counted
        rows[counted] = separated_rows(self.observations.data["x"][counted], sides[counted])
        if not rows[counted].any():
            return None
        if rows.all() or not self.fixed.values[~rows].any():
            raise FitError(
                "The data are separated: the covariates predict the response exactly, so no "
                "coefficient has a finite estimate. Drop a term, or add a penalty with fit_loss."
            )
        separation = Separation.of(self.fixed.values, sides * counted, rows, self.fixed.names)
        x = np.zeros((len(rows), separation.aliasing.kept.sum()))
        others = self.fixed.values[np.ix_(~rows, separation.aliasing.kept)]
        x[~rows], triangle, basis = _whitened(others, separation.aliasing.products)
        offset = np.where(rows, _CERTAIN * sides, self.observations.data["offset"])
        observations = replace(
            self.observations, data=self.observations.data | {"x": x, "offset": offset}
        )
        return replace(
            self, observations=observations, triangle=triangle, basis=basis, separation=separation
        )

    def new_observations(self, data: TableLike) -> Observations:
        """Other rows with their responses, in the form of `observations`."""
        rows = self.rows(data, also=(self.counts or self.fixed.response).columns)
        x = rows.matrix
        offset = rows.offset
        if self.separation is not None:
            limits = self.separation.limits(np.nan_to_num(x))
            offset = np.where(limits == 0, offset, _CERTAIN * np.sign(limits))
            x = x[:, self.separation.aliasing.kept] * (limits == 0)[:, None]
        columns = {
            "x": x if self.basis is None else x @ self.basis,
            "offset": offset,
            "y": self.fixed.response.read(rows.table)[:, 0],
        }
        if self.counts is not None:
            columns["trials"] = self.counts.trials(rows.table)
        return Observations(columns, np.ones(len(x)), rows.table)


def _whitened(x: NDArray, products: NDArray) -> tuple[NDArray, NDArray, NDArray | None]:
    """The columns to fit, their triangle and their basis."""
    triangle = triangle_of(x, products)
    basis = whitening(x, triangle)
    return (x, triangle, None) if basis is None else (x @ basis, triangle @ basis, basis)


def linear_predictor(theta: Values, rows: PyTree) -> Values:
    """For one row or many, where θ starts with the coefficients."""
    return rows["offset"] + rows["x"] @ theta[: rows["x"].shape[-1]]
