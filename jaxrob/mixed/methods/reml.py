"""Restricted maximum likelihood, the method that is not robust."""

from dataclasses import dataclass, replace
from typing import ClassVar

import jax
import jax.numpy as jnp

from jaxrob.mixed.kernels.blocks import Blocks
from jaxrob.mixed.kernels.method import Evaluation, Method, classical
from jaxrob.mixed.kernels.problem import Problem
from jaxrob.mixed.kernels.spectrum import Spectrum


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Reml(Method):
    """With no bounds, the equations are those of restricted maximum likelihood."""

    is_classical: ClassVar[bool] = True

    def evaluate(self, problem: Problem, products: Blocks, spectra: list[Spectrum]) -> Evaluation:
        """Only the rows' total leverage matters, and that needs no pass over them."""
        evaluation = classical(problem, products, spectra)
        blocks = zip(evaluation.system.covariances, evaluation.inverse.load_variances, strict=True)
        fitted = problem.layout.columns[-1].shape[1] + sum(jnp.sum(c * m) for c, m in blocks)
        rows = (jnp.sum(problem.real) - fitted) / jnp.sum(problem.free)
        expected = evaluation.expected._replace(rows=jnp.full(len(problem.real), rows))
        return replace(evaluation, expected=expected)
