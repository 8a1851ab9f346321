"""An iterative linear solver that says how well it did, which JAX's own GMRES does not."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxrob.numerics.arrays import TINY


class _State(NamedTuple):
    solution: Array
    residual: Array
    directions: Array  # a row for each step so far
    images: Array  # of those directions under the map, which are orthonormal
    steps: Array


def least_residual[Tree](
    linear: Callable[[Tree], Tree], right: Tree, tolerance: float, max_steps: int
) -> tuple[Tree, Array]:
    """Solve ``linear(x) = right`` by conjugate residuals; also return the relative residual."""
    target, unravel = ravel_pytree(right)
    size = jnp.maximum(jnp.linalg.norm(target), TINY)

    def advance(state: _State) -> _State:
        # Go along the residual, less the part whose image the earlier steps have covered.
        image = ravel_pytree(linear(unravel(state.residual)))[0]
        overlap = state.images @ image
        image -= overlap @ state.images
        length = jnp.linalg.norm(image)
        image /= length
        direction = (state.residual - overlap @ state.directions) / length
        distance = image @ state.residual
        return _State(
            solution=state.solution + distance * direction,
            residual=state.residual - distance * image,
            directions=state.directions.at[state.steps].set(direction),
            images=state.images.at[state.steps].set(image),
            steps=state.steps + 1,
        )

    def goes_on(state: _State) -> Array:
        return (jnp.linalg.norm(state.residual) > tolerance * size) & (state.steps < max_steps)

    empty = jnp.zeros((max_steps, len(target)))
    first = _State(jnp.zeros_like(target), target, empty, empty, jnp.array(0))
    last = jax.lax.while_loop(goes_on, advance, first)
    return unravel(last.solution), jnp.linalg.norm(last.residual) / size
