"""Descends a robust rule from several starts.

Such a rule can have several minima, and can fall without bound as a scale shrinks onto a few
points. `starts` says where to look, and `minima` which end to take. A bare loss or a likelihood
takes the minimum that its start leads to.

Large data are searched on a subsample, and each of its minima is followed on all the rows.
"""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrob.inference.kernels.loss import Loss
from jaxrob.inference.kernels.minima import KEPT, Candidate, Minima
from jaxrob.inference.kernels.objective import Objective
from jaxrob.inference.kernels.rejection import Density
from jaxrob.inference.kernels.starts import (
    ALWAYS,
    END,
    IF_IN_DOUBT,
    MENDING,
    STAGES,
    Mending,
    Starts,
    Task,
)
from jaxrob.inference.kernels.sum_of_losses import SumOfLosses
from jaxrob.inference.kernels.units import Rows, Units
from jaxrob.numerics.arrays import TINIEST
from jaxrob.numerics.newton import Minimum, Quadratic
from jaxrob.numerics.select import choose, is_code
from jaxrob.parameters import Space
from jaxrob.status import Status

# A subsample has enough rows to show the minima of the whole, and pays if it is a small part of it.
_SEARCHED_ROWS = 512
_SEARCHED_ROWS_PER_PARAMETER = 30
_LEAST_SAVING = 4
_INFORMED = 1e-6  # the least part of a parameter's score that lies outside the earlier ones'
# A likelihood fit is only a start, so it stops once a step would gain less than this for each row.
_ROUGH = 0.05
_ROUGH_FOR_ALL_ROWS = 1e-3
_RETURNING = 0.1  # a step that lands within this share of its own squared length has arrived
_SETTLED = 0.1  # reweighting stops once no weight's logarithm changes by more
_MOST_REWEIGHTINGS = 40  # each takes a third or more off the way from a gross outlier


class Found(NamedTuple):
    """The estimate, in unconstrained parameters."""

    minimum: Minimum
    rivals: Array | None = None  # a row for each; NaN where there are fewer


class _State(NamedTuple):
    stage: Array
    point: Array  # where the last stage ended
    weights: Array  # that it gave the rows
    repeats: Array  # of that stage
    likelihood: Array  # the likelihood's minimum
    first: Minimum  # the rule's first end, which shows why if all of them fail
    minima: Minima
    agreed: Array  # whether every descent of the rule has ended at the same minimum
    mending: Mending


def search(objective: Objective, start: Array) -> Found:
    """From the unconstrained ``start``."""
    if isinstance(objective, SumOfLosses) and objective.pilot is not None:
        return Found(_from_two_starts(objective, objective.pilot, start))
    if not isinstance(objective, SumOfLosses) or objective.density is None:
        return Found(objective.descend(start))
    rows = objective.units
    density = objective.density
    assert isinstance(rows, Rows)
    size = max(_SEARCHED_ROWS, _SEARCHED_ROWS_PER_PARAMETER * len(start))
    seeds = None
    if len(rows.weights) > _LEAST_SAVING * size:
        # A parameter that the subsample does not inform keeps the value that the likelihood gives.
        start = _rough_likelihood_fit(objective, start)
        some = _subsample(rows, size)
        free = _informed(objective.space, some, density, start)
        seeds = _Search(Starts.of(replace(objective, units=some)), start, free).run().minima
    last = _Search(Starts.of(objective), start, seeds=seeds).run()
    best = last.minima.best
    return Found(choose(best.is_minimum, best.end, last.first), last.minima.rivals)


def _from_two_starts(objective: SumOfLosses, pilot: Loss, start: Array) -> Minimum:
    """The lower minimum from ``start`` and from the pilot's. Far off, a bounded rule is flat."""
    found = replace(objective, loss=pilot).descend(start)
    starts = jnp.stack([start, jnp.where(found.converged, found.point, start)])
    ends = jax.lax.map(objective.descend, starts)
    best = jnp.argmin(jnp.where(ends.converged, ends.value, jnp.inf))
    return jax.tree.map(lambda part: part[best], ends)


