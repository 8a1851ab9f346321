"""One fit as a pure, differentiable function."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrob.inference.kernels.clusters import FromClusters
from jaxrob.inference.kernels.leverage import Leverage
from jaxrob.inference.kernels.loss import Information
from jaxrob.inference.kernels.objective import Objective
from jaxrob.inference.kernels.search import search
from jaxrob.numerics.arrays import Values, namespace
from jaxrob.numerics.compiling import compiled
from jaxrob.numerics.matrices import quadratic_forms
from jaxrob.numerics.newton import implicit
from jaxrob.numerics.select import choose, first_that_holds, is_code
from jaxrob.parameters import Space
from jaxrob.status import Status


class Solved(NamedTuple):
    """An estimate, with all that later inference needs of it."""

    eta: Array
    theta: Array
    value: Array
    information: Information
    covariance: Array
    retained: Array  # how much of each unit counts as information
    status: Array
    leverage: Leverage | None = None

    @property
    def converged(self) -> Array:
        """Whether this is a minimum with a finite covariance."""
        return is_code(self.status, Status.CONVERGED)

    @property
    def scores_span(self) -> Array | bool:
        """Whether the clusters' scores vary in every direction, as their likelihood needs."""
        if self.leverage is None:
            return True
        return (self.leverage.clusters > len(self.theta)) & ~self.leverage.lone.any()

    def variances(self, contrasts: Values) -> Values:
        """Of each row of ``contrasts`` times θ; NaN where the clusters cannot show it."""
        variances = quadratic_forms(contrasts, self.covariance)
        if self.leverage is None:
            return variances
        return namespace(variances).where(self.leverage.shows(contrasts), variances, np.nan)

    def moves(self, scores: Array) -> Array:
        """The change in θ that each row of ``scores`` would cause, to first order."""
        return -scores @ self.information.naive.T

    def reported(self, space: Space) -> tuple[Array, Array]:
        """The user's parameters and their standard errors, or NaN for a fit that failed."""
        if self.status.ndim:  # an estimate that came out of vmap has more axes
            return jax.vmap(Solved.reported)(self, space)
        estimates = space.reported(self.theta)
        errors = jnp.sqrt(self.variances(space.contrasts))
        return choose(self.converged, (estimates, errors), (jnp.array(jnp.nan),) * 2)

    def from_clusters(self, count: Array | float) -> FromClusters:
        """How unsure the covariance is, if J is from ``count`` clusters."""
        return FromClusters(count, self.information.sensitivity, self.leverage)


@compiled("thorough")
def fit(objective: Objective, start: Array, *, thorough: bool) -> Solved:
    """Minimise from the unconstrained ``start``, and if ``thorough`` from others too."""
    # The solver's steps are not differentiated. `settle` gives the minimum its derivative.
    fixed, start = jax.lax.stop_gradient((objective, start))
    found = search(fixed, start) if thorough else fixed.descend(start)
    return settle(objective, found.point, found.status)


def settle(objective: Objective, minimum: Array, status: Array) -> Solved:
    """All that follows from a minimum, with its derivatives."""
    eta = implicit(objective.gradient, minimum)
    theta = objective.space.constrain(eta)
    retained = objective.retained(theta)
    information, leverage = objective.information_and_leverage(theta, retained)
    covariance = information.sandwich

    fixed, *point = jax.lax.stop_gradient((objective, theta, covariance))
    is_usable = jnp.all(jnp.isfinite(covariance)) & jnp.all(jnp.diag(covariance) >= 0)
    fault = first_that_holds(fixed.faults(*point) | {Status.FLAT: ~is_usable}, Status.CONVERGED)
    status = jnp.where(is_code(status, Status.CONVERGED), fault, status)
    value = jnp.sum(objective.terms(eta))
    return Solved(eta, theta, value, information, covariance, retained, status, leverage)
