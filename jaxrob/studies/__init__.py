"""Simulation studies: scenarios × methods × replicates, in one table."""

from jaxrob.studies.contamination import heavy_tails, scale, shift
from jaxrob.studies.methods import Custom, Interval, Test
from jaxrob.studies.results import Study
from jaxrob.studies.running import Scenario, run

__all__ = [
    "Custom",
    "Interval",
    "Scenario",
    "Study",
    "Test",
    "heavy_tails",
    "run",
    "scale",
    "shift",
]
