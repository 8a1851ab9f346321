"""Distributions: density, support, sampler and expectations."""

from jaxrob.families.base import Distribution
from jaxrob.families.continuous import Exponential, Normal

__all__ = ["Distribution", "Exponential", "Normal"]
