"""Builds the components of a composite log-likelihood, for `jaxrob.fit_composite`.

A cluster is an array, or a dict of arrays, with its members along the first axis. An entry of the
dict that is a single number belongs to every member.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike, NDArray

from jaxrob.numerics.arrays import PyTree
from jaxrob.tables.columns import require_finite
from jaxrob.tables.pairs import pairs_in_clusters, pairs_within, read_pair_weights, read_positions

__all__ = ["all_pairs", "independence", "pairwise", "within_distance", "within_lag"]

Components = Callable[[Any, Any], Array]


def independence(loglik: Callable[[Any, Any], Any], weights: ArrayLike = 1.0) -> Components:
    """The independence likelihood, from ``loglik(p, member)``."""

    def components(p: Any, cluster: PyTree) -> Array:
        members = np.arange(_size(cluster, lambda member: loglik(p, member)))
        return jnp.asarray(weights) * jax.vmap(lambda i: loglik(p, _member(cluster, i)))(members)

    return components


def pairwise(
    loglik: Callable[[Any, Any, Any], Any], pairs: Any = None, weights: ArrayLike | None = None
) -> Components:
    """The pairwise likelihood, from ``loglik(p, member, other)``; by default over all pairs.

    >>> components = pairwise(lambda p, a, b: -((a - b) ** 2), within_lag(4, 1))
    >>> components({}, jnp.array([0.0, 1.0, 3.0, 6.0])).tolist()
    [-1.0, -4.0, -9.0]
    """

    def components(p: Any, cluster: PyTree) -> Array:
        size = _size(cluster, lambda member: loglik(p, member, member))
        rows = all_pairs(size) if pairs is None else read_positions(pairs, size)
        each = jax.vmap(lambda i, j: loglik(p, _member(cluster, i), _member(cluster, j)))
        return read_pair_weights(weights, len(rows)) * each(*rows.T)

    return components


def all_pairs(size: int) -> NDArray:
    """The positions of every pair among ``size`` members."""
    return pairs_in_clusters(np.zeros(size, int))


def within_lag(size: int, lag: int) -> NDArray:
    """Those of a series that are at most ``lag`` steps apart."""
    return within_distance(np.arange(size), lag)


def within_distance(places: ArrayLike, distance: float) -> NDArray:
    """Those at most ``distance`` apart, where ``places`` has a time or a point for each member."""
    points = require_finite(places, "A place")
    return pairs_within(np.zeros(len(points)), points, distance)


class _Member(Mapping[str, Any]):
    """Reads a column only when asked, so that unused ones need not be numbers."""

    def __init__(self, cluster: Mapping[str, Any], index: Any) -> None:
        self.cluster = cluster
        self.index = index
        self.sizes = list[int]()

    def __getitem__(self, name: str) -> Any:
        column = self.cluster[name]
        self.sizes += jnp.shape(column)[:1]
        return _member(column, self.index)

    def __iter__(self) -> Iterator[str]:
        return iter(self.cluster)

    def __len__(self) -> int:
        return len(self.cluster)


def _member(cluster: PyTree, index: Any) -> Any:
    if isinstance(cluster, Mapping):
        return _Member(cluster, index)
    return jnp.asarray(cluster)[index] if jnp.ndim(cluster) else cluster


def _size(cluster: PyTree, reader: Callable[[Any], Any]) -> int:
    """The length of the columns that are read."""
    first = _member(cluster, 0)
    jax.eval_shape(lambda: reader(first))
    sizes = set(first.sizes if isinstance(first, _Member) else jnp.shape(cluster)[:1])
    if len(sizes) > 1:
        raise ValueError(f"A cluster's columns have {sorted(sizes)} members. Give each as many.")
    if not sizes:
        raise ValueError(
            "A cluster has single numbers, and so no members. Give arrays with a row for each "
            "cluster, or use fit_pairwise for a long table."
        )
    return sizes.pop()
