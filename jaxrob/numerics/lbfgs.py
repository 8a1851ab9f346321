"""L-BFGS, for more parameters than a Hessian at every step can afford."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrob.numerics.arrays import AnyArray

_MAX_STEPS = 60
_FARTHEST_BOUNDED = 3.0


def approach(
    total: Callable[[Array], Array], start: Array, free: Array, bounded: AnyArray
) -> Array:
    """A point near the minimum, from which one or two Newton steps finish."""
    import optax

    def place(move: Array) -> Array:
        # A line search could leap over a minimum to where a scale collapses.
        return start + free * jnp.where(bounded, _FARTHEST_BOUNDED * jnp.tanh(move / 10), move)

    def value(move: Array) -> Array:
        return total(place(move))

    solver, value_and_slope = optax.lbfgs(), optax.value_and_grad_from_state(value)

    def advance(carry: tuple[Array, Any, Array]) -> tuple[Array, Any, Array]:
        move, state, _ = carry
        before, slope = value_and_slope(move, state=state)
        step, state = solver.update(slope, state, move, value=before, grad=slope, value_fn=value)
        gains = before - optax.tree.get(state, "value") > 1e-12 * jnp.abs(before)
        return jnp.where(gains, move + step, move), state, gains

    origin = jnp.zeros_like(start)
    move, _, _ = jax.lax.while_loop(
        lambda carry: carry[2] & (optax.tree.get(carry[1], "count") < _MAX_STEPS),
        advance,
        (origin, solver.init(origin), jnp.array(True)),
    )
    return place(move)
