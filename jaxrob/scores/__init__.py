"""What is minimised or bounded: scoring rules and ψ-functions."""

from jaxrob.scores.psi import Bisquare, Huber, Lqq, SmoothedHuber
from jaxrob.scores.rules import log, tsallis

__all__ = ["Bisquare", "Huber", "Lqq", "SmoothedHuber", "log", "tsallis"]
