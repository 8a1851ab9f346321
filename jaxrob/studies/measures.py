"""Performance measures, each with its Monte Carlo error."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

Measure = tuple[str, float, float, float]  # its name, level, value and error


def measures(
    outcome: dict[str, NDArray],
    truth: float,
    baseline: NDArray | None,
    levels: Sequence[float],
    interval_level: float | None,
    is_null_true: bool,
) -> Iterator[Measure]:
    """Of one method and target, over the replicates in which nothing of it failed.

    ``baseline`` has the estimates of the method that efficiency is relative to.
    """
    good = ~np.any([np.isnan(values) for values in outcome.values()], axis=0)
    yield "failures", np.nan, float(np.sum(~good)), np.nan
    if not good.any():
        return
    kept = {name: values[good] for name, values in outcome.items()}
    if "estimate" in kept:
        yield from _accuracy(kept["estimate"] - truth)
    if "estimate" in kept and baseline is not None:
        yield (
            "efficiency",
            np.nan,
            *_ratio((baseline[good] - truth) ** 2, (kept["estimate"] - truth) ** 2),
        )
    for level in levels if "pvalue" in kept else ():
        yield "coverage", level, *_mean(kept["pvalue"] > 1 - level)
    if "lower" in kept and "upper" in kept:
        level = interval_level or np.nan
        if "pvalue" not in kept:
            yield "coverage", level, *_mean((kept["lower"] <= truth) & (truth <= kept["upper"]))
        yield "length", level, *_mean(kept["upper"] - kept["lower"])
    for level in levels if "null_pvalue" in kept else ():
        yield "size" if is_null_true else "power", level, *_mean(kept["null_pvalue"] <= 1 - level)


def _mean(values: NDArray) -> tuple[float, float]:
    if len(values) < 2 or np.isinf(values).any():
        return float(np.sum(values) / max(len(values), 1)), np.nan
    return float(values.mean()), float(values.std(ddof=1) / np.sqrt(len(values)))


def _accuracy(errors: NDArray) -> Iterator[Measure]:
    yield "bias", np.nan, *_mean(errors)
    reach = min(1 / np.sqrt(len(errors)), 0.5)  # two standard errors of the median's rank
    low, middle, high = np.quantile(errors, [0.5 - reach, 0.5, 0.5 + reach])
    yield "median bias", np.nan, middle, (high - low) / 4
    square, error = _mean(errors**2)
    yield "rmse", np.nan, square**0.5, error / (2 * square**0.5) if square else 0.0


def _ratio(above: NDArray, below: NDArray) -> tuple[float, float]:
    """Of paired means, with the delta method's error."""
    both = ~np.isnan(above)
    if not below[both].any():
        return np.nan, np.nan
    ratio = above[both].mean() / below[both].mean()
    return ratio, _mean(above[both] - ratio * below[both])[1] / below[both].mean()
