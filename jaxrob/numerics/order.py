"""Order statistics for starting values."""

import jax.numpy as jnp
from jax import Array

_LARGEST_SORT = 2048  # XLA sorts slowly on a CPU


def rough_median(values: Array, selected: Array) -> Array:
    """The upper median of the selected values, or of an even spread of them if there are many."""
    stride = (len(values) // _LARGEST_SORT) | 1
    values, selected = values[::stride], selected[::stride]
    return jnp.sort(jnp.where(selected, values, jnp.inf))[jnp.sum(selected) // 2]
