"""Plots of a simulation study, from plain numbers."""

from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
lazy from matplotlib import pyplot
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from jaxrob.report.plots import plain

Draws = dict[Any, dict[str, NDArray]]  # by scenario and method
_ACROSS = 3


def coverage(rows: pd.DataFrame, target: str) -> Figure:
    """A panel for each level, with the scenarios down its side."""
    scenarios, methods = (list(dict.fromkeys(rows[name])) for name in ("scenario", "method"))
    levels = rows.groupby("level")
    height = 1.2 + len(scenarios) * (0.2 + 0.12 * len(methods))
    figure, panels = _panels([f"level {level:g}" for level in levels.groups], height, sharey=True)
    for ax, (level, part) in zip(panels, levels, strict=True):
        ax.axvline(level, color="0.5", linestyle=":", linewidth=1)
        for k, method in enumerate(methods):
            own = part[part["method"] == method]
            places = np.array([scenarios.index(name) for name in own["scenario"]], float)
            places += 0.7 * ((k + 0.5) / len(methods) - 0.5)
            ax.errorbar(
                own["value"], places, xerr=2 * own["mc_error"], fmt="o", ms=4, label=plain(method)
            )
        ax.set(yticks=range(len(scenarios)), yticklabels=list(map(plain, scenarios)))
        ax.set_ylim(len(scenarios) - 0.5, -0.5)
    return _finished(figure, f"coverage of {target}", legend=True)


def estimates(draws: Draws, truths: dict[Any, float], target: str) -> Figure:
    """A panel for each scenario. The whiskers hold 95% of the estimates."""
    height = 1.2 + 0.3 * max(map(len, draws.values()))
    figure, panels = _panels(draws, height, sharey=True)
    for ax, (scenario, methods) in zip(panels, draws.items(), strict=True):
        ax.axvline(truths[scenario], color="0.5", linestyle=":", linewidth=1)
        ax.boxplot(
            list(methods.values()),
            whis=(2.5, 97.5),
            showfliers=False,
            orientation="horizontal",
            widths=0.5,
        )
        ax.set(yticks=range(1, len(methods) + 1), yticklabels=list(map(plain, methods)))
        ax.set_ylim(len(methods) + 0.5, 0.5)
    return _finished(figure, f"estimate of {target}", legend=False)


def pvalues(draws: Draws, target: str) -> Figure:
    """A panel for each scenario. A curve above the diagonal rejects too often."""
    figure, panels = _panels(draws, 3.2, sharex=True, sharey=True)
    grid = np.linspace(0, 1, 201)
    for ax, methods in zip(panels, draws.values(), strict=True):
        for method, values in methods.items():
            shares = np.searchsorted(np.sort(values), grid, "right") / max(len(values), 1)
            ax.plot(grid, shares, label=plain(method))
        ax.plot([0, 1], [0, 1], color="0.3", linestyle=":", linewidth=1)
    figure.supylabel("share at or below it", fontsize="medium")
    return _finished(figure, f"p-value of the true {target}", legend=True)


def _panels(titles: Collection[Any], height: float, **shared: Any) -> tuple[Figure, list[Axes]]:
    across = min(len(titles), _ACROSS)
    down = -(-len(titles) // _ACROSS)
    size = 2 + 2.8 * across, height * down
    figure, grid = pyplot.subplots(
        down, across, figsize=size, layout="constrained", squeeze=False, **shared
    )
    for ax in grid.flat[len(titles) :]:
        ax.remove()
    for ax, title in zip(grid.flat, titles, strict=False):
        ax.set_title(plain(title), fontsize="medium")
        ax.spines[["top", "right"]].set_visible(False)
    return figure, list(grid.flat[: len(titles)])


def _finished(figure: Figure, label: str, legend: bool) -> Figure:
    figure.supxlabel(plain(label), fontsize="medium")
    if legend:
        handles = figure.axes[0].get_legend_handles_labels()
        figure.legend(*handles, loc="outside right upper", frameon=False)
    return figure
