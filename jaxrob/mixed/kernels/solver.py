"""Solves the robust scoring equations for one response, in the kernels' coordinates.

The unknowns are log σ and those of each term's `Structure`. A sweep finds the effects at
those values, then takes a scoring step in each; Broyden's method accelerates the sweeps.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrob.mixed.kernels import blocks, effects, scales
from jaxrob.mixed.kernels.blocks import Blocks, Effects
from jaxrob.mixed.kernels.method import Evaluation, Method
from jaxrob.mixed.kernels.problem import Problem
from jaxrob.mixed.kernels.spectrum import Spectrum
from jaxrob.mixed.kernels.structures import ScaleEquation
from jaxrob.numerics.arrays import for_kernel
from jaxrob.numerics.fixed_point import Move, fixed_point
from jaxrob.numerics.select import code_of, first_that_holds, is_code
from jaxrob.progress import Watcher
from jaxrob.status import Status

_MAX_SWEEPS = 400  # most fits need under twenty; the rest is for ridges, measured by Jacobians
_LOWEST_LOG = -1.0  # any negative log(1 + v) means a variance of zero
_LEAST_RATIO = 1e-12  # of the two sides of σ's equation, which keeps its logarithm finite

# When σ has collapsed, for a response whose spread is about 1.
_LEAST_SIGMA = 1e-12
_HIGHEST_LOG = 32.0  # of 1 + v; beyond it the residuals are lost in rounding

# How exactly the equations are solved.
_ROUNDING = 1e-15  # which a large variance or a small σ magnifies...
_MOST_ROUNDING = 1e-3  # ...but which excuses no more than this
_EFFECTS_LAG = 10  # an error in the effects moves the scale equations by far less than itself
_EFFECTS_TOLERANCE = 0.03  # relative to the last step in the scales, and at most

# How far acceleration may move the logarithms.
_REACH = 2.0
_PAST_ZERO = 0.1  # lets a variance land on zero, and not just creep towards it
# Where zero attracts, a variance comes down to its largest root without leaping over it.
_NEARLY_ZERO = 1e-3  # a relative variance from which the DAS methods cannot return
_LARGEST_FALL = 4  # the factor by which it may fall in a sweep
_STILL_FALLING = -0.02  # a step in log σ that shows that the effects look smaller than they are


class State(NamedTuple):
    """What one sweep leaves for the next, and for the result."""

    solution: effects.Solution
    fixed_columns: Effects
    status: Array


class FixedPoint(NamedTuple):
    """The unknowns, and the state of the sweep there."""

    point: Array
    state: State
    sweeps: Array | int


def unpack(problem: Problem, point: Array) -> tuple[Array, list[Spectrum]]:
    """σ and the relative covariances."""
    parts = zip(problem.terms, problem.split(point[1:]), strict=True)
    return jnp.exp(point[0]), [term.structure.spectrum(unknowns) for term, unknowns in parts]


def _limits(logs: Array, sigma_change: Array, zero_attracts: bool) -> tuple[Array, Array]:
    """How low a plain step may take a term's ``logs``, and how far acceleration may move it."""
    variances = jnp.expm1(logs)
    alive = variances > _NEARLY_ZERO
    nearest = jnp.min(jnp.where(alive, logs, 2 * _REACH))
    if not zero_attracts:
        return jnp.array(_LOWEST_LOG), jnp.minimum(nearest + _PAST_ZERO, _REACH)
    # While σ is still falling, wait well above zero.
    waiting = jnp.where(sigma_change < _STILL_FALLING, jnp.minimum(variances, 1.0), 0.0)
    lowest = jnp.log1p(jnp.maximum(variances / _LARGEST_FALL, waiting))
    return jnp.where(alive, lowest, _LOWEST_LOG), jnp.minimum(nearest / 2, _REACH)


def _sweep(
    problem: Problem,
    method: Method,
    products: Blocks,
    y: Array,
    point: Array,
    state: State,
    tolerance: Array | None,
) -> tuple[Move, State]:
    """One sweep. With no ``tolerance`` it starts at a solution, and can be differentiated."""
    sigma, spectra = unpack(problem, point)
    covariances = [spectrum.inner_covariance for spectrum in spectra]
    evaluation = method.evaluate(problem, products, spectra)
    if tolerance is None:
        solution = effects.polish(problem, y, sigma, covariances, state.solution)
    else:
        solution = effects.solve(
            problem, y, sigma, covariances, state.solution, tolerance, evaluation.system
        )
    sigma_bias, *biases = evaluation.biases or [jnp.zeros(())] * (1 + len(spectra))

    # σ goes first, so that the covariances' equations see the loads over its new value.
    change = _log_sigma_step(problem, solution.residuals / sigma, evaluation, sigma_bias)
    unknowns = problem.split(point[1:])
    reaches = [jnp.full(1, _REACH)]
    for i, (term, spectrum) in enumerate(zip(problem.terms, spectra, strict=True)):
        loads = term.of(solution.loads) / (sigma * jnp.exp(change))
        ranked = replace(term, ranks=method.ranks(term))
        balance = scales.level_balance(ranked, spectrum, loads, evaluation.expected.levels[i])
        excess = balance.observed - balance.expected - biases[i]
        load_variances = scales.level_variances(term, spectrum, evaluation.inverse.load_variances)
        logs = term.structure.logs(unknowns[i], spectrum)
        lowest, reach = _limits(logs, change, method.zero_attracts)
        equation = ScaleEquation(term.bounds, excess, load_variances, lowest)
        unknowns[i] = term.structure.step(unknowns[i], spectrum, equation)
        reaches.append(jnp.full(term.structure.count, reach))
    step = jnp.concatenate([point[:1] + change, *unknowns]) - point

    error = jnp.maximum(jnp.max(jnp.abs(step)), solution.error / _EFFECTS_LAG)
    status = _status(sigma, spectra, error, method.tolerance(problem))
    move = Move(step, jnp.concatenate(reaches), done=~is_code(status, Status.OUT_OF_STEPS))
    return move, State(solution, evaluation.inverse.fixed_columns, status)


