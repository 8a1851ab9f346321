"""Damped Newton minimisation, whose steps and tolerances do not depend on units."""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrob.numerics.arrays import AnyArray
from jaxrob.numerics.fingerprints import OWN_RULE
from jaxrob.numerics.lbfgs import approach
from jaxrob.numerics.matrices import diagonal
from jaxrob.numerics.select import choose, first_that_holds

_SINGULAR = 1e-13  # the smallest pivot of a Hessian with a unit diagonal that is not rounding
_SETTLED = 0.2  # the most that the curvature may change over the last step; a runaway's is e − 1
_LONGEST_BOUNDED_STEP = 2.0
_MOST_FOR_NEWTON = 200  # parameters; with more, L-BFGS goes most of the way


class Outcome(IntEnum):
    """How a minimisation ended."""

    CONVERGED = 0
    OUT_OF_STEPS = 1
    FLAT = 2  # stationary, without curvature in some direction
    RUNS_AWAY = 3  # still falling, ever more slowly
    STUCK = 4  # no step along the descent direction gains
    NOT_FINITE = 5
    FAR_ENOUGH = 6  # for the caller


class Quadratic(NamedTuple):
    """A sum near a point."""

    value: Array
    magnitude: Array  # the sum of the terms' absolute values, which sets the rounding
    gradient: Array
    hessian: Array


class Minimum(NamedTuple):
    """Where a minimisation ended."""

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


class _State(NamedTuple):
    found: Minimum
    step: Array
    gain: Array  # twice what the step would gain, were the sum quadratic
    bends: Array  # the Hessian's diagonal, and its least pivot
    length: Array  # the share of the step to try next
    refusals: Array  # in a row
    quiet_steps: Array  # in a row, whose gain was lost in rounding
    steps: Array


