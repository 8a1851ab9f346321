"""What a fitting method supplies to the scale equations."""

from dataclasses import dataclass
from typing import ClassVar

from jax import Array

from jaxrob.mixed.kernels import blocks
from jaxrob.mixed.kernels.blocks import Blocks, Factorisation, SelectedInverse
from jaxrob.mixed.kernels.problem import Problem, Term
from jaxrob.mixed.kernels.scales import ExpectedVariances, level_variances
from jaxrob.mixed.kernels.spectrum import Spectrum

_TOLERANCE = 1e-7  # in log σ and the log variances; far inside their standard errors


@dataclass(frozen=True)
class Evaluation:
    """A method's terms at one value of the covariances."""

    expected: ExpectedVariances
    system: Factorisation
    inverse: SelectedInverse
    biases: list[Array] | None = None  # the excess that the model expects of F_σ, then of each F_θ


@dataclass(frozen=True)
class Method:
    """By default, each residual and effect is compared with its classical variance."""

    is_classical: ClassVar[bool] = False
    # Whether a variance of zero attracts the iteration even where there is a better root.
    zero_attracts: ClassVar[bool] = False

    def tolerance(self, problem: Problem) -> float:
        """How nearly the scaled equations have to hold."""
        return _TOLERANCE

    def ranks(self, term: Term) -> Array:
        """The dimension that each level's weights are set for: the rank of its Tₖ."""
        return term.ranks

    def evaluate(self, problem: Problem, products: Blocks, spectra: list[Spectrum]) -> Evaluation:
        """The method's terms at these covariances."""
        return classical(problem, products, spectra)


def classical(
    problem: Problem,
    products: Blocks,
    spectra: list[Spectrum],
    covariances: list[Array] | None = None,
) -> Evaluation:
    """The classical system, with τ² = 1 − h and Tₖ = Qₖ."""
    covariances = covariances or [spectrum.covariance for spectrum in spectra]
    system = blocks.factorise(problem.layout, products, problem.by_factor(covariances))
    inverse = blocks.selected_inverse(problem.layout, system)
    levels = [
        level_variances(term, spectrum, inverse.load_variances)
        for term, spectrum in zip(problem.terms, spectra, strict=True)
    ]
    return Evaluation(ExpectedVariances(1 - inverse.leverage, levels), system, inverse)


def design_weighted(problem: Problem, spectra: list[Spectrum]) -> Factorisation:
    """The classical system, with each row counted by its design weight."""
    assert problem.design_weights is not None
    products = blocks.cross_products(problem.layout, problem.design_weights)
    covariances = problem.by_factor([spectrum.covariance for spectrum in spectra])
    return blocks.factorise(problem.layout, products, covariances)
