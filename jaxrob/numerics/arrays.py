"""Types for arrays, which are NumPy's on the host and JAX's inside a kernel."""

from types import ModuleType
from typing import Any, TypeVar, cast

import numpy as np
from jax import Array

# Either kind, or a plain number.
type AnyArray = np.ndarray | Array | float
# For a function that serves both sides, and returns the kind that it is given.
Values = TypeVar("Values", np.ndarray, Array)
Numbers = TypeVar("Numbers", np.ndarray, Array, float)  # the same, where one number will do
# Arrays in dicts, lists and tuples, nested in a way that only the caller knows.
type PyTree = Any

# Added to a divisor that may be zero. Its square, and so its derivative's, is still a float.
TINY = 1e-100
# The same, for where nothing is squared and the real values may themselves be very small.
TINIEST = 1e-300


def namespace(values: np.ndarray | Array) -> ModuleType:
    """``numpy`` or ``jax.numpy``, whichever ``values`` belong to."""
    return values.__array_namespace__()


def for_kernel(values: np.ndarray | Array) -> Array:
    """A NumPy array in a field that kernels read. It turns into JAX's when one is called."""
    return cast(Array, values)
