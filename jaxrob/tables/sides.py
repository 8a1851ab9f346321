"""What the two sides of a formula read from a table."""

import numpy as np
from numpy.typing import NDArray

from jaxrob.tables.columns import Table, require_column
from jaxrob.tables.formula import MixedFormula
from jaxrob.tables.matrices import model_vector, required_columns


def predictors(
    parts: MixedFormula, available: list[str], *, effects: bool = True, groups: bool = True
) -> list[str]:
    """The columns that the right side reads, with or without the random effects' and groups'."""
    factors = [name for term in parts.random for name in term.groups if groups]
    for name in factors:
        require_column(name, available, "The formula")
    expressions = [parts.fixed, *parts.offsets, *(term.effects for term in parts.random if effects)]
    return [name for part in expressions for name in required_columns(part, available)] + factors


def response_of(parts: MixedFormula, table: Table) -> NDArray:
    """The values of the left side."""
    return model_vector(parts.response, table)


def offset_of(parts: MixedFormula, table: Table) -> NDArray:
    """The sum of a formula's offsets."""
    return sum((model_vector(offset, table) for offset in parts.offsets), np.zeros(len(table)))
