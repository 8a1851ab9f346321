"""t and F tests of linear contrasts of the coefficients."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxrob.formulas.fixed import FixedPart
from jaxrob.inference.checks import ConvergenceWarning, require_choice, require_probability
from jaxrob.inference.references import TestResult
from jaxrob.mixed.sandwich import Sandwich
from jaxrob.mixed.satterthwaite import Uncertainty
from jaxrob.numerics.arrays import AnyArray
from jaxrob.numerics.matrices import quadratic_forms
from jaxrob.tables.columns import require_finite

_SINGULAR = 1e-15  # an eigenvalue of a covariance, over its largest, that is only rounding


@dataclass(frozen=True)
class Coefficients:
    """The fixed effects, with what their tests need.

    Variances are worked out for the kernels' whitened coefficients. With a covariate far from
    zero, those of the user's coefficients cancel to nothing but rounding.
    """

    beta: AnyArray
    transform: AnyArray  # β is this times the whitened coefficients
    covariance: AnyArray  # of the whitened coefficients
    uncertainty: Uncertainty | Sandwich

    def variances(self, contrasts: NDArray) -> NDArray:
        """The variance of each row of ``contrasts`` times β."""
        return quadratic_forms(contrasts @ self.transform, self.covariance)

    def df(self, contrasts: NDArray) -> NDArray:
        """Their degrees of freedom; NaN for a contrast of nothing."""
        with np.errstate(invalid="ignore"):
            return self.uncertainty.df(contrasts @ self.transform)

    def t_tests(
        self, contrasts: NDArray, index: Any, alpha: float, shift: Any = 0.0
    ) -> pd.DataFrame:
        """Each row of ``contrasts`` times β, plus ``shift``, with its test against zero."""
        from scipy.special import stdtr, stdtrit

        estimate, df = contrasts @ self.beta + shift, self.df(contrasts)
        error = np.sqrt(self.variances(contrasts))
        is_known = error == 0  # as a difference of offsets is
        t = estimate / np.where(is_known, np.nan, error)
        quantile = stdtrit(df, 1 - require_probability("alpha", alpha) / 2)
        margin = np.where(is_known, 0.0, error * quantile)
        columns = {"estimate": estimate, "se": error, "df": df, "t": t, "p": 2 * stdtr(df, -abs(t))}
        return pd.DataFrame(
            columns | {"lower": estimate - margin, "upper": estimate + margin}, index
        )

    def f_statistic(self, contrasts: Any, values: Any = 0.0) -> tuple[Any, Any]:
        """F and its denominator's df, in NumPy or JAX. They are NaN if the clusters are too few."""
        xp, count = contrasts.__array_namespace__(), len(contrasts)
        whitened = contrasts @ self.transform
        # The same hypothesis in orthonormal contrasts, which rounding cannot confuse.
        axes, triangle = xp.linalg.qr(whitened.T)
        gap = xp.linalg.solve(triangle.T, contrasts @ self.beta - values)
        covariance = axes.T @ self.covariance @ axes
        scale, df = self.uncertainty.joint(whitened, axes.T)
        spreads = xp.linalg.eigvalsh(covariance)
        is_testable = (spreads[0] > _SINGULAR * spreads[-1]) & (scale > 0)
        solved = xp.linalg.solve(xp.where(is_testable, covariance, xp.eye(count)), gap)
        statistic = xp.where(is_testable, scale * (gap @ solved) / count, np.nan)
        return statistic, xp.where(is_testable, df, np.nan)

    def f_test(self, contrasts: NDArray, values: Any = 0.0) -> TestResult:
        """The test that ``contrasts`` times β equal ``values``."""
        result = self._f_test(contrasts, values)
        if np.isnan(result.pvalue):
            raise ValueError(
                f"The clusters are too few to test {len(contrasts)} contrasts at once with a "
                "sandwich. Test fewer, or use the model's own standard errors."
            )
        return result

    def f_tests(self, hypotheses: dict[str, NDArray]) -> pd.DataFrame:
        """For each matrix, the test that all its contrasts are zero; NaN if it has none."""
        rows = []
        for name, contrasts in hypotheses.items():
            test = self._f_test(contrasts) if len(contrasts) else TestResult(*[np.nan] * 3)
            if len(contrasts) and np.isnan(test.pvalue):
                message = f"The clusters are too few to test the {len(contrasts)} df of {name!r}."
                warnings.warn(message, ConvergenceWarning, stacklevel=3)
            rows.append((test.statistic, len(contrasts), test.df, test.pvalue))
        return pd.DataFrame(rows, list(hypotheses), ["F", "num df", "den df", "p"])

    def _f_test(self, contrasts: NDArray, values: Any = 0.0) -> TestResult:
        from scipy.special import fdtrc

        statistic, df = map(float, self.f_statistic(contrasts, values))
        return TestResult(statistic, df, float(fdtrc(len(contrasts), df, statistic)))


def read_contrasts(contrasts: Any, fixed: FixedPart) -> tuple[NDArray, Any]:
    """A user's contrasts as a matrix, and their labels.

    One that names an aliased column is about the full model, and is NaN unless it is estimable.
    """
    if isinstance(contrasts, Mapping | pd.Series):
        contrasts = pd.DataFrame([dict(contrasts)])
    index, names = None, fixed.names
    if isinstance(contrasts, pd.DataFrame):
        for name in contrasts.columns:
            require_choice("A name in the contrast", name, fixed.matrix.names)
        index, names = contrasts.index, fixed.matrix.names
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
