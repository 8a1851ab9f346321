"""Gaussian elimination of one small symmetric system, in plain array arithmetic.

A call to LAPACK would keep XLA from compiling a solver's loop whole.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

# With a unit diagonal, a smaller pivot than this is only rounding.
SINGULAR = 1e-13


def solve_made_positive(matrix: Array, right: Array) -> tuple[Array, Array]:
    """The solution for a matrix with a diagonal of ±1, and the least pivot that it had.

    Where the matrix is not positive definite, Gill and Murray's larger pivots make it so.
    """
    size = len(right)
    places = jnp.arange(size)
    bound = jnp.maximum(jnp.max(jnp.abs(matrix)) / size, 1.0)
    # The table is the matrix, then the right side, then a column that keeps the pivots.
    keeps_pivots = np.arange(size + 2) == size + 1

    def eliminate(j: Array, table: Array) -> Array:
        row = table[j]
        is_this_row = (places == j)[:, None]
        needed = jnp.max(jnp.where(places > j, row[:size] ** 2, 0.0)) / bound
        pivot = jnp.maximum(jnp.maximum(jnp.abs(row[j]), needed), SINGULAR / 10)
        reduced = jnp.where(is_this_row, row, table * pivot - table[:, j, None] * row) / pivot
        return jnp.where(keeps_pivots, jnp.where(is_this_row, row[j], table), reduced)

    table = jnp.column_stack([matrix, right, right])
    table = jax.lax.fori_loop(0, size, eliminate, table)
    return table[:, size], jnp.min(table[:, size + 1])
