"""An interest ψ(θ), and the minimum with ψ held fixed."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from numpy.typing import NDArray

from jaxrob.inference.kernels.kernel import Solved
from jaxrob.inference.kernels.loss import Information
from jaxrob.inference.kernels.objective import Objective
from jaxrob.inference.kernels.units import Function
from jaxrob.numerics.arrays import Values, for_kernel, namespace
from jaxrob.numerics.matrices import inverse, scaled_inverse
from jaxrob.numerics.newton import Minimum, Quadratic, implicit
from jaxrob.numerics.select import is_code
from jaxrob.parameters import Space
from jaxrob.status import Status

_MAX_STEPS = 80  # of Newton's method; a walk tries a shorter stride after that
_SLIDES = 6  # Newton's steps onto ψ = target, which reach it to rounding from a stride away
# ψ has reached its target within this share of the way there, or else within its own rounding.
_REACHED = 1e-6
_ROUNDING = 1e-13


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Interest:
    """Some parameters, on their unconstrained scale, or else a function of θ."""

    positions: Array = field(default_factory=lambda: for_kernel(np.empty(0, int)))
    function: Function | None = None
    rows: Array | None = None  # in a space with a basis, the parameters as contrasts of θ

    @classmethod
    def of(cls, space: Space, positions: NDArray) -> Interest:
        """Some of the user's elements, with no ``rows`` yet. A structure's are functions of θ."""
        coordinates = space.coordinates[positions]
        if (coordinates < 0).any():
            return cls(function=Partial(elements_at, space.unnamed, positions))
        return cls(for_kernel(coordinates))

    def __call__(self, space: Space, eta: Array) -> Array:
        if self.function is None:
            return self.picked(eta)
        return self.values(space.constrain(eta))

    def values(self, theta: Array) -> Array:
        """ψ as a vector, on the user's scale."""
        return self.picked(theta) if self.function is None else jnp.ravel(self.function(theta))

    def reported(self, space: Space, theta: Array) -> Array:
        """The same, whatever its ``rows``."""
        if self.function is None and space.basis is not None:
            return space.reported(theta)[self.positions]
        return self.values(theta)

    def contrasts(self, theta: Array) -> Array:
        """A row ∂ψ/∂θ for each."""
        return jax.jacfwd(self.values)(theta)

    def picked(self, values: Values) -> Values:
        """Its parameters, along the first axis of θ, η or a matrix."""
        if self.rows is None:
            return values[self.positions]
        return cast(Values, self.rows @ values)

    def fixes_all(self, space: Space) -> bool:
        """Whether it leaves no parameter to profile out."""
        return self.function is None and len(self.positions) == space.size

    def placed(self, target: Array) -> Array:
        """The η at which it is ``target``, where it fixes all."""
        if self.rows is None:
            return jnp.zeros_like(target).at[self.positions].set(target)
        return jnp.linalg.solve(self.rows, target)

    def value(self, theta: Array) -> Array:
        """A scalar ψ, on the user's scale."""
        return self.picked(theta)[0] if self.function is None else self.values(theta)[0]

    def error(self, solved: Solved) -> Array:
        """Its standard error, by the delta method; NaN where the clusters cannot show it."""
        return jnp.sqrt(solved.variances(self.contrast(solved))[0])

    def contrast(self, solved: Solved) -> Array:
        """∂ψ/∂θ at the estimate, for a scalar ψ, as a matrix of one row."""
        return jax.grad(self.value)(solved.theta)[None]

    def slopes(self, space: Space, eta: Array) -> Array:
        """∂ψ/∂θ."""
        return jax.jacfwd(self, argnums=1)(space, eta) / space.stretch(eta)

    def target(self, space: Space, value: Array) -> Array:
        """One value of ψ from the user's scale; infinite on or beyond a parameter's bound."""
        if self.function is not None:
            return value
        theta = jnp.clip(value, jnp.array(space.lows), jnp.array(space.highs))
        return space.unconstrain(theta)[self.positions[0]]

    def users(self, space: Space, targets: Values) -> Values:
        """The inverse of `target`, for an array of values."""
        if self.function is not None:
            return targets
        xp = namespace(targets)
        chosen = xp.arange(space.size) == self.positions[0]
        theta = space.constrain(xp.where(chosen, targets[..., None], 0.0))
        return theta[..., self.positions[0]]

    def spreads(self, space: Space, eta: Array, matrices: Information) -> tuple[Array, Array]:
        """aᵀK⁻¹a and aᵀVa."""
        slopes = self.slopes(space, eta)
        return slopes @ matrices.naive @ slopes.T, slopes @ matrices.sandwich @ slopes.T


def elements_at(space: Space, positions: Array, theta: Array) -> Array:
    """Some of what the user sees."""
    return space.reported(theta)[positions]


class Held(NamedTuple):
    """The minimum with ψ held at a target."""

    eta: Array
    value: Array
    is_reached: Array  # whether ψ can take that value
    converged: Array
    is_on_edge: Array  # whether another parameter has run to the end of its range


