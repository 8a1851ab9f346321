"""Rounds sizes up to a few buckets, so that data of a similar size share a compiled program."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


def bucket(size: int) -> int:
    """The padded size: at most a quarter more, or a sixteenth above 1,024 where waste costs."""
    if size < 4:
        return size
    steps = 3 if size <= 1024 else 5
    step = max(4, 1 << max(size.bit_length() - steps, 0))
    return -(-size // step) * step


def pad(array: NDArray, size: int, fill: ArrayLike = 0) -> NDArray:
    """``array`` with its first axis filled up to ``size``."""
    padded = np.empty((size, *array.shape[1:]), dtype=array.dtype)
    padded[: len(array)], padded[len(array) :] = array, fill
    return padded
