"""The largest sum of logarithms of affine functions: the dual problem of empirical likelihood."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrob.numerics.arrays import TINY
from jaxrob.numerics.elimination import solve_made_positive
from jaxrob.numerics.matrices import diagonal, matmul
from jaxrob.numerics.select import code_of, first_that_holds, is_code
from jaxrob.status import Status

_MAX_STEPS = 500  # near the hull each step only doubles the multipliers
_FARTHEST = 1e13  # beyond which zero is on the hull, to rounding
_SMALL_GAIN = 1e-6  # two steps follow one of this gain, and each squares the error
_SAFE_FALL = 0.6  # a whole step still gains if no logarithm's argument falls by a larger share


class _State(NamedTuple):
    multipliers: Array
    status: Array
    steps: Array


def most_log_sum(columns: Array, weights: Array) -> Array:
    """The maximum over ℓ of Σ wⱼ·log(1 + ℓᵀgⱼ), where the gⱼ are the columns of a matrix.

    It is infinite unless zero is inside their convex hull. Its first two derivatives are exact.
    """
    counted = jnp.where(weights > 0, columns, 0.0)
    last = _solve(*jax.lax.stop_gradient((counted, weights)))
    is_found = is_code(last.status, Status.CONVERGED)
    shifts = matmul(jnp.where(is_found, last.multipliers, 0.0)[None], columns)[0]
    shifts = jnp.where(shifts > -1, shifts, 0.0)  # of columns without weight
    # What one more Newton step would gain carries the multipliers' share of the derivatives.
    _, gain = _newton_step(columns / (1 + shifts), weights)
    value = jnp.where(is_found, jnp.log1p(shifts) @ weights + gain / 2, jnp.nan)
    return jnp.where(is_code(last.status, Status.RUNS_AWAY), jnp.inf, value)


def _newton_step(scaled: Array, weights: Array) -> tuple[Array, Array]:
    """The step, and twice what it gains. Some of the equations may repeat others."""
    gradient = scaled @ weights
    hessian = (scaled * weights) @ scaled.T
    scales = jax.lax.rsqrt(diagonal(hessian) + TINY**2)
    unit_hessian = scales * hessian * scales[:, None]
    step = scales * solve_made_positive(unit_hessian, scales * gradient)[0]
    return step, jnp.sum(step * gradient)


def _solve(columns: Array, weights: Array) -> _State:
    small_gain = _SMALL_GAIN * jnp.max(weights).clip(max=1.0)

    def advance(state: _State) -> _State:
        scaled = columns / (1 + matmul(state.multipliers[None], columns))
        step, gain = _newton_step(scaled, weights)
        # The largest share by which the step lowers an argument. If none falls, the step is the
        # normal of a plane that has every point on one side.
        fall = -jnp.min(matmul(step[None], scaled))
        endings = {
            Status.NOT_FINITE: jnp.isnan(gain),
            Status.CONVERGED: gain < small_gain,
            Status.RUNS_AWAY: (fall <= 1 / _FARTHEST) | (state.steps == _MAX_STEPS),
        }
        # At the length 1/(1 + fall) the sum is sure to be still rising.
        step /= jnp.where(fall < _SAFE_FALL, 1.0, 1 + fall)
        status = first_that_holds(endings, Status.OUT_OF_STEPS)
        return _State(state.multipliers + step, status, state.steps + 1)

    first = _State(jnp.zeros(len(columns)), code_of(Status.OUT_OF_STEPS), jnp.array(0))
    return jax.lax.while_loop(lambda s: is_code(s.status, Status.OUT_OF_STEPS), advance, first)
