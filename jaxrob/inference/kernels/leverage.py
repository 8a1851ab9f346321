"""An empirical J that allows for leverage.

A fit bends towards a row or cluster of leverage h, so its score shows only 1 − h of its variance.
Each is scaled back up, as in Bell and McCaffrey's CR2. Where h is 1 the score shows nothing.

Leverage is a cluster's share of the Hessian, in the parameters that have no bounds. A scale's
Hessian grows with the squared residual, which would make any outlier look like leverage.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxrob.inference.kernels.locations import Hat
from jaxrob.inference.kernels.loss import Loss, sum_of_squares
from jaxrob.inference.kernels.units import Units
from jaxrob.numerics.arrays import TINIEST, PyTree, Values, namespace
from jaxrob.numerics.matrices import quadratic_forms

# Leverage up to this much above the 1/G that a mean gives is left alone. It moves a standard error
# by 1% at most, and so large samples keep the textbook sandwich, at its cost.
_NEGLIGIBLE = 0.02
# A bare loss keeps White's own sandwich while no leverage passes the first of these, and has the
# whole correction once one reaches the second, as in a level of five rows.
_WHITES_RANGE = (0.17, 0.2)
ALONE = 0.01  # a cluster whose leverage is this near to 1 decides that direction by itself
# How many of its directions of largest leverage are corrected. A row seldom has more than two.
_DIRECTIONS_OF_ROWS = 4
_DIRECTIONS_OF_CLUSTERS = 16
_SUBSPACE_ROUNDS = 3  # two are exact at a low rank, and a third sharpens the others


class Leverage(NamedTuple):
    """How the clusters share the variance aᵀ·total·a of a contrast a."""

    total: Array
    lone: Array  # the part that single clusters decide
    axes: Array  # (clusters of high leverage, directions, parameters), scaled by √h
    noises: Array  # for each direction, 1/√(1 − h), or 0 where it is lone
    repeats: Array  # of those clusters
    clusters: Array  # how many there are in all
    is_pooled: Array  # whether the other rows' variance may stand in for the lone part

    def is_lone(self, contrasts: Values) -> Values:
        """Whether single clusters decide a part of each row of ``contrasts``."""
        lone = quadratic_forms(contrasts, self.lone)
        return lone > ALONE * quadratic_forms(contrasts, self.total)

    def shows(self, contrasts: Values) -> Values:
        """Whether the data give each row of ``contrasts`` a variance."""
        return cast(Values, self.is_pooled | ~self.is_lone(contrasts))

    def df(self, contrasts: Values) -> Values:
        """Satterthwaite's degrees of freedom for each row. Few clusters may carry a contrast."""
        xp = namespace(contrasts)
        parts = (self.axes @ contrasts.T) ** 2 / quadratic_forms(contrasts, self.total)
        noise = self.repeats @ xp.sum(self.noises[..., None] * parts, axis=1) ** 2
        # The clusters of low leverage share the rest evenly.
        rest = xp.maximum(1 - self.repeats @ xp.sum(parts, axis=1), 0.0)
        noise += rest**2 / (self.clusters - 1)
        return xp.clip(1 / xp.maximum(noise, TINIEST), 1.0, self.clusters - 1)


def leverage_of_rows(hat: Hat, weights: Array) -> Leverage:
    """From a model's hat matrix, for rows that count by ``weights``."""
    count = jnp.sum(weights)
    copies = jnp.minimum(weights, 1.0)
    leverages = hat.leverages * copies
    most = min(len(weights), int(len(hat.products) / _NEGLIGIBLE))
    is_high = leverages > 1 / count + _NEGLIGIBLE
    (positions,) = jnp.nonzero(is_high, size=most, fill_value=len(weights))
    picked = functools.partial(_picked, positions)
    shown = 1 - picked(leverages)
    axes = jax.tree.map(picked, hat.rows).matrix @ hat.frame.T
    axes *= jnp.sqrt(picked(copies))[:, None]
    total = hat.whitening.T @ hat.whitening
    return Leverage(
        total=total,
        lone=jnp.zeros_like(total),
        axes=(axes @ hat.whitening)[:, None],
        noises=jnp.where(shown < ALONE, 0.0, jax.lax.rsqrt(jnp.maximum(shown, ALONE)))[:, None],
        repeats=jnp.maximum(picked(weights), 1.0),
        clusters=count,
        is_pooled=jnp.array(True),
    )


