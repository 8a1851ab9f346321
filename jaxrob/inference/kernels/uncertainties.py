"""How unsure a fit's covariance is, and so what its pivots and statistics are referred to."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxrob.inference.kernels.contradiction import Contradiction
from jaxrob.inference.kernels.leverage import Leverage
from jaxrob.inference.kernels.small_sample import SmallSample
from jaxrob.numerics.arrays import TINIEST, AnyArray, Values, namespace
from jaxrob.numerics.matrices import quadratic_forms
from jaxrob.results.uncertainty import Reference, Uncertainty

# Least squares understates a variance by the factor (n − p)/n, unless it is restricted. A robust
# rule does so by more, in proportion to its inefficiency. These multiples come from simulations.
_PLAIN_EXCESS = 9.0
_RESTRICTED_EXCESS = 2.0
_NOISE_PER_SKEW = 3.0  # as Satterthwaite's rule gives it for the squares of χ² scores
_FEWEST_DF_BY_SKEW = 3.0  # one wild cluster can make the skew seem as large as it likes
_LARGEST_EXPONENT = 600.0  # whose exponential is still a float
_NO_BEND = 1e-30


class Student(NamedTuple):
    """The map from a pivot r to Student's t, through u = factor·(r + shift).

    A Wald pivot is u itself. With the spread refitted at the null, a root or a score pivot grows
    more slowly than t does. They are put right as in least squares, where bend is 1/(n − p).
    """

    factor: AnyArray
    df: AnyArray
    bend: AnyArray = 0.0
    shift: AnyArray = 0.0

    def squared(self, square: Values, kind: str) -> Values:
        """t² from u². For several parameters, that is F times their number."""
        xp = namespace(square)
        bend = self.bend + _NO_BEND
        if kind == "root":
            return xp.expm1(xp.minimum(bend * square, _LARGEST_EXPONENT)) / bend
        if kind == "score":
            return square / xp.maximum(1 - bend * square, _NO_BEND)
        return square

    def t(self, root: Values, kind: str) -> Values:
        """t from r."""
        xp = namespace(root)
        u = self.factor * (root + self.shift)
        return xp.sign(u) * xp.sqrt(self.squared(u**2 + TINIEST / _NO_BEND, kind))

    def root(self, t: Values, kind: str) -> Values:
        """r from t."""
        xp = namespace(t)
        bend = self.bend + _NO_BEND
        square = t**2
        if kind == "root":
            square = xp.log1p(bend * square) / bend
        if kind == "score":
            square = square / (1 + bend * square)
        return xp.sign(t) * xp.sqrt(square) / self.factor - self.shift


class OfLoss(Uncertainty):
    """It serves profiles too. A ``kind`` of pivot or statistic is "wald", "score" or "root"."""

    @abstractmethod
    def student(self, contrast: Values, kind: str) -> Student:
        """For the one row of ``contrast``."""

    @abstractmethod
    def jointly(self, contrasts: Values, kind: str) -> Student:
        """For the root of a statistic of all the rows."""


@dataclass(frozen=True)
class FromClusters(OfLoss):
    """J is a sum over G clusters, whose scores add up to zero, so it is (G − 1)/G too small."""

    count: Array | float
    sensitivity: Array
    covariance: Array
    leverage: Leverage | None
    skews: Array | None = None
    crossings: Array | None = None  # K's relative variance is 1 over this, if it is from a window

    @property
    def t_factor(self) -> Array | float:
        return (1 - 1 / self.count) ** 0.5

    def shows(self, contrasts: Values) -> Values:
        if self.leverage is None:
            return super().shows(contrasts)
        return self.leverage.shows(contrasts)

    def df(self, contrasts: Values) -> Values:
        if self.leverage is None:
            # A χ² on ν degrees of freedom has the relative variance 2/ν.
            noise = 0.0 if self.crossings is None else 1 / (2 * self.crossings)
            df = (self.count - 1) / (1 + noise * (self.count - 1))
            return df + namespace(contrasts).zeros(len(contrasts))
        return self.leverage.df(contrasts)

    def joint(self, contrasts: Values, axes: Values) -> Reference:
        """Hotelling's T² for q contrasts, as if from G − q + 1 clusters.

        From G, which is exact for normal scores, it rejects too often for skewed ones.
        """
        xp = namespace(axes)
        size = len(axes)
        # Uncorrelated contrasts, so that the few clusters behind one do not count against them all.
        scales = xp.abs(xp.diag(self.sensitivity)) ** -0.5
        scaled = axes * scales
        naive = scaled @ xp.linalg.solve(scales * self.sensitivity * scales[:, None], scaled.T)
        uncorrelated = xp.linalg.solve(xp.linalg.cholesky(naive), axes)
        df = 1 / xp.mean(1 / self.df(uncorrelated))
        df_denom = xp.maximum(df - 2 * (size - 1), 1.0)
        is_testable = self.shows(contrasts).all() & (self.leverage is None or self.count > size)
        return Reference(is_testable * self.t_factor**2 * df_denom / df, df_denom)

    def student(self, contrast: Values, kind: str) -> Student:
        df = self.df(contrast)[0]
        if self.skews is None:
            return Student(self.t_factor, df)
        xp = namespace(contrast)
        parts = contrast[0] ** 2 * xp.diag(self.covariance)
        noise = 1 / df + _NOISE_PER_SKEW * (parts @ self.skews) / parts.sum() / (self.count - 1)
        return Student(self.t_factor, xp.maximum(1 / noise, xp.minimum(df, _FEWEST_DF_BY_SKEW)))

    def jointly(self, contrasts: Values, kind: str) -> Student:
        factor, df = self.joint(contrasts, contrasts)
        return Student(factor**0.5, df)


@dataclass(frozen=True)
class FromModel(OfLoss):
    """K and J are the model's, at an estimated spread; or the rows', where those contradict it."""

    sample: SmallSample
    covariance: Array
    sensitivity: Array
    contradiction: Contradiction | None
    is_restricted: bool

    @property
    def t_factor(self) -> Array | float:
        xp = namespace(self.covariance)
        if self.contradiction is None:
            return xp.exp(-self._understatement / 2)
        return xp.where(
            self.contradiction.is_found, self._rows.t_factor, xp.exp(-self._understatement / 2)
        )

    def df(self, contrasts: Values) -> Values:
        xp = namespace(contrasts)
        df = xp.where(self.sample.has_spread, self._residual_df(contrasts), np.inf)
        if self.contradiction is None:
            return df
        return xp.where(self.contradiction.is_found, xp.minimum(df, self._rows.df(contrasts)), df)

    def joint(self, contrasts: Values, axes: Values) -> Reference:
        xp = namespace(axes)
        df = 1 / xp.mean(1 / self._residual_df(contrasts))
        own = Reference(self.t_factor**2, xp.where(self.sample.has_spread, df, np.inf))
        if self.contradiction is None:
            return own
        shown = self._rows.joint(contrasts, axes)
        pairs = zip(shown, own, strict=True)
        return Reference(*(xp.where(self.contradiction.is_found, *pair) for pair in pairs))

    def student(self, contrast: Values, kind: str) -> Student:
        xp = namespace(contrast)
        error = xp.sqrt(quadratic_forms(contrast, self.covariance)[0])
        shift = (contrast @ self._bias)[0] / error
        factor = self.t_factor * self._bartlett_factor(kind)
        return Student(factor, self.df(contrast)[0], self._bend(contrast), shift)

    def jointly(self, contrasts: Values, kind: str) -> Student:
        """A bias adds its own squared length to the statistic's mean."""
        xp = namespace(contrasts)
        factor, df = self.joint(contrasts, contrasts)
        bias = contrasts @ self._bias
        added = bias @ xp.linalg.solve(contrasts @ self.covariance @ contrasts.T, bias)
        factor = xp.sqrt(factor / (1 + added / len(contrasts))) * self._bartlett_factor(kind)
        return Student(factor, df, self._bend(contrasts))

    @property
    def _rows(self) -> FromClusters:
        assert self.contradiction is not None
        leverage = self.contradiction.leverage
        return FromClusters(leverage.clusters, self.sensitivity, self.covariance, leverage)

    @property
    def _understatement(self) -> Array:
        """By how much the logarithm of a variance is too low."""
        sample = self.sample
        xp = namespace(sample.crowding)
        understatement = sample.crowding * (1 + _PLAIN_EXCESS * sample.inefficiency)
        if self.is_restricted:
            share_spent = -xp.expm1(-sample.crowding)
            understatement = _RESTRICTED_EXCESS * sample.inefficiency * share_spent
        return sample.has_spread * understatement

    @property
    def _bias(self) -> Array:
        """What the estimate lacks, where its spreads are too small."""
        lacks = (not self.is_restricted) * self._understatement / 2
        return lacks * self.sample.widening

    def _bartlett_factor(self, kind: str) -> AnyArray:
        """A binary fit overfits as a normal one does. Only its Wald pivot makes up for that."""
        if kind != "root":
            return 1.0
        return namespace(self.covariance).exp(-self.sample.coarseness * self.sample.crowding / 2)

    def _residual_df(self, contrasts: Values) -> Values:
        """n − p; or Welch's, where there are several samples."""
        xp = namespace(contrasts)
        if len(self.sample.parts) == 1:
            return self.sample.residual_dfs[0] + xp.zeros(len(contrasts))
        parts = quadratic_forms(contrasts, self.sample.parts)
        return xp.sum(parts, axis=0) ** 2 / ((1 / self.sample.residual_dfs) @ parts**2)

    def _bend(self, contrasts: Values) -> AnyArray:
        return self.sample.has_spread * namespace(contrasts).mean(1 / self._residual_df(contrasts))
