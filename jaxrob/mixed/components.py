"""Variance components as standard deviations and correlations."""

from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from jaxrob.inference.parameters import Space
from jaxrob.numerics.matrices import block_diagonal


@dataclass(frozen=True)
class Names:
    """What the kernels' arrays are called."""

    space: Space  # of the coefficients
    groups: tuple[tuple[str, tuple[int, ...]], ...]  # the terms of each grouping factor
    effects: tuple[tuple[str, ...], ...]  # of each term

    def by_group(self, covariances: list[Any]) -> dict[str, Any]:
        """A covariance for each term, as one for each grouping factor."""
        return {
            name: block_diagonal([covariances[t] for t in terms]) for name, terms in self.groups
        }

    def components(self, sigma: Any, covariances: list[Any]) -> pd.DataFrame:
        """A row for each fit. A correlation is NaN where one of its variances is zero."""
        columns: dict[str, Any] = {}
        for group, terms in self.groups:
            for t in terms:
                names, covariance = self.effects[t], covariances[t]
                deviations = np.sqrt(np.diagonal(covariance, axis1=-2, axis2=-1))
                columns |= {f"sd({n} | {group})": deviations[..., i] for i, n in enumerate(names)}
                for i, j in combinations(range(len(names)), 2):
                    scale = deviations[..., i] * deviations[..., j]
                    correlation = covariance[..., i, j] / np.where(scale > 0, scale, np.nan)
                    columns[f"corr({names[i]}, {names[j]} | {group})"] = np.clip(correlation, -1, 1)
        return pd.DataFrame(columns | {"sigma": np.atleast_1d(sigma)})
