"""An empirical J that allows for leverage.

A fit bends towards a row or cluster of leverage h, so its score shows only 1 − h of its variance.
Each is scaled back up, as in Bell and McCaffrey's CR2. Where h is 1 the score shows nothing.

Leverage is a cluster's share of the Hessian, in the parameters that have no bounds. A scale's
Hessian grows with the squared residual, which would make any outlier look like leverage.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrob.inference.objective import Objective
from jaxrob.numerics.arrays import AnyArray
from jaxrob.numerics.matrices import inner, quadratic_forms

# Leverage up to this much above the 1/G that a mean gives is left alone. It moves a standard error
# by 1% at most, and so large samples keep the textbook sandwich, at its cost.
_NEGLIGIBLE = 0.02
# A bare loss keeps White's own sandwich while no leverage passes the first of these, and has the
# whole correction once one reaches the second, as in a level of five rows.
_WHITES_RANGE = (0.17, 0.2)
_ALONE = 0.01  # a cluster whose leverage is this near to 1 decides that direction by itself
# How many of its directions of largest leverage are corrected. A row seldom has more than two.
_DIRECTIONS_OF_ROWS, _DIRECTIONS_OF_CLUSTERS = 4, 16
_SUBSPACE_ROUNDS = 3


class Leverage(NamedTuple):
    """How the clusters share the variance aᵀ·total·a of a contrast a."""

    total: AnyArray
    lone: AnyArray  # the part that single clusters decide
    axes: AnyArray  # (clusters of high leverage, directions, parameters), scaled by √h
    noises: AnyArray  # for each direction, 1/√(1 − h), or 0 where it is lone
    repeats: AnyArray  # of those clusters
    count: AnyArray  # of all the clusters
    is_pooled: AnyArray  # whether the other rows' variance may stand in for the lone part

    def is_lone(self, contrasts: Any) -> Any:
        """Whether single clusters decide a part of each row of ``contrasts``."""
        lone = quadratic_forms(contrasts, self.lone)
        return lone > _ALONE * quadratic_forms(contrasts, self.total)

    def shows(self, contrasts: Any) -> Any:
        """Whether the data give each row of ``contrasts`` a variance."""
        return self.is_pooled | ~self.is_lone(contrasts)

    def df(self, contrasts: Any) -> Any:
        """Satterthwaite's degrees of freedom for each row. Few clusters may carry a contrast."""
        xp = contrasts.__array_namespace__()
        shares = (self.axes @ contrasts.T) ** 2 / quadratic_forms(contrasts, self.total)
        noise = self.repeats @ xp.sum(self.noises[..., None] * shares, axis=1) ** 2
        # The clusters of low leverage share the rest evenly.
        rest = xp.maximum(1 - self.repeats @ xp.sum(shares, axis=1), 0.0)
        noise += rest**2 / (self.count - 1)
        return xp.clip(1 / xp.maximum(noise, 1e-300), 1.0, self.count - 1)


def corrected_variability(
    objective: Objective, theta: Array, hessian: Array
) -> tuple[Array, Leverage]:
    """J, and the leverages. Its derivatives hold those fixed."""
    scores, counts = objective.by_cluster(objective.scores(objective.functions.loss, theta))
    objective, theta, hessian = jax.lax.stop_gradient((objective, theta, hessian))
    bounded, count = objective.space.bounded, objective.independent_count
    located = np.flatnonzero(~bounded | bounded.all())
    # In the coordinates z, where θ moves by z @ whitening, the Hessian is the identity.
    root = jnp.linalg.cholesky(hessian[np.ix_(located, located)])
    is_convex = jnp.isfinite(root).all()
    root = jnp.where(is_convex, root, jnp.eye(len(located)))
    embedding = np.eye(len(theta))[located]
    whitening = jax.scipy.linalg.solve_triangular(root, embedding, lower=True)
    colouring = root.T @ embedding

    usual = 1 / count + _NEGLIGIBLE
    chosen, leverages, axes = _high_leverages(objective, theta, whitening, is_convex, usual)
    if not objective.has_distribution:
        leverages *= jnp.interp(leverages.max(), np.array(_WHITES_RANGE), np.arange(2.0))
    is_lone = jnp.abs(1 - leverages) < _ALONE
    shown = jnp.maximum(jnp.abs(1 - leverages), _ALONE)
    growth = jnp.where(leverages > usual, jnp.sqrt((1 - usual) / shown), 1.0)
    own = scores.at[chosen].get(mode="fill", fill_value=0.0) @ whitening.T
    along = jnp.einsum("gkz,gz->gk", axes, own) * (jnp.where(is_lone, 0.0, growth) - 1)
    scores = scores.at[chosen].add(jnp.einsum("gk,gkz->gz", along, axes) @ colouring, mode="drop")
    variability = inner(counts[:, None] * scores, scores)

    # Lone directions get the others' mean variance, which also keeps J from being singular.
    lone = jnp.einsum("gk,gky,gkz->yz", 1.0 * is_lone, axes, axes)
    others = len(located) - jnp.sum(is_lone)
    pooled = jnp.trace(whitening @ variability @ whitening.T) / jnp.maximum(others, 1)
    variability += jnp.where(others > 0, pooled, 1.0) * colouring.T @ lone @ colouring
    leverage = Leverage(
        total=whitening.T @ whitening + jnp.diag((1 - embedding.sum(axis=0)) / jnp.diag(hessian)),
        lone=whitening.T @ lone @ whitening,
        axes=jnp.sqrt(jnp.maximum(leverages, 0.0))[..., None] * axes @ whitening,
        noises=jnp.where(is_lone, 0.0, jax.lax.rsqrt(shown)),
        repeats=jnp.maximum(objective.counts.at[chosen].get(mode="fill", fill_value=0.0), 1.0),
        count=count,
        # Rows that depend on each other have no variance in common to pool.
        is_pooled=(others > 0) & (objective.clusters is None),
    )
    return variability, leverage


