"""What is minimised or bounded: scoring rules and ψ-functions."""

from jaxrob.scores.checking import check
from jaxrob.scores.psi import Bisquare, Huber, Lqq, SmoothedHuber
from jaxrob.scores.rules import brier, crps, hyvarinen, log, pseudo_spherical, tsallis

__all__ = [
    "Bisquare",
    "Huber",
    "Lqq",
    "SmoothedHuber",
    "brier",
    "check",
    "crps",
    "hyvarinen",
    "log",
    "pseudo_spherical",
    "tsallis",
]
