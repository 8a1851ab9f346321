"""Pivots for a scalar interest: r(ψ) falls through zero at the estimate, and is about normal."""

import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from jaxrob.inference.kernels.kernel import Solved
from jaxrob.inference.kernels.objective import Objective
from jaxrob.inference.kernels.units import Function
from jaxrob.inference.profiles.interest import Interest
from jaxrob.inference.profiles.measures import Along, Profile
from jaxrob.inference.profiles.profile import follow, signed_root
from jaxrob.numerics.compiling import compiled

_WALD_STEPS = 100  # of Newton's method, with room for halvings at the edge of a scale's domain


@dataclass(frozen=True)
class Pivot(ABC):
    """Its methods are pure functions, and give NaN where the fit failed."""

    interest: Interest

    @abstractmethod
    def _value_at(self, objective: Objective, solved: Solved, value: Array) -> Array: ...

    @abstractmethod
    def _ends(self, objective: Objective, solved: Solved, roots: Array) -> Array: ...

    @compiled()
    def value_at(self, objective: Objective, solved: Solved, value: Array) -> Array:
        """r at ψ = ``value``, with its derivatives."""
        return self._masked(solved, self._value_at(objective, solved, value))

    @compiled()
    def ends(self, objective: Objective, solved: Solved, roots: Array) -> Array:
        """The first values from the estimate at which r is ``roots``, or else the edges of ψ."""
        return self._masked(solved, self._ends(objective, solved, roots))

    def _masked(self, solved: Solved, values: Array) -> Array:
        has_error = solved.converged & ~jnp.isnan(self.interest.error(solved))
        return jnp.where(has_error, values, jnp.nan)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ProfilePivot(Pivot):
    """The adjusted root, or the score pivot."""

    along: Along

    def _value_at(self, objective: Objective, solved: Solved, value: Array) -> Array:
        return signed_root(Profile(objective, solved, self.interest, self.along), value)

    def _ends(self, objective: Objective, solved: Solved, roots: Array) -> Array:
        edges = jnp.copysign(jnp.inf, -roots)
        levels = jnp.abs(roots)
        visits = follow(objective, solved, self.interest, self.along, edges, len(roots), levels)
        reached = jnp.where(visits.walk.is_endless, edges, visits.reached)
        return self.interest.users(objective.space, reached)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class WaldPivot(Pivot):
    """The distance from the estimate in standard errors, on some scale."""

    scale: Function

    def _value_at(self, objective: Objective, solved: Solved, value: Array) -> Array:
        estimate = self.interest.value(solved.theta)
        centre, slope = jax.value_and_grad(self.scale)(estimate)
        gap = centre - self.scale(jnp.asarray(value, float))
        root = gap / (slope * self.interest.error(solved))
        # A value outside the scale's domain is infinitely far away.
        root = jnp.where(jnp.isnan(root), jnp.sign(estimate - value) * jnp.inf, root)
        return jnp.where(jnp.isfinite(centre + slope), root, jnp.nan)

    def _ends(self, objective: Objective, solved: Solved, roots: Array) -> Array:
        return jax.vmap(lambda root: self.place_of(objective, solved, root))(roots)

    @compiled()
    def place_of(self, objective: Objective, solved: Solved, root: Array) -> Array:
        """The ψ at which it is ``root``, by Newton's method inside the scale's domain."""
        at = functools.partial(self.value_at, objective, solved)

        def improve(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
            value, length = state
            here, slope = jax.jvp(at, (value,), (jnp.ones(()),))
            trial = value + length * (root - here) / slope
            is_closer = jnp.abs(at(trial) - root) <= jnp.abs(here - root)
            return jnp.where(is_closer, trial, value), jnp.where(is_closer, 1.0, length / 2)

        first = self.interest.value(solved.theta), jnp.ones(())
        return jax.lax.fori_loop(0, _WALD_STEPS, improve, first)[0]
