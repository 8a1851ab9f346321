"""Plots, from plain numbers."""

import numpy as np
from numpy.typing import NDArray
lazy import pandas as pd
lazy from matplotlib import pyplot
lazy from matplotlib.axes import Axes

_DODGE = 0.3  # of the gap between levels, over which the intervals at one level are spread
_MOST_TICKS = 12  # at the levels of a numeric axis


def new_axes(ax: Axes | None) -> Axes:
    """``ax``, or the axes of a new figure."""
    if ax is not None:
        return ax
    ax = pyplot.subplots(layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def plain(text: object) -> str:
    """A user's label, kept from being read as mathematics."""
    if isinstance(text, tuple):  # from an index of several levels
        return ", ".join(map(plain, text))
    return str(text).replace("$", r"\$")


def confidence(
    values: NDArray,
    heights: NDArray,
    kind: str,
    name: str,
    level: float,
    label: str | None,
    ax: Axes | None,
) -> Axes:
    """A confidence "curve", whose sublevel sets are the intervals; or a "density" or "cdf"."""
    ax = new_axes(ax)
    ax.plot(values, heights, label=label and plain(label))
    titles = {"curve": "confidence level", "density": "confidence density", "cdf": "confidence"}
    ax.set(xlabel=plain(name), ylabel=titles[kind])
    if kind == "curve":
        ax.axhline(level, color="0.5", linestyle=":", linewidth=1)
    ax.set_ylim(0, 1.05 * ax.dataLim.y1 if kind == "density" else 1.02)
    if label:
        ax.legend(frameon=False, loc="best")
    return ax


def path(table: pd.DataFrame, name: str, ax: Axes | None) -> Axes:
    """Estimates in a band of their intervals, against γ."""
    ax = new_axes(ax)
    (line,) = ax.plot(table.index, table["estimate"], marker="o", markersize=3)
    ax.fill_between(
        table.index, table["lower"], table["upper"], color=line.get_color(), alpha=0.2, linewidth=0
    )
    ax.set(xlabel="γ (1 is the likelihood)", ylabel=plain(name))
    return ax


def region(points: pd.DataFrame, centre: NDArray, label: str, ax: Axes | None) -> Axes:
    """A closed boundary around an estimate. It has gaps where it is infinite."""
    ax = new_axes(ax)
    ax.plot(*points.iloc[[*range(len(points)), 0]].to_numpy().T, label=plain(label))
    ax.plot(*centre, marker="+", color="black")
    ax.set(xlabel=plain(points.columns[0]), ylabel=plain(points.columns[1]))
    ax.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def means(table: pd.DataFrame, x: str, name: str, ax: Axes | None) -> Axes:
    """Estimates with their intervals against one level of the index, coloured by the others."""
    ax = new_axes(ax)
    values = table.index.get_level_values(x)
    codes, levels = values.factorize()
    is_numeric = levels.dtype.kind in "iuf"
    places = levels.to_numpy(float) if is_numeric else np.arange(len(levels))
    spacing = np.diff(np.sort(places)).min() if len(places) > 1 else 1.0
    others = [level for level in table.index.names if level != x]
    traces, labels = table.index.droplevel(x).factorize() if others else (0 * codes, [None])
    for trace in range(len(labels)):
        rows = np.flatnonzero(traces == trace)
        rows = rows[np.argsort(places[codes[rows]])]
        own = table.iloc[rows].replace([-np.inf, np.inf], np.nan)
        at = places[codes[rows]] + _DODGE * spacing * ((trace + 0.5) / len(labels) - 0.5)
        # Lines would suggest an order that the levels of a lone factor may not have.
        style = "-" if others or is_numeric else ""
        (line,) = ax.plot(at, own["estimate"], marker="o", linestyle=style, linewidth=1)
        ax.vlines(at, own["lower"], own["upper"], color=line.get_color())
    if not is_numeric or len(levels) <= _MOST_TICKS:
        ax.set_xticks(places, [f"{level:g}" if is_numeric else plain(level) for level in levels])
    ax.set(
        xlabel=plain(x),
        ylabel=plain(name),
        xlim=(places.min() - spacing / 2, places.max() + spacing / 2),
    )
    if others:
        lines = ax.lines[-len(labels) :]
        texts = list(map(plain, labels))
        title = plain(", ".join(others))
        ax.legend(lines, texts, title=title, frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return ax
