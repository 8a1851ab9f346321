"""Model matrices from the parts of a formula, through formulaic."""

import ast
import functools
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxrob.tables.columns import Table, require_column, require_finite

INTERCEPT = "Intercept"


@dataclass(frozen=True)
class ModelMatrix:
    """Named columns, and the recipe that builds the same ones from a new table."""

    values: NDArray
    names: list[str]
    spec: Any  # formulaic's ModelSpec, or None for an intercept and plain numeric columns

    @property
    def levels(self) -> dict[str, list[Any]]:
        """The levels of each factor, by its column's name where it is a column or C() of one."""
        states = {} if self.spec is None else self.spec.encoder_state
        return {
            _unwrapped(e): list(s["categories"])
            for e, (_, s) in states.items()
            if "categories" in s
        }

    def with_sum_coding(self, table: Table) -> tuple[NDArray, dict[str, slice]]:
        """The matrix with every factor coded to sum to zero, and the columns of each term."""
        if self.spec is None:
            return self.values, {name: slice(j, j + 1) for j, name in enumerate(self.names) if j}

        def recode(factor: Any) -> str:
            name = _unwrapped(factor.expr)
            code = f"`{name}`" if name in table.columns else factor.expr
            return f"C({code}, contr.sum)" if name in self.levels else code

        terms = self.spec.terms
        recoded = model_matrix(
            " + ".join(["0", *(":".join(map(recode, t.factors)) for t in terms)]), table
        )
        spans = zip(map(str, terms), recoded.spec.term_slices.values(), strict=True)
        return recoded.values, {name: span for name, span in spans if name != "1"}

    def rebuild(self, table: Table) -> NDArray:
        """The same columns for other rows."""
        if self.spec is None:
            return _plain_matrix(self.names[1:], table).values
        for name, known in self.levels.items():
            if name in table.columns:
                _refuse_new_levels(name, known, pd.Series(table.columns[name]))
        for name in self.spec.encoder_state.keys() & table.columns.keys() - self.levels.keys():
            table.numbers(name)
        return _evaluate(self.spec, table, list(table.columns)).values


def required_columns(terms: str, available: Collection[str]) -> list[str]:
    """The columns that ``terms`` reads. formulaic's own list misses those inside ``scale(x)``."""
    name = terms.strip("`")
    if (plain := [name] if name in available else _plain_columns(terms, available)) is not None:
        return plain
    from formulaic.transforms import TRANSFORMS

    names = []
    for factor in _factors(terms):
        if factor.eval_method.value == "lookup":
            names.append(factor.expr)
        elif factor.eval_method.value == "python":
            read = _names_in(factor.expr, available)
            names += [name for name in read if name in available or name not in TRANSFORMS]
    for name in names:
        require_column(name, available, "The formula")
    return list(dict.fromkeys(names))


def model_matrix(terms: str, table: Table) -> ModelMatrix:
    """The matrix for the right side of a formula."""
    numeric = [
        name
        for name, column in table.columns.items()
        if isinstance(column, np.ndarray) and column.ndim == 1
    ]
    if (plain := _plain_columns(terms, numeric)) is not None:
        return _plain_matrix(plain, table)
    for factor in _factors(terms):
        if factor.expr in table.columns:
            table.check_covariate(factor.expr)
        elif _unwrapped(factor.expr) in table.columns:
            table.check_factor(_unwrapped(factor.expr))
    matrix = _evaluate(_formula(terms), table, required_columns(terms, table.columns))
    for name, levels in matrix.levels.items():
        if len(levels) == 1:
            raise ValueError(f"The factor {name!r} has one level. Drop it from the formula.")
    return matrix


def model_vector(expression: str, table: Table) -> NDArray:
    """The values of a response or an offset."""
    if (name := expression.strip("`")) in table.columns:
        return table.numbers(name)
    matrix = model_matrix(f"0 + {expression}", table)
    if len(matrix.names) != 1:
        raise ValueError(
            f"{expression!r} gives {len(matrix.names)} columns where one numeric column is needed. "
            "Put arithmetic inside I(), like I(a + b)."
        )
    return matrix.values[:, 0]


def covariates(parts: list[str], table: Table) -> NDArray:
    """The columns of each distinct numeric ingredient of some right sides, before interactions."""
    factors = {f.expr for part in parts for f in _factors(part) if f.eval_method.value != "literal"}
    matrices = (
        model_matrix(f"0 + `{code}`" if code in table.columns else f"0 + {{{code}}}", table)
        for code in sorted(factors)
    )
    return np.hstack([np.empty((len(table), 0)), *(m.values for m in matrices if not m.levels)])


def orthonormalise(values: NDArray, names: list[str], what: str) -> tuple[NDArray, NDArray]:
    """Orthonormal columns ``values @ transform``, and that upper-triangular transform."""
    triangle = triangle_of(values, names, what)
    transform = np.linalg.inv(triangle * np.sign(np.diag(triangle))[:, None])
    return values @ transform, transform


