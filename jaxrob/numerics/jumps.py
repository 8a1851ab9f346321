"""A rule for integrating a function that may jump, as the score of a censored likelihood does."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrob.numerics.arrays import TINY
from jaxrob.numerics.roots import bisect

_JUMPS = 4  # that are found. More, like those of a sum over draws, are each too small to matter.
_STEPS = 28  # of bisection, which leave 1e-9 of the mass on the wrong side of a jump
_NODES, _WIDTHS = np.polynomial.legendre.leggauss(3)


def rule_across_jumps(
    function: Callable[[Array], Array], edges: Array, masses: Array
) -> tuple[Array, Array]:
    """Nodes and widths, from Gauss's rule in the cells between ``edges``, cut again at each jump.

    ``function`` gives a row for each value. The ``masses`` say how much each edge matters.
    """
    order = jnp.argsort(edges)
    edges = edges[order]
    masses = masses[order]
    rows = function(edges)
    # One number that jumps wherever any element of a row does, whatever their units.
    mixing = np.sqrt(np.arange(rows.shape[1]) + 2) / jnp.sqrt(masses @ rows**2 + TINY**2)
    values = rows @ mixing

    # A cell with a jump rises by other than its neighbours suggest.
    widths = jnp.diff(edges)
    slopes = jnp.pad(jnp.diff(values) / jnp.maximum(widths, TINY), 1, mode="edge")
    before, own, after = slopes[:-2], slopes[1:-1], slopes[2:]
    trends = jnp.clip(own, jnp.minimum(before, after), jnp.maximum(before, after))
    surprises = (own - trends) * widths
    cells = jnp.argsort(-jnp.abs(surprises) * (masses[:-1] + masses[1:]))[:_JUMPS]

    def is_before_jump(places: Array) -> Array:
        foreseen = values[cells] + trends[cells] * (places - edges[cells])
        return (function(places) @ mixing - foreseen) * surprises[cells] < surprises[cells] ** 2 / 2

    jumps = bisect(is_before_jump, edges[cells], edges[cells + 1], _STEPS)
    edges = jnp.sort(jnp.concatenate([edges, jumps]))
    halves = jnp.diff(edges)[:, None] / 2
    return (edges[:-1, None] + halves * (1 + _NODES)).ravel(), (halves * _WIDTHS).ravel()
