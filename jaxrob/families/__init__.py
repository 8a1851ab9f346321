"""Distributions: density, support, sampler and expectations."""

from jaxrob.families.base import Distribution
from jaxrob.families.continuous import (
    Beta,
    Exponential,
    Gamma,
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
from jaxrob.families.multivariate import MultivariateNormal

__all__ = [
    "Bernoulli",
    "Beta",
    "BetaBinomial",
    "Binomial",
    "Discrete",
    "Distribution",
    "Exponential",
    "Gamma",
    "LogNormal",
    "MultivariateNormal",
    "NegativeBinomial",
    "Normal",
    "Poisson",
    "StudentT",
    "Weibull",
    "exponential_family",
    "from_log_density",
]
