"""An iterative linear solver that says how well it did, which JAX's own GMRES does not."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree


def least_residual(
    linear: Callable[[Any], Any], right: Any, tolerance: float, max_steps: int
) -> tuple[Any, Array]:
    """Solve ``linear(x) = right`` by conjugate residuals; also return the relative residual."""
    target, unravel = ravel_pytree(right)
    size = jnp.maximum(jnp.linalg.norm(target), 1e-100)

    def advance(state: Any) -> Any:
        x, residual, directions, images, count = state
        image = ravel_pytree(linear(unravel(residual)))[0]
        overlap = images @ image
        direction, image = residual - overlap @ directions, image - overlap @ images
        length = jnp.linalg.norm(image)
        direction, image = direction / length, image / length
        step = image @ residual
        directions, images = directions.at[count].set(direction), images.at[count].set(image)
        return x + step * direction, residual - step * image, directions, images, count + 1

    empty = jnp.zeros((max_steps, len(target)))
    x, residual, *_ = jax.lax.while_loop(
        lambda state: (jnp.linalg.norm(state[1]) > tolerance * size) & (state[4] < max_steps),
        advance,
        (jnp.zeros_like(target), target, empty, empty, jnp.array(0)),
    )
    return unravel(x), jnp.linalg.norm(residual) / size