@dataclass(frozen=True)
class _Search:
    """One loop runs all the stages, so that a single copy of Newton's method is compiled."""

    starts: Starts
    start: Array
    free: Array | None = None  # the parameters that a subsample informs
    seeds: Minima | None = None  # of a subsample, if these are all the rows

    def run(self) -> _State:
        first = _State(
            stage=jnp.array(ALWAYS) if self.seeds is None else self._next_seed(jnp.array(0)),
            point=self.start,
            weights=self.starts.rows.weights,
            repeats=jnp.array(0),
            likelihood=self.start,
            first=Candidate.none(self.start).end,
            minima=Minima.none(self.start),
            agreed=jnp.array(True),
            mending=self.starts.nothing_to_mend(),
        )
        return jax.lax.while_loop(lambda state: state.stage < END, self._advance, first)

    @property
    def _objective(self) -> SumOfLosses:
        return self.starts.objective

    def _advance(self, state: _State) -> _State:
        origin, task, max_steps = jnp.asarray(STAGES)[state.stage]
        point = self._origins(state)[origin]
        theta = self._objective.space.constrain(point)
        weights = self.starts.weights(state.stage, task, theta, state.mending)
        end = self._descend(state, point, weights, task, max_steps)

        is_new_end = is_code(task, Task.RULE) & ~is_code(end.status, Status.FAR_ENOUGH)
        state = jax.lax.cond(is_new_end, lambda: self._noted(state, end), lambda: state)
        change = jnp.abs(jnp.log((weights + TINIEST) / (state.weights + TINIEST)))
        is_repeated = is_code(task, Task.DEVIATIONS) & (jnp.max(change) > _SETTLED)
        is_repeated &= state.repeats < _MOST_REWEIGHTINGS
        state = state._replace(
            stage=jnp.where(is_repeated, state.stage, self._next_stage(state)),
            point=end.point,
            weights=weights,
            repeats=state.repeats + is_repeated,
            likelihood=jnp.where(state.stage == ALWAYS, end.point, state.likelihood),
        )
        if self._objective.locations is None or self.free is not None:
            return state._replace(stage=jnp.where(state.stage == MENDING, END, state.stage))
        return jax.lax.cond(state.stage == MENDING, self._examined, lambda same: same, state)

    def _origins(self, state: _State) -> Array:
        """In the order of `Origin`."""
        # A ready-made model's start is only a guess at the likelihood's minimum.
        init = self.start if self._objective.has_init else state.likelihood
        points = [state.point, init, state.likelihood, self._leader(state)]
        if self.seeds is not None:
            points.append(self.seeds.kept.end.point[jnp.minimum(state.stage, KEPT - 1)])
        return jnp.stack(points)

    def _leader(self, state: _State) -> Array:
        leader = state.minima.leader
        return jnp.where(jnp.isfinite(leader.misfit), leader.end.point, state.likelihood)

    def _next_stage(self, state: _State) -> Array:
        following = state.stage + 1
        if self.seeds is not None:
            # Only if every seed fails are all the rows searched afresh.
            after = self._next_seed(following)
            has_leader = jnp.isfinite(state.minima.leader.misfit)
            after = jnp.where((after == ALWAYS) & has_leader, MENDING, after)
            following = jnp.where(state.stage < ALWAYS, after, following)
        return jnp.where((following == IF_IN_DOUBT) & state.agreed, MENDING, following)

    def _next_seed(self, stage: Array) -> Array:
        """The stage of the first seed from there on, or else the one after the seeds."""
        assert self.seeds is not None
        is_left = jnp.isfinite(self.seeds.kept.misfit) & (jnp.arange(KEPT) >= stage)
        return jnp.where(is_left.any(), jnp.argmax(is_left), ALWAYS)

    def _noted(self, state: _State, end: Minimum) -> _State:
        """With the end of another descent of the rule."""
        new = Candidate.judged(self._objective, end, self.starts.typicality)
        best = state.minima.best
        is_first = (state.stage < ALWAYS) | (state.stage == ALWAYS + 1)
        agrees = new.is_minimum & (is_first | new.is_same(best))
        new = choose(state.stage >= MENDING, new.as_mended(best), new)
        return state._replace(
            first=choose(is_first, new.end, state.first),
            minima=state.minima.with_another(new),
            agreed=state.agreed & agrees,
        )

    def _examined(self, state: _State) -> _State:
        """Go on to mend the leader, if it needs that."""
        mending = self.starts.mending(self._objective.space.constrain(self._leader(state)))
        is_needed = mending.is_needed | ~state.minima.leader.is_minimum
        return state._replace(stage=jnp.where(is_needed, MENDING, END), mending=mending)

    def _descend(
        self, state: _State, point: Array, weights: Array, task: Array, max_steps: Array
    ) -> Minimum:
        objective = self._objective
        by_rule = is_code(task, Task.RULE)
        likelihood = _Likelihood(objective, replace(self.starts.rows, weights=weights))
        rough = _ROUGH * jnp.sum(weights)
        best = state.minima.best
        # With the spread held, a round of reweighting is one step.
        holds_spread = is_code(task, Task.SQUARES) | is_code(task, Task.DEVIATIONS)
        free = state.mending.moves_centres | ~holds_spread

        def enough(target: Array, gain: Array, hessian: Array) -> Array:
            """A start need only be rough. A descent that heads for the best minimum can stop."""
            gap = target - best.end.point
            is_returning = jnp.sum(gap * hessian * gap[:, None]) < _RETURNING * gain
            return jnp.where(by_rule, best.is_minimum & is_returning, gain < rough)

        return objective.minimise(
            lambda eta: jax.lax.cond(by_rule, objective.terms, likelihood.terms, eta),
            point,
            free=free if self.free is None else self.free,
            max_steps=max_steps,
            expansion=lambda eta: jax.lax.cond(
                by_rule, objective.expansion, likelihood.expansion, eta
            ),
            enough=enough,
        )


