"""The forms that a term's covariance can take, each with its unknowns and its scoring step.

Any value of the unknowns gives a valid covariance, and one beyond a boundary gives a covariance
that lies exactly on it.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxrob.mixed.kernels.bounds import Bounds
from jaxrob.mixed.kernels.spectrum import Spectrum
from jaxrob.numerics.arrays import TINY, for_kernel
from jaxrob.numerics.matrices import congruence, diagonal, eigh, matmul, outer

# A series whose gaps are at most this many of its shortest is taken to lie on a regular grid.
_LONGEST_GAP = 12
_OFF_GRID = 1e-6  # in steps; how far typed times like 0.1, 0.2, 0.3 may miss their grid
_ROUNDING = 1e-14  # an eigenvalue that is this share of the largest is zero

# Limits on a scoring step. None of them moves a solution.
_LEAST_GROWTH = 1e-3  # of 1 + v in one step, which keeps its logarithm finite
_LEAST_COUPLING = 0.05  # of a covariance's information, beside that of its two variances
_LEAST_HALF_GAP = 1e-8  # between eigenvalues, at which x/sinh(x) is 1 to rounding
_JUST_INSIDE = 1e-6  # a boundary, where every unknown still has a direction
_LEAST_INFORMATION = 1e-6  # of one unknown, as a share of that of all
_RIDGE = 1e-4  # of each unknown's information, for those that the data can hardly tell apart
_LONGEST_TURN = 0.3  # of a correlation or a ratio of deviations, over which Σ is nearly linear


class ScaleEquation(NamedTuple):
    """A term's scale equation at the present unknowns, in the basis of their spectrum."""

    bounds: Bounds
    excess: Array
    load_variances: Array  # Mₖ for each level
    lowest: Array  # how far each of `Structure.logs` may fall in this step


@dataclass(frozen=True)
class Structure(ABC):
    """A family of covariances Σ, in the kernels' whitened coordinates."""

    size: int = field(metadata={"static": True})

    @property
    @abstractmethod
    def count(self) -> int:
        """The number of unknowns."""

    @abstractmethod
    def start(self, log: Array) -> Array:
        """The unknowns of uncorrelated effects whose variances are about exp(``log``) − 1."""

    @abstractmethod
    def spectrum(self, unknowns: Array) -> Spectrum:
        """Σ."""

    def logs(self, unknowns: Array, spectrum: Spectrum) -> Array:
        """log(1 + v) for the variances v that can each fall to zero."""
        return spectrum.logs

    @abstractmethod
    def step(self, unknowns: Array, spectrum: Spectrum, equation: ScaleEquation) -> Array:
        """The next unknowns, by Fisher scoring."""

    @abstractmethod
    def nearby(self, unknowns: Array, change: Array) -> tuple[Array, Array]:
        """Σ as a smooth function of ``change``, and which of its entries a boundary pins."""

    def unwhitened(self, unknowns: Array, spectrum: Spectrum, transform: Array) -> Array:
        """Σ for the user's effects, which are ``transform`` times the kernels'."""
        return congruence(transform.T, spectrum.covariance)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Unstructured(Structure):
    """Σ = exp(X₊) − I. The unknowns are a triangle of X, with a length that no rotation changes."""

    @property
    def count(self) -> int:
        return self.size * (self.size + 1) // 2

    def start(self, log: Array) -> Array:
        return self._packed(log * jnp.eye(self.size))

    def spectrum(self, unknowns: Array) -> Spectrum:
        high, low = np.sort(np.indices((self.size, self.size)), axis=0)[::-1]
        scale = np.where(high == low, 1.0, 0.5**0.5)
        values, vectors = eigh(unknowns[high * (high + 1) // 2 + low] * scale)
        return Spectrum(vectors, jnp.maximum(values, 0.0))

    def step(self, unknowns: Array, spectrum: Spectrum, equation: ScaleEquation) -> Array:
        """Each entry of X steps on its own, in the eigenbasis.

        Neither that nor the limits move a fixed point, where the excess is zero on the range of Σ
        and negative off it.
        """
        bounds, excess, load_variances, lowest = equation
        is_diagonal = jnp.eye(self.size, dtype=bool)
        variances = diagonal(load_variances)
        crossed = jnp.where(is_diagonal, 0.0, load_variances**2)
        fisher = jnp.sum(outer(variances, variances) + crossed, axis=0)
        roots = jnp.sqrt(diagonal(fisher))
        fisher = jnp.maximum(fisher, _LEAST_COUPLING * outer(roots, roots))
        # The change in I + Σ that scoring asks for, relative to itself.
        relative = excess / (bounds.kappas[-1] * fisher)
        growth = jnp.maximum(1 + diagonal(relative), _LEAST_GROWTH)
        logs = jnp.maximum(spectrum.logs + bounds.lengthen(jnp.log(growth)), lowest)

        # Off the diagonal, the eigenvectors turn. Short turns keep the matrix diagonally dominant.
        most = 1 / max(self.size - 1, 1)
        damping = jnp.sqrt(jnp.maximum(growth, 1.0))
        turn = jnp.clip(bounds.gain * relative / outer(damping, damping), -most, most)
        # The derivative of the matrix logarithm.
        gaps = jnp.abs(spectrum.logs[:, None] - spectrum.logs)
        half_gaps = jnp.maximum(gaps / 2, _LEAST_HALF_GAP)
        turn *= half_gaps / jnp.sinh(half_gaps)
        # Two directions without variance need not turn, unless a mix of them could gain some.
        depths = jnp.sqrt(jnp.maximum(-logs, TINY))
        idle = most * outer(depths, depths)
        turn -= jnp.clip(turn, -idle, idle)
        return self._packed(congruence(spectrum.vectors.T, jnp.where(is_diagonal, logs, turn)))

    def nearby(self, unknowns: Array, change: Array) -> tuple[Array, Array]:
        """The change is in a Cholesky factor. A column that is zero stays so, as in lmerTest."""
        spectrum = self.spectrum(unknowns)
        lower = np.tril_indices(self.size)
        # From the largest variance down, in steps that are relative to each.
        deviations = spectrum.deviations[::-1]
        scales = jnp.exp(spectrum.logs[::-1] / 2)
        moved = jnp.zeros_like(spectrum.vectors).at[lower].set(change)
        moved *= jnp.outer(scales, scales / jnp.where(deviations > 0, deviations, jnp.inf))
        root = matmul(spectrum.vectors[:, ::-1], jnp.diag(deviations) + moved)
        return matmul(root, root.T), deviations[lower[1]] == 0

    def _packed(self, matrix: Array) -> Array:
        entries = zip(*np.tril_indices(self.size), strict=True)
        return jnp.stack([matrix[i, j] * (1.0 if i == j else 2**0.5) for i, j in entries])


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
    def of(
        cls, transform: NDArray, pattern: str, equal: bool, times: Sequence[float]
    ) -> "Patterned":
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
        growth = jnp.maximum(1 + change[:split] / lengths[:split], _LEAST_GROWTH)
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
