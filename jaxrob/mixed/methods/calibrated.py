"""The calibrated method: the expectation of each scale equation, by simulation."""

import math
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxrob.mixed.kernels import blocks
from jaxrob.mixed.kernels.blocks import MANY_ROWS, Blocks, Effects, Factorisation
from jaxrob.mixed.kernels.effects import squared_lengths, stiffness
from jaxrob.mixed.kernels.method import Evaluation, Method, classical, design_weighted
from jaxrob.mixed.kernels.problem import Problem
from jaxrob.mixed.kernels.scales import ExpectedVariances, level_balance, row_balance
from jaxrob.mixed.kernels.spectrum import Spectrum
from jaxrob.numerics.arrays import for_kernel
from jaxrob.numerics.matrices import matmul

_SIMULATED_ROWS = 20_000  # in all the draws together, which keeps their noise far below the data's
_FEWEST_DRAWS = 8
_FEWEST_DRAWS_OF_MANY_ROWS = 4  # where each is dear
_TOLERANCE_IF_LARGE = 1e-4  # where sweeps are dear; it is still well within the noise of the draws

# Simulated responses start near their robust effects, and reach them by steps that share the
# classical factorisation. A step of length 1/c removes the error where ψ′ averages c. A fixed list
# keeps the equations smooth in θ. Large data go through it twice, to keep the error that is left
# a small part of a standard error.
_STEP_LENGTHS = 1 / np.array([0.85, 0.55, 0.3, 0.95, 0.7])

type _Fitted = tuple[Effects, Array]  # the draws' loads, and their residuals


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Calibrated(Method):
    """REML's variances, less the excess that robust effects show on draws from the model."""

    errors: Array  # (rows, draws)
    effects: list[Array]  # (levels, size, draws) for each term

    @classmethod
    def draw(cls, problem: Problem, seed: int) -> Calibrated:
        """Draw once, for every value of the covariances."""
        generator = np.random.default_rng(seed)
        rows = len(problem.real)
        fewest = _FEWEST_DRAWS if rows <= MANY_ROWS else _FEWEST_DRAWS_OF_MANY_ROWS
        draws = max(fewest, math.ceil(_SIMULATED_ROWS / rows))
        errors = generator.standard_normal((rows, draws)) * problem.real[:, None]
        effects = [generator.standard_normal((len(t.ranks), t.size, draws)) for t in problem.terms]
        return cls(for_kernel(errors), list(map(for_kernel, effects)))

    def tolerance(self, problem: Problem) -> float:
        return _TOLERANCE_IF_LARGE if problem.layout.is_large else super().tolerance(problem)

    def evaluate(self, problem: Problem, products: Blocks, spectra: list[Spectrum]) -> Evaluation:
        evaluation = classical(problem, products, spectra)
        layout = problem.layout
        system = evaluation.system
        drawn = [
            matmul(s.compose(s.deviations), u) for s, u in zip(spectra, self.effects, strict=True)
        ]
        no_fixed = jnp.zeros((1, layout.columns[-1].shape[1], self.errors.shape[1]))
        y = self.errors + layout.predict(problem.effects(drawn, no_fixed))

        def with_residuals(loads: Effects) -> _Fitted:
            return loads, y - layout.predict(blocks.scale(system.covariances, loads))

        # The loop carries the residuals, or XLA would fuse ψ with a gather and not vectorise it.
        def advance(fitted: _Fitted, length: Array | NDArray) -> tuple[_Fitted, None]:
            change = _bounded_step(problem, weighted, spectra, *fitted)
            steps = zip(fitted[0], change, strict=True)
            return with_residuals([load + length * step for load, step in steps]), None

        plain = first = with_residuals(blocks.solve(layout, system, layout.gather(y)))
        weighted = system
        if problem.design_weights is not None:
            weighted = design_weighted(problem, spectra)
            pull = layout.gather(problem.weighted(y))
            first = with_residuals(blocks.solve(layout, weighted, pull))
        lengths = np.tile(_STEP_LENGTHS, 1 if len(y) <= _SIMULATED_ROWS else 2)
        robust, _ = jax.lax.scan(advance, first, lengths)
        # The classical effects have no excess on average: they only cancel the noise of the draws.
        with_bounds, without = (
            _excesses(problem, spectra, evaluation.expected, *fitted) for fitted in (robust, plain)
        )
        return replace(
            evaluation, biases=list(map(jnp.subtract, with_bounds, without, strict=True))
        )


def _bounded_step(
    problem: Problem,
    system: Factorisation,
    spectra: list[Spectrum],
    loads: Effects,
    residuals: Array,
) -> Effects:
    pull = problem.layout.gather(problem.weighted(problem.bounds.psi(residuals)))
    imbalance = []
    for term, spectrum in zip(problem.terms, spectra, strict=True):
        weight = term.bounds.weight(squared_lengths(spectrum.covariance, term.of(loads)))
        imbalance.append(term.of(pull) - stiffness(problem, term) * weight * term.of(loads))
    return blocks.solve(problem.layout, system, problem.effects(imbalance, pull[-1]))


def _excesses(
    problem: Problem,
    spectra: list[Spectrum],
    expected: ExpectedVariances,
    loads: Effects,
    residuals: Array,
) -> list[Array]:
    balances = [row_balance(problem, residuals, expected.rows)] + [
        level_balance(term, spectrum, term.of(loads), variances)
        for term, spectrum, variances in zip(problem.terms, spectra, expected.levels, strict=True)
    ]
    return [balance.observed - balance.expected for balance in balances]
