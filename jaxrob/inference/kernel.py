"""One fit as a pure, differentiable function."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrob.inference.information import Information, information, information_shares
from jaxrob.inference.objective import Objective
from jaxrob.inference.search import FITS_TOO_FEW, descend, search
from jaxrob.numerics.compiling import compiled
from jaxrob.numerics.newton import Outcome, implicit
from jaxrob.numerics.select import first_that_holds

IMPOSSIBLE, DIVERGES = FITS_TOO_FEW + 1, FITS_TOO_FEW + 2  # further ways to fail


class Solved(NamedTuple):
    """An estimate, with all that later inference needs of it."""

    eta: Array
    theta: Array
    value: Array
    information: Information
    covariance: Array
    shares: Array
    outcome: Array

    @property
    def converged(self) -> Array:
        """Whether this is a minimum with a finite covariance."""
        return self.outcome == int(Outcome.CONVERGED)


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
    matrices = information(objective, theta, shares)
    covariance = matrices.sandwich
    faults = {}
    if functions.log_density is not None:
        faults[IMPOSSIBLE] = jnp.any(~jnp.isfinite(objective.each(functions.log_density, theta)))
    if functions.diverges is not None:
        faults[DIVERGES] = jnp.any(objective.each(functions.diverges, jax.lax.stop_gradient(theta)))
    usable = jnp.all(jnp.isfinite(covariance)) & jnp.all(jnp.diag(covariance) >= 0)
    fault = first_that_holds({**faults, Outcome.FLAT: ~usable}, Outcome.CONVERGED)
    outcome = jnp.where(outcome == int(Outcome.CONVERGED), fault, outcome)
    return Solved(eta, theta, jnp.sum(objective.terms(eta)), matrices, covariance, shares, outcome)
