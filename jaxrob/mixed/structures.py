"""The forms that a term's covariance can take, each with its unknowns and its scoring step.

Any value of the unknowns gives a valid covariance, and one beyond a boundary gives a covariance
that lies exactly on it.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxrob.formulas.terms import Pattern
from jaxrob.mixed.bounds import Bounds
from jaxrob.mixed.spectrum import Spectrum
from jaxrob.numerics.arrays import AnyArray
from jaxrob.numerics.matrices import congruence, diagonal, eigh, matmul, outer

# A series whose gaps are at most this many of its shortest is taken to lie on a regular grid.
_LONGEST_GAP = 12


class Equation(NamedTuple):
    """A term's scale equation at the present unknowns, in the basis of their spectrum."""

    bounds: Bounds
    excess: Array
    information: Array  # Mₖ for each level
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
    def step(self, unknowns: Array, spectrum: Spectrum, equation: Equation) -> Array:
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

    def step(self, unknowns: Array, spectrum: Spectrum, equation: Equation) -> Array:
        """Each entry of X steps on its own, in the eigenbasis.

        Neither that nor the limits move a fixed point, where the excess is zero on the range of Σ
        and negative off it.
        """
        bounds, excess, information, lowest = equation
        spread = diagonal(information)
        own = jnp.eye(self.size, dtype=bool)
        fisher = jnp.sum(outer(spread, spread) + jnp.where(own, 0.0, information**2), axis=0)
        size = jnp.sqrt(diagonal(fisher))
        relative = excess / (bounds.kappas[-1] * jnp.maximum(fisher, 0.05 * outer(size, size)))
        growth = jnp.maximum(1 + diagonal(relative), 1e-3)
        logs = jnp.maximum(spectrum.logs + bounds.lengthen(jnp.log(growth)), lowest)
        # The derivative of the matrix logarithm.
        half_gap = jnp.maximum(jnp.abs(spectrum.logs[:, None] - spectrum.logs) / 2, 1e-8)
        damping = jnp.sqrt(jnp.maximum(growth, 1.0))
        most = 1 / max(self.size - 1, 1)
        turn = jnp.clip(bounds.gain * relative / outer(damping, damping), -most, most)
        turn *= half_gap / jnp.sinh(half_gap)
        # Two directions without variance need not turn, unless a mix of them could gain some.
        idle = most * outer(*[jnp.sqrt(jnp.maximum(-logs, 1e-100))] * 2)
        turn -= jnp.clip(turn, -idle, idle)
        return self._packed(congruence(spectrum.vectors.T, jnp.where(own, logs, turn)))

    def nearby(self, unknowns: Array, change: Array) -> tuple[Array, Array]:
        """The change is in a Cholesky factor. A column that is zero stays so, as in lmerTest."""
        spectrum, lower = self.spectrum(unknowns), np.tril_indices(self.size)
        deviations, units = spectrum.deviations[::-1], jnp.exp(spectrum.logs[::-1] / 2)
        moved = jnp.zeros_like(spectrum.vectors).at[lower].set(change)
        moved *= jnp.outer(units, units / jnp.where(deviations > 0, deviations, jnp.inf))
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
    the correlation, then any standard deviations as shares of the largest. The correlation and
    the shares still have an equation at v = 0, which turns them to where v could gain most.
    """

    pattern: str = field(metadata={"static": True})
    equal: bool = field(metadata={"static": True})
    places: tuple[float, ...] = field(metadata={"static": True})  # of a series, in steps of its ρ
    units: AnyArray  # the standard deviation of each of the user's effects at v = 1
    whitening: AnyArray  # the kernels' effects are this times the user's over their units

    @classmethod
    def of(cls, pattern: Pattern, transform: NDArray) -> "Patterned":
        """For effects that are ``transform`` times the kernels'."""
        whitening = np.linalg.inv(transform)
        lengths = np.linalg.norm(whitening, axis=0)
        if pattern.equal:
            lengths = np.full_like(lengths, np.sqrt(np.mean(lengths**2)))
        places = _in_steps(np.array(pattern.times)) if pattern.times else ()
        return cls(len(lengths), *pattern[:2], places, 1 / lengths, whitening / lengths)

    @property
    def _is_on_grid(self) -> bool:
        """Whether every lag is whole. A negative ρ has no other powers."""
        return all(place.is_integer() for place in self.places)

    @property
    def _variances(self) -> int:
        return self.size if self.pattern == "diag" and not self.equal else 1

    @property
    def _shares(self) -> int:
        return 0 if self.pattern == "diag" or self.equal else self.size

    @property
    def _limits(self) -> NDArray:
        least = -1.0 * self._is_on_grid if self.pattern == "ar1" else -1 / (self.size - 1)
        correlation = [] if self.pattern == "diag" else [(least, 1.0)]
        positive = [(0.0, np.inf)]
        return np.array(positive * self._variances + correlation + positive * self._shares).T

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
        return Spectrum(vectors, jnp.log1p(jnp.where(values > 1e-14 * values[-1], values, 0.0)))

    def unwhitened(self, unknowns: Array, spectrum: Spectrum, transform: Array) -> Array:
        return self._matrix(self._inside(unknowns)) * outer(self.units, self.units)

    def step(self, unknowns: Array, spectrum: Spectrum, equation: Equation) -> Array:
        """The equation's projection on each ∂Σ/∂φ, for the unknowns that no boundary holds."""
        bounds, excess, information, lowest = equation
        point, (low, high) = self._inside(unknowns), self._limits
        # Just inside the boundary, every unknown has a direction.
        inner = jnp.maximum(point, np.where(low == 0, 1e-6, -1.0))
        directions = congruence(
            spectrum.inverse_basis, jnp.moveaxis(jax.jacfwd(self._whitened)(inner), -1, 0)
        )
        lengths = jnp.sqrt(jnp.sum(directions**2, axis=(1, 2)) + 1e-100)
        directions /= lengths[:, None, None]
        score = jnp.sum(directions * excess, axis=(1, 2)) / bounds.kappas[-1]
        turned = matmul(information[:, None], directions)
        fisher = jnp.einsum("kaij,kbji->ab", turned, turned)
        outward = ((point == low) & (score < 0)) | ((point == high) & (score > 0))
        largest = self._largest_share(point)
        free = ~outward & ~largest
        coupled = (free & free[:, None]) | jnp.eye(self.count, dtype=bool)
        # Σ curves in the correlation and the shares. Where it hardly moves with them, that counts
        # for more than the information does, by about the noise in the excess.
        v, own = self._variances, diagonal(fisher) + 1e-6 * jnp.trace(fisher)
        curving = -jnp.expm1(-inner[0]) * jnp.sqrt(own) / lengths**2
        ridge = jnp.diag(1e-4 * own + curving * (np.arange(self.count) >= v))
        change = jnp.linalg.solve(jnp.where(coupled, fisher, 0.0) + ridge, score * ~largest)

        growth = jnp.maximum(1 + change[:v] / lengths[:v], 1e-3)
        logs = jnp.maximum(point[:v] + bounds.lengthen(jnp.log(growth)), lowest)
        turn = bounds.gain * change / (jnp.maximum(growth[0], 1.0) * lengths)
        turn = turn[v:] / jnp.maximum(jnp.max(jnp.abs(turn[v:]) * free[v:], initial=0) / 0.3, 1.0)
        return jnp.concatenate([logs, point[v:] + jnp.clip(turn, -0.3, 0.3)])

    def nearby(self, unknowns: Array, change: Array) -> tuple[Array, Array]:
        point, (low, high) = self._inside(unknowns), self._limits
        pinned = (point == low) | (point == high) | self._largest_share(point)
        return self._whitened(point + change * ~pinned), pinned

    def _largest_share(self, point: Array) -> Array:
        """The share that stays at 1, since v sets the size."""
        is_share = np.arange(self.count) >= self.count - self._shares
        return (jnp.arange(self.count) == jnp.argmax(jnp.where(is_share, point, -1.0))) & is_share

    def _inside(self, unknowns: Array) -> Array:
        point = jnp.clip(unknowns, *self._limits)
        if not self._shares:
            return point
        largest = jnp.maximum(jnp.max(point[2:]), 1e-100)
        log = jnp.log1p(jnp.expm1(point[:1]) * largest**2)
        return jnp.concatenate([log, point[1:2], point[2:] / largest])

    def _matrix(self, point: Array) -> Array:
        variances = jnp.expm1(point[: self._variances])
        if self.pattern == "diag":
            return variances * jnp.eye(self.size)
        shares = outer(point[2:], point[2:]) if self._shares else 1.0
        return variances * self._correlations(point[1]) * shares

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
    if (
        np.allclose(places, places.round(), rtol=0, atol=1e-6)
        and gaps.max() <= _LONGEST_GAP * gaps.min()
    ):
        return tuple(places.round().tolist())
    return tuple(((times - times[0]) / np.median(gaps)).tolist())
