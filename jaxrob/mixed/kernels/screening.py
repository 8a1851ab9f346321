"""Takes the weight from rows that are outlying in both their covariates and their residual.

A monotone ψ bounds the pull of a wild response, but a wild covariate multiplies it. So each remote
row is judged by a fit that does without it, and keeps its whole weight if that predicts it well.
A cluster of bad rows can pass one by one, so those that pass are also judged together.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrob.mixed.kernels import blocks, effects, solver
from jaxrob.mixed.kernels.effects import Solution
from jaxrob.mixed.kernels.method import design_weighted
from jaxrob.mixed.kernels.problem import Problem
from jaxrob.mixed.kernels.solver import FixedPoint
from jaxrob.mixed.kernels.spectrum import Spectrum
from jaxrob.numerics.matrices import quadratic_forms, scaled_inverse
from jaxrob.numerics.order import rough_median

LEAST_WEIGHT = 1e-12  # keeps a coefficient whose rows are all remote in the system
# Far enough out, a prediction is so unsure that any response would pass, and that one row would
# then decide a slope. So its error counts as at most this many times a typical row's deviation.
_MOST_DOUBT = 6.0
_ROUNDS = 3  # the rows that pass in one sharpen the predictions for those further out
_TOLERANCE = 1e-3  # of the effects, which only have to place residuals among the limits below

# Between the two of each pair, a verdict goes from 0 to 1. They are strict, since in a skewed
# covariate the remote rows hold most of the information, and a false alarm is dear.
_OUTLYING_ROW = (3.0, 4.0)  # its standardised residual
# Once many remote rows have failed, the limits for the others fall by a half.
_MANY_FAILED = (0.1, 0.3)  # as a share of the remote rows and of a few more, so one is not many
_FEW_MORE = 8
_CONTRADICTING = (3.3, 4.3)  # the normal score of the change that the rows which pass would make
# The root mean square of all their standardised residuals. In a large table, a slight bend in a
# skewed covariate's effect is a contradiction too, but no reason to reject its whole tail.
_FAR_ON_AVERAGE = (1.2, 1.5)
_T_EXCESS = 4.0  # at those limits t exceeds the normal by about this share, times 1/df
_UNTESTED = 0.05  # a direction whose variance the remote rows cut by less than this is not tested


class _Trial(NamedTuple):
    """A fit with some design weights, at the pilot's variances."""

    weights: Array
    beta: Array  # over σ
    covariance: Array  # of that
    sizes: Array  # each row's standardised residual from the fit without it


class _State(NamedTuple):
    weights: Array
    solution: Solution
    strictness: Array  # a factor on the evidence against remote rows, which never falls


def screened_weights(pilot: Problem, y: Array, start: FixedPoint) -> Array:
    """Each row's design weight, from the solution ``start`` of the ``pilot`` problem.

    The pilot's own weights fall from 1 to 0 as a row's covariates become remote.
    """
    assert pilot.design_weights is not None
    remoteness = (1 - pilot.design_weights) * pilot.real
    sigma, spectra = solver.unpack(pilot, start.point)

    def judge(state: _State, _: None) -> tuple[_State, _Trial]:
        problem = replace(pilot, design_weights=state.weights)
        solution, trial = _try(problem, y, sigma, spectra, state.solution)
        failed = remoteness @ _verdict(trial.sizes, _OUTLYING_ROW)
        suspicion = _verdict(failed / (jnp.sum(remoteness) + _FEW_MORE), _MANY_FAILED)
        strictness = jnp.maximum(state.strictness, 1 + suspicion)
        weights = _less(remoteness * _verdict(strictness * trial.sizes, _OUTLYING_ROW))
        return _State(weights, solution, strictness), trial

    state = _State(pilot.design_weights, start.state.solution, jnp.ones(()))
    state, trials = jax.lax.scan(judge, state, length=1 + _ROUNDS)
    first, last = (jax.tree.map(lambda part, i=i: part[i], trials) for i in (0, -1))

    squares = jnp.minimum(first.sizes, max(_OUTLYING_ROW)) ** 2
    are_far = _verdict(jnp.sqrt(remoteness @ squares / jnp.sum(remoteness)), _FAR_ON_AVERAGE)
    contradict = _verdict(state.strictness * _contradiction(first, last), _CONTRADICTING)
    are_all_bad = are_far * contradict
    return (1 - are_all_bad) * last.weights + are_all_bad * first.weights


def _try(
    problem: Problem, y: Array, sigma: Array, spectra: list[Spectrum], start: Solution
) -> tuple[Solution, _Trial]:
    weights = problem.weighted(1.0 * problem.real)
    covariances = [spectrum.inner_covariance for spectrum in spectra]
    system = design_weighted(problem, spectra)
    solution = effects.solve(problem, y, sigma, covariances, start, jnp.array(_TOLERANCE), system)
    inverse = blocks.selected_inverse(problem.layout, system)

    # Without itself, a row's residual is 1/left times as large.
    left = jnp.maximum(1 - weights * inverse.leverage, LEAST_WEIGHT)
    most_variance = _MOST_DOUBT**2 * _typical_variance(problem, covariances)
    variances = jnp.minimum(1 + inverse.leverage / left, most_variance)
    scale = sigma * (1 + _T_EXCESS / (weights @ left))
    sizes = jnp.abs(solution.residuals) / (scale * left * jnp.sqrt(variances))
    return solution, _Trial(
        weights=weights,
        beta=solution.loads[-1][0, :, 0] / scale,
        covariance=problem.bounds.variance * inverse.fixed_columns[-1][0],
        sizes=sizes * problem.free,  # a row that decides a coefficient alone cannot be judged
    )


def _verdict(values: Array, limits: tuple[float, float]) -> Array:
    low, high = limits
    return jnp.clip((values - low) / (high - low), 0.0, 1.0)


def _less(taken: Array) -> Array:
    return jnp.maximum(1 - taken, LEAST_WEIGHT)


def _contradiction(without: _Trial, with_them: _Trial) -> Array:
    """Hausman's test that some rows move β by no more than chance, as a normal score."""
    change = with_them.beta - without.beta
    variance = without.covariance - with_them.covariance
    precision = scaled_inverse(variance + _UNTESTED * with_them.covariance)
    df = jnp.maximum(jnp.trace(precision @ variance), 1.0)
    # By Wilson and Hilferty, the cube root of χ² is normal.
    spread = 2 / (9 * df)
    return (jnp.cbrt(change @ precision @ change / df) - 1 + spread) / jnp.sqrt(spread)


def _typical_variance(problem: Problem, covariances: list[Array]) -> Array:
    """The median variance of a row about the population's mean, over σ²."""
    variances = jnp.ones(len(problem.real))
    for term, covariance in zip(problem.terms, covariances, strict=True):
        columns = problem.layout.columns[term.factor][:, term.span]
        variances += quadratic_forms(columns, covariance)
    return rough_median(variances, problem.real)
