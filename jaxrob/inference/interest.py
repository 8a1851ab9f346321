"""An interest ψ(θ), and the minimum with ψ held fixed."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrob.inference.information import Information
from jaxrob.inference.kernel import Solved
from jaxrob.inference.objective import Objective
from jaxrob.inference.parameters import Space
from jaxrob.numerics.arrays import AnyArray
from jaxrob.numerics.matrices import inverse, scaled_inverse
from jaxrob.numerics.newton import Minimum, Outcome, Quadratic, implicit, minimise
from jaxrob.numerics.tracing import Traced

_MAX_STEPS = 80  # of Newton's method; a walk tries a shorter stride after that


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Interest:
    """Some parameters, on their unconstrained scale, or else one function of θ."""

    positions: AnyArray = None
    function: Traced | None = None
    rows: AnyArray = None  # in a space with a basis, the parameters as contrasts of θ

    def __call__(self, space: Space, eta: Array) -> Array:
        if self.function is None:
            return self.picked(eta)
        return self.function(space.constrain(eta))[None]

    def picked(self, values: Any) -> Any:
        """Its parameters, along the first axis of θ, η or a matrix."""
        return values[self.positions] if self.rows is None else self.rows @ values

    def fixes_all(self, space: Space) -> bool:
        """Whether it leaves no parameter to profile out."""
        return self.function is None and len(self.positions) == len(space.lows)

    def placed(self, target: Array) -> Array:
        """The η at which it is ``target``, where it fixes all."""
        if self.rows is None:
            return jnp.zeros_like(target).at[self.positions].set(target)
        return jnp.linalg.solve(self.rows, target)

    def value(self, theta: Array) -> Array:
        """A scalar ψ, on the user's scale."""
        return self.picked(theta)[0] if self.function is None else self.function(theta)

    def error(self, solved: Solved) -> Array:
        """Its standard error, by the delta method; NaN where the clusters cannot show it."""
        return jnp.sqrt(solved.variances(self.contrast(solved))[0])

    def contrast(self, solved: Solved) -> Array:
        """∂ψ/∂θ at the estimate, for a scalar ψ, as a matrix of one row."""
        return jax.grad(self.value)(solved.theta)[None]

    def slopes(self, space: Space, eta: Array) -> Array:
        """∂ψ/∂θ."""
        return jax.jacfwd(self, argnums=1)(space, eta) / stretch(space, eta)

    def target(self, space: Space, value: Array) -> Array:
        """One value of ψ from the user's scale; infinite on or beyond a parameter's bound."""
        if self.function is not None:
            return value
        theta = jnp.clip(value, jnp.array(space.lows), jnp.array(space.highs))
        return space.unconstrain(theta)[self.positions[0]]

    def users(self, space: Space, targets: Any) -> Any:
        """The inverse of `target`, for an array of values."""
        if self.function is not None:
            return targets
        xp = targets.__array_namespace__()
        chosen = xp.arange(len(space.lows)) == self.positions[0]
        theta = space.constrain(xp.where(chosen, targets[..., None], 0.0))
        return theta[..., self.positions[0]]

    def spreads(self, space: Space, eta: Array, matrices: Information) -> tuple[Array, Array]:
        """aᵀK⁻¹a and aᵀVa."""
        slopes = self.slopes(space, eta)
        return slopes @ matrices.naive @ slopes.T, slopes @ matrices.sandwich @ slopes.T


def stretch(space: Space, eta: Array) -> Array:
    """dθ/dη. Each element of θ depends on its own element of η alone."""
    return jax.jvp(space.constrain, (eta,), (jnp.ones_like(eta),))[1]


def hold(
    objective: Objective, solved: Solved, interest: Interest, start: Array, target: Array
) -> tuple[Array, Array, Array, Array]:
    """The minimum at ψ = ``target``, its value, whether ψ got there and whether it converged."""
    space = objective.space

    def possible(value: Array) -> Array:
        """An empirical likelihood is zero outside the convex hull."""
        return jnp.isfinite(value) | (objective.functions.equations is None)

    if interest.fixes_all(space):
        value = jnp.sum(objective.terms(interest.placed(target)))
        return interest.placed(target), value, possible(value), jnp.isfinite(value)

    slopes = stretch(space, solved.eta)
    naive = solved.information.naive / jnp.outer(slopes, slopes)
    psi = functools.partial(interest, space)
    # The directions in which the minimum moves with ψ, to first order.
    moves = naive @ jax.jacfwd(psi)(start).T

    def correct(eta: Array) -> Array:
        at, slopes = jax.vmap(lambda move: jax.jvp(psi, (eta,), (move,)), 1, (None, 1))(moves)
        return eta + moves @ (inverse(slopes) @ (target - at))

    if interest.function is None:
        if interest.rows is None:
            free = jnp.ones(len(start), dtype=bool).at[interest.positions].set(False)
            found = minimise(
                objective.terms,
                correct(start),
                bounded=space.bounded,
                free=free,
                max_steps=_MAX_STEPS,
                expansion=objective.expansion,
            )
        else:
            found = _minimise_on_plane(objective, correct(start), interest.rows, moves)
        converged = found.outcome == int(Outcome.CONVERGED)
        return found.point, found.value, possible(found.value), converged

    def retract(eta: Array) -> Array:
        """Slide along the move onto ψ = target. The last two corrections carry the derivatives."""
        fixed = jax.lax.stop_gradient(eta)
        slid = jax.lax.fori_loop(0, 6, lambda _, at: correct(at), fixed)
        return correct(correct(eta + (slid - fixed)))

    # Sliding makes one coordinate redundant.
    free = jnp.arange(len(start)) != jnp.argmax(moves[:, 0] ** 2 / jnp.diag(naive))
    found = minimise(
        lambda eta: objective.terms(retract(eta)),
        retract(start),
        bounded=space.bounded,
        free=free,
        max_steps=_MAX_STEPS,
    )
    eta = retract(found.point)
    reached = jnp.all(
        jnp.abs(psi(eta) - target) <= 1e-6 * jnp.abs(target - psi(start)) + 1e-13 * jnp.abs(target)
    )
    return (
        eta,
        found.value,
        reached & possible(found.value),
        found.outcome == int(Outcome.CONVERGED),
    )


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

    found = minimise(
        lambda eta: objective.terms(on_plane(eta)),
        start,
        bounded=objective.space.bounded,
        max_steps=_MAX_STEPS,
        expansion=expansion,
    )
    return found._replace(point=on_plane(found.point))


def differentiable(objective: Objective, interest: Interest, eta: Array, target: Array) -> Array:
    """A minimum from `hold`, with its derivative in the data and the target."""
    psi, size = functools.partial(interest, objective.space), len(eta)

    def lagrange(unknowns: Array) -> Array:
        at, pullback = jax.vjp(psi, unknowns[:size])
        slope = objective.gradient(unknowns[:size]) - pullback(unknowns[size:])[0]
        return jnp.concatenate([slope, at - target])

    slopes = jax.jacfwd(psi)(eta)
    multipliers = inverse(slopes @ slopes.T) @ slopes @ objective.gradient(eta)
    return implicit(lagrange, jax.lax.stop_gradient(jnp.concatenate([eta, multipliers])))[:size]
