"""t and F tests of linear contrasts of the coefficients."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxrob.inference.checks import require_choice, require_probability
from jaxrob.inference.references import TestResult
from jaxrob.mixed.sandwich import Sandwich
from jaxrob.mixed.satterthwaite import Uncertainty
from jaxrob.tables.columns import require_finite


@dataclass(frozen=True)
class Coefficients:
    """The fixed effects, with what their tests need."""

    names: list[str]
    beta: NDArray
    covariance: NDArray
    uncertainty: Uncertainty | Sandwich

    def t_tests(
        self, contrasts: NDArray, index: Any, alpha: float, shift: Any = 0.0
    ) -> pd.DataFrame:
        """Each row of ``contrasts`` times β, plus ``shift``, with its test against zero."""
        from scipy.special import stdtr, stdtrit

        estimate, df = contrasts @ self.beta + shift, self.uncertainty.df(contrasts)
        error = np.sqrt(np.sum((contrasts @ self.covariance) * contrasts, axis=1))
        t, margin = (
            estimate / error,
            error * stdtrit(df, 1 - require_probability("alpha", alpha) / 2),
        )
        columns = {"estimate": estimate, "se": error, "df": df, "t": t, "p": 2 * stdtr(df, -abs(t))}
        return pd.DataFrame(
            columns | {"lower": estimate - margin, "upper": estimate + margin}, index
        )

    def f_tests(self, hypotheses: dict[str, NDArray]) -> pd.DataFrame:
        """For each matrix, the test that all its contrasts are zero."""
        tests = [(len(contrasts), self.f_test(contrasts)) for contrasts in hypotheses.values()]
        rows = [(test.statistic, count, test.df, test.pvalue) for count, test in tests]
        return pd.DataFrame(rows, list(hypotheses), ["F", "num df", "den df", "p"])

    def f_test(self, contrasts: NDArray, values: Any = 0.0) -> TestResult:
        """The test that ``contrasts`` times β equal ``values``."""
        from scipy.special import fdtrc

        count, gap = len(contrasts), contrasts @ self.beta - values
        covariance = contrasts @ self.covariance @ contrasts.T
        units = np.sqrt(np.diag(covariance))
        if np.linalg.eigvalsh(covariance / np.outer(units, units))[0] < 1e-13:
            raise ValueError(
                f"The covariance of these {count} contrasts is singular, as when there are too few "
                "clusters for a sandwich. Test fewer at once."
            )
        f = float(gap @ np.linalg.solve(covariance, gap) / count)
        df = float(self.uncertainty.joint_df(contrasts))
        return TestResult(f, df, float(fdtrc(count, df, f)))

    def read(self, contrasts: Any) -> tuple[NDArray, Any]:
        """A user's contrasts as a matrix, and their labels."""
        if isinstance(contrasts, Mapping | pd.Series):
            contrasts = pd.DataFrame([dict(contrasts)])
        index = None
        if isinstance(contrasts, pd.DataFrame):
            for name in contrasts.columns:
                require_choice("A name in the contrast", name, self.names)
            index, contrasts = contrasts.index, contrasts.reindex(columns=self.names).fillna(0.0)
        matrix = require_finite(np.atleast_2d(contrasts), "The contrast")
        if matrix.shape[1:] != (len(self.names),) or not matrix.any(axis=1).all():
            raise ValueError(
                f"A contrast needs a weight for each of {', '.join(self.names)}, and not all zero."
            )
        return matrix, index