def triangle_of(values: NDArray, names: list[str], what: str) -> NDArray:
    """The R of a QR factorisation, or an error that names collinear columns."""
    if len(values) < len(names):
        raise ValueError(
            f"{what} have {len(names)} columns but {len(values)} rows. Use fewer terms."
        )
    # The cross products are much quicker, and as good where the columns are far from collinear.
    products = values.T @ values
    units = np.sqrt(np.outer(*[np.diag(products)] * 2)) + 1e-300
    if np.isfinite(units).all() and np.linalg.eigvalsh(products / units)[0] > 1e-3:
        return np.linalg.cholesky(products).T
    triangle = np.asarray(np.linalg.qr(values, mode="r"))
    lengths = np.linalg.norm(triangle, axis=0)
    for j in np.flatnonzero(np.abs(np.diag(triangle)) <= 1e-10 * lengths):
        shares = np.abs(np.linalg.solve(triangle[:j, :j], triangle[:j, j])) * lengths[:j]
        others = [repr(names[i]) for i in np.flatnonzero(shares > 1e-6 * lengths[j])]
        cause = f"is a linear combination of {', '.join(others)}" if others else "is always zero"
        raise ValueError(f"{what} are collinear: {names[j]!r} {cause}. Drop it from the formula.")
    return triangle


def _plain_columns(terms: str, available: Collection[str]) -> list[str] | None:
    """The columns of a bare sum of them. formulaic takes longer to load than such a fit to run."""
    names = [name for name in dict.fromkeys(map(str.strip, terms.split("+"))) if name != "1"]
    is_plain = all(name in available and re.fullmatch(r"[^\W\d][\w.]*", name) for name in names)
    return names if is_plain else None


def _plain_matrix(names: list[str], table: Table) -> ModelMatrix:
    columns = np.stack([np.ones(len(table)), *map(table.numbers, names)])
    return ModelMatrix(columns.T, [INTERCEPT, *names], None)


@functools.lru_cache(maxsize=256)
def _formula(terms: str) -> Any:
    import formulaic

    try:
        return formulaic.Formula(terms)
    except (formulaic.errors.FormulaicError, SyntaxError) as error:
        raise ValueError(
            f"The formula cannot be read at {terms.removeprefix('1 + ')!r}: "
            f"{str(error).splitlines()[0]} Join terms with '+', ':' or '*', and put backticks "
            "around a name that has spaces or is a Python keyword."
        ) from None


def _factors(terms: str) -> list[Any]:
    return [factor for term in _formula(terms) for factor in term.factors]


def _names_in(expression: str, available: Collection[str]) -> list[str]:
    """The values, as opposed to functions, that a Python expression reads."""
    quoted = re.findall(r"`([^`]*)`", expression)
    nodes = list(ast.walk(ast.parse(re.sub(r"`[^`]*`", "(0)", expression), mode="eval")))
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    for node in nodes:
        if isinstance(node, ast.BitXor):
            raise ValueError(
                f"The formula has {expression}, but '^' is no power there. Write '**'."
            )
        if isinstance(node, ast.Attribute) and (name := ast.unparse(node)) in available:
            raise ValueError(
                f"Inside {expression}, write `{name}` with backticks, as it has a dot."
            )
    quoted += [ast.literal_eval(call.args[0]) for call in calls if ast.unparse(call.func) == "Q"]
    functions = [call.func for call in calls]
    return quoted + [n.id for n in nodes if isinstance(n, ast.Name) and n not in functions]


def _evaluate(recipe: Any, table: Table, names: list[str]) -> ModelMatrix:
    """From a formula, or from the spec of an earlier matrix."""
    import formulaic

    columns = {name: table.columns[name] for name in names}
    factors = [factor for term in getattr(recipe, "formula", recipe) for factor in term.factors]
    operands = {
        factor.expr: [name for name in _names_in(factor.expr, names) if name in columns]
        for factor in factors
        if factor.eval_method.value == "python" and not factor.expr.startswith(("C(", "factor("))
    }
    for name in {name for read in operands.values() for name in read}:
        # Powers of whole numbers would overflow silently. Small codes stay whole, for & and C().
        if columns[name].dtype.kind == "i" and np.abs(columns[name]).max() > 31:
            columns[name] = columns[name].astype(float)
    frame = pd.DataFrame(columns, index=pd.RangeIndex(len(table)), copy=False)
    context = {"factor": formulaic.transforms.C, "sqrt": np.sqrt}
    try:
        # Values that are not finite are reported afterwards, by column and row.
        with np.errstate(all="ignore"):
            matrix = recipe.get_model_matrix(
                frame, context=context, output="numpy", na_action="ignore"
            )
    except formulaic.errors.FormulaicError as error:
        for code, read in operands.items():
            for name in read if code in str(error) else ():
                table.numbers(name)
        raise ValueError(f"The formula fails on these data: {error} Correct that term.") from None
    return _checked(matrix, table)


def _checked(matrix: Any, table: Table) -> ModelMatrix:
    names = list(matrix.model_spec.column_names)
    values = np.asarray(matrix, dtype=float).reshape(len(table), len(names))
    for j in np.flatnonzero(~np.isfinite(values).all(axis=0)):
        require_finite(values[:, j], f"The formula's {names[j]!r}", table.index)
    return ModelMatrix(values, names, matrix.model_spec)


def _unwrapped(expression: str) -> str:
    wrapped = re.fullmatch(r"(?:C|factor)\(`?([^`,()]+)`?(,.*)?\)", expression)
    return wrapped[1] if wrapped else expression


def _refuse_new_levels(name: str, known: list[Any], column: pd.Series) -> None:
    """formulaic would code a new level as the baseline."""
    if new := column[~column.isin(known)].tolist():
        raise ValueError(
            f"Column {name!r} has the level {new[0]!r}, which the fit never saw. "
            f"Use one of {', '.join(map(repr, known[:20]))}."
        )
