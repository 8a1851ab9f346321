"""A model that returns a user's log density, as a pytree.

The user's code is then traced once for a fit, in place of once for each use of the distribution.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrob.families import Distribution, from_log_density
from jaxrob.numerics.arrays import PyTree
from jaxrob.numerics.tracing import Traced, evaluate, trace


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SealedDensity:
    """Called with θ and a row, it returns what the user's model did."""

    log_density: Traced  # of θ, a row and a value
    ends: Traced  # of θ and a row
    fixed_ends: tuple[float | None, ...] = field(metadata={"static": True})  # None if one moves
    is_discrete: bool = field(metadata={"static": True})
    normalised: bool = field(metadata={"static": True})

    @classmethod
    def of(
        cls,
        model: Callable[..., Any],
        examples: tuple[PyTree, PyTree],
        support: tuple[float, ...],
        is_discrete: bool,
        normalised: bool,
    ) -> SealedDensity:
        """``support`` has NaN for an end that moves."""
        value = jax.ShapeDtypeStruct((), float)
        log_density, _ = trace(lambda *at: model(*at[:2]).log_kernel(at[2]), *examples, value)
        ends, _ = trace(lambda *at: jnp.array(model(*at).support, float), *examples)
        fixed_ends = tuple(None if np.isnan(end) else float(end) for end in support)
        return cls(log_density, ends, fixed_ends, is_discrete, normalised)

    def __call__(self, theta: Array, row: PyTree) -> Distribution:
        def log_density(y: Array) -> Array:
            of_one = functools.partial(evaluate, self.log_density, theta, row)
            y = jnp.asarray(y, float)
            return jnp.vectorize(of_one)(y) if y.ndim else of_one(y)

        low, high = (
            self.ends(theta, row)[side] if end is None else end
            for side, end in enumerate(self.fixed_ends)
        )
        return from_log_density(
            log_density, (low, high), discrete=self.is_discrete, normalised=self.normalised
        )
