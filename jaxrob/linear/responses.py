"""How responses vary about their means: what prediction intervals and residuals need."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy from scipy.special import ndtri
lazy from scipy.stats import betabinom, binom, f, gamma, nbinom, poisson

from jaxrob.linear.scales import IDENTITY, LOG, Link
from jaxrob.numerics.arrays import TINIEST
from jaxrob.results.tails import t_quantile

_LEAST_ERROR = 1e-6  # of a log mean; less is as good as none, and would make a shape overflow


class Forecast(NamedTuple):
    """Of one new response for each row."""

    se: NDArray
    lower: NDArray
    upper: NDArray


class Response(ABC):
    """A family of distributions, at the fitted values of any parameters but the mean."""

    link: Link
    residual_name: ClassVar[str]

    @abstractmethod
    def forecast(self, means: NDArray, errors: NDArray, reaches: NDArray, alpha: float) -> Forecast:
        """``errors`` are the linear predictor's, whose interval has ``reaches`` of them."""

    @abstractmethod
    def residuals(self, y: NDArray, means: NDArray) -> NDArray:
        """On a scale where they are normal with one variance, if the model is right."""


@dataclass(frozen=True)
class NormalResponse(Response):
    """With the standard deviation σ/√precision."""

    sigma: float
    precisions: NDArray | float = 1.0

    link = IDENTITY
    residual_name = "residual"

    def forecast(self, means: NDArray, errors: NDArray, reaches: NDArray, alpha: float) -> Forecast:
        se = np.sqrt(errors**2 + self.sigma**2 / self.precisions)
        return Forecast(se, means - reaches * se, means + reaches * se)

    def residuals(self, y: NDArray, means: NDArray) -> NDArray:
        return (y - means) * np.sqrt(self.precisions)


class QuantileResponse(Response):
    """Of which a model knows just one quantile."""

    link = IDENTITY
    residual_name = "residual"

    def forecast(self, means: NDArray, errors: NDArray, reaches: NDArray, alpha: float) -> Forecast:
        raise ValueError(
            "One quantile gives no prediction interval. Fit the levels alpha/2 and 1 − alpha/2."
        )

    def residuals(self, y: NDArray, means: NDArray) -> NDArray:
        return y - means


class _SkewedResponse(Response):
    """Its distributions are SciPy's, with a mean for each row."""

    residual_name = "quantile residual"
    is_discrete: ClassVar[bool] = True

    @abstractmethod
    def _given(self, means: NDArray) -> Any:
        """The distribution of a response whose mean is known."""

    @abstractmethod
    def _predictive(self, means: NDArray, errors: NDArray) -> Any:
        """That of a response whose linear predictor has these standard errors."""

    def forecast(self, means: NDArray, errors: NDArray, reaches: NDArray, alpha: float) -> Forecast:
        # A t interval is a normal one with a larger error.
        errors = np.maximum(errors * reaches / t_quantile(alpha, np.inf), _LEAST_ERROR)
        with np.errstate(all="ignore"):
            new = self._predictive(np.where(np.isnan(errors), np.nan, means), errors)
            return Forecast(new.std(), new.ppf(alpha / 2), new.ppf(1 - alpha / 2))

    def residuals(self, y: NDArray, means: NDArray) -> NDArray:
        """Dunn and Smyth's: Φ⁻¹ of the cdf, at a seeded random place within a count's own step."""
        given = self._given(means)
        step = given.pmf(y) if self.is_discrete else 0.0
        place = np.random.default_rng(0).random(len(y))
        below = given.cdf(y - self.is_discrete) + place * step
        above = given.sf(y) + (1 - place) * step
        # The smaller tail keeps its digits.
        tail = np.minimum(below, above)
        return np.sign(above - below) * ndtri(np.maximum(tail, TINIEST))


@dataclass(frozen=True)
class BinomialResponse(_SkewedResponse):
    """Successes in some trials. Its mean, and a new one's interval, are shares of those."""

    link: Link
    trials: NDArray | float = 1.0
    shape: float = np.inf  # of a beta-binomial

    def forecast(self, means: NDArray, errors: NDArray, reaches: NDArray, alpha: float) -> Forecast:
        trials = np.where(self.trials > 0, self.trials, np.nan)
        return Forecast(
            *(part / trials for part in super().forecast(means, errors, reaches, alpha))
        )

    def _given(self, means: NDArray) -> Any:
        return (
            binom(self.trials, means)
            if np.isinf(self.shape)
            else self._predictive(means, 0 * means)
        )

    def _predictive(self, means: NDArray, errors: NDArray) -> Any:
        """With a beta distribution for the unsure chance, which one trial cannot show."""
        if np.all(self.trials == 1):
            return binom(1, means)
        # The trials that the logit's error is worth, less what the chance varies by itself.
        size = 1 / (errors**2 * means * (1 - means) + 1 / self.shape)
        return betabinom(self.trials, size * means, size * (1 - means))


@dataclass(frozen=True)
class CountResponse(_SkewedResponse):
    """Negative binomial, or with an infinite shape Poisson."""

    shape: float = np.inf

    link = LOG

    def _given(self, means: NDArray) -> Any:
        return poisson(means) if np.isinf(self.shape) else self._predictive(means, 0 * means)

    def _predictive(self, means: NDArray, errors: NDArray) -> Any:
        """An unsure mean adds to the relative variance of the gamma that mixes the Poisson."""
        mixing = errors**2 + (1 + errors**2) / self.shape
        return nbinom(1 / mixing, 1 / (1 + means * mixing))


@dataclass(frozen=True)
class GammaResponse(_SkewedResponse):
    """A new one over its estimated mean is F, as it is exactly over the mean of a sample."""

    shape: float

    link = LOG
    is_discrete = False

    def _given(self, means: NDArray) -> Any:
        return gamma(self.shape, scale=means / self.shape)

    def _predictive(self, means: NDArray, errors: NDArray) -> Any:
        return f(2 * self.shape, 2 / errors**2, scale=means)
