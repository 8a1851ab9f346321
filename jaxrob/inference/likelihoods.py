"""Log-likelihoods made from a fit, to profile or to hand to a sampler."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from numpy.typing import NDArray

from jaxrob.inference.checks import require_choice
from jaxrob.inference.information import Information, held
from jaxrob.inference.kernel import Solved
from jaxrob.inference.objective import Functions, Objective
from jaxrob.inference.source import Source
from jaxrob.inference.testing import Tested
from jaxrob.numerics.compiling import compiled


class LogLikelihood(Tested):
    """A JAX function of a dict of parameters, with the intervals and tests of its profiles."""

    def __init__(
        self, objective: Objective, solved: Solved, source: Source, facts: dict[str, str]
    ) -> None:
        super().__init__(objective, solved, source)
        self._known_facts = facts

    def __call__(self, params: Mapping[str, Any]) -> Array:
        """The log-likelihood, which is −∞ where it is not defined."""
        shapes = dict(self._objective.space.shapes)
        for name, shape in shapes.items():
            if name not in params or jnp.size(params[name]) != np.prod(shape):
                raise ValueError(f"params needs a value of shape {shape} for {name!r}.")
        return _height(self._objective, [params[name] for name in shapes])

    def _facts(self) -> dict[str, str]:
        return self._known_facts | {"Information": self.information}


@compiled()
def _height(objective: Objective, parts: list[Any]) -> Array:
    theta = jnp.concatenate([jnp.ravel(jnp.asarray(part, float)) for part in parts])
    theta = objective.space.from_reported(theta)
    height = bool(objective.functions.equations) - _loss(objective, theta)
    return jnp.where(jnp.isnan(height), -jnp.inf, height)


def adjusted(objective: Objective, solved: Solved, kind: str) -> tuple[Objective, Solved]:
    """Chandler and Bate's (2007) adjustment, as a fit of one unit whose K and J are equal."""
    require_choice("kind", kind, ("vertical", "cholesky", "spectral", "none"))
    sensitivity, variability = map(np.asarray, solved.information)
    godambe: Any = sensitivity @ np.linalg.solve(variability, sensitivity)
    godambe = sensitivity if kind == "none" else (godambe + godambe.T) / 2
    if kind == "vertical":
        loss = Partial(_vertical, objective, solved, godambe)
    else:
        roots = [np.linalg.cholesky(matrix).T for matrix in (sensitivity, godambe)]
        if kind == "spectral":  # which depends on the parameters, so take the reported ones
            inverse = objective.space.from_reported(np.eye(len(godambe)))
            roots = [_turn_to_symmetric(root @ inverse) @ root for root in roots]
        stretch = np.linalg.solve(*roots)
        loss = Partial(_horizontal, objective, solved.theta, stretch)
    one = Objective(objective.space, np.zeros(1), np.ones(1), Functions(loss), None, "expected")
    covariance: Any = np.linalg.inv(godambe)
    matrices = Information(godambe, godambe)
    top = solved._replace(
        information=matrices, covariance=covariance, shares=one.weights, leverage=None
    )
    return held(one, godambe, godambe), top


def _loss(objective: Objective, theta: Array) -> Array:
    space = objective.space
    inside = jnp.all((theta > np.array(space.lows)) & (theta < np.array(space.highs)))
    return jnp.where(inside, jnp.sum(objective.losses(theta)), jnp.inf)


def _vertical(objective: Objective, solved: Solved, godambe: Array, theta: Array, _: Any) -> Array:
    gap = theta - solved.theta
    wald, naive = gap @ godambe @ gap, gap @ solved.information.sensitivity @ gap
    is_top = wald < 1e-12  # where the ratio is 0/0
    rise = (_loss(objective, theta) - solved.value) * wald / jnp.where(is_top, 1.0, naive)
    return solved.value + jnp.where(is_top, wald / 2, rise)


def _horizontal(objective: Objective, top: Array, stretch: Array, theta: Array, _: Any) -> Array:
    return _loss(objective, top + stretch @ (theta - top))


def _turn_to_symmetric(root: NDArray) -> NDArray:
    """The rotation that makes a square root the symmetric one."""
    left, _, right = np.linalg.svd(root)
    return (left @ right).T
