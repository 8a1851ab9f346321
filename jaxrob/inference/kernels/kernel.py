"""One fit as a pure, differentiable function."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrob.inference.kernels.contradiction import Contradiction, contradiction, shown_by_rows
from jaxrob.inference.kernels.leverage import Leverage
from jaxrob.inference.kernels.locations import Expected
from jaxrob.inference.kernels.loss import Information
from jaxrob.inference.kernels.objective import Objective
from jaxrob.inference.kernels.search import Found, search
from jaxrob.inference.kernels.skew import MOST_CLUSTERS, skews
from jaxrob.inference.kernels.small_sample import SmallSample
from jaxrob.inference.kernels.sum_of_losses import SumOfLosses
from jaxrob.inference.kernels.uncertainties import FromClusters, FromModel, OfLoss
from jaxrob.inference.kernels.units import Rows
from jaxrob.numerics.arrays import Values, namespace
from jaxrob.numerics.compiling import compiled
from jaxrob.numerics.matrices import congruence, quadratic_forms, scaled_inverse
from jaxrob.numerics.newton import implicit
from jaxrob.numerics.select import choose, first_that_holds, is_code
from jaxrob.parameters import Space
from jaxrob.status import Status

_REJECTED = 0.5  # a row of which less is retained counts as rejected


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
    small_sample: SmallSample | None = None
    contradiction: Contradiction | None = None
    modelled: Information | None = None  # the model's own, where it may be contradicted
    rivals: Array | None = None  # the other minima of a search, as in `Found`
    rough: Information | None = None  # of a small part of a dear simulation
    restriction: Array | None = None  # what a restricted score has taken off the value
    skews: Array | None = None  # of the parameters' scores, where few clusters give J
    crossings: Array | None = None  # the number of rows behind a K from a window

    @property
    def converged(self) -> Array:
        """Whether this is a minimum with a finite covariance."""
        return is_code(self.status, Status.CONVERGED)

    @property
    def has_covariance(self) -> Array:
        """Whether that is finite, with no negative variance."""
        covariance = self.covariance
        return namespace(covariance).isfinite(covariance).all() & (covariance.diagonal() >= 0).all()

    @property
    def scores_span(self) -> Array | bool:
        """Whether the clusters' scores vary in every direction, as their likelihood needs."""
        if self.leverage is None:
            return True
        return (self.leverage.clusters > len(self.theta)) & ~self.leverage.lone.any()

    @property
    def is_rejected(self) -> Array:
        """For each unit, whether the rule has set it aside."""
        return self.retained < _REJECTED

    @property
    def is_contradicted(self) -> Array | bool:
        """Whether K and J follow the rows, since those do not spread as the model says."""
        return self.contradiction is not None and self.contradiction.is_found

    def without_rejected(self, objective: Objective) -> Objective:
        """To draw data from. Redrawn, a bad leverage point would be a good one."""
        units = objective.units
        return replace(objective, units=replace(units, weights=units.weights * ~self.is_rejected))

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
        errors = jnp.sqrt(self.variances(space.contrasts(self.theta)))
        return choose(self.converged, (estimates, errors), (jnp.array(jnp.nan),) * 2)

    def information_at(self, objective: Objective, theta: Array) -> Information:
        """K and J at other parameters. Those that follow the data grow as the model's do."""
        if self.rough is not None:
            there = objective.rough_information(theta, self.retained)
            assert there is not None
            return Information(*map(_carried, self.information, self.rough, there, strict=True))
        information = objective.information(theta, self.retained)
        modelled = self.modelled
        if self.contradiction is None or modelled is None:
            return information
        return jax.lax.cond(
            self.contradiction.is_found,
            lambda: Information(*map(_grown, self.information, modelled, information, strict=True)),
            lambda: information,
        )

    def uncertainty(self, objective: Objective, count: Array | float) -> OfLoss | None:
        """How unsure the covariance is, from ``count`` clusters; None if it is taken as known."""
        sensitivity = self.information.sensitivity
        if objective.has_empirical_variability:
            parts = self.leverage, self.skews, self.crossings
            return FromClusters(count, sensitivity, self.covariance, *parts)
        if self.small_sample is None:
            return None
        assert isinstance(objective, SumOfLosses)
        shown = self.small_sample, self.covariance, sensitivity, self.contradiction
        return FromModel(*shown, objective.is_restricted)


def _carried(matrix: Array, before: Array, after: Array) -> Array:
    """By the change of coordinates that takes ``before`` to ``after``."""
    change = jnp.linalg.solve(jnp.linalg.cholesky(before).T, jnp.linalg.cholesky(after).T)
    return congruence(change, matrix)


def _grown(matrix: Array, before: Array, after: Array) -> Array:
    """By the mean factor from ``before`` to ``after``, which no change of coordinates alters."""
    return matrix * jnp.sum(scaled_inverse(before) * after) / len(matrix)


