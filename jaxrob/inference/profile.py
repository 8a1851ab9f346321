"""Minima with some interest ψ(θ) held fixed, followed continuously from the estimate."""

import functools
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrob.inference.information import Information, information
from jaxrob.inference.kernel import Solved
from jaxrob.inference.objective import Objective
from jaxrob.inference.parameters import Space
from jaxrob.numerics.matrices import inverse
from jaxrob.numerics.newton import Outcome, implicit, minimise
from jaxrob.numerics.tracing import Traced

_FARTHEST = 1e9  # in standard errors
_MAX_STEPS = 300


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Interest:
    """Some parameters, on their unconstrained scale, or else one function of θ."""

    positions: Array | None = None
    function: Traced | None = None

    def __call__(self, space: Space, eta: Array) -> Array:
        if self.function is None:
            return eta[self.positions]
        return self.function(space.constrain(eta))[None]

    def slopes(self, space: Space, eta: Array) -> Array:
        """∂ψ/∂θ."""
        # Each element of θ depends on its own element of η alone.
        stretch = jax.jvp(space.constrain, (eta,), (jnp.ones_like(eta),))[1]
        return jax.jacfwd(self, argnums=1)(space, eta) / stretch

    def spreads(self, space: Space, eta: Array, matrices: Information) -> tuple[Array, Array]:
        """aᵀK⁻¹a and aᵀVa."""
        slopes = self.slopes(space, eta)
        return slopes @ matrices.naive @ slopes.T, slopes @ matrices.sandwich @ slopes.T


class Ending(IntEnum):
    """Why a walk along the profile stopped."""

    ARRIVED = 0
    WALKING = 1
    LEVELS_OFF = 2  # the root stays below the level however far out
    AT_EDGE = 3  # ψ can go no further
    LOST = 4  # there is no minimum to follow


class Walk(NamedTuple):
    """The last point reached."""

    distance: Array  # from the estimate, in standard errors
    eta: Array
    value: Array
    root: Array  # |q|, if the walk was to a level
    ending: Array
    monotone: Array


class _State(NamedTuple):
    near: Walk
    pull: Array  # the near end's shortfall from the level, for false position
    far: Array  # a distance known to be past the level, and its excess
    excess: Array
    crossed: Array
    caution: Array
    count: Array


def _hold(
    objective: Objective, solved: Solved, interest: Interest, start: Array, target: Array
) -> tuple[Array, Array, Array, Array]:
    """The minimum with ψ at ``target``, its value, whether ψ got there, and whether it converged."""
    space = objective.space
    stretch = jax.jvp(space.constrain, (solved.eta,), (jnp.ones_like(start),))[1]
    naive = solved.information.naive / jnp.outer(stretch, stretch)
    psi = functools.partial(interest, space)
    # The directions in which the minimum moves with ψ, to first order.
    moves = naive @ jax.jacfwd(psi)(start).T

    def correct(eta: Array) -> Array:
        at, slopes = jax.vmap(lambda move: jax.jvp(psi, (eta,), (move,)), 1, (None, 1))(moves)
        return eta + moves @ (inverse(slopes) @ (target - at))

    if interest.function is None:
        free = jnp.ones(len(start), dtype=bool).at[interest.positions].set(False)
        found = minimise(
            objective.terms, correct(start), bounded=space.bounded, free=free, max_steps=60
        )
        return found.point, found.value, jnp.array(True), found.outcome == int(Outcome.CONVERGED)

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
        max_steps=60,
    )
    eta = retract(found.point)
    reached = jnp.all(
        jnp.abs(psi(eta) - target) <= 1e-6 * jnp.abs(target - psi(start)) + 1e-13 * jnp.abs(target)
    )
    return eta, found.value, reached, found.outcome == int(Outcome.CONVERGED)


def adjusted_square(
    objective: Objective,
    solved: Solved,
    interest: Interest,
    eta: Array,
    value: Array,
    at_estimate: bool,
) -> Array:
    """q² = 2(S(θ̃_ψ) − S(θ̃))/ν, for a scalar interest."""
    space = objective.space
    if at_estimate:
        naive, sandwich = interest.spreads(space, solved.eta, solved.information)
    else:
        matrices = information(objective, space.constrain(eta), solved.shares)
        naive, sandwich = interest.spreads(space, eta, matrices)
    return 2 * jnp.maximum(value - solved.value, 0.0) * naive[0, 0] / sandwich[0, 0]


