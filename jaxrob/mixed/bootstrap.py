"""Parametric and wild bootstraps of a mixed model, and their intervals."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxrob.checks import require_choice, require_count
from jaxrob.mixed.analysis.component_intervals import deviation_interval, singular_share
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
    # The variance with which a level shows each standard deviation's effect.
    noises: dict[str, float]

    def components_conf_int(self, alpha: float = 0.05, method: str = "pivotal") -> pd.DataFrame:
        """Intervals for the standard deviations and correlations.

        "pivotal" holds its level with few levels and few refits. "percentile" and "bca" are as for
        the coefficients.
        """
        if self.kind == "wild":
            raise ValueError(
                "A wild bootstrap only flips signs, so it cannot show how variances vary. Use "
                "kind='parametric'."
            )
        if require_choice("method", method, ("pivotal", "percentile", "bca")) == "pivotal":
            return self._pivotal_intervals(alpha)
        # A variance is a mean of squares, so its skewness is that of its score.
        is_deviation = self.components.columns.str.startswith(("sd(", "sigma"))
        variances = (self.components / self.components.mean()) ** 2
        acceleration = (variances.skew() / 6 * is_deviation).fillna(0.0)
        return self._intervals(self.components, self.fitted_components, acceleration, alpha, method)

    def _pivotal_intervals(self, alpha: float) -> pd.DataFrame:
        fitted = self.fitted_components
        # A correlation is about normal on some scale, so it needs no acceleration.
        intervals = self._intervals(
            self.components, fitted, pd.Series(0.0, fitted.index), alpha, "bca"
        )
        shares = {group: singular_share(draws) for group, draws in self.cov_re.items()}
        for name, noise in self.noises.items():
            draws = self.components[name].dropna().to_numpy()
            singular = next((s for g, s in shares.items() if name.endswith(f"| {g})")), 0.0)
            intervals.loc[name] = deviation_interval(draws, fitted[name], noise, singular, alpha)
        return intervals


def bootstrap(
    fit: MixedFitted,
    frame: Frame,
    noises: dict[str, float],
    lasting: NDArray,
    count: int,
    kind: str,
    seed: int,
) -> MixedBootstrap:
    """Draw and refit. Each parametric draw has the ``lasting`` residuals added to it."""
    acceleration = 0.0 * fit.params  # the model is symmetric
    if require_choice("kind", kind, ("parametric", "wild")) == "parametric":
        responses = fit.simulate(count, seed=seed) + lasting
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
        noises=noises,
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
