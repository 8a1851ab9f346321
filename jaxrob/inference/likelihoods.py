"""Log-likelihoods made from a fit, to profile or to hand to a sampler."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from numpy.typing import NDArray

from jaxrob.checks import require_choice
from jaxrob.inference.kernels.kernel import Solved
from jaxrob.inference.kernels.loss import Information, Loss
from jaxrob.inference.kernels.objective import Objective
from jaxrob.inference.kernels.sum_of_losses import SumOfLosses
from jaxrob.inference.kernels.units import Rows
from jaxrob.inference.setup.source import Source
from jaxrob.inference.testing import Tested
from jaxrob.numerics.arrays import for_kernel
from jaxrob.numerics.compiling import compiled

_AT_TOP = 1e-12  # a Wald statistic below which the vertical adjustment's ratio is 0/0


class LogLikelihood(Tested):
    """A JAX function of a dict of parameters, with the intervals and tests of its profiles."""

    def __init__(
        self, objective: Objective, solved: Solved, source: Source, facts: dict[str, str]
    ) -> None:
        super().__init__(objective, solved, source)
        self._known_facts = facts

    def __call__(self, params: Mapping[str, Any]) -> Array:
        """The log-likelihood, which is −∞ where it is not defined."""
        return _height(self._objective, self._objective.space.theta_of(params))

    def _facts(self) -> dict[str, str]:
        return self._known_facts | {"Information": self.information}


@compiled()
def _height(objective: Objective, theta: Array) -> Array:
    height = objective.baseline - _loss(objective, theta)
    return jnp.where(jnp.isnan(height), -jnp.inf, height)


def adjusted(objective: Objective, solved: Solved, kind: str) -> tuple[Objective, Solved]:
    """Chandler and Bate's (2007) adjustment, as a fit of one unit whose K and J are equal."""
    require_choice("kind", kind, ("vertical", "cholesky", "spectral", "none"))
    sensitivity, variability = map(np.asarray, solved.information)
    product = sensitivity @ np.linalg.solve(variability, sensitivity)
    godambe = for_kernel(sensitivity if kind == "none" else (product + product.T) / 2)
    if kind == "vertical":
        loss = Partial(_vertical, objective, solved, godambe)
    else:
        roots = [np.linalg.cholesky(matrix).T for matrix in (sensitivity, godambe)]
        if kind == "spectral":  # which depends on the parameters, so take the reported ones
            inverse = objective.space.from_reported(np.eye(len(godambe)))
            roots = [_turn_to_symmetric(root @ inverse) @ root for root in roots]
        stretch = np.linalg.solve(*roots)
        loss = Partial(_horizontal, objective, solved.theta, stretch)
    one = Rows(np.zeros(1), for_kernel(np.ones(1)), clusters=None, response=None)
    top = solved._replace(
        information=Information(godambe, godambe),
        covariance=for_kernel(np.linalg.inv(godambe)),
        retained=one.weights,
        leverage=None,
        small_sample=None,
        contradiction=None,
        rivals=None,
    )
    return SumOfLosses(objective.space, one, None, Loss(loss)).holding(godambe, godambe), top


def _loss(objective: Objective, theta: Array) -> Array:
    space = objective.space
    inside = jnp.all((theta > np.array(space.lows)) & (theta < np.array(space.highs)))
    return jnp.where(inside, jnp.sum(objective.losses(theta)), jnp.inf)


def _vertical(objective: Objective, solved: Solved, godambe: Array, theta: Array, _: Any) -> Array:
    gap = theta - solved.theta
    wald = gap @ godambe @ gap
    naive = gap @ solved.information.sensitivity @ gap
    is_top = wald < _AT_TOP
    rise = (_loss(objective, theta) - solved.value) * wald / jnp.where(is_top, 1.0, naive)
    return solved.value + jnp.where(is_top, wald / 2, rise)


def _horizontal(objective: Objective, top: Array, stretch: Array, theta: Array, _: Any) -> Array:
    return _loss(objective, top + stretch @ (theta - top))


def _turn_to_symmetric(root: NDArray) -> NDArray:
    """The rotation that makes a square root the symmetric one."""
    left, _, right = np.linalg.svd(root)
    return (left @ right).T