def _log_sigma_step(problem: Problem, x: Array, evaluation: Evaluation, bias: Array) -> Array:
    """For residuals ``x`` over σ. The bias joins whichever side it keeps positive."""
    observed, expected = scales.row_balance(problem, x[:, None], evaluation.expected.rows)
    ratio = (observed + jnp.maximum(-bias, 0.0)) / (expected + jnp.maximum(bias, 0.0))
    return problem.bounds.lengthen(jnp.log(jnp.maximum(ratio, _LEAST_RATIO))) / 2


def _status(sigma: Array, spectra: list[Spectrum], error: Array, tolerance: float) -> Array:
    largest = jnp.max(jnp.concatenate([spectrum.logs for spectrum in spectra]))
    rounding = _ROUNDING * (jnp.exp(largest) + 10 / sigma)
    endings = {
        Status.NO_RESIDUAL_VARIANCE: (sigma < _LEAST_SIGMA) | (largest > _HIGHEST_LOG),
        Status.NOT_FINITE: ~jnp.isfinite(error),
        Status.CONVERGED: error < tolerance + jnp.minimum(rounding, _MOST_ROUNDING),
    }
    return first_that_holds(endings, Status.OUT_OF_STEPS)


def _start(problem: Problem, y: Array) -> FixedPoint:
    """σ = 1 with effects as large as that resists outliers, and lies on the large side."""
    rows = jnp.sum(problem.real)
    point = [jnp.zeros(1)]
    for term in problem.terms:
        rows_in_level = rows / jnp.sum(term.ranks > 0)
        point.append(term.structure.start(jnp.log1p(2 * rows_in_level)))
    solution = effects.start(problem, y)
    width = problem.layout.columns[-1].shape[1]
    columns = [jnp.zeros((*load.shape[:2], width)) for load in solution.loads]
    state = State(solution, columns, code_of(Status.OUT_OF_STEPS))
    return FixedPoint(jnp.concatenate(point), state, sweeps=0)


def _iterate(
    problem: Problem, method: Method, y: Array, start: FixedPoint, watcher: Watcher | None
) -> FixedPoint:
    products = blocks.cross_products(problem.layout, jnp.ones_like(y))

    def sweep(point: Array, state: State, last_step: Array) -> tuple[Move, State]:
        tolerance = jnp.clip(
            _EFFECTS_TOLERANCE * last_step, method.tolerance(problem), _EFFECTS_TOLERANCE
        )
        move, state = _sweep(problem, method, products, y, point, state, tolerance)
        if watcher is not None:
            # The share of the digits that have been won.
            watcher.report(jnp.log(jnp.max(jnp.abs(move.step))) / np.log(method.tolerance(problem)))
        return move, state

    return FixedPoint(*fixed_point(sweep, start.point, start.state, max_sweeps=_MAX_SWEEPS))


def find_start(problem: Problem, y: Array, pilot: Problem | None) -> FixedPoint:
    """Where to set out from: the root of the ``pilot`` problem, if there is one."""
    start = _start(pilot or problem, y)
    return start if pilot is None else _iterate(pilot, Method(), y, start, None)


def reweighted(problem: Problem, start: FixedPoint) -> FixedPoint:
    """Take up a new ψ before the first step, or that step would be the pilot's again."""
    sigma, spectra = unpack(problem, start.point)
    covariances = [spectrum.inner_covariance for spectrum in spectra]
    solution = effects.reweighted(problem, sigma, covariances, start.state.solution)
    return start._replace(state=start.state._replace(solution=solution))


@jax.custom_jvp
def solve(
    problem: Problem, method: Method, y: Array, start: FixedPoint, watcher: Watcher | None
) -> FixedPoint:
    """The root that ``start`` leads to, for a response that is scaled to a spread of about 1."""
    return _iterate(problem, method, y, start, watcher)


@solve.defjvp
def _solve_jvp(
    primals: tuple[Any, ...], tangents: tuple[Any, ...]
) -> tuple[FixedPoint, FixedPoint]:
    """The implicit function theorem, for a change in the response."""
    problem, method, y = primals[:3]
    root = solve(*primals)
    products = blocks.cross_products(problem.layout, jnp.ones_like(y))

    def equations(point: Array, y: Array) -> tuple[Array, State]:
        move, state = _sweep(problem, method, products, y, point, root.state, None)
        return move.step, state

    _, linear = jax.linearize(equations, root.point, y)
    change_in_y = tangents[2]

    def along_unknowns(direction: Array) -> Array:
        return linear(direction, jnp.zeros_like(y))[0]

    jacobian = jax.vmap(along_unknowns, out_axes=1)(jnp.eye(len(root.point)))
    moved = -jnp.linalg.inv(jacobian) @ linear(jnp.zeros_like(root.point), change_in_y)[0]
    no_change = for_kernel(np.zeros((), jax.dtypes.float0))  # of a whole number
    return root, FixedPoint(moved, linear(moved, change_in_y)[1], no_change)
