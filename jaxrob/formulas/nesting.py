"""Factors whose levels each belong to one level of another, like sites within arms."""

from typing import NamedTuple

from numpy.typing import NDArray

from jaxrob.formulas.matrices import ModelMatrix
from jaxrob.formulas.variables import Factor
from jaxrob.tables.groups import parents_of


class Nesting(NamedTuple):
    """A factor, and the closest one that it nests in."""

    inner: Factor
    outer: Factor
    parents: NDArray  # the outer level of each inner one


def nestings(matrix: ModelMatrix) -> list[Nesting]:
    """One for each nested factor, unless the factors that hold it cross each other."""
    found = []
    for inner in matrix.factors:
        holders = [outer for outer in matrix.factors if _holds(outer, inner)]
        closest = max(holders, key=lambda outer: len(outer.levels), default=None)
        if closest and all(outer is closest or _holds(outer, closest) for outer in holders):
            parents = parents_of(inner.values, closest.values)
            assert parents is not None
            found.append(Nesting(inner, closest, parents))
    return found


def _holds(outer: Factor, inner: Factor) -> bool:
    is_coarser = len(outer.levels) < len(inner.levels)
    return is_coarser and parents_of(inner.values, outer.values) is not None
