"""What a fitting method supplies to the scale equations, and the plainest one: REML."""

from dataclasses import dataclass
from typing import ClassVar

import jax
from jax import Array

from jaxrob.mixed import blocks
from jaxrob.mixed.blocks import Blocks, Factorisation, Inverse
from jaxrob.mixed.problem import Problem, Term
from jaxrob.mixed.scales import Reference, level_information
from jaxrob.mixed.spectrum import Spectrum


@dataclass(frozen=True)
class Evaluation:
    """A method's terms at one value of the covariances."""

    reference: Reference
    factors: Factorisation
    inverse: Inverse
    biases: list[Array] | None = None  # the excess that the model expects of F_σ, then of each F_θ


@dataclass(frozen=True)
class Method:
    """By default, each residual and effect is compared with its classical variance."""

    is_classical: ClassVar[bool] = False
    # Whether a variance of zero attracts the iteration even where there is a better root.
    zero_attracts: ClassVar[bool] = False

    def tolerance(self, problem: Problem) -> float:
        """How nearly the scaled equations have to hold."""
        return 1e-7

    def ranks(self, term: Term) -> Array:
        """The dimension that each level's weights are set for: the rank of its Tₖ."""
        return term.ranks

    def evaluate(self, problem: Problem, products: Blocks, spectra: list[Spectrum]) -> Evaluation:
        """The method's terms at these covariances."""
        return classical(problem, products, spectra)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Reml(Method):
    """With no bounds, the equations are those of restricted maximum likelihood."""

    is_classical: ClassVar[bool] = True


def classical(
    problem: Problem,
    products: Blocks,
    spectra: list[Spectrum],
    covariances: list[Array] | None = None,
) -> Evaluation:
    """The classical system, with τ² = 1 − h and Tₖ = Qₖ."""
    covariances = covariances or [spectrum.covariance for spectrum in spectra]
    factors = blocks.factorise(problem.layout, products, problem.by_factor(covariances))
    inverse = blocks.selected_inverse(problem.layout, factors)
    levels = [
        level_information(term, spectrum, inverse.information)
        for term, spectrum in zip(problem.terms, spectra, strict=True)
    ]
    return Evaluation(Reference(1 - inverse.leverage, levels), factors, inverse)


def design_weighted(problem: Problem, spectra: list[Spectrum]) -> Factorisation:
    """The classical system, with each row counted by its design weight."""
    products = blocks.cross_products(problem.layout, problem.design_weights)
    covariances = problem.by_factor([spectrum.covariance for spectrum in spectra])
    return blocks.factorise(problem.layout, products, covariances)
