"""L-BFGS, for more parameters than a Hessian at every step can afford."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from numpy.typing import NDArray
lazy import optax

from jaxrob.numerics.arrays import PyTree

_MAX_STEPS = 60  # Newton's method finishes, so this need only get near
_LEAST_GAIN = 1e-12  # relative to the sum; less is rounding
# A line search could leap over a minimum to where a scale collapses. So a coordinate on a log or
# logit scale follows a tanh, which moves it slowly and no further than this.
_FARTHEST_BOUNDED = 3.0
_TANH_WIDTH = 10


class _State(NamedTuple):
    move: Array
    solver: PyTree  # optax's own state
    has_gained: Array


def approach(total: Callable[[Array], Array], start: Array, free: Array, bounded: NDArray) -> Array:
    """A point near the minimum, from which one or two Newton steps finish."""

    def place(move: Array) -> Array:
        tamed = _FARTHEST_BOUNDED * jnp.tanh(move / _TANH_WIDTH)
        return start + free * jnp.where(bounded, tamed, move)

    def value(move: Array) -> Array:
        return total(place(move))

    lbfgs = optax.lbfgs()
    value_and_slope = optax.value_and_grad_from_state(value)

    def advance(state: _State) -> _State:
        before, slope = value_and_slope(state.move, state=state.solver)
        step, solver = lbfgs.update(
            slope, state.solver, state.move, value=before, grad=slope, value_fn=value
        )
        has_gained = before - optax.tree.get(solver, "value") > _LEAST_GAIN * jnp.abs(before)
        return _State(jnp.where(has_gained, state.move + step, state.move), solver, has_gained)

    def goes_on(state: _State) -> Array:
        return state.has_gained & (optax.tree.get(state.solver, "count") < _MAX_STEPS)

    origin = jnp.zeros_like(start)
    first = _State(origin, lbfgs.init(origin), jnp.array(True))
    return place(jax.lax.while_loop(goes_on, advance, first).move)
