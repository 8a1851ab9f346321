"""Parametric and wild bootstraps of a mixed model, and their intervals."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxrob.checks import require_choice, require_count
from jaxrob.mixed.analysis.resampling import MixedBatch
from jaxrob.mixed.analysis.sandwich import require_deletable
from jaxrob.mixed.fitted import MixedFitted
from jaxrob.mixed.setup.frame import Frame
from jaxrob.numerics.arrays import TINIEST
from jaxrob.results.bootstrap import Bootstrap, acceleration_of_units

_LEAST_KEPT = 0.05  # of an effect's variance in its prediction; one with less would grow into noise


@dataclass(frozen=True, repr=False)
class MixedBootstrap(MixedBatch, Bootstrap):
    """Refits to responses that were drawn from a mixed model."""

    fitted_components: pd.Series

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


def bootstrap(fit: MixedFitted, frame: Frame, count: int, kind: str, seed: int) -> MixedBootstrap:
    """Draw and refit."""
    acceleration = 0.0 * fit.params  # the model is symmetric
    if require_choice("kind", kind, ("parametric", "wild")) == "parametric":
        responses = fit.simulate(count, seed=seed)
    else:
        clusters = frame.outermost[0]
        changes = fit.influence(clusters.name).dfbeta
        require_deletable(clusters, changes.isna().any(axis=1).to_numpy())
        responses = _wild_responses(fit, frame, changes.to_numpy(), count, seed)
        acceleration[:] = acceleration_of_units(changes.to_numpy())
    return MixedBootstrap(
        **vars(fit.refit(responses)),
        kind=kind,
        fitted_params=fit.params,
        fitted_components=fit.components,
        acceleration=acceleration,
    )


def _wild_responses(
    fit: MixedFitted, frame: Frame, changes: NDArray, count: int, seed: int
) -> NDArray:
    """Flip the sign of each cluster's residuals from the fit without it.

    A factor that crosses the clusters flips its own effects, grown back to their fitted variance.
    """
    require_count(count)
    outermost = frame.outermost
    mean = fit.predict(random=False).to_numpy()
    pull_of_own_cluster = np.sum(frame.fixed.values * changes[outermost[0].codes], axis=1)
    # What each of the outermost factors flips.
    parts = [frame.response - mean + pull_of_own_cluster]
    parts += [np.zeros_like(mean) for _ in outermost[1:]]
    for name, grouping in frame.groupings.items():
        holder = next(i for i, g in enumerate(outermost) if grouping.parents_in(g) is not None)
        if holder:
            effects = fit.random_effects[name].to_numpy()
            variances = np.diag(fit.cov_re[name])
            kept = 1 - fit.random_effects_se[name].to_numpy() ** 2 / np.maximum(variances, TINIEST)
            grown = effects / np.sqrt(np.maximum(kept, _LEAST_KEPT))
            parts[0] -= np.sum(frame.columns(name) * effects[grouping.codes], axis=1)
            parts[holder] += np.sum(frame.columns(name) * grown[grouping.codes], axis=1)
    responses = np.tile(mean, (count, 1))
    sources = np.random.default_rng(seed).spawn(len(parts))
    for grouping, part, source in zip(outermost, parts, sources, strict=True):
        responses += part * np.sign(source.random((count, grouping.count)) - 0.5)[:, grouping.codes]
    return responses
