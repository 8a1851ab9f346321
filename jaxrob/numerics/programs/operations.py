"""JAX's primitive operations in NumPy, with XLA's results at the edges: NaN, not an exception.

Each rule takes an equation, and returns a function of its inputs that can be pickled. It raises
`NotImplementedError` for a form that it does not cover, and then the program is compiled.
"""

import functools
import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from jax import lax
from numpy.typing import NDArray
lazy from scipy import special

from jaxrob.numerics.programs import indexing, linear_algebra

type Operation = Callable[..., Any]


def operation_for(equation: Any) -> Operation:
    """The function that does what ``equation`` does."""
    name = equation.primitive.name
    options = equation.params
    if options.get("out_dtype") is not None:
        raise NotImplementedError(name)
    result = equation.outvars[0].aval
    if name in _OF_INTEGERS and result.dtype.kind != "f":
        return _OF_INTEGERS[name]
    if name in _ELEMENTWISE:
        return _ELEMENTWISE[name]
    if name in _SPECIAL:
        return partial(_special, _SPECIAL[name])
    if name in _REDUCTIONS:
        return _reduction(_REDUCTIONS[name], tuple(options["axes"]), result.dtype)
    if name in _CUMULATIVE:
        return partial(_cumulative, _CUMULATIVE[name], options["axis"], options["reverse"])
    rule = indexing.RULES.get(name) or linear_algebra.RULES.get(name)
    return rule(equation) if rule else _with_options(name, options, equation.invars, result)


