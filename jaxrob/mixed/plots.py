"""The diagnostic plots of a mixed fit."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
lazy from matplotlib.axes import Axes

from jaxrob.checks import require_choice, require_probability
from jaxrob.linear.plots import Plots
from jaxrob.mixed.fitted import MixedFitted
from jaxrob.report import diagnostics
from jaxrob.results.tails import t_quantile


@dataclass(frozen=True, repr=False)
class MixedPlots(Plots):
    """Those of any fit, and those of the random effects."""

    _fit: MixedFitted

    def qq(
        self,
        group: str | None = None,
        effect: str | None = None,
        *,
        labels: int = 5,
        ax: Axes | None = None,
    ) -> Axes:
        """A normal quantile plot of the residuals, or of one effect of ``group``."""
        if group is None:
            return super().qq(labels=labels, ax=ax)
        values, weights = self._effect(group, effect)
        values = values.rename(f"effect of {group} on {values.name}")
        return diagnostics.normal_quantiles(values, weights, labels, ax)

    def effects(
        self,
        group: str,
        effect: str | None = None,
        *,
        alpha: float = 0.05,
        ax: Axes | None = None,
    ) -> Axes:
        """A caterpillar plot of one effect of ``group``, by default its first."""
        values, weights = self._effect(group, effect)
        quantile = t_quantile(require_probability("alpha", alpha), np.inf)
        margins = quantile * self._fit.random_effects_se[group][values.name]
        return diagnostics.caterpillar(values, margins, weights, ax)

    def _effect(self, group: str, effect: str | None) -> tuple[pd.Series, pd.Series]:
        effects = self._fit.random_effects
        table = effects[require_choice("group", group, effects)]
        effect = (
            table.columns[0] if effect is None else require_choice("effect", effect, table.columns)
        )
        return table[effect], self._fit.group_weights[group][effect]
