"""The fit of a model that has a linear predictor."""

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxrob import scores
from jaxrob.checks import ConvergenceWarning, FitError, warn
from jaxrob.inference.kernels.expectation import Exact
from jaxrob.inference.kernels.kernel import Solved
from jaxrob.inference.kernels.loss import Loss
from jaxrob.inference.kernels.sum_of_losses import SumOfLosses
from jaxrob.inference.kernels.units import Function
from jaxrob.inference.result import Fit
from jaxrob.inference.setup.assembly import examples_of, pairs_of, with_information
from jaxrob.inference.setup.paired import pair_losses
from jaxrob.inference.setup.solving import FitParts, solve
from jaxrob.inference.setup.source import Source
from jaxrob.inference.setup.user_functions import ExactFunction
from jaxrob.linear.coefficients import Coefficients
from jaxrob.linear.design import Design
from jaxrob.linear.fit import FormulaFit
from jaxrob.linear.responses import Response
from jaxrob.linear.scales import IDENTITY
from jaxrob.linear.whitened import WhitenedDesign
from jaxrob.parameters import BoundedStart
from jaxrob.results.generation import Replication
from jaxrob.results.uncertainty import Uncertainty
from jaxrob.scores.rules import Rule
from jaxrob.tables.pairs import PairList

# From the fitted values of a model's other parameters, by name.
ResponseOf = Callable[[pd.Series, Design], Response]

_DECISIVE = 0.9  # a cluster's leverages add up to this or more where it decides a coefficient


class PredictingFit(Fit, FormulaFit):
    """The fit of a regression, a pairwise probit or a Gaussian field."""

    _design: WhitenedDesign

    def __init__(
        self,
        solution: FitParts,
        design: WhitenedDesign,
        response_of: ResponseOf,
        infinite: Sequence[str] = (),
    ) -> None:
        """The solution may be a limit, in which some parameters that it lacks are ``infinite``."""
        objective, solved, source = solution
        self._made_of = source, response_of, infinite
        source = replace(
            source, reader=design.new_observations, notes=(*design.notes, *source.notes)
        )
        if design.separation is not None or infinite:
            names = [*design.fixed.names, *objective.space.labels[len(design.names) :], *infinite]
            limits = design.limits.reindex(names, fill_value=0.0)
            limits[list(infinite)] = np.inf
            source = replace(source, limits=limits)
        super().__init__(objective, solved, source)
        self._design = design
        self._fitted_response = response_of(self.params.iloc[len(design.fixed.names) :], design)

    def replication(self) -> Replication:
        """What a study needs to repeat this fit on other outcomes."""
        plain = super().replication()
        if self._source.limits is not None:  # other outcomes would not lead to the same limit
            plain = replace(plain, is_repeatable=False)
        is_counted = self._response.link != IDENTITY and bool(np.all(plain.outcomes % 1 == 0))
        return replace(self._design.with_left_side(plain), may_separate=is_counted)

    def _at(self, solved: Solved) -> Self:
        source, response_of, infinite = self._made_of
        solution = FitParts(self._objective, solved, source)
        return type(self)(solution, self._design, response_of, infinite)

    @property
    def _response(self) -> Response:
        return self._fitted_response

    @property
    def _robustness_weights(self) -> pd.Series | None:
        return None if self._source.modelled is None else self.observation_weights

    @functools.cached_property
    def _coefficients(self) -> Coefficients:
        self._require_convergence()
        design = self._design
        solved = self._solved
        # A column that separation takes out of the fit has a coefficient of zero.
        transform = np.zeros((len(design.fixed.names), len(solved.theta)))
        transform[np.isin(design.fixed.names, design.names)] = self._contrasts[: len(design.names)]
        uncertainty = solved.uncertainty(self._objective, self.independent_count) or Uncertainty()
        beta = transform @ solved.theta
        return Coefficients(beta, transform, solved.covariance, uncertainty, design.separation)


def allowing_separation(
    fit: Callable[[WhitenedDesign], PredictingFit], design: WhitenedDesign, sides: NDArray | None
) -> PredictingFit:
    """``fit(design)``; or if separation keeps that from an estimate, the fit in the limit.

    ``sides`` says which way each row pulls its predictor without end: −1, 1, or 0 for neither.
    """
    if sides is None:
        return fit(design)

    attempt = Attempt.of(lambda: fit(design))
    limit = None if attempt.succeeded else design.without_separated(sides)
    if limit is None:
        return attempt.result()
    warn(limit.notes[-1], ConvergenceWarning)
    return fit(limit)


@dataclass(frozen=True)
class Attempt[Found: (PredictingFit, FitParts)]:
    """A fit whose error and warnings are held back, since another may take its place."""

    outcome: Found | FitError
    caught: list[warnings.WarningMessage]

    @classmethod
    def of(cls, fit: Callable[[], Found]) -> Attempt[Found]:
        """Call ``fit``."""
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                return cls(fit(), caught)
            except FitError as error:
                return cls(error, caught)

    @property
    def succeeded(self) -> bool:
        """Whether it converged."""
        return not isinstance(self.outcome, FitError) and self.outcome.converged

    @property
    def found(self) -> Found:
        """The fit, or its error."""
        if isinstance(self.outcome, FitError):
            raise self.outcome
        return self.outcome

    def result(self) -> Found:
        """The same, with its warnings."""
        found = self.found
        for warning in self.caught:
            warn(str(warning.message), warning.category)
        return found


class PairModel(NamedTuple):
    """A pairwise likelihood with a linear predictor. Its rows are "real" unless they pad."""

    title: str
    loss: Function  # of the likelihood
    distribution: Function  # of θ and two rows, for any other rule
    sampler: Function | None
    exact: Exact | None
    columns: dict[str, NDArray]  # that its rows have, beside those of the design
    init: dict[str, BoundedStart]  # of its parameters after the coefficients
    response_of: ResponseOf

    def fit(
        self,
        design: WhitenedDesign,
        beta: NDArray,
        pairs: PairList,
        information: str | ExactFunction | None,
        rule: Rule,
    ) -> PredictingFit:
        """From the start ``beta``."""
        observations = replace(design.observations, data=design.observations.data | self.columns)
        units = pairs_of(observations, pairs, "y")
        is_real = np.arange(len(units.data["y"])) < len(observations.table)
        units = replace(units, data=units.data | {"real": 1.0 * is_real})
        space, start = design.parameters(beta, self.init)
        has_leverage = bool(np.bincount(observations.codes, design.leverages).max() > _DECISIVE)
        objective = SumOfLosses(space, units, self.sampler, Loss(self.loss), self.exact)
        source = Source(self.title, observations)
        if rule != scores.log:
            examples = examples_of(space, replace(observations, data=units.data))
            loss, _ = pair_losses(self.distribution, rule, "y", *examples)
            objective = replace(objective, loss=loss, known=None, pilot=objective.loss)
            title = f"{self.title}: {getattr(rule, '__name__', repr(rule))}"
            source = Source(title, observations, rule=rule, loss=loss.function)
        solution = solve(with_information(objective, information, has_leverage), start, source)
        return PredictingFit(solution, design, self.response_of)
