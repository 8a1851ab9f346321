"""Tests that fix several parameters, after Pace, Salvan and Sartori (2011).

With A = [K⁻¹]_ψψ and B = V_ψψ, the ratio W = 2(S(θ̃_ψ) − S(θ̃)) is a sum of χ²₁ variables weighted
by the eigenvalues of A⁻¹B. Each statistic here has a plain χ² reference instead.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaincc

from jaxrob.inference.information import information
from jaxrob.inference.interest import Interest
from jaxrob.inference.kernel import Solved
from jaxrob.inference.objective import Objective
from jaxrob.inference.profile import Ending, minimum_at
from jaxrob.numerics.matrices import inverse

STATISTICS = ("invariant", "wald", "score", "first_moment", "satterthwaite", "chandler_bate")


class TestResult(NamedTuple):
    """A test statistic, its degrees of freedom and its p-value."""

    statistic: Array | float
    df: Array | float
    pvalue: Array | float


@functools.partial(jax.jit, static_argnames="statistic")
def hypothesis_test(
    objective: Objective, solved: Solved, positions: Array, values: Array, statistic: str
) -> TestResult:
    """Test that the parameters at ``positions`` have ``values``. NaN where a fit failed."""
    space, df = objective.space, jnp.array(float(len(positions)))
    block, gap = jnp.ix_(positions, positions), solved.theta[positions] - values
    naive, sandwich = solved.information.naive[block], solved.covariance[block]
    result = wald = gap @ inverse(sandwich) @ gap
    found = solved.converged
    if statistic != "wald":
        target = space.unconstrain(solved.theta.at[positions].set(values))[positions]
        null = minimum_at(objective, solved, Interest(positions), target)
        found &= null.ending == int(Ending.ARRIVED)
        ratio = 2 * jnp.maximum(null.value - solved.value, 0.0)
        weights = inverse(naive) @ sandwich
        if statistic == "first_moment":
            result = ratio * df / jnp.trace(weights)
        elif statistic == "satterthwaite":
            total, squares = jnp.trace(weights), jnp.trace(weights @ weights)
            result, df = ratio * total / squares, total**2 / squares
        elif statistic == "chandler_bate":
            result = _rescaled(ratio, wald, gap @ inverse(naive) @ gap)
        else:
            theta = space.constrain(null.eta)
            # Far from the estimate the observed Hessian turns indefinite, and the test loses power.
            if objective.information != "empirical":
                matrices = information(objective, theta, solved.shares)
                naive, sandwich = matrices.naive[block], matrices.sandwich[block]
            slope = (objective.weights @ objective.scores(objective.functions.loss, theta))[
                positions
            ]
            score = slope @ naive @ inverse(sandwich) @ naive @ slope
            result = (
                score if statistic == "score" else _rescaled(ratio, score, slope @ naive @ slope)
            )
    result = jnp.where(found, result, jnp.nan)
    return TestResult(result, df, gammaincc(df / 2, result / 2))


def _rescaled(ratio: Array, robust: Array, naive: Array) -> Array:
    """All three are zero when the null is the estimate."""
    return ratio * robust / jnp.where(naive == 0, 1.0, naive)
