"""What is measured along a profile: the size of a root, at a minimum with ψ held fixed."""

import functools
from dataclasses import dataclass, field
from enum import IntEnum

import jax
import jax.numpy as jnp
from jax import Array

from jaxrob.inference.kernels.kernel import Solved
from jaxrob.inference.kernels.objective import Objective
from jaxrob.inference.kernels.sum_of_losses import SumOfLosses
from jaxrob.inference.profiles.interest import Interest
from jaxrob.numerics.arrays import TINIEST
from jaxrob.numerics.matrices import scaled_inverse

_BESIDE = 2e-3  # standard errors; any nearer, and second derivatives are lost in rounding


class Measure(IntEnum):
    """Which root."""

    ADJUSTED = 0  # of the ratio, rescaled by K and J
    SCORE = 1
    RATIO = 2  # of the plain ratio


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Along:
    """A measure, and where it takes K and J. All the measures share one compiled program."""

    measure: Array | int
    at_estimate: bool = field(metadata={"static": True})  # whether K and J stay there

    @classmethod
    def of(cls, measure: Measure, at_estimate: bool) -> Along:
        """With the measure as a plain number, which JAX takes as an argument."""
        return cls(int(measure), at_estimate)


@dataclass(frozen=True)
class Profile:
    """A fit, an interest, and what to measure on the way."""

    objective: Objective
    solved: Solved
    interest: Interest
    along: Along

    @property
    def has_nuisance(self) -> bool:
        """Whether there are other parameters to minimise over."""
        return not self.interest.fixes_all(self.objective.space)

    @functools.cached_property
    def origin(self) -> Array:
        """ψ at the estimate."""
        return self.interest(self.objective.space, self.solved.eta)

    @functools.cached_property
    def spreads(self) -> tuple[Array, Array]:
        """The naive and the sandwich covariance of ψ, at the estimate."""
        return self.interest.spreads(self.objective.space, self.solved.eta, self.solved.information)

    def beside_any_hole(self, target: Array) -> Array:
        """``target``, or a value just short of it if the loss is 0/0 there alone.

        An extreme value or Box-Cox likelihood is so at zero, which is the very value to test.
        """
        interest = self.interest
        is_plain = interest.function is None and interest.rows is None
        if not (is_plain and isinstance(self.objective, SumOfLosses)):
            return target
        objective, eta, origin, spreads = jax.lax.stop_gradient(
            (self.objective, self.solved.eta, self.origin, self.spreads)
        )
        shift = _BESIDE * jnp.sign(origin - target) * jnp.sqrt(jnp.diag(spreads[1]))

        def is_finite(place: Array) -> Array:
            return jnp.isfinite(jnp.sum(objective.terms(eta.at[interest.positions].set(place))))

        on, beside = jax.lax.map(
            is_finite, jax.lax.stop_gradient(jnp.stack([target, target + shift]))
        )
        return jnp.where(beside & ~on, target + shift, target)

    def size_at(self, eta: Array, value: Array) -> Array:
        """|q| at the minimum ``eta``, of loss ``value``; for several ψ, a statistic's root."""
        objective = self.objective
        solved = self.solved
        space = self.objective.space
        where = solved.eta
        information = solved.information
        if not self.along.at_estimate:
            where = eta
            information = solved.information_at(objective, space.constrain(eta))
        naive, sandwich = self.interest.spreads(space, where, information)
        if objective.has_empirical_variability and not self.along.at_estimate:
            # An observed Hessian turns indefinite further out, and then measures nothing.
            sandwich = jnp.where(information.has_positive_sensitivity, sandwich, jnp.nan)
        ratio = 2 * jnp.maximum(value - solved.value, TINIEST)

        def squared_step(spread: Array) -> Array:
            """The length of Newton's step back to the estimate."""
            gradient = objective.gradient(eta) / space.stretch(eta)
            step = self.interest.slopes(space, where) @ information.naive @ gradient
            return step @ scaled_inverse(spread) @ step + TINIEST

        def adjusted() -> Array:
            if len(naive) == 1:
                return ratio * naive[0, 0] / sandwich[0, 0]
            return ratio * (squared_step(sandwich) / squared_step(naive))

        squares = {
            Measure.ADJUSTED: adjusted,
            Measure.SCORE: lambda: squared_step(sandwich),
            Measure.RATIO: lambda: ratio,
        }
        return jnp.sqrt(jax.lax.switch(self.along.measure, [squares[one] for one in Measure]))
