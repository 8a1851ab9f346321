"""The bounding functions of one source of variation, and their constants under the normal model."""

import functools
from dataclasses import dataclass, field, replace

import jax
import numpy as np
from numpy.typing import NDArray

from jaxrob.numerics.arrays import AnyArray
from jaxrob.numerics.quadrature import chi_square_rule
from jaxrob.numerics.roots import secant
from jaxrob.scores.psi import Identity, Psi, SmoothedHuber

# Koller's constants for blocks, which give the size of a scatter matrix 95% efficiency.
_BLOCK_CONSTANTS = {2: 5.14, 3: 5.55, 4: 5.91, 5: 6.25, 6: 6.55, 7: 6.84}
_BLOCK_EFFICIENCY = 0.95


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
    kappas: AnyArray = None  # κ for a level of each rank from 0 to size

    def weight(self, squared: AnyArray) -> AnyArray:
        """The robustness weight of an effect."""
        return self.psi.weight(self._argument(squared))

    def scale_weights(
        self, squared: AnyArray, kappa: AnyArray, rank: AnyArray
    ) -> tuple[AnyArray, AnyArray]:
        """w_η and w_δ, the weights of a squared effect and of its variance in a scale equation."""
        weight = self.scale_psi.weight(self._argument(squared))
        if self.size == 1:
            return weight**2, kappa * weight**2
        return weight, (weight * squared - self.scale_psi(squared - rank * kappa)) / rank

    def _argument(self, squared: AnyArray) -> AnyArray:
        xp = squared.__array_namespace__()
        return xp.sqrt(xp.maximum(squared, 1e-200)) if self.size == 1 else squared


@functools.lru_cache(maxsize=64)
def bounds_for(psi: Psi, scale_constant: float, size: int) -> Bounds:
    """The bounds of a term with ``size`` effects a level; a block tunes its own constant."""
    if isinstance(psi, Identity):
        return Bounds(psi, psi, size, kappas=np.ones(size + 1))
    if size == 1:
        bounds = Bounds(psi, replace(psi, k=scale_constant), size)
    else:
        psi = replace(psi, k=_block_constant(psi, size))
        bounds = Bounds(psi, psi, size)
    squared, mass = chi_square_rule(size)
    weight = bounds.weight(squared)
    slope = mass @ (squared * weight) / size
    kappas = np.array([1.0] + [_kappa(bounds, rank) for rank in range(1, size + 1)])
    above, below = bounds.scale_weights(squared, kappas[-1], size)
    # By Stein's identity, the slope of the scale equation in the log variance.
    scale_slope = mass @ ((above * squared - size * below) * (squared - size)) / (2 * size)
    return replace(
        bounds,
        gain=mass @ below / scale_slope,
        slope=slope,
        variance=mass @ (squared * weight**2) / (size * slope**2),
        kappas=kappas,
    )


def _kappa(bounds: Bounds, rank: int) -> float:
    """The κ that gives the scale equation mean zero."""
    squared, mass = chi_square_rule(rank)

    def imbalance(kappa: NDArray) -> NDArray:
        above, below = bounds.scale_weights(squared, kappa, np.asarray(rank))
        return mass @ (above * squared - rank * below)

    return float(secant(imbalance, np.array(1.0), np.array(0.9)))


def _block_constant(psi: Psi, size: int) -> float:
    if isinstance(psi, SmoothedHuber) and size in _BLOCK_CONSTANTS:
        return _BLOCK_CONSTANTS[size]

    def shortfall(k: NDArray) -> NDArray:
        return np.asarray(size_efficiency(replace(psi, k=float(k)), size) - _BLOCK_EFFICIENCY)

    return float(secant(shortfall, np.array(3.5 + size**0.5), np.array(4.0 + size**0.5)))


def size_efficiency(psi: Psi, size: int) -> float:
    """The normal efficiency of the size of a scatter matrix bounded by ``psi``."""
    squared, mass = chi_square_rule(size)
    bounded = psi(squared - size * _kappa(Bounds(psi, psi, size), size))
    return float((mass @ (bounded * squared)) ** 2 / (2 * size * (mass @ bounded**2)))
