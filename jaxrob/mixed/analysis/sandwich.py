"""The cluster sandwich in its jackknife form (CR3), which holds up with few clusters.

Crossed clusterings add up by inclusion and exclusion (Cameron, Gelbach and Miller). Everything is
for the kernels' whitened coefficients.
"""

import functools
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from numpy.typing import NDArray

from jaxrob.checks import require_choice
from jaxrob.mixed.analysis.influence import Clustering, cluster_deletions, linearise
from jaxrob.mixed.kernels.kernel import Details, Prepared, Solved
from jaxrob.mixed.setup.frame import Frame
from jaxrob.numerics.arrays import Values, namespace
from jaxrob.numerics.compiling import compiled
from jaxrob.numerics.matrices import eigh, quadratic_forms
from jaxrob.results.uncertainty import Reference, Uncertainty
from jaxrob.tables.columns import ColumnLike, read_table
from jaxrob.tables.groups import Grouping

_RIDGE = 1e-12  # lets a covariance from fewer clusters than coefficients have a Cholesky factor
_ROUNDING = 1e-6  # of degrees of freedom that are a whole number in a balanced design


class Clusterings(NamedTuple):
    """The factors that a sandwich is taken over."""

    factors: list[Clustering]
    added: list[Clustering]  # the cells of an odd number of them, from three up
    removed: list[Clustering]  # and of an even number

    @classmethod
    def of(cls, prepared: Prepared, groupings: list[Grouping]) -> Clusterings:
        """Lay them out for the kernels."""
        factors = [Clustering.of(prepared, grouping.codes) for grouping in groupings]
        for grouping, factor in zip(groupings, factors, strict=True):
            require_deletable(grouping, factor.is_needed)
        added: list[Clustering] = []
        removed: list[Clustering] = []
        for order in range(2, len(groupings) + 1):
            for subset in combinations(groupings, order):
                cells = pd.MultiIndex.from_arrays([g.codes for g in subset]).factorize()[0]
                (added if order % 2 else removed).append(Clustering.of(prepared, cells))
        return cls(factors, added, removed)


class _Part(NamedTuple):
    """One clustering's covariance, and what the model says of how unsure it is."""

    covariance: Array
    expected: Array  # the sum of the variances of the clusters' changes
    spreads: Array  # matrices with the same sums of squares as those variances
    clusters: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sandwich(Uncertainty):
    """The covariance, and its part from each clustering."""

    covariance: Array
    parts: list[_Part]

    def df(self, contrasts: Values) -> Values:
        """Satterthwaite's degrees of freedom. A few clusters that carry a contrast give it few."""
        xp = namespace(contrasts)
        along = functools.partial(quadratic_forms, contrasts)
        each = [
            (1 - 1 / p.clusters) * along(p.expected) ** 2 / xp.sum(along(p.spreads) ** 2, axis=0)
            for p in self.parts
        ]
        return _pooled_df(xp.stack(each), xp.stack([along(p.covariance) for p in self.parts]))

    def joint(self, contrasts: Values, axes: Values) -> Reference:
        """The factor on a Wald F and its denominator's df, by Hotelling's approximation.

        The covariance of q contrasts is taken as Wishart on the η degrees of freedom that match
        its total variance (Tipton and Pustejovsky, 2015). The factor is 0 where η is below q.
        """
        xp = namespace(axes)
        q = len(axes)
        total = sum(axes @ part.covariance @ axes.T for part in self.parts)
        each = []
        sizes = []
        for part in self.parts:
            spreads = axes @ (part.spreads + part.spreads.mT) @ axes.T / 2
            relative = xp.linalg.inv(axes @ part.expected @ axes.T) @ spreads
            noise = xp.sum(xp.linalg.trace(relative) ** 2) + xp.sum(relative * relative.mT)
            each.append((1 - 1 / part.clusters) * q * (q + 1) / noise)
            sizes.append(xp.trace(xp.linalg.pinv(total) @ axes @ part.covariance @ axes.T))
        eta = _pooled_df(xp.stack(each), xp.stack(sizes))
        df = eta - q + 1
        return Reference(xp.where(df > 1 - _ROUNDING, df / eta, 0.0), df)


def _pooled_df(each: Values, variances: Values) -> Values:
    """Of a sum of independent variances, which run along the first axis."""
    xp = namespace(each)
    shares = variances / xp.sum(variances, axis=0)
    return xp.maximum(xp.minimum(1 / xp.sum(shares**2 / each, axis=0), each.max(axis=0)), 1.0)


def read_clusters(frame: Frame, cluster: ColumnLike) -> list[Grouping]:
    """The outermost factors, or the one that the user names, or a label for each row."""
    if cluster is None:
        return frame.outermost
    if isinstance(cluster, str):
        return [frame.groupings[require_choice("cluster", cluster, frame.groupings)]]
    labels = pd.Series(np.asarray(cluster).ravel())
    kept = frame.table.kept
    labels = labels[kept] if len(labels) == len(kept) else labels
    if len(labels) != len(frame.table) or labels.isna().any() or labels.nunique() < 2:
        raise ValueError(
            "cluster needs a grouping factor's name, or a label for each row with at least two "
            "different labels and none missing."
        )
    return [Grouping.of(read_table({"cluster": labels}, ["cluster"]), ("cluster",))]


def require_deletable(grouping: Grouping, is_needed: NDArray | Array) -> None:
    """Refuse clusters of which one decides a coefficient alone."""
    if is_needed.any():
        raise ValueError(
            f"Without the level {str(grouping.labels[is_needed.argmax()])!r} of {grouping.name!r} "
            "a coefficient has no estimate, so the clusters cannot show its variance. Drop that "
            "coefficient, or use the model's own standard errors."
        )


@compiled()
def with_sandwich(
    prepared: Prepared, solved: Solved, details: Details, clusterings: Clusterings
) -> tuple[Solved, Sandwich]:
    """The estimates with the sandwich as their covariance, and the sandwich itself."""
    linear = linearise(prepared, solved, details)

    def part(clustering: Clustering) -> _Part:
        changes, variances = cluster_deletions(linear, prepared, clustering)
        variances = jax.lax.stop_gradient(variances)
        # The triangle has the same sum of squares along any contrast, and fewer rows.
        triangle = jnp.linalg.qr(variances.reshape(len(variances), -1), mode="r")
        return _Part(
            (1 - 1 / clustering.clusters) * changes.T @ changes,
            variances.sum(axis=0),
            triangle.reshape(-1, *variances.shape[1:]),
            clustering.clusters,
        )

    parts = [part(clustering) for clustering in clusterings.factors]
    separate = jnp.stack([one.covariance for one in parts]).sum(axis=0)
    total = separate + sum(part(cells).covariance for cells in clusterings.added)
    total -= sum(part(cells).covariance for cells in clusterings.removed)
    if len(parts) > 1:
        # A difference can be too small, even negative: keep it above each clustering's own.
        for one in parts:
            total = _at_least(total, one.covariance, separate)
    return solved._replace(whitened_covariance=total), Sandwich(total, parts)


def _at_least(matrix: Array, floor: Array, metric: Array) -> Array:
    """Add the positive part of ``floor − matrix``, measured so that units do not matter."""
    root = jnp.linalg.cholesky(metric + _RIDGE * jnp.diag(jnp.diag(metric)))
    values, vectors = eigh(jnp.linalg.solve(root, jnp.linalg.solve(root, floor - matrix).T))
    return matrix + (root @ vectors * jnp.maximum(values, 0.0)) @ (root @ vectors).T
