"""Distributions: density, support, sampler and expectations."""

from jaxrob.families.base import Distribution
from jaxrob.families.combined import Censored, Mixture, Truncated, ZeroInflated
from jaxrob.families.continuous import (
    Beta,
    Exponential,
    Gamma,
    Laplace,
    LogNormal,
    Normal,
    StudentT,
    Weibull,
)
from jaxrob.families.custom import exponential_family, from_log_density
from jaxrob.families.discrete import (
    Bernoulli,
    BetaBinomial,
    Binomial,
    Discrete,
    NegativeBinomial,
    Poisson,
)
from jaxrob.families.extremes import GeneralisedExtremeValue, GeneralisedPareto
from jaxrob.families.multivariate import MultivariateNormal

__all__ = [
    "Bernoulli",
    "Beta",
    "BetaBinomial",
    "Binomial",
    "Censored",
    "Discrete",
    "Distribution",
    "Exponential",
    "Gamma",
    "GeneralisedExtremeValue",
    "GeneralisedPareto",
    "Laplace",
    "LogNormal",
    "Mixture",
    "MultivariateNormal",
    "NegativeBinomial",
    "Normal",
    "Poisson",
    "StudentT",
    "Truncated",
    "Weibull",
    "ZeroInflated",
    "exponential_family",
    "from_log_density",
]
