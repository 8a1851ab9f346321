"""The diagnostic plots of a mixed fit."""

from dataclasses import dataclass
from statistics import NormalDist
from typing import TYPE_CHECKING

import pandas as pd

from jaxrob.inference.checks import require_choice, require_probability
from jaxrob.report import diagnostics

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from jaxrob.mixed.result import MixedFit


@dataclass(frozen=True)
class MixedPlots:
    """Each method draws on ``ax`` or on a new figure. Residuals are multiplied by √weight."""

    fit: "MixedFit"

    def residuals(self, *, ax: "Axes | None" = None) -> "Axes":
        """Residuals against fitted values."""
        fit = self.fit
        return diagnostics.residuals(fit.fittedvalues, fit.wresid, fit.observation_weights, ax)

    def qq(
        self, group: str | None = None, effect: str | None = None, *, ax: "Axes | None" = None
    ) -> "Axes":
        """A normal quantile plot of the residuals, or of one effect of ``group``."""
        if group is None:
            return diagnostics.normal_quantiles(
                self.fit.wresid, self.fit.observation_weights, "residual", ax
            )
        values, weights = self._effect(group, effect)
        return diagnostics.normal_quantiles(
            values, weights, f"effect of {group} on {values.name}", ax
        )

    def effects(
        self,
        group: str,
        effect: str | None = None,
        *,
        alpha: float = 0.05,
        ax: "Axes | None" = None,
    ) -> "Axes":
        """A caterpillar plot of one effect of ``group``, by default its first."""
        values, weights = self._effect(group, effect)
        quantile = NormalDist().inv_cdf(1 - require_probability("alpha", alpha) / 2)
        margins = quantile * self.fit.random_effects_se[group][values.name]
        return diagnostics.caterpillar(values, margins, weights, ax)

    def _effect(self, group: str, effect: str | None) -> tuple[pd.Series, pd.Series]:
        effects = self.fit.random_effects
        table = effects[require_choice("group", group, effects)]
        effect = (
            table.columns[0] if effect is None else require_choice("effect", effect, table.columns)
        )
        return table[effect], self.fit.group_weights[group][effect]
