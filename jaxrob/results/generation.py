"""How a fit makes data, and what a study needs to know to repeat it on them."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxrob.formulas.inverses import Inverse, invert
from jaxrob.formulas.syntax import Node
from jaxrob.formulas.variables import Numeric
from jaxrob.numerics.arrays import PyTree
from jaxrob.results.answers import Answers
from jaxrob.tables.columns import Table

ROW = "row"


class Generator(NamedTuple):
    """A model at known parameters."""

    truth: dict[str, Any]  # as in an estimate's ``params``
    draw: Callable[[Array], Any]  # the outcome for a key
    # The same draw less its centre, by level: the errors at ROW, and each factor's effects.
    deviations: Callable[[Array], dict[str, Array]]
    groups: dict[str, NDArray]  # each row's code, by level
    is_discrete: bool = False
    labels: list[str] | None = None  # of the elements, where a matrix has some that only repeat


class Remainder(NamedTuple):
    """A column that holds what the outcomes leave of some totals, as failures do of trials."""

    inverse: Inverse
    totals: NDArray


@dataclass(frozen=True)
class Replication:
    """What a fit read as its outcomes, and how it would fit others."""

    outcomes: PyTree  # the responses, or a dict of all the columns where there is no response
    kept: NDArray  # which of the user's rows they are from
    refit: Callable[[PyTree, bool], Answers]  # from outcomes, with the search or without
    inverse: Inverse | None  # from responses to the column that gives them, if it is known
    weights: NDArray
    left_side: Node | None = None
    remainder: Remainder | None = None
    is_repeatable: bool = True  # whether the fit chose nothing else from its outcomes
    is_drawable: bool = True  # whether any outcomes of its model could have come from data
    may_separate: bool = False
    is_revised: bool = False  # whether an earlier release gave other results for a few outcomes

    def of_formula(
        self, response: Numeric, table: Table, covariates: Collection[str]
    ) -> Replication:
        """The same for responses that are a formula's left side."""
        inverse = invert(response, table, covariates)
        is_binary = bool(np.isin(response.values, (0, 1)).all())  # like y > 0
        is_free = inverse is not None or (is_binary and not set(response.columns) & set(covariates))
        return replace(
            self,
            inverse=inverse,
            left_side=response.node,
            is_repeatable=self.is_repeatable and is_free,
            is_drawable=is_free,
        )

    @property
    def is_weighted_by_response(self) -> bool:
        """Whether other outcomes would bring other weights, which a refit keeps as they are."""
        return any(np.allclose(v, self.weights, atol=0) for _, v in self.columns() if v.ndim == 1)

    def has_scale_of(self, other: Replication) -> bool:
        """Whether both make the same kind of outcomes of a column, as the same left side does."""
        shapes: Any = [jax.tree.map(np.shape, one.outcomes) for one in (self, other)]
        is_bare = all(one.inverse and not one.inverse.steps for one in (self, other))
        return shapes[0] == shapes[1] and (is_bare or self.left_side == other.left_side)

    def has_outcomes_of(self, other: Replication) -> bool:
        """Whether both read the same values from the same rows."""
        ours, theirs = (jax.tree.leaves((one.outcomes, one.kept)) for one in (self, other))
        return all(map(np.array_equal, ours, theirs, strict=False))

    def columns(self, outcomes: Any = None) -> list[tuple[str | None, NDArray]]:
        """The names and values of the columns that would give these outcomes, or its own."""
        outcomes = self.outcomes if outcomes is None else outcomes
        if isinstance(outcomes, dict):
            return [(name, np.asarray(outcomes[name])) for name in sorted(outcomes)]
        if self.inverse is None:
            return [(None, np.asarray(outcomes))]
        parts = [(self.inverse, np.asarray(outcomes))]
        if self.remainder is not None:
            parts.append((self.remainder.inverse, self.remainder.totals - np.asarray(outcomes)))
        return [(inverse.column, inverse(values)) for inverse, values in parts]