@compiled("thorough")
def fit(objective: Objective, start: Array, *, thorough: bool) -> Solved:
    """Minimise from the unconstrained ``start``, and if ``thorough`` from others too."""
    # The solver's steps are not differentiated. `settle` gives the minimum its derivative.
    fixed, start = jax.lax.stop_gradient((objective, start))
    found = search(fixed, start) if thorough else Found(fixed.descend(start))
    solved = settle(objective, found.minimum.point, found.minimum.status)
    return solved._replace(rivals=found.rivals)


def settle(objective: Objective, minimum: Array, status: Array) -> Solved:
    """All that follows from a minimum, with its derivatives."""
    eta = _with_derivative(objective, minimum)
    theta = objective.space.constrain(eta)
    retained = objective.retained(theta)
    information, leverage = objective.information_and_leverage(theta, retained)
    value = jnp.sum(objective.terms(eta))
    solved = Solved(
        eta, theta, value, information, information.sandwich, retained, status, leverage
    )
    solved = solved._replace(rough=objective.rough_information(theta, retained))
    if isinstance(objective, SumOfLosses):
        solved = _with_small_sample(objective, solved)

    fixed, *point = jax.lax.stop_gradient((objective, theta, solved.covariance))
    faults = fixed.faults(*point)
    if not objective.is_simulated:  # so that whatever reads only estimates runs no simulation
        faults[Status.FLAT] = ~solved.has_covariance
    fault = first_that_holds(faults, Status.CONVERGED)
    return solved._replace(status=jnp.where(is_code(status, Status.CONVERGED), fault, status))


def _with_derivative(objective: Objective, minimum: Array) -> Array:
    if not objective.has_kinks:
        return implicit(objective.gradient, minimum)
    # The Hessian may be zero, so K says how far the minimum moves.
    fixed = jax.lax.stop_gradient(objective)
    stretch = fixed.space.stretch(minimum)
    theta = fixed.space.constrain(minimum)
    sensitivity = (
        fixed.information(theta, fixed.retained(theta)).sensitivity * stretch * stretch[:, None]
    )

    def equations(eta: Array) -> Array:
        return sensitivity @ eta + objective.gradient(minimum)

    return implicit(equations, minimum)


def _with_small_sample(objective: SumOfLosses, solved: Solved) -> Solved:
    if objective.is_restricted:
        solved = solved._replace(restriction=jnp.sum(objective.exact_fits(solved.theta)))
    if objective.has_modelled_rows:
        return _with_residuals(objective, solved)
    if objective.has_empirical_variability and objective.has_kinks:
        crossings = 1 / jnp.mean(1 / objective.axes(solved.eta).crossings)
        # The parameters use some of them up.
        return solved._replace(crossings=crossings**2 / (crossings + len(solved.eta)))
    if objective.has_empirical_variability and len(objective.units.counts) <= MOST_CLUSTERS:
        return solved._replace(skews=skews(objective, solved.eta, solved.information.naive))
    return solved


def _with_residuals(objective: SumOfLosses, solved: Solved) -> Solved:
    """Allow for how few residuals the model's K and J rest on, and for what those say of it."""
    theta = solved.theta
    covariance = solved.covariance
    rows = objective.units
    locations = objective.locations
    assert isinstance(rows, Rows) and locations is not None
    standings = locations.standings(rows, theta)
    moves = locations.moves(rows, theta)
    weights = rows.frequencies * solved.retained * moves.is_informative
    hat = moves.hat(weights)
    expected = locations.expected and Expected(*rows.each(locations.expected, theta))
    # The covariance for as many rows as the frequencies say.
    covariance = covariance * jnp.sum(rows.weights) / jnp.sum(rows.frequencies)
    precision = expected.precision if expected else None
    sample = SmallSample.of(rows, weights, standings, moves, hat, covariance, precision)

    information = solved.information
    if objective.is_restricted:
        left = jnp.sqrt(jnp.outer(sample.left_for_spread, sample.left_for_spread))
        information = Information(*(left * matrix for matrix in information))
    found = None
    if objective.follows_data and expected:
        # A plain score has already shrunk the spread to suit the residuals.
        is_shrunk = sample.has_spread & (not objective.is_restricted)
        deviances = standings.deviance * jnp.exp(-is_shrunk.astype(float) * sample.crowding)
        evidence = jax.lax.stop_gradient((weights, deviances, expected, hat))
        found = contradiction(*evidence, sample.has_spread)
        modelled = information
        information = jax.lax.cond(
            found.is_found,
            lambda: Information(
                objective.observed_sensitivity(theta),
                shown_by_rows(objective.loss, rows, theta, solved.retained, hat),
            ),
            lambda: modelled,
        )
    return solved._replace(
        information=information,
        covariance=information.sandwich,
        small_sample=sample,
        contradiction=found,
        modelled=None if found is None else solved.information,
    )
