"""The rules for operations that only move elements about."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from jax import lax
from numpy.typing import NDArray

type Operation = Callable[..., Any]


def _reshape(equation: Any) -> Operation:
    if equation.primitive.name == "reshape" and equation.params["dimensions"] is not None:
        raise NotImplementedError("reshape")
    return operator.methodcaller("reshape", equation.outvars[0].aval.shape)


def _broadcast(equation: Any) -> Operation:
    shape = equation.params["shape"]
    axes = equation.params["broadcast_dimensions"]
    sizes = dict(zip(axes, equation.invars[0].aval.shape, strict=True))
    if list(axes) != sorted(axes):
        raise NotImplementedError("broadcast_in_dim")
    aligned = tuple(sizes.get(axis, 1) for axis in range(len(shape)))
    return _reshape(equation) if aligned == shape else partial(_filled, aligned, shape)


def _filled(aligned: tuple[int, ...], shape: tuple[int, ...], x: NDArray) -> NDArray:
    """A copy, which for a small array is quicker than `numpy.broadcast_to`."""
    result = np.empty(shape, x.dtype)
    result[...] = x.reshape(aligned) if x.ndim else x
    return result


def _iota(equation: Any) -> Operation:
    options = equation.params
    return partial(_counting, options["shape"], options["dimension"], options["dtype"])


def _counting(shape: tuple[int, ...], axis: int, dtype: np.dtype) -> NDArray:
    return np.broadcast_to(np.indices(shape, dtype, sparse=True)[axis], shape)


def _slice(equation: Any) -> Operation:
    starts, ends, strides = map(equation.params.get, ("start_indices", "limit_indices", "strides"))
    return operator.itemgetter(
        tuple(map(slice, starts, ends, strides or [1] * len(ends), strict=True))
    )


def _window(shape: tuple[int, ...], sizes: tuple[int, ...], starts: Any) -> tuple[slice, ...]:
    """Moved to lie inside the array."""
    axes = zip(starts, shape, sizes, strict=True)
    inside = [min(max(int(start), 0), whole - size) for start, whole, size in axes]
    return tuple(slice(start, start + size) for start, size in zip(inside, sizes, strict=True))


def _sliced(sizes: tuple[int, ...], x: NDArray, *starts: NDArray) -> NDArray:
    return x[_window(x.shape, sizes, starts)]


def _updated(x: NDArray, update: NDArray, *starts: NDArray) -> NDArray:
    result = np.array(x)
    result[_window(x.shape, update.shape, starts)] = update
    return result


def _joined(join: Operation, axis: int, *arrays: NDArray) -> NDArray:
    return join(arrays, axis)


def _split(equation: Any) -> Operation:
    cuts = np.cumsum(equation.params["sizes"])[:-1]
    return partial(np.split, indices_or_sections=cuts, axis=equation.params["axis"])


def _padded(widths: Any, shape: tuple[int, ...], x: NDArray, fill: NDArray) -> NDArray:
    """Each axis has so many before, after and between its elements. A negative number crops."""
    lows, highs, gaps = np.reshape(widths, (-1, 3)).T
    cropped = np.maximum(-lows, 0)
    result = np.full(shape + cropped + np.maximum(-highs, 0), fill, x.dtype)
    starts = lows + cropped
    ends = starts + x.shape * (gaps + 1)
    result[tuple(map(slice, starts, ends, gaps + 1, strict=True))] = x
    return result[tuple(map(slice, cropped, cropped + shape, strict=True))]


@dataclass(frozen=True)
class _Windows:
    """Which elements of a flattened array a gather reads, or a scatter writes."""

    strides: NDArray  # along the axes that the indices address
    last_starts: NDArray  # at which a window still fits
    aligned: tuple[int, ...]  # the indices' shape, with 1 for each axis within a window
    offsets: NDArray  # from the start of its window, for each element

    @classmethod
    def of(cls, shape: Any, moved: Any, numbers: Any) -> _Windows:
        """``moved`` is the shape of what is read or written, and ``numbers`` are XLA's own."""
        window_axes, dropped, addressed, batched, batched_in_indices = numbers
        strides = np.array([math.prod(shape[axis + 1 :]) for axis in range(len(shape))], int)
        kept = [axis for axis in range(len(shape)) if axis not in (*dropped, *batched)]
        other_axes = [axis for axis in range(len(moved)) if axis not in window_axes]
        batch_axes = [other_axes[axis] for axis in batched_in_indices]
        places = np.indices(moved, sparse=True)
        offsets = np.zeros(moved, int)
        widths = np.ones(len(shape), int)
        for own, axis in zip([*kept, *batched], [*window_axes, *batch_axes], strict=True):
            offsets += strides[own] * places[axis]
        widths[kept] = [moved[axis] for axis in window_axes]
        aligned = tuple(1 if axis in window_axes else size for axis, size in enumerate(moved))
        return cls(strides[list(addressed)], (shape - widths)[list(addressed)], aligned, offsets)

    def places(self, indices: NDArray) -> NDArray:
        """With each window moved to lie inside the array."""
        starts = np.maximum(indices.astype(int, copy=False), 0)
        inside = np.minimum(starts, self.last_starts)
        return (inside @ self.strides).reshape(self.aligned) + self.offsets

    def fit(self, indices: NDArray) -> NDArray:
        """Whether each lay inside it already."""
        return ((indices >= 0) & (indices <= self.last_starts)).all(axis=-1).reshape(self.aligned)


