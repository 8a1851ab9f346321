"""A user's contrasts, and the analysis of variance, as tables."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxrob.checks import ConvergenceWarning, require_choice, warn
from jaxrob.formulas.fixed import FixedPart
from jaxrob.formulas.hypotheses import term_hypotheses
from jaxrob.linear.coefficients import Coefficients
from jaxrob.report.summary import ResultTable
from jaxrob.tables.columns import require_finite

_ROUNDING = 1e-9  # of a weight, as a share of the largest in its contrast


def contrast_table(
    coefficients: Coefficients,
    fixed: FixedPart,
    contrasts: Any,
    alpha: float,
    facts: dict[str, str],
) -> ResultTable:
    """A t test and an interval for each contrast."""
    table = coefficients.t_tests(*_read_contrasts(contrasts, fixed), alpha)
    return ResultTable.of(
        table, "Contrasts", facts | level_fact(alpha), notes_on(table, coefficients)
    )


def anova_table(coefficients: Coefficients, fixed: FixedPart) -> ResultTable:
    """For each term, the test that all its type III contrasts are zero."""
    rows = {}
    for term, contrasts in term_hypotheses(fixed).items():
        rows[term] = (np.nan, len(contrasts), np.nan, np.nan)
        if not len(contrasts) or coefficients.limits(_cleaned(contrasts, fixed)).any():
            continue
        test = coefficients.f_test(contrasts)
        if math.isnan(test.pvalue):
            message = f"The clusters are too few to test the {len(contrasts)} df of {term!r}."
            warn(message, ConvergenceWarning)
        rows[term] = (
            float(test.statistic),
            len(contrasts),
            float(test.df_denom),
            float(test.pvalue),
        )
    table = pd.DataFrame(rows.values(), list(rows), ["F", "num df", "den df", "p"])
    notes = []
    if table["p"].isna().any():
        notes.append("A blank row is a term that these data cannot test.")
    if not rows:
        notes.append("The formula has no term to test, apart from the intercept.")
    facts = {"Response": fixed.response.label, "Tests": "Wald's F, of type III"}
    return ResultTable.of(table, "Analysis of variance", facts, notes)


def level_fact(alpha: float) -> dict[str, str]:
    """For the heading of a table with intervals."""
    return {"Intervals": f"{100 * (1 - alpha):g}%"}


def notes_on(table: pd.DataFrame, coefficients: Coefficients) -> list[str]:
    """What needs saying of a table of t tests."""
    notes = []
    is_blank = table["se"].isna()
    if coefficients.separation is not None and is_blank.any():
        notes.append("A row without an interval has no finite estimate, as the data are separated.")
    elif table["estimate"].isna().any():
        notes.append("A blank row is not estimable, as it averages over a cell with no data.")
    elif is_blank.any():
        notes.append("A row without an interval rests on single clusters, which show no variance.")
    if (factor := coefficients.uncertainty.t_factor) < 1:
        notes.append(
            f"t and the intervals take se as {1 / factor:.4f} times as large, since J is empirical."
        )
    return notes


def _cleaned(contrasts: NDArray, fixed: FixedPart) -> NDArray:
    """Without the weights that are only rounding, which would seem to reach a separated level."""
    sizes = np.abs(contrasts) / np.sqrt(np.diag(fixed.aliasing.products))
    return np.where(sizes > _ROUNDING * sizes.max(axis=1, keepdims=True), contrasts, 0.0)


def _read_contrasts(contrasts: Any, fixed: FixedPart) -> tuple[NDArray, Any]:
    """A user's contrasts as a matrix, and their labels.

    One that names an aliased column is about the full model, and is NaN unless it is estimable.
    """
    if isinstance(contrasts, Mapping | pd.Series):
        contrasts = pd.DataFrame([dict(contrasts)])
    index = None
    names = fixed.names
    if isinstance(contrasts, pd.DataFrame):
        for name in contrasts.columns:
            require_choice("A name in the contrast", name, fixed.matrix.names)
        index = contrasts.index
        names = fixed.matrix.names
        contrasts = contrasts.reindex(columns=names).fillna(0.0)
    matrix = require_finite(np.atleast_2d(contrasts), "The contrast")
    if matrix.shape[1:] != (len(names),) or not matrix.any(axis=1).all():
        raise ValueError(
            f"A contrast needs a weight for each of {', '.join(fixed.names)}, and not all zero."
        )
    if len(names) > len(fixed.names):
        kept = fixed.aliasing.kept
        is_full = matrix[:, ~kept].any(axis=1, keepdims=True)
        matrix = np.where(is_full, fixed.aliasing.reduce(matrix), matrix[:, kept])
    return matrix, index
