"""What the signs and names in a formula's calculations stand for.

Columns arrive as pandas Series. A function with a ``_state`` argument gets a dict, which it fills
for the fitted rows and finds again for new ones. That is formulaic's convention.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
lazy from formulaic.transforms import TRANSFORMS
lazy from scipy.interpolate import BSpline

State = dict[str, Any]

_MAD_TO_SD = 1.4826  # R's rounding of 1/Φ⁻¹(¾)


def factor(
    x: Any, levels: Any = None, labels: Any = None, ordered: bool = False, *, _state: State
) -> pd.Series:
    """R's factor."""
    if "levels" not in _state:
        _state["levels"] = pd.Index(pd.Categorical(x).categories if levels is None else levels)
        _state["ordered"] = ordered or levels is not None
        if isinstance(getattr(x, "dtype", None), pd.CategoricalDtype):
            _state["ordered"] |= bool(x.dtype.ordered)
        unlisted = set(pd.Categorical(x).remove_unused_categories().categories) - set(
            _state["levels"]
        )
        if unlisted:
            raise ValueError(f"It has the level {min(unlisted)!r}, which levels= lacks.")
    codes = level_codes(x, _state["levels"], "It")
    names = _state["levels"] if labels is None else labels
    return pd.Series(pd.Categorical.from_codes(codes, names, ordered=_state["ordered"]))


def level_codes(values: Any, levels: pd.Index, what: str) -> NDArray:
    """The place of each value among ``levels``. One that is not there must not become the first."""
    given = pd.Categorical(values)
    # As Python objects, 1, 1.0 and True are the same level.
    places = {level: code for code, level in enumerate(levels)}
    known = np.array([places.get(level, -1) for level in given.categories] + [-1])
    codes = known[given.codes]
    if (codes < 0).any():
        listed = ", ".join(map(repr, levels[:20].tolist()))
        (new,) = given[codes < 0][:1].tolist()
        raise ValueError(
            f"{what} has the level {new!r}, which the fit never saw. Use one of {listed}."
        )
    return codes


def _coded_factor(x: Any, contrasts: Any = None, *, levels: Any = None, _state: State) -> pd.Series:
    coded = factor(x, levels, _state=_state)
    coded.attrs["contrasts"] = contrasts
    return coded


def _relevel(x: Any, ref: Any, *, _state: State) -> pd.Series:
    if _state:
        return factor(x, _state=_state)
    levels = pd.Categorical(x).categories.tolist()
    by_text = {str(level): level for level in levels}
    # R takes a number for a position, and anyone else would take it for a level.
    if not isinstance(ref, str) or ref not in by_text:
        raise ValueError(f"Give ref as a level in quotes: one of {', '.join(map(repr, by_text))}.")
    levels.remove(by_text[ref])
    return factor(x, [by_text[ref], *levels], _state=_state)


def _interaction(*factors: Any, sep: str = ".", drop: bool = True) -> pd.Series:
    """As in R, the first factor varies fastest. Combinations that do not occur are dropped."""
    cells = pd.MultiIndex.from_arrays([pd.Categorical(x) for x in reversed(factors)])
    codes, levels = cells.factorize(sort=True)
    labels = [sep.join(map(str, reversed(level))) for level in levels]
    return pd.Series(pd.Categorical.from_codes(codes, labels))


def _cut(
    x: Any,
    breaks: Any,
    labels: Any = None,
    include_lowest: bool = False,
    right: bool = True,
    *,
    _state: State,
) -> pd.Series:
    if "breaks" not in _state:
        is_count = np.ndim(breaks) == 0
        even = np.linspace(np.min(x), np.max(x), int(breaks) + 1) if is_count else breaks
        _state["breaks"] = np.sort(np.asarray(even, float))
        if is_count:  # R widens the range by a thousandth, so that it holds its ends
            _state["breaks"][[0, -1]] += np.ptp(x) * np.array([-1e-3, 1e-3])
    ends = _state["breaks"]
    codes = np.searchsorted(ends, x, "left" if right else "right") - 1
    if include_lowest:
        codes[np.asarray(x) == ends[0 if right else -1]] = 0 if right else len(ends) - 2
    outside = (codes < 0) | (codes >= len(ends) - 1)
    if outside.any():
        raise ValueError(
            f"{np.asarray(x)[outside][0]:g} is in none of its intervals. Widen the breaks, or pass "
            "include.lowest=TRUE."
        )
    if labels is False:
        return pd.Series(codes + 1)
    if labels is None:
        # As in R, with three digits, or as many more as tell the breaks apart.
        spellings = ([f"{end:.{digits}g}" for end in ends] for digits in range(3, 18))
        shown = next((texts for texts in spellings if len(set(texts)) == len(ends)), None)
        if shown is None:
            raise ValueError("Two of its breaks are equal. Give fewer.")
        labels = list(
            map(("({},{}]" if right else "[{},{})").format, shown[:-1], shown[1:], strict=True)
        )
    return pd.Series(pd.Categorical.from_codes(codes, labels, ordered=True))


