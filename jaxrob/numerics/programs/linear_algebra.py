"""The rules for products and factorisations. A matrix that has none gives NaN."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

type Operation = Callable[..., Any]


class _Stacked(NamedTuple):
    """How to see an array as a stack of matrices."""

    order: list[int]
    shape: tuple[int, ...]

    @classmethod
    def of(cls, shape: tuple[int, ...], *groups: Any) -> _Stacked:
        """The ``groups`` are the axes of the stack, of the rows and of the columns."""
        sizes = tuple(math.prod(shape[axis] for axis in group) for group in groups)
        return cls([axis for group in groups for axis in group], sizes)

    def __call__(self, x: NDArray) -> NDArray:
        return x.transpose(self.order).reshape(self.shape)


def _dot(equation: Any) -> Operation:
    (left_summed, right_summed), (left_stack, right_stack) = equation.params["dimension_numbers"]
    left, right = (atom.aval.shape for atom in equation.invars)
    rows = [axis for axis in range(len(left)) if axis not in (*left_summed, *left_stack)]
    columns = [axis for axis in range(len(right)) if axis not in (*right_summed, *right_stack)]
    result = equation.outvars[0].aval
    return partial(
        _product,
        _Stacked.of(left, left_stack, rows, left_summed),
        _Stacked.of(right, right_stack, right_summed, columns),
        result.shape,
        result.dtype,
    )


def _product(
    as_left: _Stacked,
    as_right: _Stacked,
    shape: Any,
    dtype: np.dtype,
    left: NDArray,
    right: NDArray,
) -> NDArray:
    return np.matmul(as_left(left), as_right(right), dtype=dtype).reshape(shape)


def _cholesky(matrices: NDArray) -> NDArray:
    try:
        return np.linalg.cholesky(matrices)
    except np.linalg.LinAlgError:
        if matrices.ndim == 2:
            return np.full_like(matrices, np.nan)
        return np.stack([_cholesky(matrix) for matrix in matrices])


def _eigh(equation: Any) -> Operation:
    if equation.params["subset_by_index"] is not None:
        raise NotImplementedError("eigh")
    return partial(_eigenpairs, "L" if equation.params["lower"] else "U")


def _eigenpairs(half: Any, matrices: NDArray) -> tuple[NDArray, NDArray]:
    is_finite = np.isfinite(matrices).all(axis=(-2, -1), keepdims=True)
    values, vectors = np.linalg.eigh(np.where(is_finite, matrices, 0), half)
    return np.where(is_finite, vectors, np.nan), np.where(is_finite[..., 0], values, np.nan)


def _qr(equation: Any) -> Operation:
    if equation.params["pivoting"]:
        raise NotImplementedError("qr")
    return partial(np.linalg.qr, mode="complete" if equation.params["full_matrices"] else "reduced")


def _lu(matrices: NDArray) -> tuple[NDArray, NDArray, NDArray]:
    """Both triangles in one matrix, the row that each step swapped in, and the rows' order."""
    *stack, rows, columns = matrices.shape
    table = matrices.reshape(-1, rows, columns).copy()
    each = np.arange(len(table))
    swaps = np.empty((len(table), min(rows, columns)), np.int32)
    order = np.tile(np.arange(rows, dtype=np.int32), (len(table), 1))
    for j in range(swaps.shape[1]):
        swaps[:, j] = chosen = j + np.abs(table[:, j:, j]).argmax(axis=1)
        for array in (table, order):
            array[each, j], array[each, chosen] = array[each, chosen], array[each, j]
        pivots = table[:, j, j, None]
        table[:, j + 1 :, j] /= np.where(pivots == 0, 1, pivots)
        rest = slice(j + 1, None)
        multipliers = table[:, rest, j, None]
        table[:, rest, rest] -= multipliers * table[:, None, j, rest]
    return table.reshape(matrices.shape), swaps.reshape(*stack, -1), order.reshape(*stack, rows)


def _triangular_solve(equation: Any) -> Operation:
    names = ("left_side", "lower", "transpose_a", "unit_diagonal")
    return partial(_substituted, *(equation.params[name] for name in names))


def _substituted(
    on_left: bool, lower: bool, transposed: bool, is_unit: bool, triangle: NDArray, right: NDArray
) -> NDArray:
    if not on_left:
        return _substituted(True, lower, not transposed, is_unit, triangle, right.mT).mT
    if transposed:
        return _substituted(True, not lower, False, is_unit, triangle.mT, right)
    solution = right.copy()
    size = triangle.shape[-1]
    for j in range(size) if lower else reversed(range(size)):
        known = slice(j) if lower else slice(j + 1, size)
        row = triangle[..., j, known]
        explained = np.vecmat(row, solution[..., known, :])
        solution[..., j, :] -= explained
        if not is_unit:
            solution[..., j, :] /= triangle[..., j, j, None]
    return solution


RULES: dict[str, Callable[[Any], Operation]] = {
    "cholesky": lambda _: _cholesky,
    "dot_general": _dot,
    "eigh": _eigh,
    "lu": lambda _: _lu,
    "qr": _qr,
    "triangular_solve": _triangular_solve,
}
