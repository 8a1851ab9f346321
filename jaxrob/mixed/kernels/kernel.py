"""One fit as a pure function of the response, in the user's rows and units."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrob.mixed.kernels import blocks, solver
from jaxrob.mixed.kernels.blocks import Effects
from jaxrob.mixed.kernels.method import Method, design_weighted
from jaxrob.mixed.kernels.problem import Coordinates, Problem
from jaxrob.mixed.kernels.screening import screened_weights
from jaxrob.mixed.kernels.solver import FixedPoint
from jaxrob.mixed.kernels.spectrum import Spectrum
from jaxrob.numerics.compiling import compiled
from jaxrob.numerics.matrices import inner, matmul
from jaxrob.numerics.order import rough_median
from jaxrob.numerics.select import is_code
from jaxrob.progress import Watcher
from jaxrob.status import Status

_SPREAD = 1.5  # times the median absolute deviation is about a standard deviation


class Prepared(NamedTuple):
    """Everything that a fit shares with its refits."""

    problem: Problem
    method: Method
    coordinates: Coordinates
    pilot: Problem | None = None  # with a monotone ψ and next to no weight on remote rows

    @property
    def screens(self) -> bool:
        """Whether each response decides its own design weights. A redescending ψ needs none."""
        return self.pilot is not None and not self.problem.bounds.psi.redescends

    def as_solved(self, solved: Solved) -> Prepared:
        """With the design weights that a fit has given its rows."""
        return self._replace(problem=replace(self.problem, design_weights=solved.design_weights))


class Solved(NamedTuple):
    """The estimates, with a list entry for each term in the kernels' order."""

    beta: Array
    whitened_covariance: Array  # of the kernels' coefficients
    sigma: Array
    covariances: list[Array]
    transform: Array  # β is this times those
    spectra: list[Spectrum]  # in the kernels' coordinates
    unknowns: list[Array]  # of each term's structure
    status: Array
    sweeps: Array | int
    design_weights: Array | None

    @property
    def converged(self) -> Array:
        """Whether the equations hold."""
        return is_code(self.status, Status.CONVERGED)

    @property
    def cov_beta(self) -> Array:
        """The covariance of β."""
        return self.transform @ self.whitened_covariance @ self.transform.mT

    @property
    def errors(self) -> Array:
        """The standard errors of β."""
        return self.cov_beta.diagonal(axis1=-2, axis2=-1) ** 0.5

    def masked(self) -> Solved:
        """With NaN for the estimates of a fit that failed."""

        def mask(values: Array) -> Array:
            extra = range(self.status.ndim, values.ndim)
            return jnp.where(jnp.expand_dims(self.converged, tuple(extra)), values, jnp.nan)

        return self._replace(
            beta=mask(self.beta),
            whitened_covariance=mask(self.whitened_covariance),
            sigma=mask(self.sigma),
            covariances=list(map(mask, self.covariances)),
        )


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
def fit(prepared: Prepared, y: Array, watcher: Watcher | None = None) -> tuple[Solved, Details]:
    """Fit the padded response ``y``."""
    coordinates = prepared.coordinates
    y, centre = weighted_response(coordinates, y)
    unit = jax.lax.stop_gradient(_SPREAD * rough_median(jnp.abs(y), y != 0))
    unit = jnp.where(jnp.isinf(unit), 1.0, unit)
    problem, start = _problem_and_start(prepared, jax.lax.stop_gradient(y / unit))
    root = solver.solve(problem, prepared.method, y / unit, start, watcher)
    sigma, spectra = solver.unpack(problem, root.point)
    solution = root.state.solution
    unknowns = problem.split(root.point[1:])
    omega = _fixed_covariance(problem, spectra, root.state.fixed_columns)

    covariances = []
    effects = []
    for term, own, spectrum, transform in zip(
        problem.terms, unknowns, spectra, coordinates.terms, strict=True
    ):
        relative = term.structure.unwhitened(own, spectrum, transform)
        covariances.append((unit * sigma) ** 2 * relative)
        effects.append(unit * matmul(transform, term.of(solution.effects))[..., 0])

    beta = unit * solution.loads[-1][0] + centre * coordinates.constant[:, None]
    solved = Solved(
        beta=matmul(coordinates.fixed, beta)[:, 0],
        whitened_covariance=(unit * sigma) ** 2 * omega,
        sigma=unit * sigma,
        covariances=covariances,
        transform=coordinates.fixed,
        spectra=spectra,
        unknowns=unknowns,
        status=root.state.status,
        sweeps=root.sweeps,
        design_weights=problem.design_weights,
    )
    residuals = unit * solution.residuals / jnp.where(problem.real, coordinates.root_weights, 1.0)
    weights = [level.weight[:, 0, 0] for level in solution.levels]
    loads = [level.anchor for level in solution.levels]
    return solved, Details(residuals, solution.rows.weight, effects, weights, loads)


def _problem_and_start(prepared: Prepared, y: Array) -> tuple[Problem, FixedPoint]:
    problem = prepared.problem
    start = solver.find_start(problem, y, prepared.pilot)
    if prepared.pilot is None:
        return problem, start
    if prepared.screens:
        weights = screened_weights(prepared.pilot, y, start)
        problem = replace(problem, design_weights=weights)
    return problem, solver.reweighted(problem, start)


def _fixed_covariance(problem: Problem, spectra: list[Spectrum], columns: Effects) -> Array:
    """Ω_ββ = g_e·P_ββ + P_βu·(g_b − g_e)·P_uβ, less what design weights w take: w² ≠ w."""
    g = problem.bounds.variance
    weights = problem.design_weights
    omega = jnp.zeros(())
    if weights is not None:
        system = design_weighted(problem, spectra)
        columns = blocks.selected_inverse(problem.layout, system).fixed_columns
        reach = problem.layout.predict(blocks.scale(system.covariances, columns))
        omega = g * inner((weights * (weights - 1))[:, None] * reach, reach)
    for term, spectrum in zip(problem.terms, spectra, strict=True):
        loads = term.of(columns)
        shared = jnp.einsum("kmp,kmq->pq", loads, matmul(spectrum.covariance, loads))
        omega += (term.bounds.variance - g) * shared
    return omega + g * columns[-1][0]
