"""Diagnostic plots, with points coloured by their robustness weight."""

import numbers

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
lazy from matplotlib.axes import Axes
lazy from matplotlib.colors import LinearSegmentedColormap
lazy from scipy.special import ndtri

from jaxrob.report.plots import new_axes, plain

_MOST_LEVELS = 40  # that a caterpillar plot has room to name
_MANY_POINTS = 2000  # from here on they are small, and drawn as one image
_OUTLYING = 2.5  # robust standard deviations; about 1% of normal values lie further out
_MAD_TO_SD = 1.4826
# Labels are this far from their points and from each other, in typographic points.
_LABEL_GAP = 6
_LINE_HEIGHT = 10
_LABEL_WIDTH = 40
_POINTS_PER_INCH = 72


def residuals(
    fitted: pd.Series, values: pd.Series, weights: pd.Series | None, labels: int, ax: Axes | None
) -> Axes:
    """Residuals against fitted values."""
    ax = _points(ax, fitted, values, weights)
    ax.axhline(0, color="0.6", linewidth=1)
    ax.set(xlabel="fitted value", ylabel=plain(values.name))
    _label_outliers(ax, fitted.to_numpy(), values, labels)
    return ax


def normal_quantiles(
    values: pd.Series, weights: pd.Series | None, labels: int, ax: Axes | None
) -> Axes:
    """A normal quantile plot, with the line through the quartiles."""
    quantiles = ndtri((values.rank(method="first").to_numpy() - 0.5) / values.count())
    ax = _points(ax, quantiles, values, weights)
    low, high = values.quantile([0.25, 0.75])
    ax.axline((ndtri(0.25), low), (ndtri(0.75), high), color="0.6", linewidth=1)
    ax.set(xlabel="normal quantile", ylabel=plain(values.name))
    _label_outliers(ax, quantiles, values, labels)
    return ax


def caterpillar(
    effects: pd.Series, margins: ArrayLike, weights: ArrayLike, ax: Axes | None
) -> Axes:
    """Each level's effect with its interval, in order of size."""
    places = effects.to_numpy().argsort().argsort()
    ax = _points(ax, effects, places, weights)
    ax.hlines(places, effects - margins, effects + margins, color="0.6", linewidth=1)
    ax.axvline(0, color="0.6", linewidth=1, linestyle=":")
    shown = slice(None if len(places) <= _MOST_LEVELS else 0)
    ax.set_yticks(places[shown], list(map(plain, effects.index[shown])))
    ax.set(xlabel=plain(f"effect on {effects.name}"), ylabel=plain(effects.index.name))
    return ax


def _points(ax: Axes | None, x: ArrayLike, y: ArrayLike, weights: ArrayLike | None) -> Axes:
    """The down-weighted points are drawn last, so that they show."""
    ax = new_axes(ax)
    shades = np.ones(np.size(x)) if weights is None else np.asarray(weights)
    order = np.argsort(shades)[::-1]
    colours = LinearSegmentedColormap.from_list("weights", ["#b2182b", "#f0a030", "#33608c"])
    is_crowded = len(order) >= _MANY_POINTS
    points = ax.scatter(
        np.asarray(x)[order],
        np.asarray(y)[order],
        s=3 if is_crowded else 18,
        c=shades[order],
        cmap=colours,
        vmin=0,
        vmax=1,
        zorder=3,
        rasterized=is_crowded,
    )
    if weights is not None:
        ax.figure.colorbar(points, ax=ax, label="robustness weight")
    return ax


def _label_outliers(ax: Axes, x: NDArray, values: pd.Series, most: int) -> None:
    """Name the points that lie furthest out, each on the side that faces the middle."""
    if not isinstance(most, numbers.Integral) or most < 0:
        raise ValueError(f"labels is {most!r}. Give the most outliers to name, or 0 for none.")
    y = values.to_numpy()
    distances = np.nan_to_num(np.abs(y - values.median()))
    worst = np.argsort(-distances, kind="stable")[:most]
    worst = worst[distances[worst] > _OUTLYING * _MAD_TO_SD * np.median(distances)]

    ax.autoscale_view()
    middle_x = np.mean(ax.get_xlim())
    middle_y = np.mean(ax.get_ylim())
    taken: list[NDArray] = []
    # From the edges inwards, a label moves past any that is in its way.
    for i in worst[np.argsort(-np.abs(y[worst] - middle_y))]:
        side = 1 if x[i] < middle_x else -1
        inwards = 1 if y[i] < middle_y else -1
        point = ax.transData.transform((x[i], y[i])) * _POINTS_PER_INCH / ax.figure.dpi
        place = point + np.array([side * _LABEL_GAP, 0])
        for other in taken:
            across, along = np.abs(place - other)
            if across < _LABEL_WIDTH and along < _LINE_HEIGHT:
                place[1] = other[1] + inwards * _LINE_HEIGHT
        is_moved = place[1] != point[1]
        taken.append(place)
        ax.annotate(
            plain(values.index[i]),
            (x[i], y[i]),
            (side * _LABEL_GAP * (1 + 2 * is_moved), place[1] - point[1]),
            textcoords="offset points",
            ha="left" if side > 0 else "right",
            va="center",
            fontsize="small",
            arrowprops={"arrowstyle": "-", "color": "0.6", "linewidth": 0.6} if is_moved else None,
        )