def _high_leverages(
    objective: Objective, theta: Array, whitening: Array, is_convex: Array, usual: Array
) -> tuple[Array, Array, Array]:
    """The clusters whose leverage may exceed ``usual``, with its largest values and their axes."""
    clusters, size, loss = len(objective.counts), len(whitening), objective.functions.loss
    assert loss is not None
    codes = np.arange(clusters) if objective.clusters is None else objective.clusters.codes

    def curvature(directions: Array) -> Array:
        """One copy of each cluster's Hessian times a direction, which is its own or common."""

        def of_unit(direction: Array, unit: Any) -> Array:
            return jax.jvp(lambda at: jax.grad(loss)(at, unit), (theta,), (direction,))[1]

        if directions.ndim == 1:
            products = jax.vmap(of_unit, (None, 0))(directions, objective.units)
        else:
            products = jax.vmap(of_unit)(directions[codes], objective.units)
        products, counts = objective.by_cluster(products)
        return products * jnp.minimum(counts, 1.0)[:, None]

    def add_squares(total: Array, axis: Array) -> tuple[Array, None]:
        return total + jnp.sum((curvature(axis) @ whitening.T) ** 2, axis=1), None

    # No leverage exceeds the root of the sum of their squares.
    squares = jax.lax.scan(add_squares, jnp.zeros(clusters), whitening)[0]
    is_high = is_convex & (squares > usual**2)
    # The leverages add up to the number of parameters, which bounds how many can be large.
    most = min(clusters, int(size / _NEGLIGIBLE))
    (chosen,) = jnp.nonzero(is_high, size=most, fill_value=clusters)

    def multiply(vectors: Array) -> Array:
        directions = (
            jnp.zeros((clusters, len(theta))).at[chosen].set(vectors @ whitening, mode="drop")
        )
        return curvature(directions).at[chosen].get(mode="fill", fill_value=0.0) @ whitening.T

    wanted = _DIRECTIONS_OF_ROWS if objective.clusters is None else _DIRECTIONS_OF_CLUSTERS
    shape = (most, min(size, wanted), size)
    leverages, axes = jax.lax.cond(
        is_high.any(),
        lambda: _largest_eigenpairs(multiply, shape),
        lambda: (jnp.zeros(shape[:2]), jnp.zeros(shape)),
    )
    return chosen, leverages, axes


def _largest_eigenpairs(
    multiply: Callable[[Array], Array], shape: tuple[int, int, int]
) -> tuple[Array, Array]:
    """Of a stack of symmetric matrices, by subspace iteration, which is exact at a low rank."""
    _, wanted, size = shape

    def iterate(images: Array, _: None) -> tuple[Array, Array]:
        basis = images if wanted == size else jnp.linalg.qr(images.mT)[0].mT
        return jax.lax.map(multiply, basis.swapaxes(0, 1)).swapaxes(0, 1), basis

    is_whole = wanted == size
    first = np.eye(size) if is_whole else np.random.default_rng(0).normal(size=(wanted, size))
    rounds = 1 if is_whole else _SUBSPACE_ROUNDS
    images, bases = jax.lax.scan(iterate, jnp.broadcast_to(first, shape), length=rounds)
    values, vectors = jnp.linalg.eigh(bases[-1] @ images.mT)
    return values, vectors.mT @ bases[-1]