@dataclass(frozen=True, eq=False)
class _Likelihood:
    """Of the model that an objective scores, for some weights of the rows."""

    objective: SumOfLosses
    rows: Units

    def terms(self, eta: Array) -> Array:
        assert self.objective.density is not None
        theta = self.objective.space.constrain(eta)
        return self.objective.density.likelihood_terms(self.rows, theta)

    def expansion(self, eta: Array) -> Quadratic:
        assert self.objective.density is not None
        in_theta = functools.partial(self.rows.expansion, self.objective.density.likelihood_terms)
        return self.objective.space.expansion(in_theta, eta)


def _rough_likelihood_fit(objective: SumOfLosses, start: Array) -> Array:
    likelihood = _Likelihood(objective, objective.units)
    rough = _ROUGH_FOR_ALL_ROWS * jnp.sum(objective.units.weights)
    return objective.minimise(
        likelihood.terms,
        start,
        expansion=likelihood.expansion,
        enough=lambda _, gain, __: gain < rough,
    ).point


def _subsample(rows: Rows, size: int) -> Rows:
    """A row from each equal share of the total weight, placed so as to follow no period."""
    places = (np.arange(size) + np.random.default_rng(0).random(size)) / size
    totals = jnp.cumsum(rows.weights)
    chosen = jnp.searchsorted(totals, places * totals[-1])
    some = rows.take(lambda values: values[chosen]).resampled(jnp.ones(size))
    if rows.leverages is None:
        return some
    # The subsample has as many coefficients to spend its rows on.
    return replace(some, leverages=jnp.full(size, rows.frequencies @ rows.leverages / size))


def _informed(space: Space, rows: Rows, density: Density, start: Array) -> Array:
    """The parameters that a subsample can tell from the earlier ones. It may lack a rare level."""
    scores = rows.gradients(density.log_density, space.constrain(start))
    if space.basis is None:
        return jnp.any(scores != 0, axis=0)
    left = jnp.abs(jnp.diag(jnp.linalg.qr(scores, mode="r")))
    return left > _INFORMED * jnp.linalg.norm(scores, axis=0)
