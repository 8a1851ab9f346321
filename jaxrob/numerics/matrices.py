"""Stacks of small matrices, as array arithmetic where a library call would cost more."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrob.numerics.arrays import Values, namespace
from jaxrob.numerics.select import only_if

_LARGEST_UNROLLED = 4  # terms of a product; with more, a library call is quicker
_LARGEST_WHOLE = 512  # a larger matrix is inverted by halves
_HALVINGS = 2  # more would gain little, and each doubles the program
_INVERSE_ERROR = 1e-10  # far inside any solver's tolerance
_TIED = 1e-12  # eigenvalues that differ by this share are equal but for rounding


def stored(values: Array) -> Array:
    """``values``, computed once and kept.

    XLA on a CPU otherwise fuses the arithmetic into a gather that reads it, and repeats it for
    every row. It cannot fuse a scatter, and the barrier hides that this one is a copy.
    """

    def scattered(values: Array) -> Array:
        places = jax.lax.optimization_barrier(jnp.arange(len(values), dtype=jnp.int32))
        return jax.ops.segment_sum(values, places, len(values), mode="promise_in_bounds")

    return jax.lax.platform_dependent(values, cpu=scattered, default=jnp.asarray)


def quadratic_forms(rows: Values, matrices: Any) -> Values:
    """aᵀMa for each row a, and for each M of a stack; in NumPy or JAX."""
    return ((rows @ matrices) * rows).sum(axis=-1)


def matmul(left: Array, right: Array) -> Array:
    """``left @ right``, written out when the inner axis is short so that XLA can fuse it."""
    shared = left.shape[-1]
    if not 0 < shared <= _LARGEST_UNROLLED:
        return left @ right
    terms = [
        jax.lax.slice_in_dim(left, j, j + 1, axis=-1)
        * jax.lax.slice_in_dim(right, j, j + 1, axis=-2)
        for j in range(shared)
    ]
    return sum(terms[1:], terms[0])


def inner(left: Array, right: Array) -> Array:
    """``leftᵀ @ right`` for tall matrices."""
    if right.shape[1] == 1:  # XLA would copy the transpose
        return (right[:, 0] @ left)[:, None]
    return jax.lax.dot_general(left, right, (((0,), (0,)), ((), ())))


def row_sums(matrix: Array) -> Array:
    """As a product with a vector, since XLA sums along a short axis many times more slowly."""
    return matmul(matrix, jnp.ones((matrix.shape[1], 1)))[:, 0]


def congruence(basis: Array, matrix: Array) -> Array:
    """``basisᵀ · matrix · basis``."""
    return matmul(basis.mT, matmul(matrix, basis))


def outer(left: Values, right: Values) -> Values:
    """The outer product over the last axis."""
    return left[..., :, None] * right[..., None, :]


def diagonal(matrix: Array) -> Array:
    """The diagonal of each matrix."""
    return jnp.stack([matrix[..., j, j] for j in range(matrix.shape[-1])], axis=-1)


def inverse(matrix: Array) -> Array:
    """The inverse of each matrix, which need not be symmetric."""
    size = matrix.shape[-1]
    if size == 1:
        return 1 / matrix
    if size == 2:
        a, b, c, d = (matrix[..., i : i + 1, j : j + 1] for i in (0, 1) for j in (0, 1))
        adjugate = jnp.where(jnp.eye(2, dtype=bool), jnp.flip(matrix, (-2, -1)), -matrix)
        return adjugate / (a * d - b * c)
    if matrix.ndim == 2 and size > _LARGEST_WHOLE:
        return _large_inverse(matrix)
    return jnp.linalg.inv(matrix)


@jax.custom_jvp
def _large_inverse(matrix: Array) -> Array:
    """By products of matrices, which are twice as quick as LAPACK. It takes over if they err."""
    found = _inverse_by_halves(matrix, _HALVINGS)
    probe = jnp.cos(jnp.arange(len(matrix)) ** 2.0)  # any vector with no pattern
    error = jnp.max(jnp.abs(matrix @ (found @ probe) - probe))
    return only_if(~(error < _INVERSE_ERROR), lambda: jnp.linalg.inv(matrix), found)


@_large_inverse.defjvp
def _large_inverse_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    found = _large_inverse(*primals)
    return found, -found @ tangents[0] @ found


def _inverse_by_halves(matrix: Array, halvings: int) -> Array:
    """From the inverses of the first half and of its Schur complement, with no pivoting."""
    if halvings == 0:
        return jnp.linalg.inv(matrix)
    half = len(matrix) // 2
    first = _inverse_by_halves(matrix[:half, :half], halvings - 1)
    beside = first @ matrix[:half, half:]
    below = matrix[half:, :half]
    last = _inverse_by_halves(matrix[half:, half:] - below @ beside, halvings - 1)
    corner = -last @ (below @ first)
    return jnp.block([[first - beside @ corner, -beside @ last], [corner, last]])


def scaled_inverse(matrix: Array) -> Array:
    """The inverse of one matrix, taken on a unit diagonal so that units do not matter."""
    scales = jax.lax.rsqrt(jnp.abs(jnp.diag(matrix)))
    scaling = jnp.outer(scales, scales)
    return inverse(matrix * scaling) * scaling


def block_diagonal(blocks: Sequence[Values]) -> Values:
    """Square blocks along the diagonal of the last two axes."""
    xp = namespace(blocks[0])
    total = sum(block.shape[-1] for block in blocks)
    before = 0
    rows = []
    for block in blocks:
        size = block.shape[-1]
        rows.append(xp.pad(block, [(0, 0)] * (block.ndim - 1) + [(before, total - before - size)]))
        before += size
    return xp.concatenate(rows, axis=-2)


@jax.custom_jvp
def eigh(matrix: Array) -> tuple[Array, Array]:
    """Ascending eigenvalues and eigenvectors, with a derivative that stays finite at ties."""
    size = matrix.shape[-1]
    if size == 1:
        return matrix[..., 0], jnp.ones_like(matrix)
    if size == 2:
        return _eigh_of_two(matrix)
    vectors, values = jax.lax.linalg.eigh(matrix, symmetrize_input=False)
    return values, vectors


def _eigh_of_two(matrix: Array) -> tuple[Array, Array]:
    middle = (matrix[..., 0, 0] + matrix[..., 1, 1]) / 2
    half_gap = (matrix[..., 1, 1] - matrix[..., 0, 0]) / 2
    corner = matrix[..., 1, 0]
    radius = jnp.hypot(half_gap, corner)
    # (x, y) is the eigenvector of the larger value, in the form that does not cancel.
    long = jnp.where(radius == 0, 1.0, radius + jnp.abs(half_gap))
    x = jnp.where(half_gap >= 0, corner, long)
    y = jnp.where(half_gap >= 0, long, corner)
    vectors = jnp.stack([y, x, -x, y], axis=-1) / jnp.hypot(x, y)[..., None]
    return jnp.stack([middle - radius, middle + radius], axis=-1), vectors.reshape(matrix.shape)


@eigh.defjvp
def _eigh_jvp(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    values, vectors = eigh(*primals)
    turned = congruence(vectors, tangents[0])
    gaps = values[..., None, :] - values[..., :, None]
    tied = jnp.abs(gaps) <= _TIED * jnp.abs(values[..., None])
    rotation = turned * jnp.where(tied, 0.0, 1 / jnp.where(tied, 1.0, gaps))
    return (values, vectors), (diagonal(turned), matmul(vectors, rotation))
