"""The bounding functions of one source of variation, and their constants under the normal model."""

import functools
from dataclasses import dataclass, field, replace

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxrob.numerics.arrays import TINY, Values, for_kernel, namespace
from jaxrob.numerics.quadrature import chi_square_rule
from jaxrob.numerics.roots import secant
from jaxrob.scores.psi import Identity, Psi

_LEAST_WEIGHT = 1e-14  # keeps the system regular where a level and all of its rows are rejected
_NEWTON_RANGE = 0.5  # of a log ratio, within which the scale equation is nearly linear


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Bounds:
    """How residuals, or the effects of one term, are bounded.

    Every method takes squared lengths, so that scalar and block effects read alike.
    """

    psi: Psi
    scale_psi: Psi
    size: int = field(metadata={"static": True})
    slope: float = 1.0  # λ, the mean slope of ψ
    variance: float = 1.0  # g, the variance of ψ/λ
    gain: float = 1.0  # how much longer Newton's step in a log variance is than log(A/B)
    kappas: Array = field(
        default_factory=lambda: for_kernel(np.ones(1))
    )  # κ for a level of each rank from 0 to size

    def weight(self, squared: Values) -> Values:
        """The robustness weight of an effect."""
        weight = self.psi.weight(self._argument(squared))
        return weight + _LEAST_WEIGHT if self.psi.redescends else weight

    def scale_weights(
        self, squared: Values, kappa: Values, rank: Values | int
    ) -> tuple[Values, Values]:
        """w_η and w_δ, the weights of a squared effect and of its variance in a scale equation."""
        weight = self.scale_psi.weight(self._argument(squared))
        if self.size == 1:
            return weight**2, kappa * weight**2
        return weight, (weight * squared - self.scale_psi(squared - rank * kappa)) / rank

    def lengthen(self, log_ratio: Array) -> Array:
        """The step in a log variance: Newton's near the root, and log(A/B) far from it."""
        return log_ratio + (self.gain - 1) * log_ratio.clip(-_NEWTON_RANGE, _NEWTON_RANGE)

    def _argument(self, squared: Values) -> Values:
        xp = namespace(squared)
        return xp.sqrt(xp.maximum(squared, TINY**2)) if self.size == 1 else squared


@functools.lru_cache(maxsize=64)
def bounds_for(psi: Psi, scale_psi: Psi, size: int) -> Bounds:
    """The bounds of a term with ``size`` effects a level."""
    if isinstance(psi, Identity):
        return Bounds(psi, psi, size, kappas=for_kernel(np.ones(size + 1)))
    bounds = Bounds(psi, scale_psi, size)
    squared, mass = chi_square_rule(size)
    weight = bounds.weight(squared)
    slope = mass @ (squared * weight) / size
    kappas = np.array([1.0] + [find_kappa(bounds, rank) for rank in range(1, size + 1)])
    above, below = bounds.scale_weights(squared, np.asarray(kappas[-1]), size)
    # By Stein's identity, the slope of the scale equation in the log variance.
    scale_slope = mass @ ((above * squared - size * below) * (squared - size)) / (2 * size)
    return replace(
        bounds,
        gain=mass @ below / scale_slope,
        slope=slope,
        variance=mass @ (squared * weight**2) / (size * slope**2),
        kappas=for_kernel(kappas),
    )


def find_kappa(bounds: Bounds, rank: int) -> float:
    """The κ that gives the scale equation mean zero."""
    squared, mass = chi_square_rule(rank)

    def imbalance(kappa: NDArray) -> NDArray:
        above, below = bounds.scale_weights(squared, kappa, np.asarray(rank))
        return mass @ (above * squared - rank * below)

    return float(secant(imbalance, np.array(1.0), np.array(0.9)))
