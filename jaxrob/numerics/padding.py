"""Rounds sizes up to a few buckets, so that data of a similar size share a compiled program."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


def bucket(size: int) -> int:
    """The padded size: up to a half more where that is free, and a sixteenth where waste costs."""
    if size < 4:
        return size
    steps = 2 if size <= 256 else 3 if size <= 1024 else 4 if size <= 8192 else 5
    step = max(4, 1 << max(size.bit_length() - steps, 0))
    return -(-size // step) * step


def pad(array: NDArray, size: int, fill: ArrayLike = 0) -> NDArray:
    """``array`` with its first axis filled up to ``size``."""
    padded = np.empty((size, *array.shape[1:]), dtype=array.dtype)
    padded[: len(array)], padded[len(array) :] = array, fill
    return padded
