"""From values of a formula's left side, like ``log(y)`` or ``post - pre``, back to a column."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxrob.formulas.expressions import Expression, columns_read
from jaxrob.formulas.syntax import Call, Constant, Name, Node, Operation
from jaxrob.formulas.variables import Numeric
from jaxrob.tables.columns import Table

Step = Callable[[NDArray], NDArray]

_FUNCTIONS: dict[str, Step] = {
    "I": np.positive,
    "log": np.exp,
    "log2": np.exp2,
    "log10": lambda value: 10.0**value,
    "log1p": np.expm1,
    "exp": np.log,
    "sqrt": lambda value: np.where(value >= 0, value**2, np.nan),
}
# For the left operand and for the right, from the result and the other operand.
_OPERATORS: dict[str, tuple[Callable[..., Any], ...]] = {
    "+": (np.subtract, np.subtract),
    "-": (np.add, lambda value, left: left - value),
    "*": (np.divide, np.divide),
    "/": (np.multiply, lambda value, left: left / value),
    "^": (
        lambda value, power: np.where(value >= 0, value ** (1 / power), np.nan),
        lambda value, base: np.log(value) / np.log(base),
    ),
}


class Inverse(NamedTuple):
    """A column, and the steps that turn values of the left side into its values."""

    column: str
    steps: tuple[Step, ...] = ()

    def __call__(self, values: NDArray) -> NDArray:
        """NaN for a value that the left side cannot take."""
        with np.errstate(all="ignore"):
            for step in self.steps:
                values = step(values)
        return values


def invert(response: Numeric, table: Table, covariates: Collection[str]) -> Inverse | None:
    """For the first column that can be solved for and is no covariate, if there is one."""
    if response.expression is not None and response.expression.has_summaries:
        return None
    for column in response.columns:
        steps = None if column in covariates else _steps(response.node, column, table)
        if steps is not None:
            return Inverse(column, steps)
    return None


def _steps(node: Node, column: str, table: Table) -> tuple[Step, ...] | None:
    step: Step
    match node:
        case Name(name) | Call(Name("Q"), (Constant(name),)) if name == column:
            return ()
        case Call(Name(name), (inner,), ()) if name.removeprefix("np.") in _FUNCTIONS:
            step = _FUNCTIONS[name.removeprefix("np.")]
        case Operation("-", (inner,)):
            step = np.negative
        case Operation(sign, (left, right)) if sign in _OPERATORS:
            sides = [column in columns_read(part, table.columns) for part in (left, right)]
            if all(sides):
                return None
            inner, other = (left, right) if sides[0] else (right, left)
            # Adding zero times the column gives a constant a value for each row.
            zero = Operation("*", (Constant(0), Name(column)))
            known = np.asarray(Expression.fit(Operation("+", (other, zero)), table)[1], float)

            def step(value: NDArray) -> NDArray:
                return _OPERATORS[sign][sides[1]](value, known)

        case _:
            return None
    rest = _steps(inner, column, table)
    return None if rest is None else (step, *rest)