class _Whitening(NamedTuple):
    """Coordinates z of the unbounded parameters, in which the Hessian is the identity."""

    to_theta: Array  # θ moves by z times this, and a score times its transpose is the score in z
    to_scores: Array  # a score in z times this is the score in θ
    is_convex: Array  # if not, there are no such coordinates and nothing is corrected

    @classmethod
    def of(cls, hessian: Array, located: NDArray) -> _Whitening:
        root = jnp.linalg.cholesky(hessian[np.ix_(located, located)])
        is_convex = jnp.isfinite(root).all()
        root = jnp.where(is_convex, root, jnp.eye(len(root)))
        embedding = np.eye(len(hessian))[located]
        to_theta = jax.scipy.linalg.solve_triangular(root, embedding, lower=True)
        return cls(to_theta, root.T @ embedding, is_convex)


class _High(NamedTuple):
    """The clusters whose leverage may be high, padded with a position that is past the end."""

    positions: Array
    leverages: Array  # (those clusters, directions)
    axes: Array  # (those clusters, directions, z)

    def picked(self, values: Array) -> Array:
        """Their rows of ``values``."""
        return _picked(self.positions, values)


def _picked(positions: Array, values: Array) -> Array:
    return values.at[positions].get(mode="fill", fill_value=0.0)


def corrected_variability(
    loss: Loss, units: Units, theta: Array, hessian: Array, bounded: NDArray
) -> tuple[Array, Leverage]:
    """J, and the leverages. Its derivatives hold those fixed."""
    scores, counts = units.by_cluster(loss.scores(units, theta))
    loss, units, theta, hessian = jax.lax.stop_gradient((loss, units, theta, hessian))
    located = ~bounded | bounded.all()
    whitening = _Whitening.of(hessian, located)
    to_theta, to_scores, _ = whitening

    usual = 1 / units.independent_count + _NEGLIGIBLE
    high = _high_leverages(loss, units, theta, whitening, usual)
    leverages = high.leverages
    if not units.has_distribution:
        leverages *= jnp.interp(leverages.max(), np.array(_WHITES_RANGE), np.array([0.0, 1.0]))

    # Lengthen each score along its directions of high leverage, and drop it along lone ones.
    is_lone = jnp.abs(1 - leverages) < ALONE
    shown = jnp.maximum(jnp.abs(1 - leverages), ALONE)
    growth = jnp.where(leverages > usual, jnp.sqrt((1 - usual) / shown), 1.0)
    along = jnp.einsum("gkz,gz->gk", high.axes, high.picked(scores) @ to_theta.T)
    added = jnp.einsum("gk,gkz->gz", along * (jnp.where(is_lone, 0.0, growth) - 1), high.axes)
    scores = scores.at[high.positions].add(added @ to_scores, mode="drop")
    variability = sum_of_squares(scores, counts)

    # Lone directions get the others' mean variance, which also keeps J from being singular.
    lone = jnp.einsum("gk,gky,gkz->yz", 1.0 * is_lone, high.axes, high.axes)
    others = len(to_theta) - jnp.sum(is_lone)
    pooled = jnp.trace(to_theta @ variability @ to_theta.T) / jnp.maximum(others, 1)
    variability += jnp.where(others > 0, pooled, 1.0) * to_scores.T @ lone @ to_scores
    leverage = Leverage(
        total=to_theta.T @ to_theta + jnp.diag(1.0 * ~located / jnp.diag(hessian)),
        lone=to_theta.T @ lone @ to_theta,
        axes=jnp.sqrt(jnp.maximum(leverages, 0.0))[..., None] * high.axes @ to_theta,
        noises=jnp.where(is_lone, 0.0, jax.lax.rsqrt(shown)),
        repeats=jnp.maximum(high.picked(units.counts), 1.0),
        clusters=units.independent_count,
        # Rows that depend on each other have no variance in common to pool.
        is_pooled=(others > 0) & (units.clusters is None),
    )
    return variability, leverage


