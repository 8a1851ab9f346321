"""A formula without random terms, as the rows that a model reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxrob.formulas.aliasing import triangle_of
from jaxrob.formulas.fixed import FixedPart, columns_of, predictors, read_new_rows
from jaxrob.formulas.terms import Formula, parse_formula
from jaxrob.tables.columns import column_names, require_column
from jaxrob.tables.units import Units, read_clustered


@dataclass(frozen=True)
class Design:
    """Rows with a vector "x", an "offset" and a response "y"."""

    parts: Formula
    fixed: FixedPart
    units: Units
    triangle: NDArray  # R, where XᵀX = RᵀR

    @classmethod
    def read(
        cls,
        formula: str,
        data: Any,
        weights: Any,
        cluster: Any,
        reserved: tuple[str, ...],
        also: Sequence[str] = (),
    ) -> "Design":
        """``reserved`` are the model's other parameters, and ``also`` more columns to read."""
        parts = parse_formula(formula)
        if parts.random:
            raise ValueError(
                f"The formula {formula!r} has a random term. Use jaxrob.fit_mixed, or drop the "
                "term and pass cluster=."
            )
        available = column_names(data)
        for name in also:
            require_column(name, available, "The model")
        names = [*columns_of([parts.response], available), *predictors(parts, available), *also]
        table, case_weights, clusters = read_clustered(data, names, weights, cluster)
        fixed = FixedPart.of(parts, table)
        for name in set(reserved) & set(fixed.names):
            raise ValueError(f"The covariate {name!r} has the name of a parameter. Rename it.")
        rows = {"x": fixed.values, "offset": fixed.offset(), "y": fixed.y}
        return cls(
            parts, fixed, Units(rows, case_weights, table, clusters), triangle_of(fixed.values)
        )

    def least_squares(self, values: NDArray) -> NDArray:
        """The coefficients that fit ``values`` less the offset."""
        right = (values - self.units.data["offset"]) @ self.fixed.values
        return np.linalg.solve(self.triangle, np.linalg.solve(self.triangle.T, right))

    def new_rows(self, data: Any, *, response: bool = True) -> Units:
        """Other rows, with or without their response."""
        fitted = self.units.table.columns
        names = self.fixed.response.columns if response else []
        table = read_new_rows(data, names + predictors(self.parts, fitted))
        rows = {"x": self.fixed.rebuild(table), "offset": self.fixed.offset(table)}
        if response:
            rows["y"] = self.fixed.response.read(table)[:, 0]
        return Units(rows, np.ones(len(table)), table)


def linear_predictor(theta: Any, rows: Any) -> Any:
    """For one row or many, where θ starts with the coefficients."""
    return rows["offset"] + rows["x"] @ theta[: rows["x"].shape[-1]]
