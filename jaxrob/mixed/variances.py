"""The simulated test that a random effect has no variance."""

from dataclasses import dataclass

import numpy as np

from jaxrob.checks import require_choice
from jaxrob.mixed.fitted import MixedFitted
from jaxrob.mixed.setup.frame import Frame


@dataclass(frozen=True)
class VarianceTest:
    """A simulated test that a variance is zero."""

    statistic: float  # the effect's standard deviation over σ
    pvalue: float
    failures: int  # refits that failed, which count against rejecting


def variance_test(
    fit: MixedFitted, frame: Frame, group: str, effect: str | None, count: int, seed: int
) -> VarianceTest:
    """Refit to responses from the fitted model without that effect's variance."""
    covariance = fit.cov_re[require_choice("group", group, fit.cov_re)]
    terms = [term for term in frame.terms if term.grouping.name == group]
    has_one_variance = len(terms) == 1 and (len(covariance) == 1 or terms[0].shares_variance)
    if effect is None and has_one_variance:
        effect = covariance.index[0]
    j = covariance.index.get_loc(require_choice("effect", effect, covariance.index))
    term = next(term for term in terms if effect in term.names)
    is_kept = ~covariance.index.isin(term.names if term.shares_variance else [effect])
    without = covariance * np.outer(is_kept, is_kept)
    null = fit.refit(fit.simulate(count, seed=seed, params={group: without}))
    statistic = float(covariance.iloc[j, j] ** 0.5 / fit.sigma)
    smaller = np.sum(null.cov_re[group][:, j, j] ** 0.5 / null.sigma < statistic)
    return VarianceTest(statistic, float(1 - smaller / (count + 1)), null.failures)
