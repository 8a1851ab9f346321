"""Damped Newton minimisation, whose steps and tolerances do not depend on units.

A step's *gain* is gᵀH⁻¹g, which is twice what it would take off the sum if that were quadratic.
Gains are judged against the sum's *magnitude*, the sum of its terms' absolute values.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from numpy.typing import NDArray

from jaxrob.numerics.elimination import SINGULAR, solve_made_positive
from jaxrob.numerics.fingerprints import OWN_RULE
from jaxrob.numerics.lbfgs import approach
from jaxrob.numerics.matrices import diagonal
from jaxrob.numerics.select import choose, code_of, first_that_holds, is_code
from jaxrob.status import Status

MAX_STEPS = 300  # a smooth loss needs dozens at most, even from a poor start
_MOST_FOR_NEWTON = 200  # parameters; with more a Hessian is dear, so L-BFGS goes most of the way

# When to stop.
_POINT_ROUNDING = 1e-15  # of a float, relative to its size
_SUM_ROUNDING = 1e-14  # of a long sum, relative to its magnitude
_SAFETY = 100  # both of those are only estimates
_EXACT = 1e-22  # a gain this small leaves about 11 digits right, and the last step adds more
_CLOSING = 1e-3  # a gain that falls by this factor in one step shows quadratic convergence...
_CLOSE = 1e-10  # ...provided that it is already this small
_FORETOLD_EXACT = 1e-20  # the next gain is then known, and need not be seen if it is below this
_SETTLED = 0.2  # the most that the curvature may change over the last step; a runaway's is e − 1
_MOST_QUIET_STEPS = 8  # a minimum settles well within so many steps whose gains are all rounding

# At the edge of a bounded coordinate's range.
_LEAST_RUNNING_STEP = 0.1  # Newton's step is 1/k, where the sum falls like the kth power of a gap
_STEPS_BACK = 2 * _MOST_QUIET_STEPS  # from there a slope shows again, which may lead back inside

# How far to step.
LONGEST_BOUNDED_STEP = 2.0  # on a log or logit scale; more could leap to a collapsed scale
_ARMIJO = 1e-4  # the customary share of its promise that a step has to keep
_OUTRUNS = 0.6  # a quadratic falls by half of the gain, so more shows that steps are too short
_SAME_WAY = 0.7  # the least part of the last step that the next must repeat to be lengthened
_GENTLE_CUTS = 3  # after so many refusals in a row, the step was wrong by orders of magnitude
_GENTLE_CUT = 0.3
_HARD_CUT = 0.03
_SHORTEST = 1e-30  # a Hessian that has nearly vanished gives steps that are too long by so much


class Quadratic(NamedTuple):
    """A sum near a point."""

    value: Array
    magnitude: Array
    gradient: Array
    hessian: Array


class Minimum(NamedTuple):
    """Where a minimisation ended."""

    point: Array
    value: Array
    status: Array

    @property
    def converged(self) -> Array:
        """Whether it is a minimum."""
        return is_code(self.status, Status.CONVERGED)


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


class _Step(NamedTuple):
    """Newton's step from a point."""

    move: Array
    gain: Array
    curvatures: Array  # the size of the Hessian's diagonal
    least_pivot: Array  # of the Hessian, once that diagonal is scaled to 1

    @property
    def is_convex(self) -> Array:
        return self.least_pivot > SINGULAR


class _State(NamedTuple):
    found: Minimum
    step: _Step  # from there
    length: Array  # the multiple of that step to try next
    refusals: Array  # in a row
    quiet_steps: Array  # in a row, whose gain was lost in rounding
    steps: Array


def minimise(
    terms: Callable[[Array], Array],
    start: Array,
    *,
    bounded: NDArray,
    free: Array | None = None,
    max_steps: Array | int = MAX_STEPS,
    expansion: Callable[[Array], Quadratic] | None = None,
    enough: Callable[[Array, Array, Array], Array] | None = None,
    may_end_on_edge: bool = False,
) -> Minimum:
    """Minimise the sum of ``terms`` over the ``free`` coordinates.

    ``bounded`` marks coordinates on a log or logit scale, where a long step is never safe.
    ``enough(next point, gain, hessian)`` may stop it early, where the sum is convex.
    If it ``may_end_on_edge``, a run to a bounded coordinate's edge ends just short of that.
    """
    moving = jnp.ones(len(start), dtype=bool) if free is None else free
    if len(start) > _MOST_FOR_NEWTON:
        start = approach(lambda at: jnp.sum(terms(at)), start, moving, bounded)

    def advance(state: _State) -> _State:
        point = state.found.point + state.length * state.step.move
        here = _restricted(expansion(point) if expansion else expand(terms, point), moving)
        step = _newton_step(here, moving)
        is_finite = jnp.isfinite(here.value + step.gain)

        # How much gain the rounding of the point itself can hide, and then that of the sum too.
        blur = jnp.sum(moving * step.curvatures * (_POINT_ROUNDING * point) ** 2)
        noise = _SUM_ROUNDING * here.magnitude + jnp.sqrt(blur * here.magnitude) + blur
        is_quiet = step.gain <= _SAFETY * noise
        quiet_steps = jnp.where(is_quiet, state.quiet_steps + 1, 0)
        endings = {
            Status.NOT_FINITE: ~is_finite,
            Status.FLAT: is_quiet & ~step.is_convex,
            Status.CONVERGED: _has_converged(state, step, here.magnitude, blur),
            Status.RUNS_AWAY: quiet_steps > _MOST_QUIET_STEPS,
        }
        if enough:
            is_enough = enough(point + step.move, step.gain, here.hessian)
            endings[Status.FAR_ENOUGH] = step.is_convex & is_enough

        fall = state.found.value - here.value
        lags = ~is_quiet & _lags(state, step, fall)
        longest = LONGEST_BOUNDED_STEP / jnp.max(jnp.abs(step.move) * bounded)
        taken = _State(
            found=Minimum(point, here.value, first_that_holds(endings, Status.OUT_OF_STEPS)),
            step=step,
            length=jnp.minimum(jnp.where(lags, 2 * state.length, 1.0), longest),
            refusals=0 * state.refusals,
            quiet_steps=quiet_steps,
            steps=state.steps + 1,
        )
        # A quiet step cannot be judged by its fall, so it is trusted.
        gains = (fall > _ARMIJO * state.length * state.step.gain) | (state.quiet_steps > 0)
        return choose((state.steps == 0) | (gains & is_finite), taken, _refused(state))

    def goes_on(state: _State) -> Array:
        return is_code(state.found.status, Status.OUT_OF_STEPS) & (state.steps < max_steps)

    last = jax.lax.while_loop(goes_on, advance, _setting_out(start))
    if not may_end_on_edge:
        return _finished(last)
    runs_to_edge = is_code(last.found.status, Status.RUNS_AWAY)
    runs_to_edge &= jnp.max(jnp.abs(last.step.move) * bounded) > _LEAST_RUNNING_STEP
    short_of_edge = last.found.point - _STEPS_BACK * last.step.move
    on_edge = Minimum(short_of_edge, last.found.value, code_of(Status.ON_EDGE))
    return choose(runs_to_edge, on_edge, _finished(last))


