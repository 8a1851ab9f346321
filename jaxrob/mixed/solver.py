"""Solves the robust scoring equations for one response, in the kernels' coordinates.

The unknowns are log σ and those of each term's `Structure`. A sweep finds the effects at
those values, then takes a scoring step in each; Broyden's method accelerates the sweeps.
"""

from dataclasses import replace
from enum import IntEnum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrob.mixed import blocks, effects, scales
from jaxrob.mixed.blocks import Blocks, Effects
from jaxrob.mixed.methods import Method
from jaxrob.mixed.problem import Problem
from jaxrob.mixed.spectrum import Spectrum
from jaxrob.mixed.structures import Equation
from jaxrob.numerics.arrays import AnyArray
from jaxrob.numerics.fixed_point import Move, fixed_point
from jaxrob.numerics.select import first_that_holds
from jaxrob.report.progress import Watcher

_MAX_SWEEPS = 400
_REACH = 2.0
_LOWEST_LOG = -1.0  # any negative log(1 + v) means a variance of zero
_HIGHEST_LOG = 32.0  # beyond it the residuals are lost in rounding
_LEAST_SIGMA = 1e-12
_NEARLY_ZERO = 1e-3  # a relative variance from which the DAS methods cannot return


class Status(IntEnum):
    """How a fit ended."""

    CONVERGED = 0
    OUT_OF_SWEEPS = 1
    NO_RESIDUAL_VARIANCE = 2
    NOT_FINITE = 3


class State(NamedTuple):
    """What one sweep leaves for the next, and for the result."""

    solution: effects.Solution
    fixed_columns: Effects
    status: Array


class Root(NamedTuple):
    """The unknowns, and the state of the sweep there."""

    point: Array
    state: State
    sweeps: AnyArray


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
        return jnp.array(_LOWEST_LOG), jnp.minimum(nearest + 0.1, _REACH)
    # Come down to the largest root without leaping over it. While σ is still falling, the effects
    # look smaller than they are, so wait well above zero.
    waiting = jnp.where(sigma_change < -0.02, jnp.minimum(variances, 1.0), 0.0)
    lowest = jnp.log1p(jnp.maximum(variances / 4, waiting))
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
            problem, y, sigma, covariances, state.solution, tolerance, evaluation.factors
        )
    biases = evaluation.biases or [jnp.zeros(())] * (1 + len(spectra))

    observed, expected = scales.row_balance(
        problem, solution.residuals[:, None] / sigma, evaluation.reference.rows
    )
    ratio = (observed + jnp.maximum(-biases[0], 0.0)) / (expected + jnp.maximum(biases[0], 0.0))
    change = problem.bounds.lengthen(jnp.log(jnp.maximum(ratio, 1e-12))) / 2
    unknowns, reaches = problem.split(point[1:]), [jnp.full(1, _REACH)]
    for i, (term, spectrum) in enumerate(zip(problem.terms, spectra, strict=True)):
        loads = term.of(solution.loads) / (sigma * jnp.exp(change))
        balance = scales.level_balance(
            replace(term, ranks=method.ranks(term)), spectrum, loads, evaluation.reference.levels[i]
        )
        information = scales.level_information(term, spectrum, evaluation.inverse.information)
        lowest, reach = _limits(
            term.structure.logs(unknowns[i], spectrum), change, method.zero_attracts
        )
        reaches.append(jnp.full(term.structure.count, reach))
        excess = balance.observed - balance.expected - biases[i + 1]
        equation = Equation(term.bounds, excess, information, lowest)
        unknowns[i] = term.structure.step(unknowns[i], spectrum, equation)
    step = jnp.concatenate([point[:1] + change, *unknowns]) - point

    largest = jnp.max(jnp.concatenate([spectrum.logs for spectrum in spectra]))
    rounding = 1e-15 * (jnp.exp(largest) + 10 / sigma)
    error = jnp.maximum(jnp.max(jnp.abs(step)), solution.error / 10)
    endings = {
        Status.NO_RESIDUAL_VARIANCE: (sigma < _LEAST_SIGMA) | (largest > _HIGHEST_LOG),
        Status.NOT_FINITE: ~jnp.isfinite(error),
        Status.CONVERGED: error < method.tolerance(problem) + jnp.minimum(rounding, 1e-3),
    }
    status = first_that_holds(endings, Status.OUT_OF_SWEEPS)
    state = State(solution, evaluation.inverse.fixed_columns, status)
    return Move(step, jnp.concatenate(reaches), status != int(Status.OUT_OF_SWEEPS)), state


def _start(problem: Problem, y: Array) -> Root:
    """σ = 1 with effects as large as that resists outliers, and lies on the large side."""
    rows = jnp.sum(problem.real)
    unknowns = [
        t.structure.start(jnp.log1p(2 * rows / jnp.sum(t.ranks > 0))) for t in problem.terms
    ]
    solution = effects.start(problem, y)
    width = problem.layout.columns[-1].shape[1]
    columns = [jnp.zeros((*load.shape[:2], width)) for load in solution.loads]
    return Root(
        jnp.concatenate([jnp.zeros(1), *unknowns]), State(solution, columns, jnp.array(0)), 0
    )


def _iterate(
    problem: Problem, method: Method, y: Array, start: Root, watcher: Watcher | None
) -> Root:
    products = blocks.cross_products(problem.layout, jnp.ones_like(y))

    def sweep(point: Array, state: State, last_step: Array) -> tuple[Move, State]:
        tolerance = jnp.clip(0.03 * last_step, method.tolerance(problem), 0.03)
        move, state = _sweep(problem, method, products, y, point, state, tolerance)
        if watcher is not None:
            watcher.report(jnp.log(jnp.max(jnp.abs(move.step))) / np.log(method.tolerance(problem)))
        return move, state

    return Root(*fixed_point(sweep, start.point, start.state, max_sweeps=_MAX_SWEEPS))


@jax.custom_jvp
def solve(
    problem: Problem, method: Method, y: Array, pilot: Problem | None, watcher: Watcher | None
) -> Root:
    """The root for a response that has been scaled to a spread of about 1.

    Where there can be several, it is the one that the root of the ``pilot`` problem leads to.
    """
    start = _start(pilot or problem, y)
    if pilot is not None:
        start = _iterate(pilot, Method(), y, start, None)
        # Take up the new ψ before the first step, or that step would be the pilot's again.
        sigma, spectra = unpack(problem, start.point)
        covariances = [spectrum.inner_covariance for spectrum in spectra]
        solution = effects.reweighted(problem, sigma, covariances, start.state.solution)
        start = start._replace(state=start.state._replace(solution=solution))
    return _iterate(problem, method, y, start, watcher)


@solve.defjvp
def _solve_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Root, Root]:
    """The implicit function theorem, for a change in the response."""
    problem, method, y = primals[:3]
    root = solve(*primals)
    products = blocks.cross_products(problem.layout, jnp.ones_like(y))

    def equations(point: Array, y: Array) -> tuple[Array, State]:
        move, state = _sweep(problem, method, products, y, point, root.state, None)
        return move.step, state

    _, linear = jax.linearize(equations, root.point, y)
    jacobian = jax.vmap(lambda along: linear(along, jnp.zeros_like(y))[0], out_axes=1)(
        jnp.eye(len(root.point))
    )
    moved = -jnp.linalg.inv(jacobian) @ linear(jnp.zeros_like(root.point), tangents[2])[0]
    return root, Root(moved, linear(moved, tangents[2])[1], np.zeros((), jax.dtypes.float0))
