"""Parametric and wild bootstraps of a mixed model, and their intervals."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxrob.inference.batch import Bootstrap
from jaxrob.inference.checks import require_choice
from jaxrob.mixed.frame import Frame
from jaxrob.mixed.resampling import MixedBatch
from jaxrob.mixed.sandwich import require_deletable
from jaxrob.report.summary import Summary, interval_columns
from jaxrob.simulation.runner import require_count

if TYPE_CHECKING:
    from jaxrob.mixed.result import MixedFit


@dataclass(frozen=True, repr=False)
class MixedBootstrap(MixedBatch, Bootstrap):
    """Refits to responses that were drawn from a mixed model."""

    kind: str
    fitted_params: pd.Series
    fitted_components: pd.Series
    acceleration: pd.Series  # of each coefficient's BCa interval

    def conf_int(self, alpha: float = 0.05, method: str = "percentile") -> pd.DataFrame:
        """Intervals for the coefficients, by the "percentile" or the "bca" method."""
        return self._intervals(self.params, self.fitted_params, self.acceleration, alpha, method)

    def components_conf_int(self, alpha: float = 0.05, method: str = "percentile") -> pd.DataFrame:
        """Intervals for the standard deviations and correlations, by either method."""
        if self.kind == "wild":
            raise ValueError(
                "A wild bootstrap only flips signs, so it cannot show how variances vary. Use "
                "kind='parametric'."
            )
        # A variance is a mean of squares, so its skewness is that of its score.
        is_deviation = self.components.columns.str.startswith(("sd(", "sigma"))
        variances = (self.components / self.components.mean()) ** 2
        acceleration = (variances.skew() / 6 * is_deviation).fillna(0.0)
        return self._intervals(self.components, self.fitted_components, acceleration, alpha, method)

    def summary(self) -> Summary:
        """The refits' mean and spread, with percentile intervals."""
        summary = super().summary()
        ends = pd.DataFrame({0: self.params.quantile(0.025), 1: self.params.quantile(0.975)})
        table = summary.tables["Estimates"].assign(**interval_columns(ends, 0.05))
        table.insert(0, "estimate", self.fitted_params)
        return replace(summary, title=f"{self.kind.title()} bootstrap", tables={"Estimates": table})

    def _intervals(
        self,
        draws: pd.DataFrame,
        fitted: pd.Series,
        acceleration: pd.Series,
        alpha: float,
        method: str,
    ) -> pd.DataFrame:
        from scipy.special import ndtr, ndtri

        if require_choice("method", method, ("percentile", "bca")) == "percentile":
            return self._percentiles(draws, alpha)
        # Draws that tie with an estimate on its boundary are no sign of bias.
        count = draws.count() + 2
        below = np.clip(
            0.5, (draws.lt(fitted).sum() + 1) / count, (draws.le(fitted).sum() + 1) / count
        )
        bias = ndtri(below.where(fitted.notna(), 0.5))

        def adjust(level: float) -> pd.Series:
            z = bias + ndtri(level)
            return ndtr(bias + z / np.maximum(1 - acceleration * z, 1e-9))

        return self._percentiles(draws, alpha, adjust)


def bootstrap(fit: "MixedFit", frame: Frame, count: int, kind: str, seed: int) -> MixedBootstrap:
    """Draw and refit."""
    acceleration = 0.0 * fit.params  # the model is symmetric
    if require_choice("kind", kind, ("parametric", "wild")) == "parametric":
        responses = fit.simulate(count, seed=seed)
    else:
        clusters = frame.outermost[0]
        changes = fit.influence(clusters.name).dfbeta
        require_deletable(clusters, changes.isna().any(axis=1).to_numpy())
        responses = _wild_responses(fit, frame, changes.to_numpy(), count, seed)
        changes -= changes.mean()
        acceleration = (changes**3).sum() / (6 * (changes**2).sum() ** 1.5)
    return MixedBootstrap(
        **vars(fit.refit(responses)),
        kind=kind,
        fitted_params=fit.params,
        fitted_components=fit.components,
        acceleration=acceleration,
    )


def _wild_responses(
    fit: "MixedFit", frame: Frame, changes: NDArray, count: int, seed: int
) -> NDArray:
    """Flip the sign of each cluster's residuals from the fit without it.

    A factor that crosses the clusters flips its own effects, grown back to their fitted variance.
    """
    require_count(count)
    outermost, mean = frame.outermost, fit.predict(random=False).to_numpy()
    parts = [
        frame.response - mean + np.sum(frame.fixed.values * changes[outermost[0].codes], axis=1)
    ]
    parts += [np.zeros_like(mean) for _ in outermost[1:]]
    for name, grouping in frame.groupings.items():
        holder = next(i for i, g in enumerate(outermost) if grouping.parents_in(g) is not None)
        if holder:
            effects, variances = fit.random_effects[name].to_numpy(), np.diag(fit.cov_re[name])
            kept = 1 - fit.random_effects_se[name].to_numpy() ** 2 / np.maximum(variances, 1e-300)
            grown = effects / np.sqrt(np.maximum(kept, 0.05))
            parts[0] -= np.sum(frame.columns(name) * effects[grouping.codes], axis=1)
            parts[holder] += np.sum(frame.columns(name) * grown[grouping.codes], axis=1)
    responses = np.tile(mean, (count, 1))
    sources = np.random.default_rng(seed).spawn(len(parts))
    for grouping, part, source in zip(outermost, parts, sources, strict=True):
        responses += part * np.sign(source.random((count, grouping.count)) - 0.5)[:, grouping.codes]
    return responses
