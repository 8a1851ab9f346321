"""Damped Newton minimisation, whose steps and tolerances do not depend on units."""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrob.numerics.arrays import AnyArray
from jaxrob.numerics.matrices import eigh
from jaxrob.numerics.select import first_that_holds

_SINGULAR = 1e-13  # the smallest eigenvalue of a Hessian with a unit diagonal that is not rounding
_LONGEST_BOUNDED_STEP = 2.0


class Outcome(IntEnum):
    """How a minimisation ended."""

    CONVERGED = 0
    OUT_OF_STEPS = 1
    FLAT = 2  # stationary, without curvature in some direction
    RUNS_AWAY = 3  # still falling, ever more slowly
    STUCK = 4  # no step along the descent direction gains
    NOT_FINITE = 5


class Quadratic(NamedTuple):
    """A sum near a point."""

    value: Array
    magnitude: Array  # the sum of the terms' absolute values, which sets the rounding
    gradient: Array
    hessian: Array


class Minimum(NamedTuple):
    """Where a minimisation ended. The value is from just before the last, tiny step."""

    point: Array
    value: Array
    outcome: Array


def expand(terms: Callable[[Array], Array], point: Array) -> Quadratic:
    """The sum of ``terms`` to second order."""

    def total(at: Array) -> tuple[Array, tuple[Array, Array]]:
        values = terms(at)
        return jnp.sum(values), (jnp.sum(values), jnp.sum(jnp.abs(values)))

    def slope(at: Array) -> tuple[Array, tuple[Array, ...]]:
        gradient, sums = jax.grad(total, has_aux=True)(at)
        return gradient, (*sums, gradient)

    hessian, (value, magnitude, gradient) = jax.jacfwd(slope, has_aux=True)(point)
    return Quadratic(value, magnitude, gradient, hessian)


def minimise(
    terms: Callable[[Array], Array],
    start: Array,
    *,
    bounded: AnyArray,
    free: Array | None = None,
    max_steps: Array | int = 200,
    expansion: Callable[[Array], Quadratic] | None = None,
) -> Minimum:
    """Minimise the sum of ``terms`` over the ``free`` coordinates.

    ``bounded`` marks coordinates on a log or logit scale, where a long step is never safe.
    """
    moving = jnp.ones(len(start), dtype=bool) if free is None else free
    identity = jnp.eye(len(start))

    def advance(state: tuple[Minimum, Array, Array, Array]) -> tuple[Minimum, Array, Array, Array]:
        (point, _, _), last_gain, quiet_steps, count = state
        value, magnitude, gradient, hessian = (
            expansion(point) if expansion else expand(terms, point)
        )
        gradient = jnp.where(moving, gradient, 0.0)
        hessian = jnp.where(moving & moving[:, None], hessian, identity)
        curvature = jnp.abs(jnp.diag(hessian))
        units = jax.lax.rsqrt(jnp.where(curvature > 0, curvature, 1.0))
        values, vectors = eigh(units * hessian * units[:, None])
        along = (units * gradient) @ vectors
        step = -units * (vectors @ (along / jnp.maximum(jnp.abs(values), _SINGULAR / 10))) * moving
        gain = -gradient @ step

        # What the rounding of the point itself, and of the sum, can hide.
        blur = jnp.sum(moving * curvature * (1e-15 * point) ** 2)
        noise = 1e-14 * magnitude + jnp.sqrt(blur * magnitude) + blur
        quiet = gain <= 100 * noise
        exact = (gain <= 1e-22 * magnitude + 100 * blur) | (
            (quiet_steps > 0) & (gain < 1e-3 * last_gain)
        )
        longest = _LONGEST_BOUNDED_STEP / jnp.max(jnp.abs(step) * bounded)
        length = _line_search(
            lambda t: jnp.sum(terms(point + t * step)) - value, gain, longest, quiet, values[0] > 0
        )
        quiet_steps = jnp.where(quiet, quiet_steps + 1, 0)
        conditions = {
            Outcome.NOT_FINITE: ~jnp.isfinite(value + gain),
            Outcome.FLAT: quiet & (values[0] <= _SINGULAR),
            Outcome.CONVERGED: quiet & exact,
            Outcome.RUNS_AWAY: quiet_steps > 8,
            Outcome.STUCK: length == 0,
        }
        outcome = first_that_holds(conditions, Outcome.OUT_OF_STEPS)
        stay = (outcome == int(Outcome.NOT_FINITE)) | (outcome == int(Outcome.FLAT))
        point = jnp.where(stay, point, point + length * step)
        return Minimum(point, value, outcome), gain, quiet_steps, count + 1

    first = Minimum(start, jnp.zeros(()), jnp.array(int(Outcome.OUT_OF_STEPS)))
    return jax.lax.while_loop(
        lambda state: (state[0].outcome == int(Outcome.OUT_OF_STEPS)) & (state[3] < max_steps),
        advance,
        (first, jnp.zeros(()), jnp.array(0), jnp.array(0)),
    )[0]


def _line_search(
    change: Callable[[Array], Array], gain: Array, longest: Array, trusted: Array, convex: Array
) -> Array:
    """Shorten the step until it gains, or double it while it gains more than a quadratic would."""

    def attempt(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        trial, best, lowest, _ = state
        value = change(trial)
        gains = jnp.isfinite(value) & (value < jnp.minimum(lowest, -1e-4 * trial * gain))
        growing = gains & convex & (trial >= 1) & (value < -0.6 * gain) & (2 * trial <= longest)
        shrinking = ~gains & (best == 0) & (trial > 1e-30)
        best, lowest = jnp.where(gains, trial, best), jnp.where(gains, value, lowest)
        return trial * jnp.where(growing, 2.0, 0.3), best, lowest, growing | shrinking

    first = jnp.minimum(1.0, longest)
    start = (first, jnp.where(trusted, first, 0.0), jnp.zeros(()), ~trusted & jnp.isfinite(gain))
    return jax.lax.while_loop(lambda state: state[3], attempt, start)[1]


def implicit(equations: Callable[[Array], Array], solution: Array) -> Array:
    """``solution``, with the derivative that keeps ``equations`` at zero as their inputs change."""

    def solve_linear(linear: Callable[[Array], Array], right: Array) -> Array:
        return jnp.linalg.inv(jax.jacfwd(linear)(jnp.zeros(len(solution)))) @ right

    return jax.lax.custom_root(equations, solution, lambda _, found: found, solve_linear)
