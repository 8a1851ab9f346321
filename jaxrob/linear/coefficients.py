"""t and F tests of linear contrasts of the coefficients."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jax import Array
from numpy.typing import NDArray

from jaxrob.checks import require_probability
from jaxrob.linear.separation import Separation
from jaxrob.numerics.arrays import TINIEST, AnyArray, Values, namespace
from jaxrob.numerics.matrices import quadratic_forms
from jaxrob.results.tails import f_tail, t_quantile, t_tail
from jaxrob.results.tests import TestResult
from jaxrob.results.uncertainty import Uncertainty

_SINGULAR = 1e-15  # an eigenvalue of a covariance, over its largest, that is only rounding
_ROWS_AT_ONCE = 1024  # whose degrees of freedom are found together, as each takes a matrix


@dataclass(frozen=True)
class Coefficients:
    """The fixed effects β, with what their tests need. A contrast is a row of weights for them.

    Variances are worked out for the kernels' own parameters. With a covariate far from zero, those
    of the user's coefficients cancel to nothing but rounding.
    """

    beta: NDArray | Array
    transform: NDArray | Array  # β is this times the kernels' parameters
    covariance: NDArray | Array  # of those
    uncertainty: Uncertainty
    separation: Separation | None = None

    def limits(self, contrasts: NDArray) -> NDArray:
        """0 for a contrast that separated data leave finite, and otherwise where it goes."""
        if self.separation is None:
            return np.zeros(len(contrasts))
        return self.separation.limits(np.nan_to_num(contrasts))

    def estimates(self, contrasts: NDArray) -> NDArray:
        """Each contrast times β."""
        return contrasts @ self.beta + self.limits(contrasts)

    def errors(self, contrasts: NDArray) -> NDArray:
        """Their standard errors; NaN where the data show none."""
        own = contrasts @ self.transform
        is_shown = self.uncertainty.shows(own) & (self.limits(contrasts) == 0)
        return np.sqrt(np.where(is_shown, quadratic_forms(own, self.covariance), np.nan))

    def correlations(self, contrasts: NDArray) -> NDArray:
        """Between their estimates."""
        standard = contrasts @ self.transform / self.errors(contrasts)[:, None]
        return standard @ self.covariance @ standard.T

    def df(self, contrasts: NDArray) -> NDArray:
        """Their degrees of freedom."""
        df = np.empty(len(contrasts))
        for start in range(0, len(contrasts), _ROWS_AT_ONCE):
            some = slice(start, start + _ROWS_AT_ONCE)
            with np.errstate(invalid="ignore"):  # for a contrast of nothing
                df[some] = self.uncertainty.df(contrasts[some] @ self.transform)
        return df

    def reaches(self, df: NDArray, alpha: float) -> NDArray:
        """How many standard errors an interval of level 1 − ``alpha`` has on each side."""
        distinct, which = np.unique(df, return_inverse=True)
        quantiles = t_quantile(require_probability("alpha", alpha), distinct)
        return quantiles[which] / self.uncertainty.t_factor

    def t_tests(
        self, contrasts: NDArray, index: Any, alpha: float, shift: NDArray | float = 0.0
    ) -> pd.DataFrame:
        """Each contrast times β, plus ``shift``, with its interval and its test against zero."""
        estimates = self.estimates(contrasts) + shift
        errors = self.errors(contrasts)
        is_known = errors == 0  # as a difference of offsets is
        df = np.where(errors > 0, self.df(contrasts), np.nan)
        t = self.uncertainty.t_factor * estimates / np.where(is_known, np.nan, errors)
        margins = np.where(is_known, 0.0, errors * self.reaches(df, alpha))
        columns = {
            "estimate": estimates,
            "se": errors,
            "df": df,
            "t": t,
            "p": t_tail(t, df),
            "lower": estimates - margins,
            "upper": estimates + margins,
        }
        return pd.DataFrame(columns, index)

    def f_test(self, contrasts: Values, values: AnyArray = 0.0) -> TestResult:
        """Wald's test of all the contrasts, in NumPy or JAX. It is NaN if clusters are too few."""
        xp = namespace(contrasts)
        count = len(contrasts)
        own = contrasts @ self.transform
        # The same hypothesis in orthonormal contrasts, which rounding cannot confuse.
        axes, triangle = xp.linalg.qr(own.T)
        gap = xp.linalg.solve(triangle.T, contrasts @ self.beta - values)
        covariance = axes.T @ self.covariance @ axes
        factor, df = self.uncertainty.joint(own, axes.T)

        # Units of the covariates must not make a covariance look singular.
        scales = (xp.abs(xp.diag(covariance)) + TINIEST) ** -0.5
        spreads = xp.linalg.eigvalsh(scales * covariance * scales[:, None])
        is_testable = (spreads[0] > _SINGULAR * spreads[-1]) & (factor > 0)
        solved = xp.linalg.solve(xp.where(is_testable, covariance, xp.eye(count)), gap)
        statistic = xp.where(is_testable, factor * (gap @ solved) / count, np.nan)[()]
        pvalue = f_tail(statistic, count, df)
        return TestResult.of_f(statistic, count, xp.where(is_testable, df, np.nan)[()], pvalue)
