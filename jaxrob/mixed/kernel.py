"""One fit as a pure function of the response, in the user's rows and units."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrob.mixed import solver
from jaxrob.mixed.design import Coordinates
from jaxrob.mixed.methods import Method
from jaxrob.mixed.problem import Problem, Spectrum
from jaxrob.numerics.arrays import AnyArray
from jaxrob.numerics.matrices import congruence, matmul
from jaxrob.numerics.order import rough_median


class Model(NamedTuple):
    """Everything that a fit shares with its refits."""

    problem: Problem
    method: Method
    coordinates: Coordinates


class Parameters(NamedTuple):
    """The estimates, with a list entry for each term in the kernels' order."""

    beta: AnyArray
    cov_beta: AnyArray
    sigma: Array
    covariances: list[Array]
    spectra: list[Spectrum]  # in the kernels' coordinates
    status: Array
    sweeps: Array

    @property
    def converged(self) -> Array:
        """Whether the equations hold."""
        return self.status == int(solver.Status.CONVERGED)

    @property
    def errors(self) -> Array:
        """The standard errors of β."""
        return self.cov_beta.diagonal(axis1=-2, axis2=-1) ** 0.5

    def masked(self) -> "Parameters":
        """With NaN for the estimates of a fit that failed."""

        def mask(values: Array) -> Array:
            extra = range(self.status.ndim, values.ndim)
            return jnp.where(jnp.expand_dims(self.converged, tuple(extra)), values, jnp.nan)

        beta, cov_beta, sigma, covariances = jax.tree.map(mask, self[:4])
        return self._replace(beta=beta, cov_beta=cov_beta, sigma=sigma, covariances=covariances)


class Details(NamedTuple):
    """What a fit says of each row and level, padding included."""

    residuals: Array
    row_weights: Array
    effects: list[Array]
    level_weights: list[Array]
    loads: list[Array]  # over σ, in the kernels' coordinates


def weighted_response(coordinates: Coordinates, y: Array) -> tuple[Array, Array]:
    """The padded response ``y`` in the kernels' rows, less its median; and that median."""
    y = y[coordinates.order] - coordinates.offset
    centre = rough_median(y, coordinates.root_weights > 0) * jnp.any(coordinates.constant != 0)
    centre = jax.lax.stop_gradient(centre)
    return (y - centre) * coordinates.root_weights, centre


@jax.jit
def fit(model: Model, y: Array) -> tuple[Parameters, Details]:
    """Fit the padded response ``y``."""
    problem, method, coordinates = model
    y, centre = weighted_response(coordinates, y)
    unit = jax.lax.stop_gradient(1.5 * rough_median(jnp.abs(y), y != 0))
    unit = jnp.where(jnp.isinf(unit), 1.0, unit)
    root = solver.solve(problem, method, y / unit)
    sigma, spectra = solver.unpack(problem, root.point)
    solution, columns = root.state.solution, root.state.fixed_columns

    # Ω_ββ = g_e·P_ββ + P_βu·(g_b − g_e)·P_uβ
    omega = problem.bounds.variance * columns[-1][0]
    covariances, effects = [], []
    for term, spectrum, transform in zip(problem.terms, spectra, coordinates.terms, strict=True):
        covariance = spectrum.covariance
        if term.size > 1:
            shared = jnp.einsum(
                "kmp,kmq->pq", term.of(columns), matmul(covariance, term.of(columns))
            )
            omega += (term.bounds.variance - problem.bounds.variance) * shared
        covariances.append((unit * sigma) ** 2 * congruence(transform.T, covariance))
        effects.append(unit * matmul(transform, term.of(solution.effects))[..., 0])

    beta = unit * solution.loads[-1][0] + centre * coordinates.constant[:, None]
    parameters = Parameters(
        matmul(coordinates.fixed, beta)[:, 0],
        (unit * sigma) ** 2 * congruence(coordinates.fixed.T, omega),
        unit * sigma,
        covariances,
        spectra,
        root.state.status,
        root.sweeps,
    )
    residuals = unit * solution.residuals / jnp.where(problem.real, coordinates.root_weights, 1.0)
    weights = [level.weight[:, 0, 0] for level in solution.levels]
    loads = [level.anchor for level in solution.levels]
    return parameters, Details(residuals, solution.rows.weight, effects, weights, loads)
