"""Which pairs of rows a pairwise likelihood has."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy from scipy.spatial import KDTree

from jaxrob.tables.columns import ColumnLike, Table, require_finite

MOST_PAIRS = 50_000_000


class PairList(NamedTuple):
    """The positions of each pair's two rows, and its weight."""

    rows: NDArray
    weights: NDArray


def pairs_in_clusters(codes: NDArray) -> NDArray:
    """Every pair of rows with the same code, the earlier row first."""
    order = np.argsort(codes, kind="stable").astype(np.int32)
    later = np.cumsum(np.bincount(codes))[codes[order]] - np.arange(len(codes)) - 1
    _require_few(later.sum())
    first = np.repeat(np.arange(len(codes)), later)
    second = first + 1 + np.arange(len(first)) - np.repeat(np.cumsum(later) - later, later)
    return np.column_stack([order[first], order[second]])


def pairs_within(codes: NDArray, places: NDArray, distance: float) -> NDArray:
    """Those that are at most ``distance`` apart, the one with the lower coordinate first."""
    if not 0 < distance < np.inf:
        raise ValueError(f"distance is {distance}. Give a positive number.")
    # The margin keeps a lag of 0.3 between times in tenths.
    tree = KDTree(np.column_stack([places, 2 * distance * codes]))
    reach = distance * (1 + 1e-9)
    _require_few((tree.count_neighbors(tree, reach) - len(codes)) // 2)
    rows = tree.query_pairs(reach, output_type="ndarray").astype(np.int32)
    rows = rows[np.lexsort(rows.T[::-1])]
    return np.where((tree.data[rows[:, 0], :1] > tree.data[rows[:, 1], :1]), rows[:, ::-1], rows)


def read_positions(given: Any, count: int) -> NDArray:
    """A user's list of pairs among ``count`` members."""
    rows = np.asarray(given)
    if rows.ndim != 2 or rows.shape[1] != 2 or rows.dtype.kind not in "iu":
        raise ValueError("pairs must be a list of pairs of positions, like [(0, 1), (0, 2)].")
    is_wrong = ((rows < 0) | (rows >= count)).any(axis=1) | (rows[:, 0] == rows[:, 1])
    if is_wrong.any():
        pair = rows[is_wrong.argmax()]
        raise ValueError(f"pairs has {pair.tolist()}. Give two different positions below {count}.")
    return rows


def read_pair_weights(given: Any, count: int) -> NDArray:
    """A user's weight for each of ``count`` pairs."""
    weights = np.ones(count) if given is None else require_finite(given, "A pair's weight")
    if weights.shape != (count,) or (weights < 0).any():
        raise ValueError(f"Give a weight for each of the {count} pairs, none of them negative.")
    return weights


def choose_pairs(
    table: Table,
    codes: NDArray,
    coordinates: list[str],
    distance: float | None,
    listed: Any = None,
    weights: ColumnLike = None,
) -> PairList:
    """The pairs in each cluster: all, those within a distance, or those listed.

    A list has positions in the user's table. ``weights`` go with it, or are "size" for 1/(m − 1)
    in a cluster of m rows.
    """
    by_size = isinstance(weights, str) and weights == "size"
    if listed is None and not (weights is None or by_size):
        raise ValueError("pair_weights must be 'size', or else go with a list in pairs=.")
    if distance is not None and (listed is not None or not coordinates):
        raise ValueError("distance= needs coordinates=, the columns of time or place, and no list.")
    if listed is not None:
        rows = read_positions(listed, len(table.kept))
        present = table.kept[rows].all(axis=1)
        values = read_pair_weights(None if by_size else weights, len(rows))[present]
        for pair in rows[present][np.ptp(codes[np.cumsum(table.kept)[rows[present]] - 1], 1) > 0]:
            raise ValueError(f"The pair {pair.tolist()} joins two clusters. Pair rows of one.")
        rows = (np.cumsum(table.kept) - 1)[rows[present]].astype(np.int32)
    else:
        if distance is None:
            rows = pairs_in_clusters(codes)
        else:
            rows = pairs_within(codes, places_of(table, coordinates), distance)
        values = np.ones(len(rows))
    if not values.any():
        raise ValueError("There is no pair of rows. Check cluster=, or give a larger distance.")
    clusters = codes[rows[:, 0]]
    sizes = np.bincount(codes)[clusters]
    return PairList(rows, 1 / (sizes - 1) if by_size else values)


def places_of(table: Table, coordinates: list[str]) -> NDArray:
    """The coordinates of each row."""
    return np.column_stack([table.numbers(name) for name in coordinates])


def _require_few(count: int) -> None:
    if count > MOST_PAIRS:
        raise ValueError(
            f"There are {count:,} pairs, and the limit is {MOST_PAIRS:,}. Keep the near ones, with "
            "coordinates= and distance=."
        )
