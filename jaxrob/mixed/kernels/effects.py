"""The robust effects, given σ and the covariances.

They solve Xᵀψ(r/σ) = 0 and, for each level, Zₖᵀψ(r/σ) = (λ_e/λ_b)·w(aᵀΣa/σ²)·a/σ.

Reweighted least squares is safe but crawls where the objective is flat; Newton's method is quick
but overshoots there. The primal-dual method (Chan, Golub and Mulet) blends them row by row: a row
gets Newton's curvature only as far as the last linear model predicted its force.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrob.mixed.kernels import blocks
from jaxrob.mixed.kernels.blocks import Effects
from jaxrob.mixed.kernels.problem import Problem, Term
from jaxrob.numerics.arrays import TINY
from jaxrob.numerics.krylov import least_residual
from jaxrob.numerics.matrices import inverse, matmul
from jaxrob.numerics.select import only_if

_MAX_STEPS = 12  # in one sweep; the next takes up where it stops
_SOLVE_ERROR = 1e-6  # a bound on the relative rounding of a step
# A Krylov step need only be rough, as the next corrects it. Past its limit, factorise.
_GUIDED_ERROR = 1e-2
_MOST_KRYLOV_STEPS = 30
_LEAST_CURVATURE = 1e-4  # as a share of the weight, so that a flat force cannot make a step endless
_LEAST_SLOPE = 1e-16  # where the weight is zero too


class Tangent(NamedTuple):
    """A linear model of a bounded force: weight·anchor, plus slope times a radial move."""

    anchor: Array  # in units of σ
    weight: Array
    slope: Array


class Solution(NamedTuple):
    """The loads, and the linear models that the next step will use."""

    loads: Effects
    effects: Effects  # Σa, summed step by step: a far level's load can be too large to give it
    residuals: Array
    rows: Tangent
    levels: list[Tangent]
    error: Array  # the largest gap between a predicted force and the true one


def squared_lengths(covariance: Array, loads: Array) -> Array:
    """‖u‖² = aᵀΣa for each level and right side."""
    products = loads * matmul(covariance, loads)
    return sum((products[:, j : j + 1] for j in range(1, len(covariance))), products[:, :1])


def stiffness(problem: Problem, term: Term) -> float:
    """λ_e/λ_b, the strength of a term's prior against the rows."""
    return problem.bounds.slope / term.bounds.slope


def start(problem: Problem, y: Array) -> Solution:
    """No effects, and the weights that go with σ = 1."""
    layout = problem.layout
    loads = [
        jnp.zeros((count, columns.shape[1], 1))
        for count, columns in zip(layout.counts, layout.columns, strict=True)
    ]
    weight = problem.bounds.psi.weight(y)
    ones = [jnp.ones((len(term.ranks), 1, 1)) for term in problem.terms]
    levels = [
        Tangent(term.of(loads), one, one) for term, one in zip(problem.terms, ones, strict=True)
    ]
    return Solution(
        loads, loads, y, Tangent(y, weight, weight), levels, jnp.array(jnp.inf, dtype=float)
    )


def solve(
    problem: Problem,
    y: Array,
    sigma: Array,
    covariances: list[Array],
    last: Solution,
    tolerance: Array,
    classical: blocks.Factorisation,
) -> Solution:
    """Step on from an earlier solution, which may have had another σ and other covariances."""

    def advance(state: tuple[Solution, Array]) -> tuple[Solution, Array]:
        solution, count = state
        guide = classical if problem.layout.is_dense or problem.is_unbounded else None
        return _step(problem, sigma, covariances, solution, guide), count + 1

    def unfinished(state: tuple[Solution, Array]) -> Array:
        solution, count = state
        return (count == 0) | ((solution.error > tolerance) & (count < _MAX_STEPS))

    # Keep the effects that the data decide, and the loads where the prior does.
    loads = []
    for term, covariance, level in zip(problem.terms, covariances, last.levels, strict=True):
        kept = term.of(last.effects) + level.weight * term.of(last.loads)
        loads.append(matmul(inverse(covariance + level.weight * jnp.eye(term.size)), kept))
    first = _with_loads(problem, y, covariances, last, problem.effects(loads, last.loads[-1]))
    return jax.lax.while_loop(unfinished, advance, (first, jnp.array(0)))[0]


