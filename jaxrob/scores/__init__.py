"""What is minimised or bounded: scoring rules and ψ-functions."""

from jaxrob.scores.psi import Huber, SmoothedHuber
from jaxrob.scores.rules import log, tsallis

__all__ = ["Huber", "SmoothedHuber", "log", "tsallis"]
