"""From values of a formula's left side, like ``log(y)`` or ``post - pre``, back to a column."""

import functools
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxrob.formulas.expressions import Expression, columns_read
from jaxrob.formulas.syntax import Call, Constant, Name, Node, Operation
from jaxrob.formulas.variables import Numeric
from jaxrob.tables.columns import Table

_SAME = 1e-8  # of a column's size; a value that was transformed and undone differs by less


class Step(NamedTuple):
    """Undoes one function, whose results lie between ``low`` and ``high``."""

    undo: Callable[[NDArray], NDArray]
    low: float = -np.inf
    high: float = np.inf


_FUNCTIONS = {
    "I": Step(np.positive),
    "log": Step(np.exp),
    "log2": Step(np.exp2),
    "log10": Step(functools.partial(np.power, 10.0)),
    "log1p": Step(np.expm1),
    "exp": Step(np.log, low=0.0),
    "sqrt": Step(np.square, low=0.0),
    "asin": Step(np.sin, low=-np.pi / 2, high=np.pi / 2),
    "arcsin": Step(np.sin, low=-np.pi / 2, high=np.pi / 2),
    "arcsinh": Step(np.sinh),
    "arctanh": Step(np.tanh),
}


class Inverse(NamedTuple):
    """A column, and the steps that turn values of the left side into its values."""

    column: str
    steps: tuple[Step, ...] = ()

    def __call__(self, values: NDArray) -> NDArray:
        """NaN for a value that the left side cannot take."""
        with np.errstate(all="ignore"):
            for undo, low, high in self.steps:
                values = undo(np.where((low <= values) & (values <= high), values, np.nan))
        return values


class _Layer(NamedTuple):
    """The outermost function of a calculation."""

    step: Step
    inner: Node  # what it is a function of
    is_rowwise: bool = False  # whether it reads another column too, and so differs by row
    has_pole: bool = False


def invert(response: Numeric, table: Table, covariates: Collection[str]) -> Inverse | None:
    """For the first column that can be solved for and is no covariate, if there is one."""
    if response.expression is not None and response.expression.has_summaries:
        return None
    for column in response.columns:
        node = response.node
        steps = []
        while (layer := _outermost(node, column, table)) is not None:
            steps.append(layer.step)
            node = layer.inner
        if (
            is_column(node)
            and columns_read(node, table.columns) == [column]
            and column not in covariates
        ):
            return Inverse(column, tuple(steps))
    return None


def back_transformation(response: Numeric, table: Table) -> tuple[Node, tuple[Step, ...]]:
    """The steps that are the same in every row, and where they lead: ``a/b`` for ``log(a/b)``."""
    node = response.node
    values = response.values[:, 0]
    steps = []
    while not is_column(node):
        layer = _outermost(node, response.columns[0], table)
        if layer is None or layer.is_rowwise:
            layer = _standardisation(node, values, table)
        if layer is None:
            break
        step = layer.step
        if layer.has_pole:  # an interval must not pass through it, to values of the other sign
            step = step._replace(low=0.0) if values.min() > 0 else step._replace(high=-0.0)
        undone = Inverse("", (step,))(values)
        inner = _values_of(layer.inner, table)
        if not np.allclose(undone, inner, _SAME, _SAME * np.abs(inner).max()):
            break  # as for the square of a column with both signs
        if step.undo is not np.positive:
            steps.append(step)
        node = layer.inner
        values = inner
    return node, tuple(steps)


def is_column(node: Node) -> bool:
    """Whether it is a column as it stands."""
    match node:
        case Name() | Call(Name("Q"), (Constant(),)):
            return True
    return False


def _outermost(node: Node, column: str, table: Table) -> _Layer | None:
    """As a function of the part that reads ``column``, if it can be undone."""
    match node:
        case Call(Name(name), (inner,), ()) if name.removeprefix("np.") in _FUNCTIONS:
            return _Layer(_FUNCTIONS[name.removeprefix("np.")], inner)
        case Operation("-", (inner,)):
            return _Layer(Step(np.negative), inner)
        case Call(Name("log"), (left, right), ()) | Call(Name("log"), (left,), (("base", right),)):
            sign = "log"
        case Operation(sign, (left, right)) if sign in ("+", "-", "*", "/", "^"):
            pass
        case _:
            return None
    is_left, is_right = (column in columns_read(part, table.columns) for part in (left, right))
    if is_left == is_right or (sign == "log" and is_right):
        return None
    inner, other = (left, right) if is_left else (right, left)
    # Adding zero times the column gives a constant a value for each row.
    known = _values_of(Operation("+", (other, Operation("*", (Constant(0), Name(column))))), table)
    is_rowwise = bool(np.ptp(known))
    undo = functools.partial(_undo, sign, is_left, known if is_rowwise else known[0])
    step = Step(undo, low=0.0) if sign == "^" else Step(undo)
    return _Layer(step, inner, is_rowwise, has_pole=sign == "/" and is_right)


def _undo(sign: str, is_left: bool, known: NDArray, values: NDArray) -> NDArray:
    """The unknown operand of ``left sign right``, from the other one and the result."""
    match sign:
        case "+":
            return values - known
        case "-":
            return values + known if is_left else known - values
        case "*":
            return values / known
        case "/":
            return values * known if is_left else known / values
        case "^":
            return values ** (1 / known) if is_left else np.log(values) / np.log(known)
    return known**values  # a logarithm to a known base


def _standardisation(node: Node, values: NDArray, table: Table) -> _Layer | None:
    """The line that would undo something like ``scale(y)``, which its caller then checks."""
    columns = columns_read(node, table.columns)
    if len(columns) > 1 or len(np.unique(values)) < 3:  # two values always lie on a line
        return None
    arguments = node.arguments if isinstance(node, Call) else ()
    readers = [argument for argument in arguments if columns_read(argument, table.columns)]
    inner = readers[0] if readers else Name(columns[0], text=columns[0])
    inner_values = np.asarray(Expression.fit(inner, table)[1])
    if inner_values.dtype.kind not in "iuf" or inner_values.size != values.size:
        return None
    return _Layer(Step(np.polynomial.Polynomial.fit(values, inner_values.ravel(), 1)), inner)


def _values_of(node: Node, table: Table) -> NDArray:
    return np.asarray(Expression.fit(node, table)[1], float).ravel()
