"""Robust statistical inference on JAX. Importing it turns on JAX's float64 mode."""

import jax

from jaxrob import datasets, families, models, scores
from jaxrob.inference.checks import ConvergenceWarning, FitError
from jaxrob.inference.confidence import ProfileWarning
from jaxrob.inference.fitting import fit, fit_composite, fit_loss
from jaxrob.inference.parameters import between, positive
from jaxrob.mixed.fitting import fit_mixed
from jaxrob.mixed.summary import compare
from jaxrob.simulation.runner import monte_carlo

jax.config.update("jax_enable_x64", True)

__all__ = [
    "ConvergenceWarning",
    "FitError",
    "ProfileWarning",
    "between",
    "compare",
    "datasets",
    "families",
    "fit",
    "fit_composite",
    "fit_loss",
    "fit_mixed",
    "models",
    "monte_carlo",
    "positive",
    "scores",
]
