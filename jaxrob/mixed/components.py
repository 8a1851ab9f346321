"""Variance components as standard deviations and correlations."""

import functools
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from jaxrob.formulas.terms import Pattern
from jaxrob.inference.parameters import Space
from jaxrob.numerics.matrices import block_diagonal, outer


@dataclass(frozen=True)
class Names:
    """What the kernels' arrays are called."""

    space: Space  # of the coefficients
    groups: tuple[tuple[str, tuple[int, ...]], ...]  # the terms of each grouping factor
    effects: tuple[tuple[str, ...], ...]  # of each term
    patterns: tuple[Pattern | None, ...]

    def by_group(self, covariances: list[Any]) -> dict[str, Any]:
        """A covariance for each term, as one for each grouping factor."""
        return {
            name: block_diagonal([covariances[t] for t in terms]) for name, terms in self.groups
        }

    def components(self, sigma: Any, covariances: list[Any]) -> pd.DataFrame:
        """A row for each fit."""
        return pd.DataFrame(self.named_components(np.atleast_1d(sigma), covariances))

    def named_components(self, sigma: Any, covariances: list[Any]) -> dict[str, Any]:
        """A correlation is NaN where one of its variances is zero."""
        columns: dict[str, Any] = {}
        for group, terms in self.groups:
            for t in terms:
                names, covariance = self.effects[t], covariances[t]
                xp = covariance.__array_namespace__()
                deviations = xp.sqrt(xp.diagonal(covariance, axis1=-2, axis2=-1))
                columns |= {f"sd({n} | {group})": deviations[..., i] for i, n in enumerate(names)}
                scale = outer(deviations, deviations)
                correlations = xp.clip(covariance / xp.where(scale > 0, scale, np.nan), -1, 1)
                if (pattern := self.patterns[t]) is None:
                    for i, j in combinations(range(len(names)), 2):
                        columns[f"corr({names[i]}, {names[j]} | {group})"] = correlations[..., i, j]
                elif pattern.name != "diag":
                    columns[f"{pattern.name}({group})"] = shared_correlation(pattern, correlations)
        return columns | {"sigma": sigma}


def shared_correlation(pattern: Pattern, correlations: Any) -> Any:
    """The ρ of a "cs" or "ar1" matrix, from any pair that has it; for "ar1", per unit time."""
    size, xp = correlations.shape[-1], correlations.__array_namespace__()
    if pattern.name == "cs":
        pairs = correlations[..., ~np.eye(size, dtype=bool)]
        return functools.reduce(xp.fmax, xp.moveaxis(pairs, -1, 0))
    gaps, rho = np.diff(pattern.times), np.nan
    for j in np.argsort(gaps)[::-1]:  # the shortest gap has the last word, as it shows the sign
        pair = correlations[..., j, j + 1]
        rho = xp.where(xp.isnan(pair), rho, xp.sign(pair) * xp.abs(pair) ** (1 / gaps[j]))
    return rho
