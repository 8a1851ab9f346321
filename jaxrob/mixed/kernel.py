"""One fit as a pure function of the response, in the user's rows and units."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrob.mixed import blocks, solver
from jaxrob.mixed.blocks import Effects
from jaxrob.mixed.design import Coordinates
from jaxrob.mixed.methods import Method, design_weighted
from jaxrob.mixed.problem import Problem
from jaxrob.mixed.spectrum import Spectrum
from jaxrob.numerics.arrays import AnyArray
from jaxrob.numerics.compiling import compiled
from jaxrob.numerics.matrices import inner, matmul
from jaxrob.numerics.order import rough_median
from jaxrob.report.progress import Watcher


class Model(NamedTuple):
    """Everything that a fit shares with its refits."""

    problem: Problem
    method: Method
    coordinates: Coordinates
    pilot: Problem | None = None  # with a monotone ψ, to start a redescending one


class Parameters(NamedTuple):
    """The estimates, with a list entry for each term in the kernels' order."""

    beta: AnyArray
    whitened_covariance: AnyArray  # of the kernels' coefficients
    sigma: Array
    covariances: list[Array]
    transform: AnyArray  # β is this times those
    spectra: list[Spectrum]  # in the kernels' coordinates
    unknowns: list[Array]  # of each term's structure
    status: Array
    sweeps: Array

    @property
    def converged(self) -> Array:
        """Whether the equations hold."""
        return self.status == int(solver.Status.CONVERGED)

    @property
    def cov_beta(self) -> AnyArray:
        """The covariance of β."""
        return self.transform @ self.whitened_covariance @ self.transform.mT

    @property
    def errors(self) -> Array:
        """The standard errors of β."""
        return self.cov_beta.diagonal(axis1=-2, axis2=-1) ** 0.5

    def masked(self) -> "Parameters":
        """With NaN for the estimates of a fit that failed."""

        def mask(values: Array) -> Array:
            extra = range(self.status.ndim, values.ndim)
            return jnp.where(jnp.expand_dims(self.converged, tuple(extra)), values, jnp.nan)

        estimates = ("beta", "whitened_covariance", "sigma", "covariances")
        return self._replace(**{n: jax.tree.map(mask, getattr(self, n)) for n in estimates})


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


@compiled()
def fit(model: Model, y: Array, watcher: Watcher | None = None) -> tuple[Parameters, Details]:
    """Fit the padded response ``y``."""
    problem, method, coordinates, pilot = model
    y, centre = weighted_response(coordinates, y)
    unit = jax.lax.stop_gradient(1.5 * rough_median(jnp.abs(y), y != 0))
    unit = jnp.where(jnp.isinf(unit), 1.0, unit)
    root = solver.solve(problem, method, y / unit, pilot, watcher)
    sigma, spectra = solver.unpack(problem, root.point)
    solution, unknowns = root.state.solution, problem.split(root.point[1:])
    omega = _fixed_covariance(problem, spectra, root.state.fixed_columns)

    covariances, effects = [], []
    for term, own, spectrum, transform in zip(
        problem.terms, unknowns, spectra, coordinates.terms, strict=True
    ):
        relative = term.structure.unwhitened(own, spectrum, transform)
        covariances.append((unit * sigma) ** 2 * relative)
        effects.append(unit * matmul(transform, term.of(solution.effects))[..., 0])

    beta = unit * solution.loads[-1][0] + centre * coordinates.constant[:, None]
    parameters = Parameters(
        matmul(coordinates.fixed, beta)[:, 0],
        (unit * sigma) ** 2 * omega,
        unit * sigma,
        covariances,
        coordinates.fixed,
        spectra,
        unknowns,
        root.state.status,
        root.sweeps,
    )
    residuals = unit * solution.residuals / jnp.where(problem.real, coordinates.root_weights, 1.0)
    weights = [level.weight[:, 0, 0] for level in solution.levels]
    loads = [level.anchor for level in solution.levels]
    return parameters, Details(residuals, solution.rows.weight, effects, weights, loads)


def _fixed_covariance(problem: Problem, spectra: list[Spectrum], columns: Effects) -> Array:
    """Ω_ββ = g_e·P_ββ + P_βu·(g_b − g_e)·P_uβ, less what design weights w take: w² ≠ w."""
    g, weights, omega = problem.bounds.variance, problem.design_weights, jnp.zeros(())
    if weights is not None:
        factors = design_weighted(problem, spectra)
        columns = blocks.selected_inverse(problem.layout, factors).fixed_columns
        reach = problem.layout.predict(blocks.scale(factors.covariances, columns))
        omega = g * inner((weights * (weights - 1))[:, None] * reach, reach)
    for term, spectrum in zip(problem.terms, spectra, strict=True):
        loads = term.of(columns)
        shared = jnp.einsum("kmp,kmq->pq", loads, matmul(spectrum.covariance, loads))
        omega += (term.bounds.variance - g) * shared
    return omega + g * columns[-1][0]
