"""Ready-made models."""

from jaxrob.models.regressions import regression
from jaxrob.models.samples import auc, two_sample

__all__ = ["auc", "regression", "two_sample"]
