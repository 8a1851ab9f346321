"""Plots, from plain numbers."""

from typing import TYPE_CHECKING

from numpy.typing import NDArray

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes


def new_axes(ax: "Axes | None") -> "Axes":
    """``ax``, or the axes of a new figure."""
    if ax is not None:
        return ax
    from matplotlib import pyplot

    ax = pyplot.subplots(layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def plain(text: object) -> str:
    """A user's label, kept from being read as mathematics."""
    return str(text).replace("$", r"\$")


def confidence(
    values: NDArray,
    heights: NDArray,
    kind: str,
    name: str,
    level: float,
    label: str | None,
    ax: "Axes | None",
) -> "Axes":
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


def path(table: "pd.DataFrame", name: str, ax: "Axes | None") -> "Axes":
    """Estimates in a band of their intervals, against γ."""
    ax = new_axes(ax)
    (line,) = ax.plot(table.index, table["estimate"], marker="o", markersize=3)
    ax.fill_between(
        table.index, table["lower"], table["upper"], color=line.get_color(), alpha=0.2, linewidth=0
    )
    ax.set(xlabel="γ (1 is the likelihood)", ylabel=plain(name))
    return ax


def region(points: "pd.DataFrame", centre: NDArray, label: str, ax: "Axes | None") -> "Axes":
    """A closed boundary around an estimate. It has gaps where it is infinite."""
    ax = new_axes(ax)
    ax.plot(*points.iloc[[*range(len(points)), 0]].to_numpy().T, label=plain(label))
    ax.plot(*centre, marker="+", color="black")
    ax.set(xlabel=plain(points.columns[0]), ylabel=plain(points.columns[1]))
    ax.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return ax