def _setting_out(start: Array) -> _State:
    zero = jnp.zeros(())
    never = jnp.array(0)
    return _State(
        found=Minimum(start, zero, code_of(Status.OUT_OF_STEPS)),
        step=_Step(jnp.zeros_like(start), zero, jnp.zeros_like(start), zero),
        length=zero,
        refusals=never,
        quiet_steps=never,
        steps=never,
    )


def _restricted(here: Quadratic, moving: Array) -> Quadratic:
    """With no slope and a unit curvature in the coordinates that are held."""
    return here._replace(
        gradient=jnp.where(moving, here.gradient, 0.0),
        hessian=jnp.where(moving & moving[:, None], here.hessian, jnp.eye(len(moving))),
    )


def _newton_step(here: Quadratic, moving: Array) -> _Step:
    curvatures = jnp.abs(diagonal(here.hessian))
    scales = jax.lax.rsqrt(jnp.where(curvatures > 0, curvatures, 1.0))
    scaled_hessian = scales * here.hessian * scales[:, None]
    scaled_move, least_pivot = solve_made_positive(scaled_hessian, scales * here.gradient)
    move = -scales * scaled_move * moving
    return _Step(move, -jnp.sum(move * here.gradient), curvatures, least_pivot)


def _has_converged(state: _State, step: _Step, magnitude: Array, blur: Array) -> Array:
    last = state.step
    is_exact = step.gain <= _EXACT * magnitude + _SAFETY * blur

    # Where the gains shrink quadratically, the next one can be foretold, which saves a step.
    is_closing = (state.length == 1) & (step.gain < _CLOSING * last.gain)
    is_closing &= step.gain < _CLOSE * magnitude
    next_is_exact = step.gain**3 <= _FORETOLD_EXACT * magnitude * last.gain**2
    is_exact |= is_closing & (next_is_exact | (state.quiet_steps > 0))

    # Far out on a slope that only flattens, gains vanish too, but the curvature keeps falling.
    bends = jnp.append(step.curvatures, step.least_pivot)
    last_bends = jnp.append(last.curvatures, last.least_pivot)
    is_settled = jnp.all(jnp.abs(bends - last_bends) <= _SETTLED * bends)
    return step.is_convex & is_exact & is_settled


def _lags(state: _State, step: _Step, fall: Array) -> Array:
    """Whether steps are too short, as they are down an exponential: each is like the last."""
    last = state.step
    outruns = (state.length >= 1) & (fall > _OUTRUNS * last.gain)
    overlap = jnp.sum(step.move * last.move * step.curvatures)
    goes_same_way = overlap > _SAME_WAY * jnp.sum(last.move**2 * step.curvatures)
    return step.is_convex & outruns & goes_same_way


def _refused(state: _State) -> _State:
    status = first_that_holds({Status.STUCK: state.length < _SHORTEST}, Status.OUT_OF_STEPS)
    return state._replace(
        found=state.found._replace(status=status),
        length=state.length * jnp.where(state.refusals < _GENTLE_CUTS, _GENTLE_CUT, _HARD_CUT),
        refusals=state.refusals + 1,
        steps=state.steps + 1,
    )


def _finished(state: _State) -> Minimum:
    """Near a minimum the last step can be taken unseen."""
    point, value, status = state.found
    is_near = is_code(status, Status.CONVERGED) | is_code(status, Status.FAR_ENOUGH)
    point = jnp.where(is_near, point + jnp.minimum(state.length, 1.0) * state.step.move, point)
    return Minimum(point, value - jnp.where(is_near, state.step.gain / 2, 0.0), status)


def implicit(equations: Callable[[Array], Array], solution: Array) -> Array:
    """``solution``, with the derivative that keeps ``equations`` at zero as their inputs change."""

    def solve_linear(linear: Callable[[Array], Array], right: Array) -> Array:
        return jnp.linalg.inv(jax.jacfwd(linear)(jnp.zeros(len(solution)))) @ right

    with jax.named_scope(OWN_RULE):
        return jax.lax.custom_root(equations, solution, lambda _, found: found, solve_linear)