def _as_numeric(x: Any, *, _state: State) -> pd.Series:
    """As in R, a factor gives the positions of its levels, and a date its days since 1970."""
    x = pd.Series(x)
    if _state.setdefault("is_factor", isinstance(x.dtype, pd.CategoricalDtype)):
        return factor(x, _state=_state).cat.codes.astype(int) + 1
    if x.dtype.kind == "M":
        x = x - pd.Timestamp(0, tz=x.dt.tz)
    return x / pd.Timedelta(days=1) if x.dtype.kind == "m" else pd.to_numeric(x) * 1


def _natural_spline(
    x: Any, df: int | None = None, knots: Any = None, Boundary_knots: Any = None, *, _state: State
) -> pd.DataFrame:
    """R's basis: the cubic B-splines, less the first, turned to have no curvature at the ends."""
    x = np.asarray(x, float)
    if "spline" not in _state:
        ends = np.sort([x.min(), x.max()] if Boundary_knots is None else Boundary_knots)
        if knots is None:
            inside = x[(ends[0] <= x) & (x <= ends[1])]
            knots = np.quantile(inside, np.linspace(0, 1, int(df or 1) + 1)[1:-1])
        knots = np.sort(np.atleast_1d(knots))
        if (knots <= ends[0]).any() or (knots >= ends[1]).any():
            raise ValueError("A knot lies on the edge of the data. Use fewer, or give knots=.")
        splines = np.eye(len(knots) + 4)[:, 1:]
        spline = BSpline(np.r_[[ends[0]] * 4, knots, [ends[1]] * 4], splines, 3)
        natural = np.linalg.qr(spline(ends, nu=2).T, mode="complete")[0][:, 2:]
        _state |= {"spline": BSpline(spline.t, splines @ natural, 3), "ends": ends}
    spline = _state["spline"]
    nearest = np.clip(x, *_state["ends"])
    basis = spline(nearest) + (x - nearest)[:, None] * spline(nearest, nu=1)
    return pd.DataFrame(basis, columns=range(1, basis.shape[1] + 1))


def _from_formulaic(name: str) -> Callable[..., Any]:
    """formulaic takes longer to import than a small fit to run, so it waits until it is needed."""

    def transform(x: Any, *arguments: Any, _state: State, **options: Any) -> Any:
        found = TRANSFORMS[name](np.asarray(x, float), *arguments, _state=_state, **options)
        values = getattr(found, "__wrapped__", found)
        if isinstance(values, dict):
            return pd.DataFrame(values)
        if values is found:
            return values
        return pd.DataFrame(values, columns=found.__formulaic_metadata__.column_names)

    return transform


def _summary(function: Callable[..., Any]) -> Callable[..., Any]:
    """Rows that miss a value have been dropped already, so ``na.rm`` changes nothing."""
    return lambda *values, na_rm=True, **options: function(*values, **options)


def _combine(*values: Any) -> NDArray:
    return np.concatenate([np.atleast_1d(value) for value in values])


