"""A sum of losses over independent units, as the kernels see it."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrob.inference.parameters import Space
from jaxrob.numerics.arrays import AnyArray
from jaxrob.numerics.tracing import Traced


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Objective:
    """The data, padded with copies of a real unit at weight zero, and functions of one unit.

    Each function takes θ and a unit. A unit's *outcome* is its response where there is a response
    column, and otherwise all of it.
    """

    space: Space
    data: Any
    weights: AnyArray
    loss: Traced
    response: str | None = field(metadata={"static": True})
    information: str = field(metadata={"static": True})
    sampler: Traced | None = None  # takes a key first, and returns an outcome
    quadrature: Traced | None = None  # returns outcomes and their masses
    log_density: Traced | None = None  # of the model, unless the loss is just its negative
    tail: Traced | None = None  # the two-sided tail probability of the response

    def each(self, function: Traced | None, theta: Array) -> Any:
        """One of the functions, for every unit."""
        assert function is not None
        return jax.vmap(function, in_axes=(None, 0))(theta, self.data)

    def weighted(self, values: Array) -> Array:
        """Each unit's value times its weight."""
        return self.weights * values

    def terms(self, eta: Array) -> Array:
        """The weighted losses at unconstrained parameters."""
        return self.weighted(self.each(self.loss, self.space.constrain(eta)))

    def gradient(self, eta: Array) -> Array:
        """The gradient of their sum."""
        return jax.grad(lambda at: jnp.sum(self.terms(at)))(eta)

    def scores(self, function: Traced | None, theta: Array) -> Array:
        """The gradient of one of the functions, for every unit."""
        assert function is not None
        return jax.vmap(jax.grad(function), in_axes=(None, 0))(theta, self.data)

    @property
    def outcomes(self) -> Any:
        """What `simulate` draws and `refit` replaces."""
        return self.data if self.response is None else self.data[self.response]

    def with_outcomes(self, outcomes: Any) -> "Objective":
        """The same objective for other outcomes."""
        data = outcomes if self.response is None else {**self.data, self.response: outcomes}
        return replace(self, data=data)

    def draw(self, key: Array, theta: Array) -> Any:
        """An outcome for every unit, from the model."""
        assert self.sampler is not None
        keys = jax.random.split(key, len(self.weights))
        return jax.vmap(self.sampler, in_axes=(0, None, 0))(keys, theta, self.data)
