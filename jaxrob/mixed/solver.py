"""Solves the robust scoring equations for one response, in the kernels' coordinates.

The unknowns are log σ and, for each term, the matrix X of `Spectrum`. A sweep finds the effects at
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
from jaxrob.mixed.problem import Problem, Spectrum
from jaxrob.numerics.arrays import AnyArray
from jaxrob.numerics.fixed_point import Move, fixed_point
from jaxrob.numerics.select import first_that_holds

_TOLERANCE = 1e-7
_MAX_SWEEPS = 200
_REACH = 2.0
_LOWEST_LOG = -1.0  # of an eigenvalue of X; any negative one means a variance of zero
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
    spectra, start = [], 1
    for term in problem.terms:
        high, low = np.sort(np.indices((term.size, term.size)), axis=0)[::-1]
        scale = np.where(high == low, 1.0, 0.5**0.5)
        spectra.append(Spectrum.from_unknown(point[start + high * (high + 1) // 2 + low] * scale))
        start += term.size * (term.size + 1) // 2
    return jnp.exp(point[0]), spectra


def _pack(log_sigma: Array, unknowns: list[Array]) -> Array:
    """One vector, whose length does not change when a term's basis turns."""
    entries = [
        unknown[i, j] * (1.0 if i == j else 2**0.5)
        for unknown in unknowns
        for i, j in zip(*np.tril_indices(len(unknown)), strict=True)
    ]
    return jnp.stack([log_sigma, *entries])


def _limits(spectrum: Spectrum, sigma_change: Array, zero_attracts: bool) -> tuple[Array, Array]:
    """How low a plain step may take the eigenvalues of X, and how far acceleration may move X."""
    alive = spectrum.variances > _NEARLY_ZERO
    nearest = jnp.min(jnp.where(alive, spectrum.logs, 2 * _REACH))
    if not zero_attracts:
        return jnp.array(_LOWEST_LOG), jnp.minimum(nearest + 0.1, _REACH)
    # Come down to the largest root without leaping over it. While σ is still falling, the effects
    # look smaller than they are, so wait well above zero.
    waiting = jnp.where(sigma_change < -0.02, jnp.minimum(spectrum.variances, 1.0), 0.0)
    lowest = jnp.log1p(jnp.maximum(spectrum.variances / 4, waiting))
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
    if tolerance is None:
        solution = effects.polish(problem, y, sigma, covariances, state.solution)
    else:
        solution = effects.solve(problem, y, sigma, covariances, state.solution, tolerance)
    evaluation = method.evaluate(problem, products, spectra)
    biases = evaluation.biases or [jnp.zeros(())] * (1 + len(spectra))

    observed, expected = scales.row_balance(
        problem, solution.residuals[:, None] / sigma, evaluation.reference.rows
    )
    ratio = (observed + jnp.maximum(-biases[0], 0.0)) / (expected + jnp.maximum(biases[0], 0.0))
    change = scales.lengthen(problem.bounds, jnp.log(jnp.maximum(ratio, 1e-12))) / 2
    unknowns, reaches = [], [jnp.full(1, _REACH)]
    for i, (term, spectrum) in enumerate(zip(problem.terms, spectra, strict=True)):
        loads = term.of(solution.loads) / (sigma * jnp.exp(change))
        balance = scales.level_balance(
            replace(term, ranks=method.ranks(term)), spectrum, loads, evaluation.reference.levels[i]
        )
        information = scales.level_information(term, spectrum, evaluation.inverse.information)
        lowest, reach = _limits(spectrum, change, method.zero_attracts)
        reaches.append(jnp.full(term.size * (term.size + 1) // 2, reach))
        excess = balance.observed - balance.expected - biases[i + 1]
        unknowns.append(scales.scoring_step(term, spectrum, excess, information, lowest))
    step = _pack(point[0] + change, unknowns) - point

    largest = jnp.max(jnp.concatenate([spectrum.logs for spectrum in spectra]))
    rounding = 1e-15 * (jnp.exp(largest) + 10 / sigma)
    error = jnp.maximum(jnp.max(jnp.abs(step)), solution.error / 10)
    endings = {
        Status.NO_RESIDUAL_VARIANCE: (sigma < _LEAST_SIGMA) | (largest > _HIGHEST_LOG),
        Status.NOT_FINITE: ~jnp.isfinite(error),
        Status.CONVERGED: error < _TOLERANCE + jnp.minimum(rounding, 1e-3),
    }
    status = first_that_holds(endings, Status.OUT_OF_SWEEPS)
    state = State(solution, evaluation.inverse.fixed_columns, status)
    return Move(step, jnp.concatenate(reaches), status != int(Status.OUT_OF_SWEEPS)), state


@jax.custom_jvp
def solve(problem: Problem, method: Method, y: Array) -> Root:
    """The root for a response that has been scaled to a spread of about 1.

    The start, σ = 1 with effects as large as that, resists outliers and lies on the large side.
    """
    products = blocks.cross_products(problem.layout, jnp.ones_like(y))
    rows = jnp.sum(problem.real)
    unknowns = [
        jnp.log1p(2 * rows / jnp.sum(term.ranks > 0)) * jnp.eye(term.size) for term in problem.terms
    ]
    solution = effects.start(problem, y)
    width = problem.layout.columns[-1].shape[1]
    columns = [jnp.zeros((*load.shape[:2], width)) for load in solution.loads]
    state = State(solution, columns, jnp.array(0))

    def sweep(point: Array, state: State, last_step: Array) -> tuple[Move, State]:
        tolerance = jnp.clip(0.03 * last_step, _TOLERANCE, 0.03)
        return _sweep(problem, method, products, y, point, state, tolerance)

    return Root(*fixed_point(sweep, _pack(jnp.zeros(()), unknowns), state, max_sweeps=_MAX_SWEEPS))


@solve.defjvp
def _solve_jvp(
    primals: tuple[Problem, Method, Array], tangents: tuple[Any, ...]
) -> tuple[Root, Root]:
    """The implicit function theorem, for a change in the response."""
    problem, method, y = primals
    root = solve(problem, method, y)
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