def _with_options(name: str, options: dict[str, Any], inputs: list[Any], result: Any) -> Operation:
    match name:
        case "convert_element_type":
            if inputs[0].aval.dtype.kind == "f" and result.dtype.kind in "iu":
                return partial(_truncated, result.dtype)
            return operator.methodcaller("astype", result.dtype)
        case "bitcast_convert_type" if inputs[0].aval.shape == result.shape:
            return operator.methodcaller("view", result.dtype)
        case "integer_pow":
            return partial(_power, options["y"])
        case "round" if options["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
            return np.rint
        case "select_n":
            return _either if inputs[0].aval.dtype == bool and len(inputs) == 3 else _one_of
        case "argmax" | "argmin":
            return partial(_place_of, getattr(np, name), options["axes"][0], result.dtype)
        case "sort":
            return partial(_sorted, options["dimension"], options["num_keys"])
    raise NotImplementedError(name)


def _reduction(combine: np.ufunc, axes: tuple[int, ...], dtype: np.dtype) -> Operation:
    """NumPy has no largest or least of nothing, unless it is told."""
    reduce = partial(combine.reduce, axis=axes, dtype=dtype)
    if combine.identity is not None:
        return reduce
    ends = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return partial(reduce, initial=ends[combine is np.minimum])


def _special(name: str, *inputs: NDArray) -> NDArray:
    """Looked up late, so that a program without one does not wait for SciPy."""
    return getattr(special, name)(*inputs)


def _polygamma(order: NDArray, x: NDArray) -> NDArray:
    return special.polygamma(order, x)[()]


def _inverse_root(x: NDArray) -> NDArray:
    return 1 / np.sqrt(x)


def _logistic(x: NDArray) -> NDArray:
    return 1 / (1 + np.exp(-x))


def _power(exponent: int, x: NDArray) -> NDArray:
    if exponent < 0:
        return 1 / _power(-exponent, x)
    # NumPy takes any power above the second by way of logarithms.
    return functools.reduce(operator.mul, [x] * exponent) if exponent else np.ones_like(x)


def _polynomial(x: NDArray, *coefficients: NDArray) -> NDArray:
    *lower, highest = coefficients
    first = highest + np.zeros_like(x)
    return functools.reduce(lambda total, next_: total * x + next_, reversed(lower), first)


def _quotient(a: NDArray, b: NDArray) -> NDArray:
    """Rounded towards zero."""
    return (a - np.fmod(a, b)) // b


def _truncated(dtype: np.dtype, x: NDArray) -> NDArray:
    limits = np.iinfo(dtype)
    inside = np.clip(np.nan_to_num(x), limits.min, math.nextafter(limits.max + 1, 0))
    return np.where(x >= limits.max, limits.max, inside.astype(dtype))


def _clamped(low: NDArray, x: NDArray, high: NDArray) -> NDArray:
    return np.minimum(np.maximum(x, low), high)


def _either(condition: NDArray, if_false: NDArray, if_true: NDArray) -> NDArray:
    if condition.ndim:
        return np.where(condition, if_true, if_false)
    return if_true if condition else if_false


def _one_of(which: NDArray, *cases: NDArray) -> NDArray:
    return np.choose(which, cases, mode="clip")


def _cumulative(combine: np.ufunc, axis: int, reverse: bool, x: NDArray) -> NDArray:
    if reverse:
        return np.flip(_cumulative(combine, axis, False, np.flip(x, axis)), axis)
    return combine.accumulate(x, axis, x.dtype)


def _place_of(find: Operation, axis: int, dtype: np.dtype, x: NDArray) -> NDArray:
    return find(x, axis).astype(dtype)


def _sorts_no_later(a: NDArray, b: NDArray) -> NDArray:
    return (a <= b) | np.isnan(b)


def _sorts_earlier(a: NDArray, b: NDArray) -> NDArray:
    return ~_sorts_no_later(b, a)


def _sorted(axis: int, keys: int, *arrays: NDArray) -> list[NDArray]:
    order = np.lexsort(arrays[:keys][::-1], axis)
    return [np.take_along_axis(array, order, axis) for array in arrays]


# Python's own operators are many times quicker than NumPy's functions on single numbers.
_OPERATORS = "abs add eq ge gt le lt mul ne neg sub"
_NAMED_ALIKE = """acos acosh asin asinh atan atan2 atanh cbrt ceil cos cosh exp exp2 expm1 floor log
log1p nextafter pow sign sin sinh sqrt square tan tanh"""
_ELEMENTWISE: dict[str, Operation] = {
    **{name: getattr(operator, name) for name in _OPERATORS.split()},
    **{name: getattr(np, name) for name in _NAMED_ALIKE.split()},
    "add_any": operator.add,
    "and": operator.and_,
    "clamp": _clamped,
    "div": operator.truediv,
    "is_finite": np.isfinite,
    "le_to": _sorts_no_later,
    "logistic": _logistic,
    "lt_to": _sorts_earlier,
    "max": np.maximum,
    "min": np.minimum,
    "not": operator.invert,
    "or": operator.or_,
    "polygamma": _polygamma,
    "polynomial": _polynomial,
    "rem": np.fmod,
    "rsqrt": _inverse_root,
    "xor": operator.xor,
}
_OF_INTEGERS: dict[str, Operation] = {"div": _quotient}
_SPECIAL = {
    "bessel_i0e": "i0e",
    "bessel_i1e": "i1e",
    "digamma": "digamma",
    "erf": "erf",
    "erf_inv": "erfinv",
    "erfc": "erfc",
    "igamma": "gammainc",
    "igammac": "gammaincc",
    "lgamma": "gammaln",
    "regularized_incomplete_beta": "betainc",
}
_REDUCTIONS: dict[str, np.ufunc] = {
    "reduce_and": np.bitwise_and,
    "reduce_max": np.maximum,
    "reduce_min": np.minimum,
    "reduce_or": np.bitwise_or,
    "reduce_prod": np.multiply,
    "reduce_sum": np.add,
}
_CUMULATIVE: dict[str, np.ufunc] = {
    "cumlogsumexp": np.logaddexp,
    "cummax": np.maximum,
    "cummin": np.minimum,
    "cumprod": np.multiply,
    "cumsum": np.add,
}
