"""What a study asks of one fit."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from jaxrob.results.tests import TestResult


class Answers(ABC):
    """A compiled estimate gives these as JAX arrays, and a fit that ran in Python as numbers.

    What cannot be found is NaN. A subclass may take options of its own, by name.
    """

    @property
    @abstractmethod
    def params(self) -> dict[str, Any]:
        """The estimates, each in the shape of its parameter."""

    @property
    def components(self) -> dict[str, Any]:
        """The estimates of variance components, which have no intervals here."""
        return {}

    @abstractmethod
    def pvalue(self, target: Any, value: Any, /) -> Any:
        """The two-sided p-value of one target having this value."""

    @abstractmethod
    def interval(self, target: Any, level: float, /) -> Any:
        """The two ends of its interval."""

    @abstractmethod
    def test(self, null: Mapping[str, Any], /) -> TestResult:
        """The test of several parameters' values."""
