"""Work on many rows, a block at a time, so that what is written on the way stays in the cache."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxrob.numerics.arrays import PyTree
from jaxrob.numerics.padding import largest_divisor

_BLOCK = 4096  # rows that stay in the cache together
_FEWEST_BLOCKS = 4  # up to so many, a loop over them costs more than it saves

type Selection = Callable[[Array], Array]


def for_blocks(function: Callable[[Selection], PyTree], count: int) -> PyTree:
    """``function(select)`` stacked, where ``select`` takes one block of an array's rows."""
    if count <= _FEWEST_BLOCKS * _BLOCK:
        return jax.tree.map(lambda part: part[None], function(lambda values: values))
    size = largest_divisor(count, _BLOCK)

    def block(start: Array) -> PyTree:
        return function(lambda values: jax.lax.dynamic_slice_in_dim(values, start, size))

    return jax.lax.map(block, jnp.arange(0, count, size))


def in_blocks(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """The same for a function of arrays that all have a row for each."""
    count = len(jax.tree.leaves(arguments)[0])
    return for_blocks(lambda select: function(*jax.tree.map(select, arguments)), count)
