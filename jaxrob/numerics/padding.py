"""Rounds sizes up to a few buckets, so that data of a similar size share a compiled program."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

_SMALLEST_STEP = 4
# Up to each size, how many of its leading binary digits a padded size keeps.
_DIGITS = {256: 2, 1024: 3, 8192: 4, np.inf: 5}


def bucket(size: int) -> int:
    """The padded size: up to a half more where that is free, and a sixteenth where waste costs."""
    if size < _SMALLEST_STEP:
        return size
    digits = next(digits for most, digits in _DIGITS.items() if size <= most)
    step = max(_SMALLEST_STEP, 1 << max(size.bit_length() - digits, 0))
    return -(-size // step) * step


def pad(array: NDArray, size: int, fill: ArrayLike = 0) -> NDArray:
    """``array`` with its first axis filled up to ``size``."""
    padded = np.empty((size, *array.shape[1:]), dtype=array.dtype)
    padded[: len(array)] = array
    padded[len(array) :] = fill
    return padded


def largest_divisor(count: int, most: int) -> int:
    """The largest size of batch that leaves no remainder, which would need a program of its own."""
    return max(size for size in range(1, most + 1) if count % size == 0)
