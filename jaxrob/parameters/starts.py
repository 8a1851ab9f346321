"""What users write in ``init``."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jaxrob.parameters.space import Block, Space, coordinates_of, numbers_inside
from jaxrob.parameters.structures import Correlation, Covariance, Ordered, Simplex, Structure


@dataclass(frozen=True)
class BoundedStart:
    """A starting value, with the open interval that the parameter stays in."""

    low: float
    high: float
    start: ArrayLike


@dataclass(frozen=True)
class StructuredStart:
    """A starting array, with the kind of structure that it keeps."""

    kind: type[Structure]
    start: ArrayLike


def positive(start: ArrayLike) -> BoundedStart:
    """A parameter, or an array of them, that stays above zero."""
    return BoundedStart(0.0, np.inf, start)


def between(low: float, high: float, start: ArrayLike) -> BoundedStart:
    """A parameter, or an array of them, that stays between two bounds. Either may be infinite."""
    return BoundedStart(low, high, start)


def covariance(start: ArrayLike) -> StructuredStart:
    """A matrix that stays symmetric and positive definite. Its lower triangle is reported."""
    return StructuredStart(Covariance, start)


def correlation(start: ArrayLike) -> StructuredStart:
    """A `covariance` with ones on its diagonal."""
    return StructuredStart(Correlation, start)


def simplex(start: ArrayLike) -> StructuredStart:
    """A vector of shares that stay positive and add up to 1."""
    return StructuredStart(Simplex, start)


def ordered(start: ArrayLike) -> StructuredStart:
    """A vector that stays in increasing order."""
    return StructuredStart(Ordered, start)


def read_init(init: Mapping[str, Any]) -> tuple[Space, NDArray]:
    """The layout of ``init``, and its starting θ."""
    blocks = []
    bounds = []
    starts = []
    for path, given in _leaves(init, ()):
        name = Block(path, ()).name
        if isinstance(given, StructuredStart):
            array = numbers_inside(name, given.start, -np.inf, np.inf)
            structure = given.kind(len(np.atleast_1d(array)))
            blocks.append(Block(path, structure.shape, structure))
            starts.append(coordinates_of(name, structure, array))
            bounds += structure.coordinate_bounds
            continue
        spec = given if isinstance(given, BoundedStart) else BoundedStart(-np.inf, np.inf, given)
        start = numbers_inside(name, spec.start, spec.low, spec.high)
        blocks.append(Block(path, start.shape))
        starts.append(start.ravel())
        bounds += [(float(spec.low), float(spec.high))] * start.size
    lows, highs = (tuple(ends[side] for ends in bounds) for side in (0, 1))
    return Space(tuple(blocks), lows, highs), np.concatenate(starts)


def _leaves(init: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if not isinstance(init, Mapping) or not init:
        where = repr(Block(path, ()).name) if path else "init"
        raise ValueError(f"{where} must be a dict of starting values, like {{'mu': 0.0}}.")
    for name, given in init.items():
        if isinstance(given, Mapping):
            yield from _leaves(given, (*path, name))
        else:
            yield (*path, name), given
