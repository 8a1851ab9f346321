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

from jaxrob.mixed.kernels.bounds import Bounds
from jaxrob.mixed.kernels.spectrum import Spectrum
from jaxrob.numerics.arrays import TINY
from jaxrob.numerics.matrices import congruence, diagonal, eigh, matmul, outer

# Limits on a scoring step. None of them moves a solution.
LEAST_GROWTH = 1e-3  # of 1 + v in one step, which keeps its logarithm finite
_LEAST_COUPLING = 0.05  # of a covariance's information, beside that of its two variances
_LEAST_HALF_GAP = 1e-8  # between eigenvalues, at which x/sinh(x) is 1 to rounding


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
        growth = jnp.maximum(1 + diagonal(relative), LEAST_GROWTH)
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
