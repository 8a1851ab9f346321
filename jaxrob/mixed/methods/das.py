"""The design adaptive scale of Koller and Stahel: variances from a linearised estimator."""

from dataclasses import dataclass, replace
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxrob.mixed.kernels.blocks import Blocks, Factorisation, SelectedInverse
from jaxrob.mixed.kernels.method import Evaluation, Method, classical
from jaxrob.mixed.kernels.problem import Problem, Term
from jaxrob.mixed.kernels.scales import ExpectedVariances
from jaxrob.mixed.kernels.spectrum import Spectrum
from jaxrob.mixed.methods.tau import TauTable, tau_table
from jaxrob.numerics.matrices import congruence, diagonal, eigh, matmul, outer


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DasVar(Method):
    """Each residual and effect is compared with its variance under the linearisation."""

    zero_attracts: ClassVar[bool] = True

    def ranks(self, term: Term) -> Array:
        return term.size * (term.ranks > 0)

    def evaluate(self, problem: Problem, products: Blocks, spectra: list[Spectrum]) -> Evaluation:
        return _linearised(problem, products, spectra)[1]


def _linearised(
    problem: Problem, products: Blocks, spectra: list[Spectrum]
) -> tuple[ExpectedVariances, Evaluation]:
    """The classical variances, and the linearised ones: 1 − 2h + v and I − 2Pₖₖ + Ωₖₖ.

    Ω = g_e·P + P·Δ·P with Δ = g_b − g_e, and P·Δ·P is the derivative of P as each Σ grows by Δ·Σ.
    """
    g = problem.bounds.variance
    gaps = [term.bounds.variance - g for term in problem.terms]

    def at(
        growth: Array | float,
    ) -> tuple[ExpectedVariances, tuple[Factorisation, SelectedInverse]]:
        covariances = [
            (1 + growth * gap) * s.covariance for gap, s in zip(gaps, spectra, strict=True)
        ]
        evaluation = classical(problem, products, spectra, covariances)
        return evaluation.expected, (evaluation.system, evaluation.inverse)

    if problem.uniform:
        plain, system = at(0.0)
        change = jax.tree.map(jnp.zeros_like, plain)
    else:
        plain, change, system = jax.jvp(at, (0.0,), (1.0,), has_aux=True)
    rows = g - 1 + (2 - g) * plain.rows - change.rows
    levels = [
        (g + gap - 1) * jnp.diag(_effect_sizes(spectrum) ** -2) + (2 - g - 2 * gap) * level - moved
        for gap, spectrum, level, moved in zip(
            gaps, spectra, plain.levels, change.levels, strict=True
        )
    ]
    return plain, Evaluation(ExpectedVariances(rows, levels), *system)


def _effect_sizes(spectrum: Spectrum) -> Array:
    """The spherical effect u that a unit load in each direction of the term's basis stands for."""
    return jnp.sqrt(spectrum.inner_variances / (1 + spectrum.inner_variances))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DasTau(DasVar):
    """Each term of the scale equations has mean zero under the linearisation."""

    rows: TauTable
    terms: list[TauTable]

    @classmethod
    def tabulate(cls, problem: Problem) -> DasTau:
        """Look up the integrals for the problem's bounds."""
        return cls(tau_table(problem.bounds), [tau_table(term.bounds) for term in problem.terms])

    def evaluate(self, problem: Problem, products: Blocks, spectra: list[Spectrum]) -> Evaluation:
        plain, evaluation = _linearised(problem, products, spectra)
        linear = evaluation.expected
        levels = []
        for table, spectrum, q, t in zip(
            self.terms, spectra, plain.levels, linear.levels, strict=True
        ):
            sizes = outer(_effect_sizes(spectrum), _effect_sizes(spectrum))
            # Qₖ and Tₖ share their eigenvectors, up to terms in g_b − g_e.
            variances, vectors = eigh(sizes * t)
            adjusted = table(diagonal(congruence(vectors, sizes * q)), variances)
            levels.append(matmul(vectors * adjusted[:, None], vectors.mT) / sizes)
        rows = self.rows(plain.rows[:, None], linear.rows[:, None])[:, 0]
        return replace(evaluation, expected=ExpectedVariances(rows, levels))
