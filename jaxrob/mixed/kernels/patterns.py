"""Covariances with a pattern: diagonal, compound symmetric or autoregressive."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxrob.mixed.kernels.spectrum import Spectrum
from jaxrob.mixed.kernels.structures import LEAST_GROWTH, ScaleEquation, Structure
from jaxrob.numerics.arrays import TINY, for_kernel
from jaxrob.numerics.matrices import congruence, diagonal, eigh, matmul, outer

# A series whose gaps are at most this many of its shortest is taken to lie on a regular grid.
_LONGEST_GAP = 12
_OFF_GRID = 1e-6  # in steps; how far typed times like 0.1, 0.2, 0.3 may miss their grid
_ROUNDING = 1e-14  # an eigenvalue that is this share of the largest is zero

# Limits on a scoring step. None of them moves a solution.
_JUST_INSIDE = 1e-6  # a boundary, where every unknown still has a direction
_LEAST_INFORMATION = 1e-6  # of one unknown, as a share of that of all
_RIDGE = 1e-4  # of each unknown's information, for those that the data can hardly tell apart
_LONGEST_TURN = 0.3  # of a correlation or a ratio of deviations, over which Σ is nearly linear


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Patterned(Structure):
    """A "diag", "cs" or "ar1" covariance of the user's effects, with equal variances or not.

    The unknowns are log(1 + v) for each variance v of a diagonal. Otherwise there is one v, then
    the correlation, then any standard deviations as ratios to the largest. The correlation and
    the ratios still have an equation at v = 0, which turns them to where v could gain most.
    """

    pattern: str = field(metadata={"static": True})
    equal: bool = field(metadata={"static": True})
    places: tuple[float, ...] = field(metadata={"static": True})  # of a series, in steps of its ρ
    deviations: Array  # the standard deviation of each of the user's effects at v = 1
    whitening: Array  # the kernels' effects are this times the user's over their deviations

    @classmethod
    def of(cls, transform: NDArray, pattern: str, equal: bool, times: Sequence[float]) -> Patterned:
        """For effects that are ``transform`` times the kernels'."""
        whitening = np.linalg.inv(transform)
        lengths = np.linalg.norm(whitening, axis=0)
        if equal:
            lengths = np.full_like(lengths, np.sqrt(np.mean(lengths**2)))
        places = _in_steps(np.array(times)) if times else ()
        return cls(
            len(lengths),
            pattern,
            equal,
            places,
            for_kernel(1 / lengths),
            for_kernel(whitening / lengths),
        )

    @property
    def _is_on_grid(self) -> bool:
        """Whether every lag is whole. A negative ρ has no other powers."""
        return all(place.is_integer() for place in self.places)

    @property
    def _variances(self) -> int:
        return self.size if self.pattern == "diag" and not self.equal else 1

    @property
    def _ratios(self) -> int:
        return 0 if self.pattern == "diag" or self.equal else self.size

    @property
    def _limits(self) -> NDArray:
        least = -1.0 * self._is_on_grid if self.pattern == "ar1" else -1 / (self.size - 1)
        correlation = [] if self.pattern == "diag" else [(least, 1.0)]
        positive = [(0.0, np.inf)]
        return np.array(positive * self._variances + correlation + positive * self._ratios).T

    @property
    def count(self) -> int:
        return self._limits.shape[1]

    def start(self, log: Array) -> Array:
        position = np.arange(self.count) - self._variances
        # At ρ = 0 only the shortest gaps would have a say, so an uneven series starts off it.
        gaps = np.diff(self.places)
        rho = 0.5 ** (1 / np.median(gaps)) if (gaps != 1).any() else 0.0
        return jnp.where(position < 0, log, np.where(position > 0, 1.0, rho))

    def logs(self, unknowns: Array, spectrum: Spectrum) -> Array:
        return self._inside(unknowns)[: self._variances]

    def spectrum(self, unknowns: Array) -> Spectrum:
        values, vectors = eigh(self._whitened(self._inside(unknowns)))
        return Spectrum(vectors, jnp.log1p(jnp.where(values > _ROUNDING * values[-1], values, 0.0)))

    def unwhitened(self, unknowns: Array, spectrum: Spectrum, transform: Array) -> Array:
        return self._matrix(self._inside(unknowns)) * outer(self.deviations, self.deviations)

    def step(self, unknowns: Array, spectrum: Spectrum, equation: ScaleEquation) -> Array:
        """The equation's projection on each ∂Σ/∂φ, for the unknowns that no boundary holds."""
        bounds = equation.bounds
        point = self._inside(unknowns)
        change, lengths, is_free = self._scoring_step(point, spectrum, equation)

        split = self._variances
        growth = jnp.maximum(1 + change[:split] / lengths[:split], LEAST_GROWTH)
        logs = jnp.maximum(point[:split] + bounds.lengthen(jnp.log(growth)), equation.lowest)
        # The correlation and the ratios move less where the variance is about to grow.
        turn = (bounds.gain * change / (jnp.maximum(growth[0], 1.0) * lengths))[split:]
        longest = jnp.max(jnp.abs(turn) * is_free[split:], initial=0)
        turn /= jnp.maximum(longest / _LONGEST_TURN, 1.0)
        return jnp.concatenate(
            [logs, point[split:] + jnp.clip(turn, -_LONGEST_TURN, _LONGEST_TURN)]
        )

    def _scoring_step(
        self, point: Array, spectrum: Spectrum, equation: ScaleEquation
    ) -> tuple[Array, Array, Array]:
        """The step along each ∂Σ/∂φ, once scaled to length 1; their lengths; and which are free."""
        low, high = self._limits
        inner = jnp.maximum(point, np.where(low == 0, _JUST_INSIDE, -1.0))
        slopes = jnp.moveaxis(jax.jacfwd(self._whitened)(inner), -1, 0)
        directions = congruence(spectrum.inverse_basis, slopes)
        lengths = jnp.sqrt(jnp.sum(directions**2, axis=(1, 2)) + TINY)
        directions /= lengths[:, None, None]
        score = jnp.sum(directions * equation.excess, axis=(1, 2)) / equation.bounds.kappas[-1]
        turned = matmul(equation.load_variances[:, None], directions)
        fisher = jnp.einsum("kaij,kbji->ab", turned, turned)

        pushes_out = ((point == low) & (score < 0)) | ((point == high) & (score > 0))
        is_largest = self._largest_ratio(point)
        is_free = ~pushes_out & ~is_largest
        is_coupled = (is_free & is_free[:, None]) | jnp.eye(self.count, dtype=bool)
        # Σ curves in the correlation and the ratios. Where it hardly moves with them, that counts
        # for more than Fisher's matrix does, by about the noise in the excess.
        own = diagonal(fisher) + _LEAST_INFORMATION * jnp.trace(fisher)
        curving = -jnp.expm1(-inner[0]) * jnp.sqrt(own) / lengths**2
        ridge = jnp.diag(_RIDGE * own + curving * (np.arange(self.count) >= self._variances))
        change = jnp.linalg.solve(jnp.where(is_coupled, fisher, 0.0) + ridge, score * ~is_largest)
        return change, lengths, is_free

    def nearby(self, unknowns: Array, change: Array) -> tuple[Array, Array]:
        point = self._inside(unknowns)
        low, high = self._limits
        pinned = (point == low) | (point == high) | self._largest_ratio(point)
        return self._whitened(point + change * ~pinned), pinned

    def _largest_ratio(self, point: Array) -> Array:
        """The ratio that stays at 1, since v sets the size."""
        is_ratio = np.arange(self.count) >= self.count - self._ratios
        return (jnp.arange(self.count) == jnp.argmax(jnp.where(is_ratio, point, -1.0))) & is_ratio

    def _inside(self, unknowns: Array) -> Array:
        point = jnp.clip(unknowns, *self._limits)
        if not self._ratios:
            return point
        largest = jnp.maximum(jnp.max(point[2:]), TINY)
        log = jnp.log1p(jnp.expm1(point[:1]) * largest**2)
        return jnp.concatenate([log, point[1:2], point[2:] / largest])

    def _matrix(self, point: Array) -> Array:
        variances = jnp.expm1(point[: self._variances])
        if self.pattern == "diag":
            return variances * jnp.eye(self.size)
        ratios = outer(point[2:], point[2:]) if self._ratios else 1.0
        return variances * self._correlations(point[1]) * ratios

    def _correlations(self, rho: Array) -> Array:
        if self.pattern == "cs":
            return jnp.where(np.eye(self.size, dtype=bool), 1.0, rho)
        lags = np.abs(np.subtract.outer(self.places, self.places))
        if not self._is_on_grid:
            # A fractional power has no derivative at zero.
            return jnp.where(rho > 0, jnp.where(rho > 0, rho, 1.0) ** lags, 1.0 * (lags == 0))
        distinct, which = np.unique(lags, return_inverse=True)
        return jnp.stack([rho ** int(lag) for lag in distinct])[which.reshape(lags.shape)]

    def _whitened(self, point: Array) -> Array:
        return congruence(self.whitening.T, self._matrix(point))


def _in_steps(times: NDArray) -> tuple[float, ...]:
    """Times in a step of their own, so that the solver's ρ does not depend on their unit."""
    gaps = np.diff(times)
    places = (times - times[0]) / gaps.min()
    is_whole = np.allclose(places, places.round(), rtol=0, atol=_OFF_GRID)
    if is_whole and gaps.max() <= _LONGEST_GAP * gaps.min():
        return tuple(places.round().tolist())
    return tuple(((times - times[0]) / np.median(gaps)).tolist())
