"""Hands an objective to the kernel, and gives a reason if that fails."""

from dataclasses import replace
from typing import NamedTuple, cast

import jax
import numpy as np
from jax.tree_util import Partial
from numpy.typing import NDArray

from jaxrob import scores
from jaxrob.checks import ConvergenceWarning, warn
from jaxrob.inference.kernels import kernel
from jaxrob.inference.kernels.kernel import Solved
from jaxrob.inference.kernels.objective import Objective
from jaxrob.inference.kernels.sum_of_losses import SumOfLosses
from jaxrob.inference.kernels.units import Function, Rows
from jaxrob.inference.setup.assembly import examples_of, rows_of, with_information
from jaxrob.inference.setup.efficiency import choose_gamma
from jaxrob.inference.setup.examining import reconsidered, require_unit_mass, with_enough_modes
from jaxrob.inference.setup.failures import explain_failure
from jaxrob.inference.setup.modelled import Modelled, Traits
from jaxrob.inference.setup.scored import reads_row
from jaxrob.inference.setup.source import Source
from jaxrob.inference.setup.user_functions import ExactFunction
from jaxrob.numerics.arrays import for_kernel
from jaxrob.numerics.compiling import compiled
from jaxrob.parameters import Space
from jaxrob.scores.rules import Rule, TsallisToChoose
from jaxrob.status import Status
from jaxrob.tables.observations import Observations

_OFF_START = 0.3  # a start of 0 or 1 can hide a missing constant, so look a little beside it
_SAME_LEVERAGE = 1e-7  # which moves σ by no more than that share
_MOST_ROUNDS = 10  # each takes a digit or more off the change in the leverages

restricted_at = compiled()(SumOfLosses.restricted_at)


class FitParts(NamedTuple):
    """All that a fit is made of."""

    objective: Objective
    solved: Solved
    source: Source

    @property
    def converged(self) -> bool:
        """Whether it has an estimate."""
        return bool(self.solved.converged)


def solve(objective: Objective, start: NDArray, source: Source, search: bool = True) -> FitParts:
    """Fit from θ = ``start``, and with a ``search`` from other starts too."""
    eta = objective.space.unconstrain(start)
    solved = _fitted(objective, eta, search)
    if (better := reconsidered(objective, solved, source)) is not None:
        objective, source = better
        solved = _fitted(objective, eta, search)
    if source.modelled is not None:  # a fit may have failed for this very reason
        is_placed = solved.converged or solved.status == Status.BAD_INTEGRAL
        where = solved.theta if is_placed else objective.space.constrain(eta + _OFF_START)
        errors = np.sqrt(np.diag(solved.covariance)) if solved.converged else 0 * start
        require_unit_mass(source.modelled, objective.units, np.asarray(where), errors)
    if not solved.converged:
        warn(explain_failure(objective, solved, start, source.index), ConvergenceWarning)
    return FitParts(objective, solved, source)


def _fitted(objective: Objective, eta: NDArray, search: bool) -> Solved:
    solved = jax.device_get(kernel.fit(objective.unnamed, eta, thorough=search))
    if solved.converged and not solved.has_covariance:
        return solved._replace(status=for_kernel(np.array(int(Status.FLAT))))
    return solved


def solve_model(
    title: str,
    model: Function,
    space: Space,
    start: NDArray,
    observations: Observations,
    response: str,
    rule: Rule,
    information: str | ExactFunction | None,
    samples: NDArray | None = None,
    has_init: bool = False,
    leverages: NDArray | None = None,
    finds_leverages: bool = False,
    is_linear: bool = False,
) -> FitParts:
    """Fit ``model(θ, row)`` by a scoring rule.

    ``has_init`` says that the start is the user's. The score is restricted if it has ``leverages``,
    or ``finds_leverages`` from the model. The model ``is_linear`` if it suits a `Predictor`.
    """
    if reads_row(rule) and isinstance(model, Partial):
        raise ValueError("score reads the row, which only a model of your own has. Use jaxrob.fit.")
    modelled = Modelled.of(model, response, examples_of(space, observations))
    _require_support(modelled.traits, observations, response)
    if finds_leverages:
        if not modelled.has_centre or modelled.traits.is_discrete:
            raise ValueError("restricted=True needs a continuous response, of one number a row.")
        leverages = np.zeros(len(observations.table))
    if samples is None and not observations.has_covariates:  # so all the rows are one sample
        samples = np.ones((len(observations.table), 1), bool)
    # Any power rule stands in for one whose γ is still to be chosen.
    is_chosen = isinstance(rule, TsallisToChoose)
    rows = replace(rows_of(observations, response, samples, leverages), is_linear=is_linear)
    modelled = with_enough_modes(modelled, rows, start)
    if information is None and modelled.hides_limits(rows, start):
        information = "empirical"
    scored = modelled.objective(space, rows, scores.brier if is_chosen else rule)
    objective = with_information(replace(scored, has_init=has_init), information)
    assert isinstance(objective, SumOfLosses)
    if finds_leverages:
        objective = restricted_at(objective, start)
    if isinstance(rule, TsallisToChoose):
        rule = choose_gamma(rule, objective, modelled, space.unconstrain(start))
        chosen = modelled.rescored(objective, rule)
        objective = replace(chosen, known=objective.known) if callable(information) else chosen
    source = Source(
        f"{title}: {getattr(rule, '__name__', repr(rule))}",
        observations,
        modelled,
        rule,
        objective.loss.function,
        is_adapted=is_chosen,
        init=start if has_init else None,
    )
    solution = solve(objective, start, source)
    return _at_own_leverages(solution, start) if finds_leverages else solution


def _at_own_leverages(solution: FitParts, start: NDArray) -> FitParts:
    """A nonlinear model's leverages depend on θ, so fit again until they are the estimate's."""
    for _ in range(_MOST_ROUNDS):
        objective, solved, source = solution
        if not solved.converged:
            break
        updated = restricted_at(objective, solved.theta)
        old, new = (np.asarray(cast(Rows, one.units).leverages) for one in (objective, updated))
        if np.allclose(new, old, rtol=0, atol=_SAME_LEVERAGE):
            break
        solution = solve(updated, start, replace(source, is_adapted=True))
    return solution


def _require_support(traits: Traits, observations: Observations, response: str) -> None:
    """A robust rule would take an impossible value for an outlier, and hide the wrong family."""
    if traits.support is None:
        return
    y = observations.data[response]
    low, high = traits.support
    outside = (y < low) | (y > high) if traits.includes_ends else (y <= low) | (y >= high)
    kind = "values" if traits.includes_ends else "values strictly"
    if traits.is_discrete:
        outside |= y != np.round(y)
        kind = "whole numbers"
    if outside.any():
        where = tuple(np.argwhere(outside)[0])
        upper = "its total" if np.isnan(high) else f"{high:g}"
        raise ValueError(
            f"The response is {y[where]:g} in row {observations.table.index[where[0]]}, outside "
            f"the distribution's support: {kind} between {low:g} and {upper}. Correct that value, "
            "or use another family."
        )
