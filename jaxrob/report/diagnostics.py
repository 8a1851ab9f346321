"""Diagnostic plots, with points coloured by their robustness weight."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxrob.report.plots import new_axes, plain

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_LABELS = 40


def _points(ax: "Axes | None", x: ArrayLike, y: ArrayLike, weights: ArrayLike) -> "Axes":
    """The down-weighted points are drawn last, so that they show."""
    from matplotlib.colors import LinearSegmentedColormap

    ax, order = new_axes(ax), np.argsort(np.asarray(weights))[::-1]
    x, y, weights = (np.asarray(values)[order] for values in (x, y, weights))
    colours = LinearSegmentedColormap.from_list("weights", ["#b2182b", "#f0a030", "#33608c"])
    size = 18 if len(order) < 2000 else 3
    points = ax.scatter(
        x, y, size, weights, cmap=colours, vmin=0, vmax=1, zorder=3, rasterized=size < 18
    )
    ax.figure.colorbar(points, ax=ax, label="robustness weight")
    return ax


def residuals(
    fitted: ArrayLike, values: ArrayLike, weights: ArrayLike, ax: "Axes | None"
) -> "Axes":
    """Residuals against fitted values."""
    ax = _points(ax, fitted, values, weights)
    ax.axhline(0, color="0.6", linewidth=1)
    ax.set(xlabel="fitted value", ylabel="residual")
    return ax


def normal_quantiles(values: ArrayLike, weights: ArrayLike, name: str, ax: "Axes | None") -> "Axes":
    """A normal quantile plot, with the line through the quartiles."""
    from scipy.special import ndtri

    values = np.asarray(values)
    ax = _points(ax, ndtri((values.argsort().argsort() + 0.5) / len(values)), values, weights)
    low, high = np.quantile(values, [0.25, 0.75])
    ax.axline((ndtri(0.25), low), (ndtri(0.75), high), color="0.6", linewidth=1)
    ax.set(xlabel="normal quantile", ylabel=plain(name))
    return ax


def caterpillar(
    effects: pd.Series, margins: ArrayLike, weights: ArrayLike, ax: "Axes | None"
) -> "Axes":
    """Each level's effect with its interval, in order of size."""
    places = effects.to_numpy().argsort().argsort()
    ax = _points(ax, effects, places, weights)
    ax.hlines(places, effects - margins, effects + margins, color="0.6", linewidth=1)
    ax.axvline(0, color="0.6", linewidth=1, linestyle=":")
    shown = slice(None if len(places) <= _MOST_LABELS else 0)
    ax.set_yticks(places[shown], list(map(plain, effects.index[shown])))
    ax.set(xlabel=plain(f"effect on {effects.name}"), ylabel=plain(effects.index.name))
    return ax
