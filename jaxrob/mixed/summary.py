"""The tables of a mixed model's summary."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from jaxrob.mixed.analysis.components import Names
from jaxrob.mixed.fitted import MixedFitted
from jaxrob.report.summary import Summary

_DOWN_WEIGHTED = 0.8  # about a tenth of clean rows have less weight
_LISTED = 5  # which fit on a line


def random_part(fit: MixedFitted, names: Names) -> tuple[dict[str, pd.DataFrame], list[str]]:
    """The tables and notes that follow the fixed effects."""
    tables = {"Variance components": _components(fit, names)}
    if fit.method != "REML":
        tables["Robustness weights"] = _weights(fit)
    return tables, [_singular_note(fit, name) for name, is_so in fit.singular.items() if is_so]


def _singular_note(fit: MixedFitted, group: str) -> str:
    cause = "a correlation of ±1 among its effects, or their combinations"
    if (np.diag(fit.cov_re[group]) == 0).any():
        cause = "a variance of zero"
    return f"Singular fit: {group!r} has {cause}. That is a valid estimate, on the boundary."


def _components(fit: MixedFitted, names: Names) -> pd.DataFrame:
    rows = {}
    components = fit.components
    for group, t in ((group, t) for group, terms in names.groups for t in terms):
        effects = names.effects[t]
        pattern = names.patterns[t]
        for i, effect in enumerate(effects):
            if pattern is None:
                values = [components[f"corr({other}, {effect} | {group})"] for other in effects[:i]]
                shown = " ".join("    ." if np.isnan(v) else f"{v:5.2f}" for v in values)
            else:
                shared = components.get(f"{pattern.name}({group})", np.nan)
                shown = "" if i or np.isnan(shared) else f"{shared:5.2f} ({pattern.name})"
            deviation = components[f"sd({effect} | {group})"]
            rows[group, effect] = (deviation**2, deviation, shown)
    rows["Residual", ""] = (fit.sigma**2, fit.sigma, "")
    table = pd.DataFrame(
        rows.values(), pd.MultiIndex.from_tuples(rows), ["variance", "std dev", "corr"]
    )
    width = table["corr"].str.len().max()
    return (
        table.assign(corr=table["corr"].str.ljust(width)) if width else table.drop(columns="corr")
    )


def _weights(fit: MixedFitted) -> pd.DataFrame:
    sources = _sources(fit)
    rows = []
    for _, weights in sources:
        low = weights[weights < _DOWN_WEIGHTED]
        lowest = ", ".join(
            f"{label} ({weight:.2f})" for label, weight in low.nsmallest(_LISTED).items()
        )
        rows.append((f"{len(low):,} of {len(weights):,}", lowest or "none"))
    return pd.DataFrame(rows, [name for name, _ in sources], [f"below {_DOWN_WEIGHTED}", "lowest"])


def _sources(fit: MixedFitted) -> list[tuple[str, pd.Series]]:
    levels = [(name, table.min(axis=1)) for name, table in fit.group_weights.items()]
    design = [("Covariates", fit.design_weights)] if (fit.design_weights < 1).any() else []
    return [("Rows", fit.observation_weights), *design, *levels]


def down_weighted(fit: MixedFitted, count: int, below: float) -> pd.DataFrame:
    """The rows and levels with the lowest weights."""
    rows = [
        (source, label, weight)
        for source, weights in _sources(fit)
        for label, weight in weights[weights < below].nsmallest(count).items()
    ]
    return pd.DataFrame(rows, columns=["source", "label", "weight"])


def compare(*fits: MixedFitted, names: Sequence[str] | None = None) -> Summary:
    """Several mixed fits side by side: coefficients with standard errors, and variance components.

    The columns are named by ``names``, by default by the fits' methods.
    """
    if not fits or not all(isinstance(fit, MixedFitted) and fit.converged for fit in fits):
        raise ValueError(
            "compare needs fits from fit_mixed that converged, like compare(robust, reml)."
        )
    if names is None:
        names = [fit.method for fit in fits]
        if len(set(names)) < len(fits):
            names = [f"{name} {i}" for i, name in enumerate(names, 1)]
    if len(set(names)) != len(fits):
        raise ValueError(
            f"names is {names}. Give a different name for each of the {len(fits)} fits."
        )
    named = dict(zip(names, fits, strict=True))
    fixed = {n: fit.params.combine(fit.bse, "{:.5g} ({:#.3g})".format) for n, fit in named.items()}
    components = pd.concat({name: fit.components for name, fit in named.items()}, axis=1)
    tables = {
        "Fixed effects (standard errors)": pd.concat(fixed, axis=1),
        "Variance components": components.sort_index(
            key=lambda index: index == "sigma", kind="stable"
        ),
    }
    return Summary(
        "Mixed models compared", {name: fit.formula for name, fit in named.items()}, tables
    )
