"""Finds which crossed effects each level meets, for a design in which it meets few of them."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from jaxrob.mixed.kernels.blocks import Layout
from jaxrob.mixed.kernels.links import Cells
from jaxrob.numerics.arrays import for_kernel
from jaxrob.numerics.padding import bucket, pad

_COST_OF_A_PAIR = 200  # in terms of a dense product of matrices
_PAIRS_FOR_EACH_ENTRY = 4  # of the dense border, so that they take no more memory than its copies


def with_cells(layout: Layout, rows: int) -> Layout:
    """The layout with sparse borders, if those are quicker. It has ``rows`` before its padding."""
    if layout.root > 1 or not layout.is_dense:
        return layout
    *crossed, fixed = layout.spans.items()
    size = fixed[1].stop
    count = layout.counts[0]
    own = np.asarray(layout.levels[0][:rows], int)[:, None]
    met = np.hstack([_root_columns(layout, factor, span)[:rows] for factor, span in crossed])
    distinct, which = np.unique(own * size + met, return_inverse=True)

    of_fixed = np.arange(fixed[1].start, size)
    width = len(of_fixed)
    levels = np.concatenate([np.repeat(np.arange(count), width), distinct // size])
    columns = np.concatenate([np.tile(of_fixed, count), distinct % size])
    of_rows = np.hstack([count * width + which, own * width + np.arange(width)])
    pairs = int(np.sum(np.bincount(levels) ** 2))
    if pairs > count * size * min(size / _COST_OF_A_PAIR, _PAIRS_FOR_EACH_ENTRY):
        return layout

    # The pairs that pad join a spare cell, which is always zero, to itself.
    spare = len(levels)
    firsts, seconds = (pad(cells, bucket(pairs), spare) for cells in _pairs_within(levels))
    parts = (
        pad(levels, bucket(spare + 1)),
        pad(columns, bucket(spare + 1)),
        pad(of_rows, len(layout.levels[0]), spare),
        firsts,
        seconds,
    )
    arrays = (for_kernel(part.astype(np.int32, copy=False)) for part in parts)
    return replace(layout, cells=Cells(None, size, count, *arrays))


def _root_columns(layout: Layout, factor: int, span: slice) -> NDArray:
    """Where each row's effects of a crossed factor lie in the root."""
    width = layout.columns[factor].shape[1]
    return span.start + width * np.asarray(layout.levels[factor])[:, None] + np.arange(width)


def _pairs_within(levels: NDArray) -> tuple[NDArray, NDArray]:
    """Every ordered pair of places that have the same level."""
    order = np.argsort(levels, kind="stable").astype(np.int32)
    sizes = np.bincount(levels)
    starts = np.cumsum(sizes) - sizes
    partners = sizes[levels[order]]
    # From a pair's number to its second member's rank in that order.
    shifts = starts[levels[order]] - (np.cumsum(partners) - partners)
    ranks = np.repeat(shifts.astype(np.int32), partners)
    ranks += np.arange(len(ranks), dtype=np.int32)
    return np.repeat(order, partners), order.take(ranks)