def _comparison(compare: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """R gives NA for a comparison with NaN, where Python would quietly answer."""

    def checked(left: Any, right: Any) -> Any:
        if np.any(pd.isna(left)) or np.any(pd.isna(right)):
            raise ValueError("It compares a value that is not a number, like a negative one's log.")
        # R would repeat the shorter side, which is never what was meant.
        if np.ndim(left) and np.ndim(right) and len(left) != len(right):
            raise ValueError("It compares a column with several values. Write %in%.")
        return compare(left, right)

    return checked


def _is_in(x: Any, values: Any) -> pd.Series:
    return pd.Series(x).isin(np.atleast_1d(values))


def _whole_range(first: int, last: int) -> NDArray:
    if abs(last - first) > 1e6:
        raise ValueError("The range is too long. Compare with its ends.")
    return np.arange(first, last + 1) if first <= last else np.arange(first, last - 1, -1)


def _index(values: Any, index: Any) -> Any:
    if isinstance(values, pd.Series) and np.asarray(index).dtype != bool:
        raise ValueError("R counts rows from 1 and Python from 0. Select them by a condition.")
    return values[index]


def _round(x: Any, digits: int = 0) -> Any:
    """As in R: to the nearer neighbour, and to the even one only in an exact tie."""
    unit = 10.0**digits
    steps = np.floor(x * unit)
    below = steps / unit
    above = (steps + 1) / unit
    goes_up = (above - x < x - below) | ((above - x == x - below) & (steps % 2 == 1))
    return np.where(goes_up, above, below)


def _log(x: Any, base: Any = None) -> Any:
    return np.log(1.0 * x) if base is None else np.log(1.0 * x) / np.log(1.0 * base)


PREFIXES: dict[str, Callable[..., Any]] = {
    "+": np.positive,
    "-": np.negative,
    "!": np.logical_not,
    "~": np.logical_not,
}

OPERATORS: dict[str, Callable[..., Any]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.true_divide,
    "^": np.float_power,
    **dict.fromkeys(["//", "%/%"], np.floor_divide),
    **dict.fromkeys(["%", "%%"], np.mod),
    **dict.fromkeys(["&", "&&"], np.logical_and),
    **dict.fromkeys(["|", "||"], np.logical_or),
    "==": _comparison(operator.eq),
    "!=": _comparison(operator.ne),
    "<": _comparison(operator.lt),
    "<=": _comparison(operator.le),
    ">": _comparison(operator.gt),
    ">=": _comparison(operator.ge),
    "%in%": _is_in,
    ":": _whole_range,
    "index": _index,
}

CONSTANTS: dict[str, Any] = {
    **dict.fromkeys(["TRUE", "T", "True"], True),
    **dict.fromkeys(["FALSE", "F", "False"], False),
    **dict.fromkeys(["NULL", "None"], None),
    "NA": np.nan,
    "Inf": np.inf,
    "pi": np.pi,
    "np": np,
    **{kind.__name__: kind for kind in (bool, int, float, str)},
}

_AS_IN_NUMPY = "abs sqrt exp exp2 expm1 log10 log2 log1p sign floor trunc sin cos tan tanh"
_AS_IN_FORMULAIC = "scale center standardize poly bs cr cs cc"

# Each of these either works row by row, or remembers what it needs of the fitted rows.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["I", "offset"], lambda x: x),
    **{name: getattr(np, name) for name in _AS_IN_NUMPY.split()},
    "log": _log,
    "ceiling": np.ceil,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "round": _round,
    "ifelse": lambda test, yes, no: np.where(test, yes, no),
    "pmax": lambda *values: functools.reduce(np.maximum, values),
    "pmin": lambda *values: functools.reduce(np.minimum, values),
    "c": _combine,
    # Summaries
    "mean": _summary(lambda x: np.mean(x)),
    "median": _summary(lambda x: np.median(x)),
    "sum": _summary(lambda *values: np.sum(_combine(*values))),
    "min": _summary(lambda *values: np.min(_combine(*values))),
    "max": _summary(lambda *values: np.max(_combine(*values))),
    "sd": _summary(lambda x: np.std(x, ddof=1)),
    "var": _summary(lambda x: np.var(x, ddof=1)),
    "mad": _summary(lambda x: _MAD_TO_SD * np.median(np.abs(x - np.median(x)))),
    "quantile": _summary(lambda x, probs=(0, 0.25, 0.5, 0.75, 1): np.quantile(x, probs)),
    # Factors
    "C": _coded_factor,
    **dict.fromkeys(["factor", "as.factor"], factor),
    **dict.fromkeys(["ordered", "as.ordered"], functools.partial(factor, ordered=True)),
    "relevel": _relevel,
    "interaction": _interaction,
    "cut": _cut,
    "as.numeric": _as_numeric,
    "as.integer": lambda x, *, _state: np.trunc(_as_numeric(x, _state=_state)).astype(int),
    "as.character": lambda x: pd.Series(x).astype(object).map(str),
    "as.logical": lambda x: _as_numeric(x, _state={"is_factor": False}) != 0,
    # Bases
    "ns": _natural_spline,
    **{n: _from_formulaic(n) for n in _AS_IN_FORMULAIC.split()},
}

# The ways to code a factor, which formulaic supplies.
CONTRASTS = ("contr", "Treatment", "Sum", "Poly", "Helmert", "Diff")

# Rows that miss a value are dropped before any calculation, so these would do nothing.
FOR_MISSING_VALUES = frozenset(
    ["is.na", "isna", "isnull", "notna", "notnull", "fillna", "isnan", "nan_to_num", "interpolate"]
)
