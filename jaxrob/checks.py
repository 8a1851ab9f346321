"""Checks of arguments that every kind of fit shares, and the package's errors and warnings."""

import numbers
import sys
import warnings
from collections.abc import Collection
from types import FrameType
from typing import Any

import numpy as np
from numpy.typing import NDArray

_OWN_MODULES = ("jaxrob.", "functools")  # the second calls cached properties


class FitError(ValueError):
    """The data and the model have no estimate. The message says why."""


class ConvergenceWarning(UserWarning):
    """A solver stopped short, so some results are missing or not to be trusted."""


class ProfileWarning(UserWarning):
    """A profile is bounded or not monotone, so read its intervals with care."""


class DataWarning(UserWarning):
    """The data look as if they were typed wrongly."""


def warn(message: str, category: type[Warning]) -> None:
    """Warn, pointing at the line outside the package that led here."""
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith(_OWN_MODULES):
        frame = frame.f_back
        level += 1
    warnings.warn(message, category, stacklevel=level)


def require_choice(argument: str, value: Any, choices: Collection[str]) -> str:
    """``value``, if it is one of ``choices``."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{argument} is {value!r}. Use one of {', '.join(map(repr, choices))}.")
    return value


def require_probability(argument: str, value: float) -> float:
    """``value``, if it is strictly between 0 and 1."""
    if not 0 < value < 1:
        raise ValueError(f"{argument} is {value}. Give a number between 0 and 1.")
    return value


def require_count(count: int) -> None:
    """Check a number of replicates."""
    if not isinstance(count, numbers.Integral) or count < 1:
        raise ValueError(f"count is {count!r}. Give a whole number of replicates, at least 1.")


def fitted_rows(
    values: Any, kept: NDArray, shape: tuple[int, ...], what: str, *, batched: bool
) -> Any:
    """New values for a fit's rows, given either for those rows or for all of the user's."""
    if not hasattr(values, "__array_namespace__"):
        values = np.asarray(values)
    axis = int(batched)
    if values.shape[axis:] == (len(kept), *shape[1:]) and not kept.all():
        values = values[:, kept] if batched else values[kept]
    if values.shape[axis:] != shape or not values.size:
        wanted = ", ".join(map(str, ["data sets"] * batched + list(shape)))
        raise ValueError(f"{what} has shape {values.shape}. Give an array of shape ({wanted}).")
    if values.dtype.kind not in "biuf":
        raise ValueError(f"{what} holds {values.dtype} values. Give numbers.")
    return values
