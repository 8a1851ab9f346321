"""What a formula makes of a table, apart from its random terms."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from jaxrob.formulas.aliasing import Aliasing
from jaxrob.formulas.expressions import columns_read
from jaxrob.formulas.matrices import ModelMatrix
from jaxrob.formulas.syntax import Node
from jaxrob.formulas.terms import Formula
from jaxrob.formulas.variables import Numeric, fit_vector
from jaxrob.tables.columns import Table, require_column

_MOST_NAMED = 12


@dataclass(frozen=True, eq=False)
class FixedPart:
    """The response, the offsets, and the columns of the fixed terms that are not aliased."""

    response: Numeric
    offsets: list[Numeric]
    matrix: ModelMatrix  # with the aliased columns too
    aliasing: Aliasing
    values: NDArray
    names: list[str]
    counted: NDArray | slice  # the rows that can tell columns apart

    @classmethod
    def of(cls, formula: Formula, table: Table, counted: NDArray | None = None) -> FixedPart:
        """Evaluate them. Only the rows that are ``counted`` can tell columns apart."""
        response = fit_vector(formula.response, table)
        offsets = [fit_vector(offset, table) for offset in formula.offsets]
        matrix = ModelMatrix.of(formula.fixed, table)
        rows = slice(None) if counted is None or counted.all() else counted
        informative = matrix.values[rows]
        if not informative.any():
            raise ValueError("The formula has no fixed effect. Keep the intercept.")
        with np.errstate(over="ignore", invalid="ignore"):  # refused there, by name
            aliasing = Aliasing.of(informative, matrix.names)
        names = list(compress(matrix.names, aliasing.kept))
        if len(names) == len(table) < len(matrix.names):
            raise ValueError(
                f"The fixed effects have {len(matrix.names)} columns but {len(table)} rows. Use "
                "fewer terms."
            )
        values = matrix.values if aliasing.kept.all() else matrix.values[:, aliasing.kept]
        return cls(response, offsets, matrix, aliasing, values, names, rows)

    @property
    def y(self) -> NDArray:
        """The values of the left side."""
        return self.response.values[:, 0]

    @property
    def aliased(self) -> list[str]:
        """The columns that were dropped."""
        return list(compress(self.matrix.names, ~self.aliasing.kept))

    @property
    def notes(self) -> list[str]:
        """What a summary says of them."""
        if not self.aliased:
            return []
        return [
            f"Dropped, as combinations of earlier columns: {listed(self.aliased)}. The other "
            "coefficients are those of the model without them, and what the data cannot estimate "
            "is NaN."
        ]

    def offset(self, table: Table | None = None) -> NDArray:
        """The sum of the offsets, in the fitted rows or in others."""
        parts = (o.values if table is None else o.read(table) for o in self.offsets)
        rows = len(self.values if table is None else table)
        return sum((part[:, 0] for part in parts), np.zeros(rows))

    def rebuild(self, table: Table) -> NDArray:
        """The columns for other rows, with NaN in a row whose mean is not estimable."""
        return self.aliasing.reduce(self.matrix.rebuild(table))


def listed(names: list[str]) -> str:
    """Some names, for a sentence."""
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more:,} more" if more > 0 else "")


def predictors(
    formula: Formula, available: Collection[str], *, effects: bool = True, groups: bool = True
) -> list[str]:
    """The columns that the right side reads, with or without the random effects' and groups'."""
    factors = [name for term in formula.random for name in term.groups if groups]
    for name in factors:
        require_column(name, available, "The formula")
    terms = [*formula.fixed, *(t for term in formula.random if effects for t in term.effects)]
    nodes = [*(node for term in terms for node in term), *formula.offsets]
    return columns_of(nodes, available) + factors


def columns_of(nodes: Iterable[Node], available: Collection[str]) -> list[str]:
    """The columns that some calculations read."""
    names = (name for node in dict.fromkeys(nodes) for name in columns_read(node, available))
    return list(dict.fromkeys(names))
