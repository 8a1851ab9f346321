"""Left sides that are not plain numbers: a column of two labels, and ``cbind(yes, no)``."""

import functools
from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxrob.formulas.fixed import columns_of, listed
from jaxrob.formulas.inverses import invert
from jaxrob.formulas.syntax import Call, Constant, Name, Node, Operation
from jaxrob.formulas.terms import Formula
from jaxrob.formulas.variables import Numeric, fit_vector
from jaxrob.results.generation import Remainder, Replication
from jaxrob.tables.columns import Table


class LeftSide(Enum):
    """What a model takes as its response."""

    NUMBERS = auto()
    EVENTS = auto()  # 0 or 1, or one of two labels
    SUCCESSES = auto()  # that, or counts by ``cbind``


def split_counts(parts: Formula, takes: LeftSide) -> tuple[Formula, Node | None]:
    """The formula with only its successes on the left; and its failures, if it has those."""
    left = parts.response
    if not (isinstance(left, Call) and left.calls("cbind")):
        return parts, None
    if takes != LeftSide.SUCCESSES:
        raise ValueError(
            f"The left side {left.label!r} gives counts of successes and failures. Fit those with "
            "models.regression(family='binomial')."
        )
    columns = [*left.arguments, *(node for _, node in left.options)]
    if len(columns) != 2:
        raise ValueError(f"The left side is {left.label!r}. Write cbind(successes, failures).")
    return replace(parts, response=columns[0]), columns[1]


def as_event(node: Node, table: Table) -> Node:
    """For a column of two labels, whether it has the second, as in R. Any other stays as it is."""
    if not isinstance(node, Name) or not isinstance(table.columns[node.name], pd.Categorical):
        return node
    table.check_values(node.name)
    labels = pd.Categorical(table.columns[node.name]).categories.tolist()
    if len(labels) != 2:
        raise ValueError(
            f"The response {node.name!r} has the labels {listed(list(map(repr, labels)))}. Give it "
            "exactly two, like 'no' and 'yes'."
        )
    return Operation("==", (node, Constant(labels[1])), text=f"{node.text} == {labels[1]!r}")


@dataclass(frozen=True)
class Counts:
    """The two columns of ``cbind``."""

    successes: Numeric
    failures: Numeric

    @classmethod
    def of(cls, successes: Node, failures: Node, table: Table) -> Counts:
        """Evaluate and check them."""
        counts = cls(fit_vector(successes, table), fit_vector(failures, table))
        counts.trials(table)
        return counts

    @property
    def columns(self) -> list[str]:
        """Those of the table that they read."""
        return [*self.successes.columns, *self.failures.columns]

    @functools.cached_property
    def totals(self) -> NDArray:
        """The trials of the fitted rows."""
        return self.successes.values[:, 0] + self.failures.values[:, 0]

    def trials(self, table: Table) -> NDArray:
        """Those of any rows."""
        totals = np.zeros(len(table))
        for what, variable in {"successes": self.successes, "failures": self.failures}.items():
            values = variable.read(table)[:, 0]
            is_wrong = (values < 0) | (values != values.round())
            if is_wrong.any():
                row = is_wrong.argmax()
                raise ValueError(
                    f"The {what} {variable.label!r} are {values[row]:g} in row {table.index[row]}. "
                    "Give whole numbers from 0 up, with no more successes than trials."
                )
            totals += values
        return totals

    def keeping_trials(self, replication: Replication, table: Table) -> Replication:
        """A data set with other successes needs other failures too, unless those follow."""
        match self.failures.node:
            case Operation("-", (total, taken)) if taken == self.successes.node:
                if not set(columns_of([total], table.columns)) & set(self.successes.columns):
                    return replication
        inverse = invert(self.failures, table, ())
        if inverse is None or set(self.failures.columns) & set(self.successes.columns):
            return replace(replication, is_drawable=False, is_repeatable=False)
        return replace(replication, remainder=Remainder(inverse, self.totals))
