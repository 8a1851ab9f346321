"""A formula without random terms, as the rows that a model reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxrob.tables.columns import Table, column_names, read_table, require_column
from jaxrob.tables.formula import MixedFormula, parse_formula
from jaxrob.tables.matrices import ModelMatrix, model_matrix, required_columns, triangle_of
from jaxrob.tables.sides import offset_of, predictors, response_of
from jaxrob.tables.units import Units, read_clustered


@dataclass(frozen=True)
class Design:
    """Rows with a vector "x", an "offset" and a response "y"."""

    parts: MixedFormula
    matrix: ModelMatrix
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
        names = [*required_columns(parts.response, available), *predictors(parts, available), *also]
        table, case_weights, clusters = read_clustered(data, names, weights, cluster)
        matrix = model_matrix(parts.fixed, table)
        if not matrix.names:
            raise ValueError(f"The formula {formula!r} has no term. Keep the intercept.")
        for name in set(reserved) & set(matrix.names):
            raise ValueError(f"The covariate {name!r} has the name of a parameter. Rename it.")
        triangle = triangle_of(matrix.values, matrix.names, "The covariates")
        rows = _rows(parts, matrix.values, table) | {"y": response_of(parts, table)}
        return cls(parts, matrix, Units(rows, case_weights, table, clusters), triangle)

    def least_squares(self, values: NDArray) -> NDArray:
        """The coefficients that fit ``values`` less the offset."""
        right = (values - self.units.data["offset"]) @ self.matrix.values
        return np.linalg.solve(self.triangle, np.linalg.solve(self.triangle.T, right))

    def new_rows(self, data: Any, *, response: bool = True) -> Units:
        """Other rows, with or without their response."""
        available = column_names(data)
        names = required_columns(self.parts.response, available) if response else []
        table = read_table(data, names + predictors(self.parts, available))
        rows = _rows(self.parts, self.matrix.rebuild(table), table)
        if response:
            rows["y"] = response_of(self.parts, table)
        return Units(rows, np.ones(len(table)), table)


def linear_predictor(theta: Any, rows: Any) -> Any:
    """For one row or many, where θ starts with the coefficients."""
    return rows["offset"] + rows["x"] @ theta[: rows["x"].shape[-1]]


def _rows(parts: MixedFormula, x: NDArray, table: Table) -> dict[str, NDArray]:
    return {"x": x, "offset": offset_of(parts, table)}
