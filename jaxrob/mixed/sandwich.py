"""The cluster sandwich in its jackknife form (CR3), which holds up with few clusters.

Crossed clusterings add up by inclusion and exclusion (Cameron, Gelbach and Miller).
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxrob.inference.checks import require_choice
from jaxrob.mixed.frame import Frame
from jaxrob.mixed.influence import Deletions
from jaxrob.mixed.satterthwaite import Uncertainty
from jaxrob.tables.columns import read_table
from jaxrob.tables.groups import Grouping


@dataclass(frozen=True)
class Sandwich:
    """The covariance, and how unsure each clustering's part of it is."""

    cov_beta: NDArray
    parts: list[tuple[NDArray, Uncertainty]]

    def df(self, contrasts: NDArray) -> NDArray:
        """Satterthwaite's degrees of freedom. A few clusters that carry a contrast give it few."""
        variances = [np.sum((contrasts @ part) * contrasts, axis=-1) for part, _ in self.parts]
        df = np.array([spread.df(contrasts) for _, spread in self.parts])
        shares = np.array(variances) / sum(variances)
        return np.clip(1 / np.sum(shares**2 / df, axis=0), 1.0, df.max(axis=0))

    joint_df = Uncertainty.joint_df


def clusterings(frame: Frame, cluster: Any) -> list[Grouping]:
    """The outermost factors, or the one that the user names, or a label for each row."""
    if cluster is None:
        return frame.outermost
    if isinstance(cluster, str):
        return [frame.groupings[require_choice("cluster", cluster, frame.groupings)]]
    labels, kept = pd.Series(np.asarray(cluster).ravel()), frame.table.kept
    labels = labels[kept] if len(labels) == len(kept) else labels
    if len(labels) != len(frame.table) or labels.isna().any() or labels.nunique() < 2:
        raise ValueError(
            "cluster needs a grouping factor's name, or a label for each row with at least two "
            "different labels and none missing."
        )
    return [Grouping.of(read_table({"cluster": labels}, ["cluster"]), ("cluster",))]


def sandwich(groupings: list[Grouping], delete: Callable[[NDArray], Deletions]) -> Sandwich:
    """``delete`` leaves out each cluster of some numbering of the rows."""
    parts = []
    for grouping in groupings:
        changes, variances = delete(grouping.codes)
        require_deletable(grouping, changes)
        count, width = changes.shape
        # The triangle has the same sum of squares along any contrast, and fewer rows.
        slopes = np.reshape(
            np.linalg.qr(variances.reshape(count, -1), mode="r"), (-1, width, width)
        )
        noise = 2 * count / (count - 1) * np.eye(len(slopes))
        parts.append((_jackknife(changes), Uncertainty(variances.sum(axis=0), slopes, noise)))
    total = separate = np.sum([part for part, _ in parts], axis=0)
    for order in range(2, len(groupings) + 1):
        for subset in combinations(groupings, order):
            cells = pd.MultiIndex.from_arrays([g.codes for g in subset]).factorize()[0]
            total = total - (-1) ** order * _jackknife(delete(cells).changes)
    # A difference can be too small, even negative: keep it above each clustering's own.
    for part, _ in parts if len(parts) > 1 else []:
        total = _at_least(total, part, separate)
    return Sandwich(total, parts)


def require_deletable(grouping: Grouping, changes: NDArray) -> None:
    """Refuse clusters of which one decides a coefficient alone."""
    if (alone := np.isnan(changes).any(axis=1)).any():
        raise ValueError(
            f"Without the level {str(grouping.labels[alone.argmax()])!r} of {grouping.name!r} a "
            "coefficient has no estimate, so the clusters cannot show its variance. Drop that "
            "coefficient, or use the model's own standard errors."
        )


def _jackknife(changes: NDArray) -> NDArray:
    return (1 - 1 / len(changes)) * changes.T @ changes


def _at_least(matrix: NDArray, floor: NDArray, metric: NDArray) -> NDArray:
    """Add the positive part of ``floor − matrix``, measured so that units do not matter."""
    units = np.sqrt(np.outer(np.diag(metric), np.diag(metric)))
    root = np.sqrt(np.diag(metric))[:, None] * np.linalg.cholesky(
        metric / units + 1e-12 * np.eye(len(units))
    )
    values, vectors = np.linalg.eigh(np.linalg.solve(root, np.linalg.solve(root, floor - matrix).T))
    return matrix + (root @ vectors * np.maximum(values, 0.0)) @ (root @ vectors).T
