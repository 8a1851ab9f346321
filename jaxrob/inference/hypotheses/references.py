"""From a statistic to its p-value: against χ², F, resampled clusters or a bootstrap."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrob.inference.hypotheses import empirical
from jaxrob.inference.hypotheses.statistics import Null, Value
from jaxrob.inference.kernels import kernel
from jaxrob.inference.kernels.kernel import Solved
from jaxrob.inference.kernels.objective import Objective
from jaxrob.inference.kernels.sum_of_losses import SumOfLosses
from jaxrob.inference.profiles.interest import Interest
from jaxrob.numerics.arrays import TINIEST
from jaxrob.numerics.chi_square import weighted_chi2_logsf
from jaxrob.numerics.compiling import compiled
from jaxrob.results.tails import chi_square_tail, f_tail
from jaxrob.results.tests import TestResult
from jaxrob.simulation.runner import run_batch


class Procedure(NamedTuple):
    """How a test is done."""

    statistic: str
    at: str  # where K and J are taken
    reference: str
    draws: int
    seed: int

    @property
    def kind(self) -> str:
        """The pivot that the statistic grows like. At the null, Wald's is like the score."""
        if self.statistic == "wald":
            return "wald" if self.at == "estimate" else "score"
        return "score" if self.statistic == "score" else "root"


def run_test(null: Null, procedure: Procedure) -> tuple[TestResult, Array | int]:
    """The result, and how many draws of its reference failed."""
    value = null.value(procedure.statistic, procedure.at)
    if procedure.reference == "chi2":
        return TestResult.of_chi_square(value.statistic, value.df, _against_chi_square(value)), 0
    if procedure.reference == "F":
        fit = null.objective, null.solved
        pvalue, df_denom = _against_f(value, *fit, null.interest, null.values, kind=procedure.kind)
        return TestResult.of_chi_square(value.statistic, value.df, pvalue, df_denom), 0

    key = jax.random.key(procedure.seed)
    if procedure.reference == "resampled":
        fit = jax.lax.stop_gradient((null.objective, null.solved))
        observed = value.statistic
        draws = empirical.resampled_ratios(*fit, null.interest, key, procedure.draws)
    else:
        observed, draws = _bootstrap(null, procedure, key)
    pvalue, failures = _share_beyond(observed, draws)
    return TestResult.of_chi_square(value.statistic, value.df, pvalue), failures


@compiled()
def _against_chi_square(value: Value) -> Array:
    if value.weights is not None:
        return jnp.exp(weighted_chi2_logsf(value.statistic, value.weights))
    return chi_square_tail(value.statistic, value.df)


@compiled("kind")
def _against_f(
    value: Value, objective: Objective, solved: Solved, interest: Interest, null: Array, kind: str
) -> tuple[Array, Array]:
    """The p-value that allows for the noise in J, and its denominator's degrees of freedom."""
    statistic, df, weights = value
    df = jax.lax.stop_gradient(df)
    uncertainty = solved.uncertainty(objective, objective.units.independent_count)
    assert uncertainty is not None
    if weights is not None:  # match two moments of their sum to a χ²
        scale = jnp.sum(weights) / jnp.sum(weights**2)
        statistic = statistic * scale
        df = jax.lax.stop_gradient(jnp.sum(weights) * scale)
    contrasts = interest.contrasts(solved.theta)
    if len(contrasts) > 1:
        student = uncertainty.jointly(contrasts, kind)
        square = student.squared(student.factor**2 * statistic, kind)
    else:  # as its confidence distribution has it, which tells the two sides apart
        estimate = interest.reported(objective.space, solved.theta)
        root = jnp.sign(estimate - null)[0] * jnp.sqrt(statistic + TINIEST)
        contrast = jax.jacfwd(interest.reported, 1)(objective.space, solved.theta)
        student = uncertainty.student(contrast, kind)
        square = student.t(root, kind) ** 2
    return f_tail(square / df, df, student.df), jnp.asarray(student.df)


def _bootstrap(null: Null, procedure: Procedure, key: Array) -> tuple[Array, Array]:
    """The observed statistic, and that of each draw."""
    statistic = procedure.statistic
    at = procedure.at
    objective = null.solved.without_rejected(null.objective)
    observed = null.value(statistic, at)
    needs_matrices = objective.can_draw and statistic != "empirical"
    if needs_matrices and isinstance(objective, SumOfLosses) and objective.is_simulated:
        # A simulation within each draw would take too long, so all share the null's matrices.
        matrices = list(null.information(statistic, "null"))
        if statistic.startswith("empirical"):
            matrices.append(null.component_variability(statistic, "null"))
        objective = objective.holding(*matrices)
        observed = null.value(statistic, "null")
    start = null.constrained(statistic, at).eta if objective.can_draw else null.solved.eta
    shared = jax.lax.stop_gradient((objective, start, null.fixed, key))
    draws = run_batch(_replicate(statistic, at), shared, np.arange(procedure.draws))
    return observed.statistic, draws


@compiled()
def _share_beyond(statistic: Array, draws: Array) -> tuple[Array, Array]:
    """An infinite statistic has the null outside the convex hull, and always rejects."""
    failures = jnp.sum(jnp.isnan(draws))
    share = (1 + jnp.sum(draws >= statistic)) / (1 + len(draws) - failures)
    is_unknown = jnp.isnan(statistic) | (failures > len(draws) / 2)
    return jnp.where(is_unknown, jnp.nan, jnp.where(jnp.isinf(statistic), 0.0, share)), failures


@functools.cache
def _replicate(statistic: str, at: str) -> Callable[..., Array]:
    """The statistic of a draw at ``start``, or of a resample, for the null that is true of it."""

    def replicate(shared: tuple[Objective, Array, Interest, Array], index: Array) -> Array:
        objective, start, fixed, key = shared
        theta = objective.space.constrain(start)
        key = jax.random.fold_in(key, index)
        drawn = objective.redrawn(key, theta) if objective.can_draw else objective.resampled(key)
        values = fixed.reported(objective.space, theta)
        null = Null(drawn, kernel.fit(drawn, start, thorough=True), fixed, values)
        return null.value(statistic, at).statistic

    return replicate