def hold(
    objective: Objective, solved: Solved, interest: Interest, start: Array, target: Array
) -> Held:
    """Move ψ to ``target`` from the earlier minimum ``start``, and minimise over the rest."""
    space = objective.space
    if interest.fixes_all(space):
        eta = interest.placed(target)
        value = jnp.sum(objective.terms(eta))
        return Held(eta, value, objective.is_possible(value), jnp.isfinite(value), jnp.array(False))

    stretch = space.stretch(solved.eta)
    naive = solved.information.naive / jnp.outer(stretch, stretch)
    psi = functools.partial(interest, space)
    # The directions in which the minimum moves with ψ, to first order.
    moves = naive @ jax.jacfwd(psi)(start).T

    def slide(eta: Array) -> Array:
        """One Newton step along the moves, towards ψ = target."""
        at, slopes = jax.vmap(lambda move: jax.jvp(psi, (eta,), (move,)), 1, (None, 1))(moves)
        return eta + moves @ (inverse(slopes) @ (target - at))

    is_reached = jnp.array(True)
    if interest.function is not None:
        redundant = _moved_most(moves * jax.lax.rsqrt(jnp.diag(naive))[:, None])
        found = _minimise_on_surface(objective, start, slide, redundant)
        allowed = _REACHED * jnp.abs(target - psi(start)) + _ROUNDING * jnp.abs(target)
        is_reached = jnp.all(jnp.abs(psi(found.point) - target) <= allowed)
    elif interest.rows is not None:
        found = _minimise_on_plane(objective, slide(start), interest.rows, moves)
    else:
        found = _minimise(
            objective,
            objective.terms,
            slide(start),
            free=jnp.ones(len(start), dtype=bool).at[interest.positions].set(False),
            expansion=objective.expansion,
        )
    is_reached &= objective.is_possible(found.value)
    is_on_edge = is_code(found.status, Status.ON_EDGE)
    return Held(found.point, found.value, is_reached, found.converged | is_on_edge, is_on_edge)


def _minimise(objective: Objective, *arguments: Any, **options: Any) -> Minimum:
    return objective.minimise(*arguments, max_steps=_MAX_STEPS, may_end_on_edge=True, **options)


def _moved_most(moves: Array) -> Array:
    """Sliding makes a coordinate redundant for each move. Take those that it moves most."""
    chosen = jnp.zeros(len(moves), bool)
    for _ in range(moves.shape[1]):
        place = jnp.argmax(jnp.sum(moves**2, axis=1))
        chosen |= jnp.arange(len(moves)) == place
        taken = moves[place]
        moves -= jnp.outer(moves @ taken, taken) / (taken @ taken)
    return chosen


def _minimise_on_surface(
    objective: Objective, start: Array, slide: Callable[[Array], Array], redundant: Array
) -> Minimum:
    """Over the points that ``slide`` leaves in place."""

    def on_surface(eta: Array) -> Array:
        """The last two slides carry the first two derivatives."""
        fixed = jax.lax.stop_gradient(eta)
        slid = jax.lax.fori_loop(0, _SLIDES, lambda _, at: slide(at), fixed)
        return slide(slide(eta + (slid - fixed)))

    found = _minimise(
        objective,
        lambda eta: objective.terms(on_surface(eta)),
        on_surface(start),
        free=~redundant,
    )
    return found._replace(point=on_surface(found.point))


def _minimise_on_plane(objective: Objective, start: Array, rows: Array, moves: Array) -> Minimum:
    """With ``rows @ η`` as at the start. A step off that plane slides back by ``moves``."""
    stiffness = scaled_inverse(rows @ moves)
    projection = jnp.eye(len(start)) - moves @ stiffness @ rows

    def on_plane(eta: Array) -> Array:
        return start + projection @ (eta - start)

    def expansion(eta: Array) -> Quadratic:
        value, magnitude, gradient, hessian = objective.expansion(on_plane(eta))
        # Across the plane, the curvature at the estimate keeps the Hessian regular.
        hessian = projection.T @ hessian @ projection + rows.T @ stiffness @ rows
        return Quadratic(value, magnitude, gradient @ projection, hessian)

    found = _minimise(
        objective,
        lambda eta: objective.terms(on_plane(eta)),
        start,
        expansion=expansion,
    )
    return found._replace(point=on_plane(found.point))


def differentiable(objective: Objective, interest: Interest, eta: Array, target: Array) -> Array:
    """A minimum from `hold`, with its derivative in the data and the target."""
    psi = functools.partial(interest, objective.space)
    size = len(eta)
    if objective.has_kinks:  # where the rise of the minimum is still that of the loss at it
        slopes = jax.lax.stop_gradient(jax.jacfwd(psi)(eta))
        return eta + (target - jax.lax.stop_gradient(target)) @ inverse(slopes @ slopes.T) @ slopes

    def lagrange(unknowns: Array) -> Array:
        at, pullback = jax.vjp(psi, unknowns[:size])
        slope = objective.gradient(unknowns[:size]) - pullback(unknowns[size:])[0]
        return jnp.concatenate([slope, at - target])

    slopes = jax.jacfwd(psi)(eta)
    multipliers = inverse(slopes @ slopes.T) @ slopes @ objective.gradient(eta)
    return implicit(lagrange, jax.lax.stop_gradient(jnp.concatenate([eta, multipliers])))[:size]
