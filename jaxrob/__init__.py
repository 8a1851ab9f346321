"""Robust statistical inference on JAX. Importing it turns on JAX's float64 mode."""

import jax

from jaxrob import datasets, families, models, scores, studies
from jaxrob.inference.checks import ConvergenceWarning, FitError
from jaxrob.inference.confidence import ProfileWarning
from jaxrob.inference.empirical import empirical_likelihood_ratio
from jaxrob.inference.fitting import fit, fit_composite, fit_equations, fit_loss
from jaxrob.inference.pairwise import fit_pairwise
from jaxrob.inference.parameters import between, positive
from jaxrob.mixed.fitting import fit_mixed
from jaxrob.mixed.summary import compare
from jaxrob.numerics.bivariate import bivariate_normal_cdf, bivariate_normal_logcdf
from jaxrob.numerics.chi_square import weighted_chi2_logsf
from jaxrob.scores import composite
from jaxrob.simulation.runner import monte_carlo
from jaxrob.tables.columns import DataWarning

jax.config.update("jax_enable_x64", True)

__all__ = [
    "ConvergenceWarning",
    "DataWarning",
    "FitError",
    "ProfileWarning",
    "between",
    "bivariate_normal_cdf",
    "bivariate_normal_logcdf",
    "compare",
    "composite",
    "datasets",
    "empirical_likelihood_ratio",
    "families",
    "fit",
    "fit_composite",
    "fit_equations",
    "fit_loss",
    "fit_mixed",
    "fit_pairwise",
    "models",
    "monte_carlo",
    "positive",
    "scores",
    "studies",
    "weighted_chi2_logsf",
]