def _gather(equation: Any) -> Operation:
    shape = equation.invars[0].aval.shape
    moved = equation.outvars[0].aval.shape
    windows = _Windows.of(shape, moved, equation.params["dimension_numbers"])
    is_filled = equation.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    return partial(_gathered, windows, equation.params["fill_value"] if is_filled else None)


def _gathered(windows: _Windows, fill: Any, x: NDArray, indices: NDArray) -> NDArray:
    values = x.take(windows.places(indices))
    return values if fill is None else np.where(windows.fit(indices), values, x.dtype.type(fill))


def _scatter(combine: np.ufunc | None, equation: Any) -> Operation:
    if combine is None and equation.params["update_jaxpr"] is not None:
        raise NotImplementedError("scatter")
    shape, _, moved = (atom.aval.shape for atom in equation.invars)
    windows = _Windows.of(shape, moved, equation.params["dimension_numbers"])
    is_clipped = equation.params["mode"] == lax.GatherScatterMode.CLIP
    return partial(_scattered, windows, combine, is_clipped)


def _scattered(
    windows: _Windows,
    combine: np.ufunc | None,
    is_clipped: bool,
    x: NDArray,
    indices: NDArray,
    updates: NDArray,
) -> NDArray:
    # What does not fit goes to one more element at the end.
    result = np.concatenate([x.ravel(), np.zeros(1, x.dtype)])
    places = np.where(is_clipped | windows.fit(indices), windows.places(indices), x.size).ravel()
    if combine is None:
        result[places] = updates.ravel()
    else:
        combine.at(result, places, updates.ravel())
    return result[:-1].reshape(x.shape)


RULES: dict[str, Callable[[Any], Operation]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda e: partial(_joined, np.concatenate, e.params["dimension"]),
    "dynamic_slice": lambda e: partial(_sliced, e.params["slice_sizes"]),
    "dynamic_update_slice": lambda e: _updated,
    "gather": _gather,
    "iota": _iota,
    "pad": lambda e: partial(_padded, e.params["padding_config"], e.outvars[0].aval.shape),
    "reshape": _reshape,
    "rev": lambda e: partial(np.flip, axis=e.params["dimensions"]),
    "scatter": partial(_scatter, None),
    "scatter-add": partial(_scatter, np.add),
    "scatter-max": partial(_scatter, np.maximum),
    "scatter-min": partial(_scatter, np.minimum),
    "scatter-mul": partial(_scatter, np.multiply),
    "slice": _slice,
    "split": _split,
    "squeeze": _reshape,
    "stack": lambda e: partial(_joined, np.stack, e.params["axis"]),
    "tile": lambda e: partial(np.tile, reps=e.params["reps"]),
    "transpose": lambda e: operator.methodcaller("transpose", e.params["permutation"]),
    "unstack": lambda e: partial(np.unstack, axis=e.params["axis"]),
}
