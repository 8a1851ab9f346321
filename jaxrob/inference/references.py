"""From a statistic to its p-value: against χ², F, resampled clusters or a bootstrap."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import betainc, gammaincc

from jaxrob.inference import empirical, kernel
from jaxrob.inference.checks import require_choice
from jaxrob.inference.hypotheses import STATISTICS, Null, Value
from jaxrob.inference.information import held, is_simulated
from jaxrob.inference.interest import Interest
from jaxrob.inference.kernel import Solved
from jaxrob.inference.objective import Objective
from jaxrob.numerics.chi_square import weighted_chi2_logsf
from jaxrob.numerics.compiling import compiled
from jaxrob.simulation.runner import require_count, run_batch

_MOST_RESAMPLED = 1024  # clusters; with more, F is as good


class TestResult(NamedTuple):
    """A test statistic, its degrees of freedom and its p-value."""

    statistic: Array | float
    df: Array | float
    pvalue: Array | float


class Method(NamedTuple):
    """A user's choices, with the defaults filled in."""

    statistic: str
    at: str
    reference: str
    draws: int
    seed: int

    @classmethod
    def read(
        cls,
        objective: Objective,
        statistic: str | None = None,
        at: str | None = None,
        reference: str | None = None,
        count: int = 999,
        seed: int = 0,
    ) -> "Method":
        """Check them."""
        require_count(count)
        choices, is_empirical = offered(objective), objective.has_empirical_variability
        statistic = require_choice("statistic", statistic or choices[0], choices)
        at = at or ("estimate" if is_empirical else STATISTICS[statistic])
        references = ["F", "chi2"] if is_empirical or statistic == "empirical" else ["chi2"]
        if statistic == "empirical":
            references.insert(0 if len(objective.counts) <= _MOST_RESAMPLED else 2, "resampled")
        if objective.can_draw or len(objective.counts) > 1:
            references.append("bootstrap")
        return cls(
            statistic,
            require_choice("at", at, ("estimate", "null")),
            require_choice("reference", reference or references[0], references),
            count,
            seed,
        )


def offered(objective: Objective) -> list[str]:
    """The statistics that a fit has, the default first."""
    if objective.functions.equations is not None:
        return ["empirical", "wald"]
    has_clusters = len(objective.counts) > 1
    has_components = len(objective.weights) > 1 or objective.functions.components is not None
    lacks = {"empirical": not has_clusters} | dict.fromkeys(
        ("empirical_first_moment", "empirical_invariant"), not has_components
    )
    return [name for name in STATISTICS if not lacks.get(name)]


def test(null: Null, method: Method) -> tuple[TestResult, Any]:
    """The result, and how many draws of its reference failed."""
    value, objective = null.value(method.statistic, method.at), null.objective
    if method.reference in ("chi2", "F"):
        counted = (
            _counts(objective, null.solved, null.interest) if method.reference == "F" else None
        )
        return TestResult(*value[:2], _tail(value, len(null.positions), counted)), 0
    key, observed = jax.random.key(method.seed), value
    if method.reference == "resampled":
        fit = jax.lax.stop_gradient((objective, null.solved))
        draws = empirical.resampled_ratios(*fit, null.interest, key, method.draws)
    else:
        if is_simulated(objective) and objective.can_draw and method.statistic != "empirical":
            # A simulation within each draw would take too long.
            where = method.statistic, "null"
            spread = [null.spread(*where)] if method.statistic.startswith("empirical") else []
            objective = held(objective, *null.matrices(*where), *spread)
            observed = null.value(*where)
        start = null.constrained(*method[:2]).eta if objective.can_draw else null.solved.eta
        shared = jax.lax.stop_gradient((objective, start, null.positions, key))
        draws = run_batch(_replicate(*method[:2]), shared, np.arange(method.draws))
    pvalue, failures = _share_beyond(observed.statistic, draws)
    return TestResult(*value[:2], pvalue), failures


@compiled()
def _counts(objective: Objective, solved: Solved, interest: Interest) -> tuple[Array, Array]:
    """The clusters, and how many of equal leverage would show the same of these parameters."""
    count, contrasts = objective.independent_count, interest.picked(jnp.eye(len(solved.theta)))
    # Uncorrelated contrasts, so that the few clusters behind one do not count against them all.
    root = jnp.linalg.cholesky(contrasts @ solved.information.naive @ contrasts.T)
    df = 1 / jnp.mean(1 / solved.df(jnp.linalg.solve(root, contrasts), count))
    return count, jax.lax.stop_gradient(count if solved.leverage is None else df + 1)


@compiled("size")
def _tail(value: Value, size: int, counted: tuple[Array, Array] | None) -> Array:
    """With J from the G clusters that are ``counted``, Hotelling's T² on G − d df replaces χ².

    On G − 1 df, which is exact for normal scores, it rejects too often for skewed ones.
    """
    statistic, df, weights = value
    if counted is None and weights is not None:
        return jnp.exp(weighted_chi2_logsf(statistic, weights))
    if weights is not None:
        scale = jnp.sum(weights) / jnp.sum(weights**2)
        statistic, df = statistic * scale, jnp.sum(weights) * scale
    if counted is None:
        return gammaincc(df / 2, statistic / 2)
    count, effective = counted
    spare = jnp.maximum(effective - 2 * size + 1, 1.0)
    square = statistic * (1 - 1 / count) / (effective - 1)
    return betainc(spare / 2, jax.lax.stop_gradient(df) / 2, 1 / (1 + square))


@compiled()
def _share_beyond(statistic: Array, draws: Array) -> tuple[Array, Array]:
    """An infinite statistic has the null outside the convex hull, and always rejects."""
    failures = jnp.sum(jnp.isnan(draws))
    share = (1 + jnp.sum(draws >= statistic)) / (1 + len(draws) - failures)
    unknown = jnp.isnan(statistic) | (failures > len(draws) / 2)
    return jnp.where(unknown, jnp.nan, jnp.where(jnp.isinf(statistic), 0.0, share)), failures


@functools.cache
def _replicate(statistic: str, at: str) -> Any:
    """The statistic of a draw at ``start``, or of a resample, for the null that is true of it."""

    def replicate(shared: tuple[Objective, Array, Array, Array], index: Array) -> Array:
        objective, start, positions, key = shared
        theta, key = objective.space.constrain(start), jax.random.fold_in(key, index)
        if objective.can_draw:
            drawn = objective.with_outcomes(objective.draw(key, theta))
        else:
            drawn = objective.resampled(objective.drawn_counts(key, 1)[0])
        values = objective.space.reported(theta)[positions]
        null = Null(drawn, kernel.fit(drawn, start, thorough=True), positions, values)
        return null.value(statistic, at).statistic

    return replicate
