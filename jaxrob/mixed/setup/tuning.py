"""From a user's choice of ψ and efficiency to the bounds of each source of variation."""

import functools
import numbers
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
lazy from scipy.optimize import brentq

from jaxrob.checks import require_choice
from jaxrob.mixed.kernels.bounds import Bounds, bounds_for, find_kappa
from jaxrob.numerics.quadrature import chi_square_rule
from jaxrob.scores.psi import Bisquare, Huber, Identity, Lqq, Psi, SmoothedHuber, UsersPsi

RESIDUAL = "residual"

# Each has 95% efficiency for a mean.
_NAMED = {
    "smoothed_huber": SmoothedHuber(1.345),
    "huber": Huber(1.345),
    "bisquare": Bisquare(4.685),
    "lqq": Lqq(0.9823),
}
_TITLES = {SmoothedHuber: "smoothed Huber", Huber: "Huber", Bisquare: "bisquare", Lqq: "lqq"}
_USUAL_EFFICIENCY = 0.95
# The search for a constant starts where ψ is as good as linear, and comes down by a factor a time.
_LINEAR_UP_TO = 1e3
_FACTOR = 1.5
_MOST_STEPS = 60
# Koller's rounded constants for that efficiency of a scale, by the size of a block.
_PUBLISHED = {1: 2.28, 2: 5.14, 3: 5.55, 4: 5.91, 5: 6.25, 6: 6.55, 7: 6.84}


@dataclass(frozen=True)
class Tuning:
    """A family of ψ, and how it is tuned for the residuals and for each grouping factor."""

    psi: Psi = _NAMED["smoothed_huber"]
    targets: str | float | Mapping[str, str | float] = (
        "default"  # a name or an efficiency, or a dict of them by source
    )

    @classmethod
    def read(cls, psi: Any, targets: Any, groups: Collection[str]) -> Tuning:
        """Check `fit_mixed`'s arguments."""
        if not callable(psi):
            psi = _NAMED[require_choice("psi", psi, _NAMED)]
        elif not isinstance(psi, Psi):
            psi = UsersPsi.of(psi)
        elif not 0 < psi.k < np.inf:
            raise ValueError(f"psi has k = {psi.k}. Give a positive number.")
        by_source = targets if isinstance(targets, Mapping) else {RESIDUAL: targets}
        for source, target in by_source.items():
            require_choice("A name in tuning", source, [RESIDUAL, *groups])
            in_range = isinstance(target, numbers.Real) and 0.7 <= float(target) <= 0.999
            if not in_range and not (
                isinstance(target, str) and target in ("default", "efficient")
            ):
                raise ValueError(
                    f"tuning is {target!r}. Use 'default', 'efficient', or an efficiency from 0.7 "
                    "to 0.999."
                )
        return cls(psi, targets)

    def bounds(self, source: str, size: int) -> Bounds:
        """The bounds of the residuals, or of a grouping factor's term with ``size`` effects."""
        targets = self.targets
        target = targets.get(source, "default") if isinstance(targets, Mapping) else targets
        return _tuned(self.psi, target, size)

    def __str__(self) -> str:
        title = _TITLES.get(type(self.psi), "your own")
        if type(self.psi) in _TITLES and self.psi not in _NAMED.values():
            title += f" (k = {self.psi.k:g})"
        if isinstance(self.targets, Mapping):
            tuned = "; ".join(f"{name}: {_describe(t)}" for name, t in self.targets.items())
            return f"{title} psi; {tuned}"
        return f"{title} psi, {_describe(self.targets)}"


def _describe(target: str | float) -> str:
    return f"{target} tuning" if isinstance(target, str) else f"{100 * target:g}% efficiency"


@functools.lru_cache(maxsize=64)
def _tuned(psi: Psi, target: str | float, size: int) -> Bounds:
    if isinstance(psi, Identity) or (size == 1 and target == "default"):
        return bounds_for(psi, psi, size)
    published = isinstance(psi, SmoothedHuber) or (isinstance(psi, Huber) and size == 1)
    if isinstance(target, str) and published and size in _PUBLISHED:
        scale_psi = replace(psi, k=_PUBLISHED[size])
    else:
        efficiency = _USUAL_EFFICIENCY if isinstance(target, str) else target
        scale_psi = _reach(psi, lambda trial: scale_efficiency(trial, size), efficiency)
    if size > 1:
        psi = scale_psi
    elif not isinstance(target, str):
        psi = _reach(psi, location_efficiency, target)
    return bounds_for(psi, scale_psi, size)


def _reach(psi: Psi, efficiency: Callable[[Psi], float], target: float) -> Psi:
    """``psi`` with the constant that gives it the target efficiency."""

    def surplus(k: float) -> float:
        return efficiency(replace(psi, k=k)) - target

    # Come down from the efficient side: far below, a redescending ψ has no κ.
    high = _LINEAR_UP_TO * psi.k / float(np.max(psi(np.geomspace(1e-6, 1e8, 500))))
    for _ in range(_MOST_STEPS):
        if surplus(high / _FACTOR) < 0 < surplus(high):
            return replace(psi, k=brentq(surplus, high / _FACTOR, high, rtol=1e-9))
        high /= _FACTOR
    raise ValueError(f"No constant gives this psi an efficiency of {target}. Choose another.")


def location_efficiency(psi: Psi) -> float:
    """The normal efficiency of a mean that is bounded by ``psi``."""
    squared, mass = chi_square_rule(1)
    weight = psi.weight(np.sqrt(squared))
    return float((mass @ (squared * weight)) ** 2 / (mass @ (squared * weight**2)))


def scale_efficiency(psi: Psi, size: int) -> float:
    """The normal efficiency of a scale, or of the size of a scatter matrix, bounded by ``psi``."""
    bounds = Bounds(psi, psi, size)
    squared, mass = chi_square_rule(size)
    above, below = bounds.scale_weights(squared, np.asarray(find_kappa(bounds, size)), size)
    term = above * squared - size * below
    return float((mass @ (term * squared)) ** 2 / (2 * size * (mass @ term**2)))