def reweighted(
    problem: Problem, sigma: Array, covariances: list[Array], other: Solution
) -> Solution:
    """The solution of another problem, with this one's weights."""
    loads = [term.of(other.loads) / sigma for term in problem.terms]
    rows, levels = tangents(problem, covariances, other.residuals / sigma, loads)
    rows, *levels = (tangent._replace(slope=tangent.weight) for tangent in (rows, *levels))
    return other._replace(rows=rows, levels=levels)


def polish(
    problem: Problem, y: Array, sigma: Array, covariances: list[Array], solved: Solution
) -> Solution:
    """One exact Newton step from a solution. It goes nowhere, but has the solution's derivative."""
    moved = _with_loads(problem, y, covariances, solved, solved.loads)
    # Keep the solution's own values, which have less rounding.
    solved = solved._replace(
        residuals=jax.lax.stop_gradient(solved.residuals - moved.residuals) + moved.residuals,
        effects=moved.effects,
    )
    loads = [term.of(solved.loads) / sigma for term in problem.terms]
    rows, levels = tangents(problem, covariances, solved.residuals / sigma, loads)
    exact = solved._replace(rows=rows, levels=levels)
    return _step(problem, sigma, covariances, exact)


def tangents(
    problem: Problem, covariances: list[Array], x: Array, loads: list[Array]
) -> tuple[Tangent, list[Tangent]]:
    """The exact linear models at residuals ``x`` and each term's ``loads``, both over σ."""
    return _row_tangent(problem, x), list(
        map(_level_tangent, problem.terms, covariances, loads, strict=True)
    )


def factorise(
    problem: Problem, covariances: list[Array], rows: Tangent, levels: list[Tangent]
) -> blocks.Factorisation:
    """The system of these linear models."""
    products = blocks.cross_products(problem.layout, problem.weighted(rows.slope))
    priors = _priors(problem, covariances, levels)
    return blocks.factorise(problem.layout, products, problem.by_factor(covariances), priors)


def _priors(problem: Problem, covariances: list[Array], levels: list[Tangent]) -> Effects:
    parts = zip(problem.terms, covariances, levels, strict=True)
    return problem.by_factor(
        [stiffness(problem, t) * _level_curvature(c, at) for t, c, at in parts]
    )


def _solve_linear(
    problem: Problem,
    covariances: list[Array],
    last: Solution,
    right: Effects,
    guide: blocks.Factorisation | None,
) -> Effects:
    """The step. A ``guide`` is a similar system, which spares a factorisation if it is close."""
    layout = problem.layout

    def directly() -> Effects:
        return blocks.solve(layout, factorise(problem, covariances, last.rows, last.levels), right)

    if guide is None:
        return directly()
    if problem.is_unbounded:  # the classical system is then the very one
        return blocks.solve(layout, guide, right)
    priors = _priors(problem, covariances, last.levels)
    slopes = problem.weighted(last.rows.slope)

    def guided(loads: Effects) -> Effects:
        fitted = layout.predict(blocks.scale(problem.by_factor(covariances), loads))
        *pull, fixed = layout.gather(slopes[:, None] * fitted)
        forces = map(jnp.add, pull, map(matmul, priors, loads[:-1], strict=True), strict=True)
        return blocks.solve(layout, guide, [*forces, fixed])

    found, left = least_residual(
        guided, blocks.solve(layout, guide, right), _GUIDED_ERROR, _MOST_KRYLOV_STEPS
    )
    return only_if(~(left <= _GUIDED_ERROR), directly, found)


def _with_loads(
    problem: Problem, y: Array, covariances: list[Array], solution: Solution, loads: Effects
) -> Solution:
    effects = blocks.scale(problem.by_factor(covariances), loads)
    residuals = y - problem.layout.predict(effects)[:, 0]
    return solution._replace(loads=loads, effects=effects, residuals=residuals)


def _row_tangent(problem: Problem, x: Array) -> Tangent:
    psi = problem.bounds.psi
    return Tangent(x, psi.weight(x), jax.jvp(psi, (x,), (jnp.ones_like(x),))[1])


