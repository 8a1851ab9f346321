"""Pools the confidence distributions of independent studies."""

import warnings
from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
lazy from matplotlib.axes import Axes
lazy from scipy.optimize import brentq

from jaxrob.checks import FitError, ProfileWarning, require_probability, warn
from jaxrob.inference.distribution import ConfidenceDistribution

_FARTHEST = 1e9  # standard errors, as for a single profile
_TOLERANCE = 1e-10  # in standard errors
_CERTAIN = 1e3  # stands in for an infinite normal score


class Combination(ConfidenceDistribution):
    """Its normal score is Σ wᵢ·qᵢ/√(Σ wᵢ²), for the studies' own scores qᵢ."""

    def __init__(self, studies: dict[str, ConfidenceDistribution], weights: NDArray) -> None:
        self._studies = studies
        self._weights = weights / np.linalg.norm(weights)
        self.name = next(iter(studies.values())).name
        self.notes = [note for study in studies.values() for note in study.notes]

    @property
    def method(self) -> str:
        return f"weighted normal scores of {len(self._studies)} studies"

    @property
    def estimate(self) -> float:
        """Its median."""
        return self.median

    def quantile(self, probability: float) -> float:
        wanted = -NormalDist().inv_cdf(require_probability("probability", probability))

        def excess(value: float) -> float:
            return float(self._scores(np.array([value]), is_exact=True)[0]) - wanted

        estimates = [study.estimate for study in self._studies.values()]
        near = float(self._precisions @ estimates / self._precisions.sum())
        side = 1.0 if excess(near) > 0 else -1.0
        stride = self._error
        # The way there may pass where a study's profile ends, which says nothing of the quantile.
        with warnings.catch_warnings(action="ignore", category=ProfileWarning):
            while stride < _FARTHEST * self._error:
                far = near + side * stride
                if side * excess(far) <= 0:
                    return brentq(excess, near, far, xtol=_TOLERANCE * self._error)
                near = far
                stride *= 2
        warn(f"The combined root of {self.name!r} never reaches {abs(wanted):.3g}.", ProfileWarning)
        return side * np.inf

    def plot(self, ax: Axes | None = None, *, label: str | None = None, **options: Any) -> Axes:
        """Draw each study's distribution, and then the combined one in bold."""
        for name, study in self._studies.items():
            ax = study.plot(ax, label=name, **options)
        ax = super().plot(ax, label=label or "combined", **options)
        combined = next(
            line for line in ax.lines[::-1] if not str(line.get_label()).startswith("_")
        )
        combined.set(color="black", linewidth=2.5)
        ax.legend(frameon=False, loc="best")
        return ax

    @property
    def _precisions(self) -> NDArray:
        return self._weights / [study._error for study in self._studies.values()]

    @property
    def _error(self) -> float:
        return float(1 / self._precisions.sum())

    def _scores(self, values: NDArray, is_exact: bool) -> NDArray:
        scores = np.array([study._scores(values, True) for study in self._studies.values()])
        if np.isnan(scores).any():
            raise FitError(
                f"A study has no profile of {self.name!r} there, so none can be combined."
            )
        return self._weights @ np.clip(scores, -_CERTAIN, _CERTAIN)


def combine(
    studies: Sequence[ConfidenceDistribution] | Mapping[str, ConfidenceDistribution],
    weights: ArrayLike | None = None,
) -> Combination:
    """Pool independent confidence distributions of one quantity, which all take to be the same.

    Args:
        studies: A list of them, or a dict whose names label the plot.
        weights: One for each. The default, one over its standard error, is the efficient one.

    >>> from jaxrob import fit_loss
    >>> fits = [fit_loss(lambda p, y: (y - p["m"]) ** 2, y, init={"m": 0.0})
    ...         for y in ([1.0, 2.0, 3.0, 6.0], [3.0, 4.0, 5.0, 8.0])]
    >>> print(f"{combine([fit.confidence('m') for fit in fits]).median:.2f}")
    4.00
    """
    named = {}
    if isinstance(studies, Mapping):
        named = {str(name): study for name, study in studies.items()}
    elif isinstance(studies, Sequence):
        named = {f"study {number}": study for number, study in enumerate(studies, 1)}
    if not named or not all(isinstance(one, ConfidenceDistribution) for one in named.values()):
        raise ValueError("studies must be a list like [one.confidence('b'), two.confidence('b')].")
    if weights is None:
        weights = [1 / study._error for study in named.values()]
    numbers = np.asarray(weights, float)
    if numbers.shape != (len(named),) or not ((numbers > 0) & (numbers < np.inf)).all():
        raise ValueError(f"weights must be a positive number for each of {len(named)} studies.")
    return Combination(named, numbers)
