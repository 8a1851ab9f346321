"""Tells the author of a rule whether it can be trusted."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from numpy.typing import NDArray

from jaxrob.families import Normal
from jaxrob.families.custom import as_distribution
from jaxrob.numerics.arrays import TINIEST
from jaxrob.numerics.compiling import compiled
from jaxrob.numerics.tracing import Traced, trace
from jaxrob.report.summary import Summarised, Summary
from jaxrob.scores.rules import Rule, log

_ROUNDING = 1e-6  # of the quadrature, in a K with a unit diagonal


@dataclass(frozen=True, repr=False)
class RuleCheck(Summarised):
    """How a rule behaves under one distribution."""

    unbiased: bool  # its score has mean zero
    proper: bool  # and its risk has a strict local minimum there
    bounded: bool  # its influence is, for every parameter
    table: pd.DataFrame

    def summary(self) -> Summary:
        """The verdicts, and the figures for each parameter."""
        verdicts = {"Unbiased": self.unbiased, "Proper": self.proper, "Bounded": self.bounded}
        facts = {name: "yes" if holds else "NO" for name, holds in verdicts.items()}
        note = (
            "The bias is the score's mean over its standard deviation. The largest influence is in "
            "standard deviations of the influence."
        )
        return Summary("Check of a scoring rule", facts, {"Parameters": self.table}, [note])


def check(rule: Rule, family: Callable[..., Any] | None = None, **parameters: float) -> RuleCheck:
    """Examine ``rule`` at ``family(**parameters)``, by default a normal distribution.

    >>> from jaxrob import families, scores
    >>> check(scores.tsallis(1.25), families.Gamma, shape=0.9, rate=1.0).bounded
    False
    """
    if family is None:
        family = Normal
        parameters = {"loc": 0.5, "scale": 1.5} | parameters
    if not parameters or not callable(family):
        raise ValueError("Give a family and its parameters, like check(rule, Poisson, rate=3.0).")

    def distribution(theta: Array) -> Any:
        return as_distribution(family(**dict(zip(parameters, theta, strict=True))))

    def scores(rule: Rule, theta: Array, values: Array) -> Array:
        return jax.vmap(lambda y: jax.grad(lambda at: rule(distribution(at), y))(theta))(values)

    def evidence(theta: Array) -> tuple[Array, ...]:
        """K comes from moving the distribution, which minds no kink or jump in the rule."""

        def score(y: Array) -> Array:
            return scores(rule, theta, y[None])[0]

        def masses_at(at: Array) -> tuple[Array, tuple[Array, Array]]:
            values, masses = distribution(at).quadrature_for(score)
            return masses, (values, masses)

        slopes, (values, masses) = jax.jacfwd(masses_at, has_aux=True)(theta)
        own = scores(rule, theta, values)
        far = scores(rule, theta, distribution(theta).probes())
        return masses, own, scores(log, theta, values), -own.T @ slopes, far

    theta = jnp.array(list(parameters.values()), float)
    masses, own, likelihood, sensitivity, far = jax.device_get(
        _run(trace(evidence, theta)[0], theta)
    )
    if not np.isfinite(own).all():
        raise ValueError("The rule's gradient is not finite under this distribution.")
    variability = masses * own.T @ own
    # A rule may have no say in a parameter, as one for a location has none in a scale.
    has_say = np.diag(variability) > 0
    naive = np.linalg.pinv(sensitivity * has_say)
    variances = np.diag(naive @ variability @ naive) + TINIEST
    bias = masses @ own / np.sqrt(np.diag(variability) + TINIEST)
    table = pd.DataFrame(
        {
            "bias": bias.round(6) + 0.0,
            "efficiency": np.diag(np.linalg.inv(masses * likelihood.T @ likelihood)) / variances,
            "largest influence": supremum(far @ naive / np.sqrt(variances)),
        },
        list(parameters),
    )
    unbiased = bool(np.abs(bias).max() < 1e-4)
    proper = unbiased and bool(_is_positive(sensitivity[np.ix_(has_say, has_say)]))
    bounded = bool(np.isfinite(table.iloc[has_say, -1]).all())
    table.iloc[~has_say, 1:] = np.nan
    return RuleCheck(unbiased, proper, bounded, table)


def _is_positive(sensitivity: NDArray) -> bool:
    if not sensitivity.size or (np.diag(sensitivity) <= 0).any():
        return False
    scales = np.diag(sensitivity) ** -0.5
    return bool(np.linalg.eigvalsh(scales * sensitivity * scales[:, None])[0] > _ROUNDING)


@compiled()
def _run(function: Traced, theta: Array) -> Any:
    return function(theta)


def supremum(values: NDArray) -> NDArray:
    """The largest size along a distribution's probes; infinite if it is still growing at an end."""
    sizes = np.abs(np.nan_to_num(values, nan=np.inf, posinf=np.inf, neginf=np.inf))
    margin = len(sizes) // 12
    largest = sizes.max(axis=0)
    inner = sizes[margin:-margin].max(axis=0)
    return np.where(largest > 1.2 * inner, np.inf, largest)
