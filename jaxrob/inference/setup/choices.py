"""A user's choice of target, pivot, statistic and information, checked and with its defaults."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from jax.scipy.special import logit
from jax.tree_util import Partial

from jaxrob.checks import require_choice, require_count
from jaxrob.inference.hypotheses.references import Procedure
from jaxrob.inference.hypotheses.statistics import STATISTICS
from jaxrob.inference.kernels.objective import Objective
from jaxrob.inference.kernels.sum_of_losses import KINDS, MODEL_KINDS, SumOfLosses
from jaxrob.inference.kernels.units import Function
from jaxrob.inference.profiles.interest import Interest, elements_at
from jaxrob.inference.profiles.measures import Along, Measure
from jaxrob.inference.profiles.pivots import Pivot, ProfilePivot, WaldPivot
from jaxrob.inference.setup.user_functions import Parameters, explained, flattened, trace_scalar
from jaxrob.numerics.arrays import for_kernel
from jaxrob.numerics.tracing import trace
from jaxrob.parameters import Space

Target = str | Callable[[Parameters], Array]  # a parameter's name, or a function of them all
Hypothesis = Mapping[Any, Any] | Callable[[Parameters], Array]  # values by target

_SCALES = {"identity": jnp.positive, "log": jnp.log, "logit": logit}
_MEASURES = {"root": Measure.ADJUSTED, "score": Measure.SCORE}
_MOST_RESAMPLED = 1024  # clusters; with more, F is as good


def read_interest(space: Space, target: Target) -> Interest:
    """A parameter's name, or a function of the parameters."""
    if callable(target):
        example = jax.ShapeDtypeStruct((space.size,), float)
        what = "The function of interest"
        return Interest(function=trace_scalar(what, lambda t: target(space.for_users(t)), example))
    interest = Interest.of(space, np.array([space.position(target)]))
    if space.basis is None:
        return interest
    # With NumPy where it can be, since each eager JAX operation compiles.
    is_traced = isinstance(space.basis, jax.core.Tracer)
    basis = space.basis if is_traced else for_kernel(np.asarray(space.basis))
    return replace(interest, rows=basis[interest.positions])


def read_null(space: Space, null: Hypothesis) -> tuple[Interest, Array]:
    """What a hypothesis fixes, and at what values."""
    if callable(null):
        null = {null: 0.0}
    if not isinstance(null, Mapping | pd.Series):
        raise ValueError(f"null is {null!r}. Give a dict like {{{space.labels[0]!r}: 0.0}}.")
    functions = {key: value for key, value in null.items() if callable(key)}
    names = {key: value for key, value in null.items() if not callable(key)}
    if not functions:
        positions, values = space.select(names)
        return Interest.of(space, positions), values
    positions, values = space.select(names) if names else (np.empty(0, int), jnp.empty(0))

    def parts(theta: Array) -> list[Array]:
        found = (flattened("The null", function(space.for_users(theta))) for function in functions)
        return [elements_at(space, for_kernel(positions), theta), *found]

    with explained("The null"):
        traced, shapes = trace(parts, jax.ShapeDtypeStruct((space.size,), float))
    for shape, value in zip(shapes[1:], functions.values(), strict=True):
        if np.size(value) not in (1, shape.size):
            raise ValueError(f"The null gives {np.size(value)} values for {shape.size} numbers.")
        values = jnp.append(
            values, jnp.broadcast_to(jnp.ravel(jnp.asarray(value, float)), shape.shape)
        )
    return Interest(function=Partial(_joined, traced)), values


def _joined(parts: Function, theta: Array) -> Array:
    return jnp.concatenate(parts(theta))


def read_pivot(
    objective: Objective, target: Target, kind: str, scale: str | Function | None, nu: str | None
) -> Pivot:
    """The arguments of `Fit.confidence`."""
    interest = read_interest(objective.space, target)
    if require_choice("pivot", kind, ("root", "wald", "score")) == "wald":
        if callable(scale):
            return WaldPivot(interest, trace_scalar("scale", scale, np.zeros(())))
        name = require_choice("scale", scale or "identity", _SCALES)
        return WaldPivot(interest, Partial(_SCALES[name]))
    if scale is not None:
        raise ValueError("scale= is for pivot='wald'. The other pivots are the same on any scale.")
    # An observed Hessian turns indefinite away from the estimate.
    nu = nu or ("estimate" if objective.has_empirical_variability else "constrained")
    at_estimate = require_choice("nu", nu, ("constrained", "estimate")) == "estimate"
    return ProfilePivot(interest, Along.of(_MEASURES[kind], at_estimate))


def read_reference(reference: str | None) -> bool:
    """Whether a pivot is to allow for a small sample."""
    return require_choice("reference", reference or "t", ("t", "normal")) == "t"


def read_procedure(
    objective: Objective,
    statistic: str | None = None,
    at: str | None = None,
    reference: str | None = None,
    count: int = 999,
    seed: int = 0,
) -> Procedure:
    """The arguments of `Fit.test`."""
    require_count(count)
    offered = statistics_of(objective)
    statistic = require_choice("statistic", statistic or offered[0], offered)
    at = at or ("estimate" if objective.has_empirical_variability else STATISTICS[statistic])
    references = _references_of(objective, statistic)
    reference = "chi2" if reference == "normal" else reference  # as `read_reference` calls it
    return Procedure(
        statistic,
        require_choice("at", at, ("estimate", "null")),
        require_choice("reference", reference or references[0], references),
        count,
        seed,
    )


def statistics_of(objective: Objective) -> list[str]:
    """Those that a fit has, the default first."""
    if not isinstance(objective, SumOfLosses):
        return ["empirical", "wald"]
    lacking = []
    if len(objective.units.counts) == 1:
        lacking += ["empirical"]
    if len(objective.units.weights) == 1 and objective.loss.components is None:
        lacking += ["empirical_first_moment", "empirical_invariant"]
    return [name for name in STATISTICS if name not in lacking]


def _references_of(objective: Objective, statistic: str) -> list[str]:
    """The default first."""
    clusters = len(objective.units.counts)
    references = ["F", "chi2"] if _has_noisy_covariance(objective) else ["chi2"]
    if statistic == "empirical":
        is_small = clusters <= _MOST_RESAMPLED
        references = ["resampled", "F", "chi2"] if is_small else ["F", "chi2", "resampled"]
    can_bootstrap = objective.can_draw or clusters > 1
    return [*references, "bootstrap"] if can_bootstrap else references


def _has_noisy_covariance(objective: Objective) -> bool:
    has_model = isinstance(objective, SumOfLosses) and objective.has_modelled_rows
    return has_model or objective.has_empirical_variability


def with_kind(objective: Objective, kind: str) -> Objective:
    """With K and J of the kind that ``information=`` names."""
    if not isinstance(objective, SumOfLosses):
        require_choice("information", kind, [objective.information_kind])
        return objective
    if require_choice("information", kind, KINDS) in MODEL_KINDS and not objective.expectation:
        raise ValueError(
            f"information={kind!r} needs a model to take expectations under. Give a way to "
            "sample from it, or use information='empirical'."
        )
    return replace(objective, kind=kind, follows_data=False)
