"""A model of a pair of rows and a rule, as the loss of that pair."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jaxrob import scores
from jaxrob.families.joint import for_response
from jaxrob.inference.kernels.loss import Loss
from jaxrob.inference.kernels.units import Function
from jaxrob.inference.setup.modelled import is_ours
from jaxrob.inference.setup.scored import reads_row
from jaxrob.inference.setup.user_functions import as_scalar, trace_scalar
from jaxrob.numerics.arrays import PyTree
from jaxrob.scores.rules import Rule, TsallisToChoose


def pair_losses(
    model: Callable[..., Any], rule: Rule, response: str, theta: PyTree, row: PyTree
) -> tuple[Loss, Loss | None]:
    """The rule's loss for ``model(θ, row, other)``; and the likelihood's, if that is another.

    ``theta`` and ``row`` are examples of their shapes.
    """
    is_unmade = rule in (scores.tsallis, scores.pseudo_spherical)
    if not callable(rule) or is_unmade or isinstance(rule, TsallisToChoose) or reads_row(rule):
        raise ValueError(
            "score must be a rule of a distribution and a value, with any γ as a number, like "
            "scores.tsallis(1.3)."
        )

    def loss_of(rule: Rule) -> Loss:
        if isinstance(model, Partial) and is_ours(rule):  # which needs no trace
            return Loss(Partial(_Scoring(response), model, rule))
        scoring = _Scoring(response)
        return Loss(
            trace_scalar("The model", lambda *at: scoring(model, rule, *at), theta, (row, row))
        )

    return loss_of(rule), None if rule == scores.log else loss_of(scores.log)


@dataclass(frozen=True)
class _Scoring:
    response: str

    def __call__(self, model: Function, rule: Rule, theta: Array, pair: PyTree) -> Array:
        y = jnp.concatenate([jnp.ravel(row[self.response]) for row in pair])
        distribution = model(theta, *pair)
        if not hasattr(distribution, "log_prob"):
            raise ValueError(
                "With response=, the model returns the distribution of the pair's two responses, "
                "such as families.MultivariateNormal(mean, covariance)."
            )
        return as_scalar("The rule", rule(for_response(distribution, y), y))
