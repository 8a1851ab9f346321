"""Robust statistical inference on JAX. Importing it turns on JAX's float64 mode."""

import jax

from jaxrob import datasets, families, models, scores, studies
from jaxrob.checks import ConvergenceWarning, DataWarning, FitError, ProfileWarning
from jaxrob.inference.combining import combine
from jaxrob.inference.distribution import ConfidenceDistribution
from jaxrob.inference.estimate import Estimate
from jaxrob.inference.fitting import fit, fit_composite, fit_equations, fit_loss
from jaxrob.inference.hypotheses.empirical import empirical_likelihood_ratio
from jaxrob.inference.likelihoods import LogLikelihood
from jaxrob.inference.pairwise import fit_pairwise
from jaxrob.inference.predicting import ModelFit
from jaxrob.inference.result import Fit
from jaxrob.linear.fit import FormulaFit
from jaxrob.linear.marginal import MarginalMeans
from jaxrob.linear.plots import Plots
from jaxrob.mixed.analysis.influence import Influence
from jaxrob.mixed.analysis.resampling import MixedBatch
from jaxrob.mixed.bootstrap import MixedBootstrap
from jaxrob.mixed.estimate import MixedEstimate
from jaxrob.mixed.fitting import fit_mixed
from jaxrob.mixed.plots import MixedPlots
from jaxrob.mixed.result import MixedFit
from jaxrob.mixed.summary import compare
from jaxrob.mixed.variances import VarianceTest
from jaxrob.models.predicting import PredictingFit
from jaxrob.numerics.bivariate import bivariate_normal_cdf, bivariate_normal_logcdf
from jaxrob.numerics.chi_square import weighted_chi2_logsf
from jaxrob.parameters import between, correlation, covariance, ordered, positive, simplex
from jaxrob.report.summary import ResultTable, Summary
from jaxrob.results.base import Result
from jaxrob.results.batch import Batch
from jaxrob.results.bootstrap import Bootstrap
from jaxrob.results.generation import Generator
from jaxrob.results.tests import TestResult
from jaxrob.scores import composite
from jaxrob.simulation.runner import monte_carlo
from jaxrob.studies.results import Study

jax.config.update("jax_enable_x64", True)

__all__ = [
    "Batch",
    "Bootstrap",
    "ConfidenceDistribution",
    "ConvergenceWarning",
    "DataWarning",
    "Estimate",
    "Fit",
    "FitError",
    "FormulaFit",
    "Generator",
    "Influence",
    "LogLikelihood",
    "MarginalMeans",
    "MixedBatch",
    "MixedBootstrap",
    "MixedEstimate",
    "MixedFit",
    "MixedPlots",
    "ModelFit",
    "Plots",
    "PredictingFit",
    "ProfileWarning",
    "Result",
    "ResultTable",
    "Study",
    "Summary",
    "TestResult",
    "VarianceTest",
    "between",
    "bivariate_normal_cdf",
    "bivariate_normal_logcdf",
    "combine",
    "compare",
    "composite",
    "correlation",
    "covariance",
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
    "ordered",
    "positive",
    "scores",
    "simplex",
    "studies",
    "weighted_chi2_logsf",
]