def _walk(
    objective: Objective,
    solved: Solved,
    interest: Interest,
    direction: Array,
    *,
    goal: Array | float = _FARTHEST,
    level: Array | None = None,
    at_estimate: bool = True,
) -> Walk:
    """Move ψ along ``direction`` as far as ``goal``, or until |q| first reaches ``level``."""
    origin = interest(objective.space, solved.eta)

    def advance(state: _State) -> _State:
        near, bracketed = state.near, jnp.isfinite(state.far)
        stride = state.caution * jnp.maximum(0.5, 0.25 * near.distance)
        inside = (state.far - near.distance) * state.pull / (state.pull + state.excess)
        distance = jnp.minimum(
            near.distance + jnp.where(bracketed, state.caution * inside, stride), goal
        )
        eta, value, reached, converged = _hold(
            objective, solved, interest, near.eta, origin + distance * direction
        )
        root, excess = jnp.zeros(()), jnp.array(-1.0)
        if level is not None:
            root = jnp.sqrt(adjusted_square(objective, solved, interest, eta, value, at_estimate))
            excess = root - level
        good = reached & converged & jnp.isfinite(root)
        narrow = state.far - near.distance < 1e-9 * (1 + near.distance)
        arrived = good & (
            (distance >= goal) if level is None else (jnp.abs(excess) < 1e-9) | narrow
        )
        crossed = good & (excess > 0) & ~arrived
        stalled = ~good & (state.caution < 1e-7)
        ending = jnp.select(
            [
                arrived,
                good & ~crossed & (distance >= _FARTHEST),
                stalled & ~reached,
                stalled | (state.count >= _MAX_STEPS),
            ],
            [int(Ending.ARRIVED), int(Ending.LEVELS_OFF), int(Ending.AT_EDGE), int(Ending.LOST)],
            int(Ending.WALKING),
        ).astype(int)
        rising = value >= near.value - 1e-6 * jnp.abs(near.value - solved.value) - 1e-12 * jnp.abs(
            value
        )
        moved = good & ~crossed
        here = Walk(distance, eta, value, root, ending, near.monotone & rising)
        near = jax.tree.map(lambda new, old: jnp.where(moved, new, old), here, near)
        # The Illinois rule: halve the weight of an end that has stayed twice.
        stayed = jnp.where(crossed == state.crossed, 0.5, 1.0)
        return _State(
            near._replace(ending=ending),
            jnp.where(moved, -excess, state.pull * stayed),
            jnp.where(crossed, distance, state.far),
            jnp.where(crossed, excess, state.excess * jnp.where(bracketed, stayed, 1.0)),
            crossed,
            jnp.where(good, jnp.minimum(1.0, 2 * state.caution), state.caution / 4),
            state.count + 1,
        )

    zero, one = jnp.zeros(()), jnp.ones(())
    ending = jnp.where(solved.converged, int(Ending.WALKING), int(Ending.LOST))
    start = Walk(zero, solved.eta, solved.value, zero, ending, jnp.array(True))
    first = _State(
        start,
        one * (1.0 if level is None else level),
        one * jnp.inf,
        one,
        jnp.array(False),
        one,
        jnp.array(0),
    )
    return jax.lax.while_loop(
        lambda state: state.near.ending == int(Ending.WALKING), advance, first
    ).near


def walk_to_level(
    objective: Objective, solved: Solved, interest: Interest, quantile: Array, at_estimate: bool
) -> tuple[Array, Walk]:
    """The first ψ at which −q is the normal ``quantile``."""
    sandwich = interest.spreads(objective.space, solved.eta, solved.information)[1]
    direction = jnp.sign(quantile) * jnp.sqrt(sandwich[0])
    walk = _walk(
        objective, solved, interest, direction, level=jnp.abs(quantile), at_estimate=at_estimate
    )
    return (interest(objective.space, solved.eta) + walk.distance * direction)[0], walk


def walk_to_value(objective: Objective, solved: Solved, interest: Interest, target: Array) -> Walk:
    """The minimum at ψ = ``target``, or the nearest that can be reached. It can be differentiated."""
    space = objective.space

    def travel(objective: Objective, solved: Solved, interest: Interest, target: Array) -> Walk:
        gap = target - interest(space, solved.eta)
        sandwich = interest.spreads(space, solved.eta, solved.information)[1]
        goal = jnp.maximum(jnp.sqrt(gap @ inverse(sandwich) @ gap), 1e-100)
        return _walk(objective, solved, interest, gap / goal, goal=goal)

    walk = travel(*jax.lax.stop_gradient((objective, solved, interest, target)))
    size = len(walk.eta)

    def lagrange(unknowns: Array) -> Array:
        at, pullback = jax.vjp(lambda eta: interest(space, eta), unknowns[:size])
        return jnp.concatenate(
            [objective.gradient(unknowns[:size]) - pullback(unknowns[size:])[0], at - target]
        )

    slopes = jax.jacfwd(interest, argnums=1)(space, walk.eta)
    multipliers = inverse(slopes @ slopes.T) @ slopes @ objective.gradient(walk.eta)
    eta = implicit(lagrange, jax.lax.stop_gradient(jnp.concatenate([walk.eta, multipliers])))[:size]
    return walk._replace(eta=eta, value=jnp.sum(objective.terms(eta)))


def root_at(
    objective: Objective, solved: Solved, interest: Interest, target: Array, at_estimate: bool
) -> tuple[Array, Walk]:
    """The adjusted profile root q at ψ = ``target``; infinite beyond the values that ψ can take."""
    estimate = interest(objective.space, solved.eta)[0]
    outside = jnp.isinf(target)
    walk = walk_to_value(objective, solved, interest, jnp.where(outside, estimate, target)[None])
    size = jnp.sqrt(adjusted_square(objective, solved, interest, walk.eta, walk.value, at_estimate))
    size = jnp.where(outside | (walk.ending == int(Ending.AT_EDGE)), jnp.inf, size)
    return jnp.sign(estimate - target) * size, walk


def parameter_target(space: Space, position: Array | int, value: Array) -> Array:
    """A value of one parameter on its unconstrained scale; infinite on or beyond a bound."""
    low, high = jnp.asarray(space.lows)[position], jnp.asarray(space.highs)[position]
    return space.unconstrain(jnp.full(len(space.lows), jnp.clip(value, low, high)))[position]