def _level_tangent(term: Term, covariance: Array, loads: Array) -> Tangent:
    squared = squared_lengths(covariance, loads)
    weight, change = jax.jvp(term.bounds.weight, (squared,), (2 * squared,))
    return Tangent(loads, weight, weight + change)


def _temper(tangent: Tangent, agreement: Array) -> Tangent:
    """Move the slope from Newton's towards the weight, as the predicted force was less right."""
    weight = tangent.weight
    # Where a force falls off, the curvature is negative and Newton's step would run away.
    slope = jnp.maximum(jnp.abs(tangent.slope), _LEAST_CURVATURE * weight + _LEAST_SLOPE)
    return tangent._replace(slope=weight + jnp.clip(agreement, 0.0, 1.0) * (slope - weight))


def _row_force(rows: Tangent, x: Array) -> Array:
    return rows.weight * rows.anchor + rows.slope * (x - rows.anchor)


def _level_curvature(covariance: Array, level: Tangent) -> Array:
    squared = jnp.maximum(squared_lengths(covariance, level.anchor), TINY)
    along = level.anchor * matmul(covariance, level.anchor).mT / squared
    return level.weight * jnp.eye(len(covariance)) + (level.slope - level.weight) * along


def _level_force(level: Tangent, curvature: Array, loads: Array) -> Array:
    return level.weight * level.anchor + matmul(curvature, loads - level.anchor)


def _step(
    problem: Problem,
    sigma: Array,
    covariances: list[Array],
    last: Solution,
    guide: blocks.Factorisation | None = None,
) -> Solution:
    """Balance the linear models of the last forces, and then see how well they predicted."""
    layout = problem.layout
    curvatures = list(map(_level_curvature, covariances, last.levels, strict=True))
    pull = layout.gather(problem.weighted(_row_force(last.rows, last.residuals / sigma))[:, None])
    imbalance = []
    for term, level, curvature in zip(problem.terms, last.levels, curvatures, strict=True):
        prior = _level_force(level, curvature, term.of(last.loads) / sigma)
        imbalance.append(term.of(pull) - stiffness(problem, term) * prior)
    change = _solve_linear(problem, covariances, last, problem.effects(imbalance, pull[-1]), guide)
    loads = [load + sigma * step for load, step in zip(last.loads, change, strict=True)]
    change = blocks.scale(problem.by_factor(covariances), change)
    effects = [effect + sigma * step for effect, step in zip(last.effects, change, strict=True)]
    shift = layout.predict(change)[:, 0]
    residuals = last.residuals - sigma * shift

    rows, misses = _next_rows(problem, last.rows, residuals / sigma)
    # A step that was solved roughly leaves that share of itself undone.
    inexactness = _SOLVE_ERROR if guide is None or problem.is_unbounded else 3 * _GUIDED_ERROR
    error = jnp.max(misses + inexactness * jnp.abs(shift))
    levels = []
    for term, covariance, old, curvature in zip(
        problem.terms, covariances, last.levels, curvatures, strict=True
    ):
        level, miss = _next_level(term, covariance, old, curvature, term.of(loads) / sigma)
        levels.append(level)
        error = jnp.maximum(error, miss)
    return Solution(loads, effects, residuals, rows, levels, error)


def _next_rows(problem: Problem, old: Tangent, x: Array) -> tuple[Tangent, Array]:
    """The linear models at the residuals ``x``, and by how much the old ones missed each force."""
    rows = _row_tangent(problem, x)
    predicted = _row_force(old, x)
    force = rows.weight * x
    return _temper(rows, predicted / jnp.where(force == 0, 1.0, force)), jnp.abs(predicted - force)


def _next_level(
    term: Term, covariance: Array, old: Tangent, curvature: Array, loads: Array
) -> tuple[Tangent, Array]:
    """The same for a term's levels, with only the largest miss."""
    level = _level_tangent(term, covariance, loads)
    predicted = _level_force(old, curvature, loads)
    force = level.weight * loads
    misses = squared_lengths(covariance + jnp.eye(term.size), predicted - force)
    effect = matmul(covariance, force).mT
    agreement = matmul(effect, predicted) / jnp.maximum(matmul(effect, force), TINY)
    return _temper(level, agreement), jnp.sqrt(jnp.max(misses))
