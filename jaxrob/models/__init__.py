"""Ready-made models."""

from jaxrob.models.equicorrelation import equicorrelated
from jaxrob.models.fields import gaussian_field
from jaxrob.models.probit import pairwise_probit
from jaxrob.models.quantiles import quantile_regression
from jaxrob.models.regressions import regression
from jaxrob.models.samples import auc, two_sample

__all__ = [
    "auc",
    "equicorrelated",
    "gaussian_field",
    "pairwise_probit",
    "quantile_regression",
    "regression",
    "two_sample",
]
