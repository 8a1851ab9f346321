"""One fit as a pure, differentiable function."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrob.inference.information import Information, information_and_leverage, information_shares
from jaxrob.inference.leverage import Leverage
from jaxrob.inference.objective import Objective
from jaxrob.inference.search import FITS_TOO_FEW, descend, search
from jaxrob.numerics.compiling import compiled
from jaxrob.numerics.matrices import quadratic_forms
from jaxrob.numerics.newton import Outcome, implicit
from jaxrob.numerics.select import first_that_holds

IMPOSSIBLE, DIVERGES = FITS_TOO_FEW + 1, FITS_TOO_FEW + 2  # further ways to fail
_ROUNDS_TO_CERTAIN = 1e-16  # a log probability
_NUDGE = 1e-6  # in standard errors


class Solved(NamedTuple):
    """An estimate, with all that later inference needs of it."""

    eta: Array
    theta: Array
    value: Array
    information: Information
    covariance: Array
    shares: Array
    outcome: Array
    leverage: Leverage | None = None

    @property
    def converged(self) -> Array:
        """Whether this is a minimum with a finite covariance."""
        return self.outcome == int(Outcome.CONVERGED)

    @property
    def scores_span(self) -> Any:
        """Whether the clusters' scores vary in every direction, as their likelihood needs."""
        if self.leverage is None:
            return True
        return (self.leverage.count > len(self.theta)) & ~self.leverage.lone.any()

    def variances(self, contrasts: Any) -> Any:
        """Of each row of ``contrasts`` times θ; NaN where the clusters cannot show it."""
        variances = quadratic_forms(contrasts, self.covariance)
        if self.leverage is None:
            return variances
        xp = variances.__array_namespace__()
        return xp.where(self.leverage.shows(contrasts), variances, jnp.nan)

    def df(self, contrasts: Any, count: Any) -> Any:
        """Their degrees of freedom, where J is from ``count`` clusters."""
        if self.leverage is None:
            return count - 1 + 0 * contrasts[:, 0]
        return self.leverage.df(contrasts)


@compiled("thorough")
def fit(objective: Objective, start: Array, *, thorough: bool) -> Solved:
    """Minimise from the unconstrained ``start``, and if ``thorough`` from others too."""
    found = (search if thorough else descend)(*jax.lax.stop_gradient((objective, start)))
    return settle(objective, found.point, found.outcome)


def settle(objective: Objective, minimum: Array, outcome: Array) -> Solved:
    """All that follows from a minimum, with its derivatives."""
    eta, functions = implicit(objective.gradient, minimum), objective.functions
    theta = objective.space.constrain(eta)
    shares = information_shares(objective, theta)
    matrices, leverage = information_and_leverage(objective, theta, shares)
    covariance = matrices.sandwich
    faults = {}
    if functions.log_density is not None:
        densities = objective.each(functions.log_density, theta)
        faults[IMPOSSIBLE] = jnp.any(~jnp.isfinite(densities))
        faults[Outcome.RUNS_AWAY] = _is_on_plateau(
            *jax.lax.stop_gradient((objective, theta, covariance, densities))
        )
    if functions.diverges is not None:
        faults[DIVERGES] = jnp.any(objective.each(functions.diverges, jax.lax.stop_gradient(theta)))
    usable = jnp.all(jnp.isfinite(covariance)) & jnp.all(jnp.diag(covariance) >= 0)
    fault = first_that_holds({**faults, Outcome.FLAT: ~usable}, Outcome.CONVERGED)
    outcome = jnp.where(outcome == int(Outcome.CONVERGED), fault, outcome)
    value = jnp.sum(objective.terms(eta))
    return Solved(eta, theta, value, matrices, covariance, shares, outcome, leverage)


def _is_on_plateau(
    objective: Objective, theta: Array, covariance: Array, densities: Array
) -> Array:
    """A bounded rule's slope rounds to zero where responses are certain.

    That is no minimum, if a tiny part of a standard error makes one of them unlikely.
    """
    is_certain = jnp.abs(densities) < _ROUNDS_TO_CERTAIN

    def turns_unlikely(side: Array) -> Array:
        nudged = theta + side * _NUDGE * jnp.nan_to_num(jnp.diag(covariance) ** 0.5)
        return jnp.any(is_certain & (objective.each(objective.functions.log_density, nudged) < -1))

    return jax.lax.cond(
        is_certain.any(),
        lambda: jax.lax.map(turns_unlikely, np.array([1.0, -1.0])).any(),
        lambda: jnp.array(False),
    )