def _high_leverages(
    loss: Loss, units: Units, theta: Array, whitening: _Whitening, usual: Array
) -> _High:
    """The clusters whose leverage may exceed ``usual``, with its largest values and their axes."""
    to_theta = whitening.to_theta
    size = len(to_theta)
    clusters = len(units.counts)
    codes = np.arange(clusters) if units.clusters is None else units.clusters.codes

    def curvature(directions: Array) -> Array:
        """One copy of each cluster's Hessian times a direction, which is its own or common."""

        def of_unit(direction: Array, unit: PyTree) -> Array:
            return jax.jvp(lambda at: jax.grad(loss.function)(at, unit), (theta,), (direction,))[1]

        if directions.ndim == 1:
            products = jax.vmap(of_unit, (None, 0))(directions, units.values)
        else:
            products = jax.vmap(of_unit)(directions[codes], units.values)
        products, counts = units.by_cluster(products)
        return products * jnp.minimum(counts, 1.0)[:, None]

    def add_squares(total: Array, axis: Array) -> tuple[Array, None]:
        return total + jnp.sum((curvature(axis) @ to_theta.T) ** 2, axis=1), None

    # No leverage exceeds the root of the sum of their squares.
    squares, _ = jax.lax.scan(add_squares, jnp.zeros(clusters), to_theta)
    is_high = whitening.is_convex & (squares > usual**2)
    # The leverages add up to the number of parameters, which bounds how many can be large.
    most = min(clusters, int(size / _NEGLIGIBLE))
    (positions,) = jnp.nonzero(is_high, size=most, fill_value=clusters)

    def multiply(vectors: Array) -> Array:
        """Each of those clusters' Hessians in z, times a vector of its own."""
        directions = jnp.zeros((clusters, len(theta)))
        directions = directions.at[positions].set(vectors @ to_theta, mode="drop")
        return curvature(directions).at[positions].get(mode="fill", fill_value=0.0) @ to_theta.T

    wanted = _DIRECTIONS_OF_ROWS if units.clusters is None else _DIRECTIONS_OF_CLUSTERS
    shape = (most, min(size, wanted), size)
    leverages, axes = jax.lax.cond(
        is_high.any(),
        lambda: _largest_eigenpairs(multiply, shape),
        lambda: (jnp.zeros(shape[:2]), jnp.zeros(shape)),
    )
    return _High(positions, leverages, axes)


def _largest_eigenpairs(
    multiply: Callable[[Array], Array], shape: tuple[int, int, int]
) -> tuple[Array, Array]:
    """Of a stack of symmetric matrices, by subspace iteration, which is exact at a low rank."""
    _, wanted, size = shape
    is_whole = wanted == size

    def iterate(images: Array, _: None) -> tuple[Array, Array]:
        basis = images if is_whole else jnp.linalg.qr(images.mT)[0].mT
        return jax.lax.map(multiply, basis.swapaxes(0, 1)).swapaxes(0, 1), basis

    first = np.eye(size) if is_whole else np.random.default_rng(0).normal(size=(wanted, size))
    rounds = 1 if is_whole else _SUBSPACE_ROUNDS
    images, bases = jax.lax.scan(iterate, jnp.broadcast_to(first, shape), length=rounds)
    values, vectors = jnp.linalg.eigh(bases[-1] @ images.mT)
    return values, vectors.mT @ bases[-1]
