"""What is minimised or bounded: scoring rules and ψ-functions."""

from jaxrob.scores.checking import check
from jaxrob.scores.forecasts import (
    censored_likelihood,
    dawid_sebastiani,
    energy,
    gaussian_kernel,
    interval,
    quantile,
    threshold_crps,
)
from jaxrob.scores.psi import Bisquare, Huber, Lqq, SmoothedHuber
from jaxrob.scores.rules import brier, crps, hyvarinen, log, pseudo_spherical, tsallis

__all__ = [
    "Bisquare",
    "Huber",
    "Lqq",
    "SmoothedHuber",
    "brier",
    "censored_likelihood",
    "check",
    "crps",
    "dawid_sebastiani",
    "energy",
    "gaussian_kernel",
    "hyvarinen",
    "interval",
    "log",
    "pseudo_spherical",
    "quantile",
    "threshold_crps",
    "tsallis",
]
