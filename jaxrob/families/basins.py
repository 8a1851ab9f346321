"""Where a density has its mass, on the line that its support maps to.

Each mode has a *basin*, which ends halfway to the next mode or where the density ends. An integral
runs outwards from each mode to both ends of its basin, so a corner or an edge costs no accuracy.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrob.numerics.arrays import TINY, AnyArray
from jaxrob.numerics.peaks import SIDES, Height, peaks, reaches
from jaxrob.numerics.quadrature import half_line_rule

FARTHEST = 1e150  # stands for infinity, and has a finite square
_FARTHEST_MODE = 1e15
_FIRST_SCAN = 129  # points, which then lie at most a factor of 1.7 apart
_AROUND_A_MODE = np.sinh(np.linspace(-12, 12, 257))  # in its scale; a tenth apart, out to 80,000
_NEGLIGIBLE_LOG = 50.0  # a mode that is lower by this much adds nothing
# Spare basins go where a wide tail may lie under a narrow peak. These are in the peak's scale.
_SPARE_PLACES = np.array([0.0, 6.0, -6.0, 36.0])
_SCALES = np.geomspace(1e-15, 1e15, 40)
_SCALE_STEPS = 6  # which find a scale within a few percent
_EDGES = np.geomspace(1, 1e4, 14)  # in scales; an edge that is further out has no mass near it
_ROUNDED_LOG = 30.0
_EDGE_STEPS = 44  # which find an edge to 13 digits


class Basins(NamedTuple):
    """In increasing order. A last axis of two is for the left side and the right."""

    centres: Array
    scales: Array  # over which the log density falls by a half
    ends: Array | None = None  # None for one basin that is the whole line

    @classmethod
    def around(cls, centres: Array, scales: Array, edges: AnyArray = SIDES * FARTHEST) -> Basins:
        """For modes in any order, each with the places where its density ends."""
        order = jnp.argsort(centres)
        centres = centres[order]
        lows, highs = jnp.broadcast_to(edges, scales.shape)[order].T
        middles = (centres[:-1] + centres[1:]) / 2
        lows = lows.at[1:].set(jnp.where(lows[1:] > centres[:-1], lows[1:], middles))
        highs = highs.at[:-1].set(jnp.where(highs[:-1] < centres[1:], highs[:-1], middles))
        return cls(centres, scales[order], jnp.stack([lows, highs], axis=1))

    @classmethod
    def search(cls, height: Height, reach: float, count: int) -> Basins:
        """For a log density with up to ``count`` modes, on a line that goes as far as ``reach``."""
        centres, scales = highest_mode(height, reach)
        if count > 1:
            main = centres[0]
            scale = scales.mean()
            found = peaks(height, main + scale * _AROUND_A_MODE, count)
            spares = main + scale * _SPARE_PLACES[:count]
            is_new = (np.arange(count) == 0) | (found != found[0])
            centres = jnp.where(is_new, found, spares)
            heights = height(centres)
            centres = jnp.where(heights > heights[0] - _NEGLIGIBLE_LOG, centres, centres[0])
            scales = _scales_at(height, centres)
        return with_edges(height, cls(centres, scales), reach)

    def between(self, low: Array, high: Array) -> Basins:
        """Cut off at two places."""
        ends = SIDES[None] * FARTHEST if self.ends is None else self.ends
        return Basins(jnp.clip(self.centres, low, high), self.scales, jnp.clip(ends, low, high))

    def rule(self) -> tuple[Array, Array]:
        """Nodes in increasing order, and their widths, with a row for each side of each basin."""
        nodes, widths = _outwards(self.centres[:, None], SIDES, self.scales, self.ends)

        def in_order(values: Array) -> Array:
            sides = jnp.stack([values[:, 0, ::-1], values[:, 1]], axis=1)
            return sides.reshape(-1, values.shape[-1])

        return in_order(nodes), in_order(widths)

    def beyond(self, start: Array) -> tuple[Array, Array, Array, Array]:
        """The side of its mode that ``start`` is on, and a rule from there to that basin's end.

        Last comes a flag for each row of `rule`, which says whether it lies further on.
        """
        basin = 0 if self.ends is None else jnp.sum(self.ends[:-1, 1] < start)
        is_right = start > self.centres[basin]
        side = jnp.where(is_right, 1.0, -1.0)
        scale = jnp.where(is_right, self.scales[basin, 1], self.scales[basin, 0])
        end = None if self.ends is None else self.ends[basin, 1 * is_right]
        is_further = side * (np.arange(self.scales.size) - (2 * basin + is_right)) > 0
        return side, *_outwards(start, side, scale, end), is_further


def with_edges(height: Height, basins: Basins, reach: float) -> Basins:
    """Ending where the density does, whatever support it declares."""
    centres, scales, _ = basins
    distances = reaches(height, centres, -jnp.inf, scales[..., None] * _EDGES, _EDGE_STEPS)
    edges = centres[:, None] + SIDES * jnp.minimum(distances, FARTHEST)
    if reach < FARTHEST:  # a log or logit scale, where rounding makes edges that are none
        edges = jnp.where(SIDES * edges > _ROUNDED_LOG, SIDES * FARTHEST, edges)
    if len(centres) == 1:
        return basins._replace(ends=edges)
    return Basins.around(centres, scales, edges)


def highest_mode(height: Height, reach: float) -> tuple[Array, Array]:
    """Its centre and its scales, as the arrays of one basin."""
    far = np.arcsinh(min(reach, _FARTHEST_MODE))
    centres = peaks(height, np.sinh(np.linspace(-far, far, _FIRST_SCAN)), 1)
    return centres, _scales_at(height, centres)


def _scales_at(height: Height, centres: Array) -> Array:
    """A normal log density falls by a half within a standard deviation."""
    scales = reaches(height, centres, height(centres) - 0.5, _SCALES, _SCALE_STEPS)
    return jnp.minimum(scales, _SCALES[-1])


def _outwards(start: Array, side: AnyArray, scale: Array, end: Array | None) -> tuple[Array, Array]:
    nodes, widths = half_line_rule()
    if end is None:
        return start[..., None] + (side * scale)[..., None] * nodes, scale[..., None] * widths
    # The half line is bent, so that it comes ever closer to the end.
    length = jnp.maximum(side * (end - start), TINY)
    ratio = (jnp.minimum(scale, length) / length)[..., None]
    distances = -length[..., None] * jnp.expm1(-ratio * nodes)
    places = start[..., None] + jnp.asarray(side)[..., None] * distances
    return places, length[..., None] * ratio * widths * jnp.exp(-ratio * nodes)
