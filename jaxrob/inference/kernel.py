"""One fit as a pure, differentiable function."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrob.inference.information import Information, information, information_shares
from jaxrob.inference.objective import Objective
from jaxrob.inference.search import search
from jaxrob.numerics.newton import Outcome, implicit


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


@jax.jit
def fit(objective: Objective, start: Array) -> Solved:
    """Minimise from the unconstrained ``start``."""
    found = search(*jax.lax.stop_gradient((objective, start)))
    eta = implicit(objective.gradient, found.point)
    theta = objective.space.constrain(eta)
    shares = information_shares(objective, theta)
    matrices = information(objective, theta, shares)
    covariance = matrices.sandwich
    usable = jnp.all(jnp.isfinite(covariance)) & jnp.all(jnp.diag(covariance) >= 0)
    outcome = jnp.where((found.outcome == 0) & ~usable, int(Outcome.FLAT), found.outcome)
    return Solved(eta, theta, jnp.sum(objective.terms(eta)), matrices, covariance, shares, outcome)
