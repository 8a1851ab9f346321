"""The largest sum of logarithms of affine functions: the dual problem of empirical likelihood."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrob.numerics.matrices import matmul, solve_positive

_MAX_STEPS = 500
_FARTHEST = 1e13  # beyond which zero is on the hull, to rounding
_SEARCHING, _FOUND, _UNBOUNDED = range(3)


def most_log_sum(columns: Array, weights: Array) -> Array:
    """The maximum over ℓ of Σ wⱼ·log(1 + ℓᵀgⱼ), where the gⱼ are the columns of a matrix.

    It is infinite unless zero is inside their convex hull. Its first two derivatives are exact.
    """
    counted = jnp.where(weights > 0, columns, 0.0)
    multipliers, outcome = _solve(*jax.lax.stop_gradient((counted, weights)))
    shifts = matmul(jnp.where(outcome == _FOUND, multipliers, 0.0)[None], columns)[0]
    shifts = jnp.where(shifts > -1, shifts, 0.0)  # of columns without weight
    # What one more Newton step would gain carries the multipliers' share of the derivatives.
    gain = _newton(columns / (1 + shifts), weights)[1]
    value = jnp.log1p(shifts) @ weights + gain / 2
    return jnp.where(outcome == _UNBOUNDED, jnp.inf, jnp.where(outcome == _FOUND, value, jnp.nan))


def _newton(scaled: Array, weights: Array) -> tuple[Array, Array]:
    """The step, and twice its gain. A ridge lets some of the equations repeat others."""
    gradient, hessian = scaled @ weights, (scaled * weights) @ scaled.T
    step = solve_positive(hessian + jnp.eye(len(scaled)) * (1e-15 * hessian + 1e-300), gradient)
    return step, jnp.sum(step * gradient)


def _solve(columns: Array, weights: Array) -> tuple[Array, Array]:
    def advance(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        multipliers, _, steps = state
        scaled = columns / (1 + matmul(multipliers[None], columns))
        step, gain = _newton(scaled, weights)
        # With each argument changing by a share r, the sum still rises at a length 1/(1 − min r),
        # and a whole step gains if min r > −0.6. If no argument falls, the step is the normal of a
        # plane that has every point on one side.
        fall = -jnp.min(matmul(step[None], scaled))
        unbounded = (fall <= 1 / _FARTHEST) | (steps == _MAX_STEPS)
        outcome = jnp.where(gain < small, _FOUND, jnp.where(unbounded, _UNBOUNDED, _SEARCHING))
        step /= jnp.where(fall < 0.6, 1.0, 1 + fall)
        return multipliers + step, jnp.where(jnp.isnan(gain), -1, outcome), steps + 1

    small = 1e-6 * jnp.max(weights).clip(max=1.0)
    first = jnp.zeros(len(columns)), jnp.array(_SEARCHING), jnp.array(0)
    return jax.lax.while_loop(lambda state: state[1] == _SEARCHING, advance, first)[:2]
