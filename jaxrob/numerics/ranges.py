"""Maps between an open interval and the whole line: the identity, a logarithm or a logit.

A solver moves a bounded parameter on the line, and one quadrature rule there serves every density.
"""

from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxrob.numerics.arrays import AnyArray, Values, namespace


class Range(NamedTuple):
    """One interval, or one for each element of a vector. An end that is traced counts as finite."""

    low: AnyArray
    high: AnyArray

    @property
    def has_low(self) -> NDArray:
        """Whether the lower end is finite."""
        return _is_finite(self.low)

    @property
    def has_high(self) -> NDArray:
        """Whether the upper end is finite."""
        return _is_finite(self.high)

    @property
    def is_bounded(self) -> NDArray:
        """Whether either is."""
        return self.has_low | self.has_high

    def to_line(self, values: Values, least_gap: float | None = None) -> Values:
        """It increases, and is infinite on an end unless a ``least_gap`` keeps values off it."""
        xp = namespace(values)

        def log_gap(gap: AnyArray, has_end: NDArray) -> Values:
            gap = gap if least_gap is None else xp.maximum(gap, least_gap)
            return xp.log(_where(xp, has_end, gap, 1.0))

        low, high = self._finite_ends(xp)
        logs = log_gap(values - low, self.has_low) - log_gap(high - values, self.has_high)
        return _where(xp, self.is_bounded, logs, values)

    def from_line(self, t: Values) -> Values:
        """The inverse of `to_line`."""
        xp = namespace(t)
        low, high = self._finite_ends(xp)
        has_one = self.has_low ^ self.has_high
        has_both = self.has_low & self.has_high
        values = t
        # Each map sees 0 in place of the other elements, which could make it overflow.
        if has_one.any():
            inwards = np.where(self.has_low, 1.0, -1.0)
            gap = xp.exp(inwards * _where(xp, has_one, t, 0.0))
            values = _where(xp, has_one, low + high + inwards * gap, values)
        if has_both.any():
            share = expit(_where(xp, has_both, t, 0.0))
            values = _where(xp, has_both, low + (high - low) * share, values)
        return values

    def log_slope(self, t: Array) -> Array:
        """The logarithm of the derivative of `from_line`, for one interval."""
        if self.has_low and self.has_high:
            return jnp.log(self.high - self.low) + jax.nn.log_sigmoid(t) + jax.nn.log_sigmoid(-t)
        if self.is_bounded:
            return t if self.has_low else -t
        return jnp.zeros_like(t)

    def _finite_ends(self, xp: ModuleType) -> tuple[AnyArray, AnyArray]:
        """With 0 for an end that is missing."""
        return _where(xp, self.has_low, self.low, 0.0), _where(xp, self.has_high, self.high, 0.0)


def expit(t: Values) -> Values:
    """1/(1 + exp(−t)), which keeps its digits far into the lower tail."""
    if isinstance(t, Array):
        return jax.nn.sigmoid(t)
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-t))


def _is_finite(end: AnyArray) -> NDArray:
    return np.asarray(isinstance(end, jax.core.Tracer) or np.isfinite(np.asarray(end)))


def _where(xp: ModuleType, known: NDArray, if_true: AnyArray, if_false: AnyArray) -> Any:
    """``where``, which adds nothing to a program if the condition is the same throughout."""
    if known.all():
        return if_true
    return xp.where(known, if_true, if_false) if known.any() else if_false