def minimise(
    terms: Callable[[Array], Array],
    start: Array,
    *,
    bounded: AnyArray,
    free: Array | None = None,
    max_steps: Array | int = 300,
    expansion: Callable[[Array], Quadratic] | None = None,
    enough: Callable[[Array, Array, Array], Array] | None = None,
) -> Minimum:
    """Minimise the sum of ``terms`` over the ``free`` coordinates.

    ``bounded`` marks coordinates on a log or logit scale, where a long step is never safe.
    ``enough(next point, gain, hessian)`` may stop it early, where the sum is convex.
    """
    moving = jnp.ones(len(start), dtype=bool) if free is None else free
    identity = jnp.eye(len(start))
    if len(start) > _MOST_FOR_NEWTON:
        start = approach(lambda at: jnp.sum(terms(at)), start, moving, bounded)

    def advance(state: _State) -> _State:
        point = state.found.point + state.length * state.step
        value, magnitude, gradient, hessian = (
            expansion(point) if expansion else expand(terms, point)
        )
        gradient = jnp.where(moving, gradient, 0.0)
        hessian = jnp.where(moving & moving[:, None], hessian, identity)
        curvature = jnp.abs(diagonal(hessian))
        units = jax.lax.rsqrt(jnp.where(curvature > 0, curvature, 1.0))
        scaled, least = _downhill(units * hessian * units[:, None], units * gradient)
        step = -units * scaled * moving
        gain, convex = -jnp.sum(step * gradient), least > _SINGULAR

        # What the rounding of the point itself, and of the sum, can hide.
        blur = jnp.sum(moving * curvature * (1e-15 * point) ** 2)
        quiet = gain <= 100 * (1e-14 * magnitude + jnp.sqrt(blur * magnitude) + blur)
        # Where the gains shrink quadratically, the next one can be foretold.
        closing = (gain < 1e-3 * state.gain) & (state.length == 1) & (gain < 1e-10 * magnitude)
        exact = (gain <= 1e-22 * magnitude + 100 * blur) | (
            closing & ((state.quiet_steps > 0) | (gain**3 <= 1e-20 * magnitude * state.gain**2))
        )
        # Far out on a slope that only flattens, gains vanish too, but the curvature keeps falling.
        bends = jnp.append(curvature, least)
        is_settled = jnp.all(jnp.abs(bends - state.bends) <= _SETTLED * bends)
        quiet_steps = jnp.where(quiet, state.quiet_steps + 1, 0)
        endings = {
            Outcome.NOT_FINITE: ~jnp.isfinite(value + gain),
            Outcome.FLAT: quiet & ~convex,
            Outcome.CONVERGED: convex & exact & is_settled,
            Outcome.RUNS_AWAY: quiet_steps > 8,
        }
        if enough:
            endings[Outcome.FAR_ENOUGH] = convex & enough(point + step, gain, hessian)
        outcome = first_that_holds(endings, Outcome.OUT_OF_STEPS)

        # Lengthen the steps while they gain more than a quadratic would, and stay as long.
        fall = state.found.value - value
        lagging = convex & ~quiet & (state.length >= 1) & (fall > 0.6 * state.gain)
        lagging &= jnp.sum(step * state.step * curvature) > 0.7 * jnp.sum(state.step**2 * curvature)
        longest = _LONGEST_BOUNDED_STEP / jnp.max(jnp.abs(step) * bounded)
        length = jnp.minimum(jnp.where(lagging, 2 * state.length, 1.0), longest)
        taken = _State(
            Minimum(point, value, outcome),
            step,
            gain,
            bends,
            length,
            0 * state.refusals,
            quiet_steps,
            state.steps + 1,
        )

        stuck = first_that_holds({Outcome.STUCK: state.length < 1e-30}, Outcome.OUT_OF_STEPS)
        refused = state._replace(
            found=state.found._replace(outcome=stuck),
            length=state.length * jnp.where(state.refusals < 3, 0.3, 0.03),
            refusals=state.refusals + 1,
            steps=state.steps + 1,
        )
        gains = (fall > 1e-4 * state.length * state.gain) | (state.quiet_steps > 0)
        return choose((state.steps == 0) | (gains & jnp.isfinite(value + gain)), taken, refused)

    zero, none = jnp.zeros(()), jnp.array(0)
    first = Minimum(start, zero, jnp.array(int(Outcome.OUT_OF_STEPS)))
    last = jax.lax.while_loop(
        lambda state: (
            (state.found.outcome == int(Outcome.OUT_OF_STEPS)) & (state.steps < max_steps)
        ),
        advance,
        _State(
            first, jnp.zeros_like(start), zero, jnp.zeros(len(start) + 1), zero, none, none, none
        ),
    )
    point, value, outcome = last.found
    finishes = (outcome == int(Outcome.CONVERGED)) | (outcome == int(Outcome.FAR_ENOUGH))
    point = jnp.where(finishes, point + jnp.minimum(last.length, 1.0) * last.step, point)
    return Minimum(point, value - jnp.where(finishes, last.gain / 2, 0.0), outcome)


def _downhill(hessian: Array, gradient: Array) -> tuple[Array, Array]:
    """H⁻¹g for a unit diagonal, by elimination; and the least pivot.

    Where H is not positive, Gill and Murray's pivots make it so. LAPACK would keep XLA from
    compiling a small loop whole.
    """
    places = jnp.arange(len(gradient))
    bound = jnp.maximum(jnp.max(jnp.abs(hessian)) / len(gradient), 1.0)

    def eliminate(j: Array, table: Array) -> Array:
        """The last two columns are g, and the pivots so far."""
        row, here = table[j], (places == j)[:, None]
        largest = jnp.max(jnp.where(places > j, row[:-2] ** 2, 0.0)) / bound
        pivot = jnp.maximum(jnp.maximum(jnp.abs(row[j]), largest), _SINGULAR / 10)
        reduced = jnp.where(here, row, table * pivot - table[:, j, None] * row) / pivot
        return jnp.where(is_last, jnp.where(here, row[j], table), reduced)

    table = jnp.column_stack([hessian, gradient, gradient])
    is_last = np.arange(len(places) + 2) > len(places)
    table = jax.lax.fori_loop(0, len(places), eliminate, table)
    return table[:, -2], jnp.min(table[:, -1])


def implicit(equations: Callable[[Array], Array], solution: Array) -> Array:
    """``solution``, with the derivative that keeps ``equations`` at zero as their inputs change."""

    def solve_linear(linear: Callable[[Array], Array], right: Array) -> Array:
        return jnp.linalg.inv(jax.jacfwd(linear)(jnp.zeros(len(solution)))) @ right

    with jax.named_scope(OWN_RULE):
        return jax.lax.custom_root(equations, solution, lambda _, found: found, solve_linear)
