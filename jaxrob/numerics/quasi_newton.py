"""Minimises a sum whose slope may jump, as a pinball loss's does.

This is BFGS with a weak Wolfe line search. It closes in on a kink at a steady rate, since its
metric shrinks across the kink and stays wide along it.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxrob.numerics.newton import LONGEST_BOUNDED_STEP, Minimum
from jaxrob.numerics.select import choose, code_of, first_that_holds, is_code
from jaxrob.status import Status

_EVALUATIONS = 600  # at most; and for each parameter, as each may end on a kink of its own...
_MORE_FOR_EACH = 300
_ARMIJO = 1e-4  # the customary share of its promise that a step has to keep
_WOLFE = 0.5  # a step must also take off this share of the slope, which shows it a kink
_ROUNDING = 1e-15  # of a sum, relative to the sum of its terms' sizes
_LENGTHENING = 4.0
# A start is often exactly on a kink, where autodiff's slope leads nowhere. In the first metric:
_JOLT = 0.01


class _Point(NamedTuple):
    place: Array
    value: Array
    magnitude: Array
    gradient: Array


class _State(NamedTuple):
    here: _Point
    metric: Array  # which stands in for the inverse Hessian
    length: Array  # the multiple of the step to try next
    too_short: Array
    too_long: Array
    status: Array
    evaluations: Array


def minimise_kinked(
    terms: Callable[[Array], Array],
    start: Array,
    root: Array,
    bounded: NDArray,
    enough: Array | float = 0.0,
) -> Minimum:
    """Minimise the sum of ``terms``, by moves along the columns of ``root``.

    Each column should be roughly a standard error long. ``bounded`` is as in `minimise`. It stops
    early after a step that promised less than ``enough``.
    """

    def total(place: Array) -> tuple[Array, Array]:
        values = terms(place)
        return jnp.sum(values), jnp.sum(jnp.abs(values))

    def advance(state: _State) -> _State:
        here = state.here
        move = -state.metric @ here.gradient
        gain = -move @ here.gradient
        longest = LONGEST_BOUNDED_STEP / jnp.max(jnp.abs(move) * bounded)
        length = jnp.minimum(state.length, longest)
        place = here.place + length * move
        (value, magnitude), gradient = jax.value_and_grad(total, has_aux=True)(place)
        there = _Point(place, value, magnitude, gradient)

        is_first = state.evaluations == 0
        is_finite = jnp.isfinite(value + jnp.sum(gradient))
        falls = is_finite & (value < here.value - _ARMIJO * length * gain)
        flattens = (-move @ gradient < _WOLFE * gain) | (length == longest)
        too_short = jnp.where(falls, length, state.too_short)
        too_long = jnp.where(falls, state.too_long, length)
        width = too_long - too_short
        is_pinned = width * gain <= _ROUNDING * here.magnitude
        is_taken = is_first | (falls & flattens)
        endings = {
            Status.NOT_FINITE: is_first & ~is_finite,
            Status.CONVERGED: ~is_taken & is_pinned,
            Status.FAR_ENOUGH: is_taken & ~is_first & (gain < enough),
        }
        status = first_that_holds(endings, Status.OUT_OF_STEPS)

        next_length = jnp.where(jnp.isinf(width), _LENGTHENING * length, too_short + width / 2)
        searching = _State(here, state.metric, next_length, too_short, too_long, status, 0 * status)
        taken = _setting_out(there, _updated(state.metric, here, there))._replace(status=status)
        return choose(is_taken, taken, searching)._replace(evaluations=state.evaluations + 1)

    def goes_on(state: _State) -> Array:
        is_left = state.evaluations < _EVALUATIONS + _MORE_FOR_EACH * len(start)
        return is_code(state.status, Status.OUT_OF_STEPS) & is_left

    jolt = _JOLT * root @ np.sin(np.arange(1, root.shape[1] + 1) ** 2)
    jolt /= jnp.maximum(jnp.max(jnp.abs(jolt) * bounded) / _JOLT, 1.0)
    zero = jnp.zeros(())
    first = _setting_out(_Point(start + jolt, zero, zero, jnp.zeros_like(start)), root @ root.T)
    last = jax.lax.while_loop(goes_on, advance, first)
    return Minimum(last.here.place, last.here.value, last.status)


def _setting_out(here: _Point, metric: Array) -> _State:
    one = jnp.ones(())
    status = code_of(Status.OUT_OF_STEPS)
    return _State(here, metric, one, 0 * one, jnp.inf * one, status, 0 * status)


def _updated(metric: Array, old: _Point, new: _Point) -> Array:
    move = new.place - old.place
    change = new.gradient - old.gradient
    bend = move @ change
    image = metric @ change
    # Written so, it stays exactly symmetric.
    shared = jnp.outer(move, (1 + change @ image / bend) * move / 2 - image) / bend
    return jnp.where(bend > 0, metric + (shared + shared.T), metric)
