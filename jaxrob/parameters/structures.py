"""Arrays whose elements constrain each other.

The engine moves an array's *coordinates*, each within bounds of its own. Users see its *elements*.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from jaxrob.numerics.arrays import Values, namespace

type Bounds = list[tuple[float, float]]

_LINE = (-np.inf, np.inf)
_POSITIVE = (0.0, np.inf)
_TYPED = 1e-6  # how far typed numbers may miss an exact relation, as thirds miss a sum of 1


@dataclass(frozen=True)
class Structure(ABC):
    """Of a vector of that ``size``, or of a square matrix."""

    size: int

    demand: ClassVar[str]  # what an array must be

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the array."""
        return (self.size,)

    @property
    def indices(self) -> list[tuple[int, ...]]:
        """Of the elements that are reported."""
        return list(np.ndindex(self.shape))

    @property
    @abstractmethod
    def coordinate_bounds(self) -> Bounds:
        """The open interval of each coordinate."""

    @property
    @abstractmethod
    def element_bounds(self) -> Bounds:
        """And of each element."""

    @abstractmethod
    def elements(self, coordinates: Values) -> Values:
        """In the order of `indices`."""

    @abstractmethod
    def coordinates(self, array: Values) -> Values:
        """Of an array that `admits`."""

    @abstractmethod
    def admits(self, array: NDArray) -> bool:
        """Whether an array of the right shape meets the `demand`."""

    def arranged(self, elements: Values, ones: float) -> Values:
        """The array, from the last axis. ``ones`` fills the places that are always 1."""
        return elements


class Ordered(Structure):
    """Its coordinates are the first element and the gaps."""

    demand = "a vector of increasing numbers"

    @property
    def coordinate_bounds(self) -> Bounds:
        return [_LINE] + (self.size - 1) * [_POSITIVE]

    @property
    def element_bounds(self) -> Bounds:
        return self.size * [_LINE]

    def elements(self, coordinates: Values) -> Values:
        return coordinates.cumsum()

    def coordinates(self, array: Values) -> Values:
        return namespace(array).diff(array, prepend=0.0)

    def admits(self, array: NDArray) -> bool:
        return bool((np.diff(array) > 0).all())


class Simplex(Structure):
    """Its coordinates are the ratios of the later shares to the first."""

    demand = "a vector of two or more positive shares that add up to 1"

    @property
    def coordinate_bounds(self) -> Bounds:
        return (self.size - 1) * [_POSITIVE]

    @property
    def element_bounds(self) -> Bounds:
        return self.size * [(0.0, 1.0)]

    def elements(self, coordinates: Values) -> Values:
        xp = namespace(coordinates)
        ratios = xp.concatenate([xp.ones(1), coordinates])
        return ratios / ratios.sum()

    def coordinates(self, array: Values) -> Values:
        return array[1:] / array[0]

    def admits(self, array: NDArray) -> bool:
        return bool(self.size > 1 and (array > 0).all() and abs(array.sum() - 1) < _TYPED)


class Correlation(Structure):
    """Its coordinates are the correlations of each two variables, given all that precede both."""

    demand = "a symmetric, positive definite matrix of two or more rows, with ones on its diagonal"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.size, self.size

    @property
    def indices(self) -> list[tuple[int, ...]]:
        return [(row, column) for row in range(self.size) for column in range(row)]

    @property
    def coordinate_bounds(self) -> Bounds:
        return len(self.indices) * [(-1.0, 1.0)]

    @property
    def element_bounds(self) -> Bounds:
        return self.coordinate_bounds

    def elements(self, coordinates: Values) -> Values:
        xp = namespace(coordinates)
        partial = self.arranged(coordinates, 0.0) * np.tri(self.size)
        # Each column of the Cholesky factor takes its share of the length that a row has left.
        spent = xp.log1p(-(partial**2)) @ np.tri(self.size, k=-1).T
        root = (partial + np.eye(self.size)) * xp.exp(spent / 2)
        return (root @ root.T)[np.tril_indices(self.size, -1)]

    def coordinates(self, array: Values) -> Values:
        root = namespace(array).linalg.cholesky(array)
        left = root**2 @ np.tri(self.size)
        below = np.tril_indices(self.size, -1)
        return root[below] / left[below] ** 0.5

    def admits(self, array: NDArray) -> bool:
        has_ones = np.allclose(np.diag(array), 1, rtol=0, atol=_TYPED)
        return self.size > 1 and has_ones and Covariance(self.size).admits(array)

    def arranged(self, elements: Values, ones: float) -> Values:
        matrix = _symmetric(self, elements)
        return namespace(elements).where(np.eye(self.size, dtype=bool), ones, matrix)


class Covariance(Structure):
    """Its coordinates are the variances and then a `Correlation`'s, which have no units."""

    demand = "a symmetric, positive definite matrix"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.size, self.size

    @property
    def indices(self) -> list[tuple[int, ...]]:
        return [(row, column) for row in range(self.size) for column in range(row + 1)]

    @property
    def coordinate_bounds(self) -> Bounds:
        return self.size * [_POSITIVE] + Correlation(self.size).coordinate_bounds

    @property
    def element_bounds(self) -> Bounds:
        return [_POSITIVE if row == column else _LINE for row, column in self.indices]

    def elements(self, coordinates: Values) -> Values:
        if self.size == 1:
            return coordinates
        inner = Correlation(self.size)
        correlations = inner.arranged(inner.elements(coordinates[self.size :]), 1.0)
        deviations = coordinates[: self.size] ** 0.5
        return (deviations[:, None] * correlations * deviations)[np.tril_indices(self.size)]

    def coordinates(self, array: Values) -> Values:
        partial = Correlation(self.size).coordinates(_correlations(array))
        return namespace(array).concatenate([array.diagonal(), partial])

    def admits(self, array: NDArray) -> bool:
        if not (np.diag(array) > 0).all():
            return False
        correlations = _correlations(array)
        is_symmetric = np.allclose(correlations, correlations.T, rtol=0, atol=_TYPED)
        return is_symmetric and bool(np.linalg.eigvalsh(correlations)[0] > 0)

    def arranged(self, elements: Values, ones: float) -> Values:
        return _symmetric(self, elements)


def _correlations(covariance: Values) -> Values:
    deviations = covariance.diagonal() ** 0.5
    return covariance / deviations / deviations[:, None]


def _symmetric(structure: Structure, elements: Values) -> Values:
    places = np.zeros(structure.shape, int)
    for place, (row, column) in enumerate(structure.indices):
        places[row, column] = places[column, row] = place
    return elements[..., places]
