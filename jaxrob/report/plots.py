"""Plots, from plain numbers."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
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


def confidence_curve(
    values: NDArray, cdf: NDArray, name: str, level: float, label: str | None, ax: "Axes | None"
) -> "Axes":
    """|1 − 2C|, whose sublevel sets are the confidence intervals."""
    ax = new_axes(ax)
    ax.plot(values, np.abs(1 - 2 * cdf), label=label and plain(label))
    ax.axhline(level, color="0.5", linestyle=":", linewidth=1)
    ax.set(xlabel=plain(name), ylabel="confidence level", ylim=(0, 1.02))
    if label:
        ax.legend(frameon=False, loc="lower right")
    return ax
