"""Where a fit came from: what the front keeps beside the kernels' arrays."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxrob import scores
from jaxrob.inference.kernels.units import Function
from jaxrob.inference.setup.modelled import Modelled
from jaxrob.inference.setup.scored import Scored
from jaxrob.numerics.arrays import PyTree
from jaxrob.numerics.tracing import Traced
from jaxrob.scores.rules import Rule
from jaxrob.tables.columns import TableLike
from jaxrob.tables.observations import Observations, read_like


@dataclass(frozen=True)
class Source:
    """The user's rows, and the model and rule if there are any."""

    title: str
    observations: Observations
    modelled: Modelled | None = None
    rule: Rule = scores.log
    loss: Function | None = None  # of the model and the rule, as they were traced for the fit
    is_adapted: bool = False  # whether a part of the loss, such as γ, came from the responses
    named: Modelled | None = None  # the model that the user named, if a wider one was fitted
    init: NDArray | None = None  # the start, where it is the user's
    reader: Callable[[Any], Observations] | None = None  # of new data, where they need a formula
    notes: tuple[str, ...] = ()  # for the summary
    # Where the data are separated: every parameter in order, with 0 or else its limit.
    limits: pd.Series | None = None

    @property
    def index(self) -> pd.Index:
        """The labels of the fitted rows."""
        return self.observations.table.index

    def require_model(self, what: str) -> Modelled:
        """The model, which a bare loss lacks."""
        if self.modelled is None:
            raise ValueError(f"{what} needs a model, and this fit has a bare loss. Use jaxrob.fit.")
        if not self.modelled.is_sealed(self.rule):
            now = self.modelled.function(Scored.loss, self.rule)
            assert isinstance(now, Traced) and isinstance(self.loss, Traced)
            if now.content() != self.loss.content():
                raise ValueError(
                    f"{what} needs the model as it was fitted, but a variable that the model or "
                    "the rule reads has changed since. Fit again."
                )
        return self.modelled

    def read(self, data: TableLike) -> tuple[PyTree, pd.Index]:
        """Other rows in the form of the fitted ones, and their labels."""
        observations = self.reader(data) if self.reader else read_like(data, self.observations)
        for new, old in zip(
            *map(jax.tree.leaves, (observations.data, self.observations.data)), strict=True
        ):
            if np.shape(new)[1:] != old.shape[1:]:
                raise ValueError(f"A new row has shape {new.shape[1:]}, not {old.shape[1:]}.")
        return observations.data, observations.table.index
