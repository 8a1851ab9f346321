"""The scales on which a formula's means can be shown.

The *link* scale is that of the linear predictor. Undoing the link gives the mean of the formula's
left side. Undoing that too, where it is like ``log(y)``, gives the *response* scale.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
lazy from scipy.special import ndtr

from jaxrob.checks import require_choice
from jaxrob.formulas.inverses import Step, back_transformation, is_column
from jaxrob.linear.design import Design
from jaxrob.numerics.arrays import TINY
from jaxrob.numerics.ranges import expit

_DERIVATIVE_STEP = 1e-6  # relative; it balances rounding against curvature
_ROUNDING = 1e-9


class Link(NamedTuple):
    """A function of the mean that is linear in the coefficients."""

    name: str
    inverse: Callable[[NDArray], NDArray]


def _normal_cdf(values: NDArray) -> NDArray:
    return ndtr(values)


IDENTITY = Link("identity", np.positive)
LOG = Link("log", np.exp)
LOGIT = Link("logit", expit)
PROBIT = Link("probit", _normal_cdf)


@dataclass(frozen=True)
class Scale:
    """A monotone map from the linear predictor."""

    name: str
    steps: tuple[Step, ...] = ()

    def __call__(self, values: NDArray) -> NDArray:
        """A value that is out of a step's range gets that of the nearer end."""
        with np.errstate(all="ignore"):
            for step in self.steps:
                values = step.undo(np.clip(values, step.low, step.high))
        return values

    def of_table(self, table: pd.DataFrame) -> pd.DataFrame:
        """The estimates and intervals on this scale, with standard errors by the delta method."""
        if not self.steps:
            return table
        estimates, errors, lower, upper = table[["estimate", "se", "lower", "upper"]].to_numpy().T
        with np.errstate(all="ignore"):
            step = _DERIVATIVE_STEP * (np.abs(estimates) + errors) + TINY
            slopes = (self(estimates + step) - self(estimates - step)) / (2 * step)
        ends = self(lower), self(upper)  # which a falling map swaps
        return table.assign(
            estimate=self(estimates),
            se=np.abs(slopes) * errors,
            lower=np.minimum(*ends),
            upper=np.maximum(*ends),
        )


@dataclass(frozen=True)
class Scales:
    """Those of one fit."""

    link: Link
    design: Design

    @property
    def linear(self) -> Scale:
        """The linear predictor's own."""
        if self.link == IDENTITY:
            return Scale(self.design.fixed.response.label)
        return Scale(f"{self.link.name} of the {self.design.mean_name}")

    @property
    def left_side(self) -> Scale:
        """That of the formula's left side, as it is written."""
        if self.link == IDENTITY:
            return self.linear
        return Scale(self.design.mean_name, (Step(self.link.inverse),))

    @property
    def facts(self) -> dict[str, str]:
        """For the heading of a table on the link scale, unless that is just the response's."""
        is_plain = self.link == IDENTITY and is_column(self.design.fixed.response.node)
        return {} if is_plain else {"Scale": self.linear.name}

    def named(self, scale: str | None) -> Scale:
        """The one that a user's ``scale=`` stands for."""
        if scale is None:
            return self.left_side
        if require_choice("scale", scale, ("link", "response")) == "link":
            return self.linear
        back = self.back_from_left_side()
        return Scale(back.name, self.left_side.steps + back.steps) if back.steps else self.left_side

    def back_from_left_side(self) -> Scale:
        """From values of the left side to the response scale."""
        response = self.design.fixed.response
        if self.design.counts is not None:  # a share is not on the scale of its successes
            return Scale(self.design.mean_name)
        inner, steps = back_transformation(response, self.design.table)
        if self.link == IDENTITY and len(response.columns) == 1 and not is_column(inner):
            raise ValueError(
                f"The left side {response.label!r} cannot be undone, so there is no response "
                "scale. Leave out scale=."
            )
        return Scale(inner.label, steps)

    def ratios(self, scale: Scale) -> Scale | None:
        """If differences on the link scale are ratios on ``scale``, the map that gives those."""
        if self.link == LOGIT and len(scale.steps) == 1:
            return Scale("odds ratios", (Step(np.exp),))
        # That is so of any exponential map, which equal steps multiply by equal factors.
        with np.errstate(all="ignore"):
            growths = np.diff(np.log(scale(np.arange(-1.0, 3.0))))
        is_finite = np.isfinite(growths).all()
        if not (is_finite and np.ptp(growths) < _ROUNDING * abs(growths[0])):
            return None
        return Scale("ratios", (Step(functools.partial(np.multiply, growths[0])), Step(np.exp)))
