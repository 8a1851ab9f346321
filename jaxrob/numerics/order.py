"""Quick orders, and order statistics for starting values."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

_LARGEST_SORT = 2048  # XLA sorts slowly on a CPU
_CANDIDATES = 32  # enough to place a median within a few percent of the ranks


def rough_median(values: Array, selected: Array) -> Array:
    """The upper median of the selected values, or of an even spread of them if there are many."""
    stride = (len(values) // _LARGEST_SORT) | 1  # odd, so as not to keep step with pairs of rows
    values = values[::stride]
    selected = selected[::stride]
    return jnp.sort(jnp.where(selected, values, jnp.inf))[jnp.sum(selected) // 2]


def middling(values: Array, selected: Array, spare: int = 0) -> Array:
    """Of up to 32 evenly spread values, the least that half of the selected ones do not exceed.

    The half is that of their number plus ``spare``, as far as there are so many. Counting is much
    quicker than sorting. Both arrays have the values along their last axis.
    """
    candidates = values[..., :: (values.shape[-1] // _CANDIDATES) | 1, None]
    below = jnp.sum(
        jnp.where(values[..., None, :] <= candidates, selected[..., None, :] * 1.0, 0.0), axis=-1
    )
    count = jnp.sum(selected, axis=-1, keepdims=True)
    enough = (2 * below > count + spare) | (below == jnp.max(below, axis=-1, keepdims=True))
    return jnp.min(jnp.where(enough, candidates[..., 0], jnp.inf), axis=-1)


def lexical_order(keys: list[NDArray]) -> NDArray:
    """The rows in order of the first key, which is whole numbers, and then of each later one.

    The first two go into one number, since `numpy.lexsort` is slow. That is left with the ties.
    """
    first, second, *_ = *keys, keys[0]
    joined = first + (second - second.min()) / np.ptp(second) / 2
    order = np.argsort(joined)
    is_same = np.diff(joined[order]) == 0
    is_tied = np.append(is_same, False) | np.append(False, is_same)
    tied = np.sort(order[is_tied])
    order[is_tied] = tied[np.lexsort([key[tied] for key in reversed(keys)])]
    return order
