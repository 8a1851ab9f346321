"""The times that the levels of a factor stand for, where their order and distance matter."""

import re

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxrob.formulas.variables import Factor
from jaxrob.tables.columns import Table

_NUMBERED = re.compile(r"(\D*?)(-?\d+(?:\.\d+)?)(\D*)")


def level_times(factor: Factor, table: Table) -> NDArray:
    """A time for each level. An order that could only be guessed is an error."""
    levels = factor.levels
    if levels.dtype.kind in "biuf":
        return levels.to_numpy(float)
    if levels.inferred_type.startswith(("date", "timedelta")):
        moments = levels if levels.dtype.kind == "m" else pd.to_datetime(levels)
        return np.asarray((moments - moments[0]) / pd.Timedelta(days=1))

    labels = [str(level) for level in levels]
    # Categories that are unordered and alphabetical may never have been given an order.
    is_chosen = factor.is_ordered or labels != sorted(labels)
    numbers = _numbers_in(labels)
    if numbers is not None and (not is_chosen or (np.diff(numbers) > 0).all()):
        return numbers
    if is_chosen or len(levels) == 2:
        return _positions(factor, table)
    if all(len(label) == 1 for label in labels) and (np.diff(list(map(ord, labels))) == 1).all():
        return np.arange(len(labels), dtype=float)
    raise ValueError(
        f"The levels of {factor.label!r} do not show their order in time: "
        f"{', '.join(map(repr, labels[:6]))}. Give the times as numbers or dates, or give the "
        "order, as an ordered pandas.Categorical or like factor(visit, levels=c('pre', 'post'))."
    )


def _numbers_in(labels: list[str]) -> NDArray | None:
    """The numbers of labels like "V2" and "V10", which differ in nothing else."""
    matches = [match for label in labels if (match := _NUMBERED.fullmatch(label))]
    numbers = np.array([float(match[2]) for match in matches])
    is_uniform = len({(match[1], match[3]) for match in matches}) == 1
    return numbers if is_uniform and len(set(numbers)) == len(labels) else None


def _positions(factor: Factor, table: Table) -> NDArray:
    """A category that no row has still takes up its step."""
    declared = table.declared_levels.get(factor.columns[0], factor.levels)
    places = declared.get_indexer(factor.levels)
    if places[0] < 0 or (np.diff(places) <= 0).any():
        places = np.arange(len(factor.levels))
    return places.astype(float)
