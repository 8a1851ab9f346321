"""What every fit reports, and how it is summarised."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import pandas as pd

from jaxrob.checks import FitError
from jaxrob.report.summary import Summarised, Summary
from jaxrob.results.answers import Answers
from jaxrob.results.generation import Generator, Replication


class Result(Summarised):
    """The base of every fit."""

    converged: bool
    nobs: int
    _failure: ClassVar[str]  # what to say of a fit that did not converge

    @property
    @abstractmethod
    def params(self) -> pd.Series:
        """The estimates."""

    @property
    @abstractmethod
    def bse(self) -> pd.Series:
        """Their standard errors."""

    @abstractmethod
    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Intervals of level 1 − ``alpha``, in the columns 0 and 1."""

    @abstractmethod
    def answers(self) -> Answers:
        """This fit, as a study reads it."""

    def summary(self, alpha: float = 0.05) -> Summary:
        """The estimates with their intervals and p-values, and whatever needs saying of them."""
        heading = self._heading()
        if not self.converged:
            facts = heading.facts | {"Converged": "NO"}
            return replace(heading, facts=facts, notes=[self._failure])
        tables, notes = self._tables_and_notes(alpha)
        return replace(heading, tables=tables, notes=notes)

    @abstractmethod
    def _heading(self) -> Summary:
        """The title and the facts."""

    @abstractmethod
    def _tables_and_notes(self, alpha: float) -> tuple[dict[str, pd.DataFrame], list[str]]:
        """The rest of the summary of a fit that converged."""

    def _estimates_table(self, columns: dict[str, pd.Series]) -> pd.DataFrame:
        """The first table of a summary, with these further columns."""
        return pd.DataFrame({"estimate": self.params, "std err": self.bse, **columns})

    def _require_convergence(self) -> None:
        if not self.converged:
            raise FitError(self._failure)


class Replicable(Result):
    """A fit that can draw data sets and fit them again, and so can be a study's model."""

    @abstractmethod
    def generator(self, params: Mapping[str, Any] | None = None) -> Generator:
        """The model as a pure function of a key."""

    @abstractmethod
    def replication(self) -> Replication:
        """What a study needs to repeat this fit on other outcomes."""
