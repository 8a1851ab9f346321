"""Variance components as standard deviations and correlations."""

import functools
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from jax import Array
from numpy.typing import NDArray

from jaxrob.formulas.terms import Pattern
from jaxrob.mixed.setup.frame import Frame
from jaxrob.numerics.arrays import Values, namespace
from jaxrob.numerics.matrices import block_diagonal, outer
from jaxrob.parameters import Space, read_init


@dataclass(frozen=True)
class Names:
    """What the kernels' arrays are called."""

    space: Space  # of the coefficients
    groups: tuple[tuple[str, tuple[int, ...]], ...]  # the terms of each grouping factor
    effects: tuple[tuple[str, ...], ...]  # of each term
    patterns: tuple[Pattern | None, ...]

    @classmethod
    def of(cls, frame: Frame, term_order: tuple[int, ...]) -> Names:
        """``term_order`` has the formula's term for each of the kernels'."""
        terms = [frame.terms[i] for i in term_order]
        groups = tuple(
            (name, tuple(t for t, term in enumerate(terms) if term.grouping.name == name))
            for name in frame.groupings
        )
        space, _ = read_init(dict.fromkeys(frame.fixed.names, 0.0))
        effects = tuple(tuple(term.names) for term in terms)
        return cls(space, groups, effects, tuple(term.pattern for term in terms))

    def by_group(self, covariances: list[Values]) -> dict[str, Values]:
        """A covariance for each term, as one for each grouping factor."""
        return {
            name: block_diagonal([covariances[t] for t in terms]) for name, terms in self.groups
        }

    def components(self, sigma: NDArray | float, covariances: list[Values]) -> pd.DataFrame:
        """A row for each fit."""
        return pd.DataFrame(self.named_components(np.atleast_1d(sigma), covariances))

    def named_components(self, sigma: NDArray | Array, covariances: list[Values]) -> dict[str, Any]:
        """A correlation is NaN where one of its variances is zero."""
        columns: dict[str, Any] = {}
        for group, terms in self.groups:
            for t in terms:
                names = self.effects[t]
                covariance = covariances[t]
                xp = namespace(covariance)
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


def shared_correlation(pattern: Pattern, correlations: Values) -> Values:
    """The ρ of a "cs" or "ar1" matrix, from any pair that has it; for "ar1", per unit time."""
    xp = namespace(correlations)
    size = correlations.shape[-1]
    if pattern.name == "cs":
        pairs = correlations[..., ~np.eye(size, dtype=bool)]
        return functools.reduce(xp.fmax, xp.moveaxis(pairs, -1, 0))
    gaps = np.diff(pattern.times)
    rho = xp.asarray(np.nan)
    for j in np.argsort(gaps)[::-1]:  # the shortest gap has the last word, as it shows the sign
        pair = correlations[..., j, j + 1]
        rho = xp.where(xp.isnan(pair), rho, xp.sign(pair) * xp.abs(pair) ** (1 / gaps[j]))
    return rho
