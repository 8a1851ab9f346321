"""Which minimum is the estimate.

A robust score can have several minima, and can fall without bound as a scale shrinks onto a few
points. The estimate is the lowest interior minimum that fits at least half of the observations. A
bare loss or a likelihood takes the minimum that its start leads to.

Each start is a likelihood fit to some of the rows, refitted to the rows that it suits. Three are
always tried: all rows, the half that these suit best, and the half nearest the centre of the data.
Small random subsets follow only if those three do not agree. Large data are searched on a
subsample.
"""

import functools
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrob.inference.kernels.objective import Objective
from jaxrob.inference.kernels.rejection import Density
from jaxrob.inference.kernels.sum_of_losses import SumOfLosses
from jaxrob.inference.kernels.units import Rows, Units
from jaxrob.numerics.arrays import PyTree
from jaxrob.numerics.newton import Minimum, Quadratic, expand, minimise
from jaxrob.numerics.order import middling
from jaxrob.numerics.select import choose, code_of, is_code
from jaxrob.parameters import Space
from jaxrob.status import Status

_SUBSETS = 16  # each is small, so that most likely one of them has no outlier
_SPARE_ROWS = 3  # of a subset, beyond the parameters, so that it is seldom fitted exactly
_SUITED_MARGIN = 3.0  # in log density below the median row's; for a normal, about 2.5 σ
# A subsample has enough rows to show the minima of the whole, and pays if it is a small part of it.
_SEARCHED_ROWS = 512
_SEARCHED_ROWS_PER_PARAMETER = 30
_LEAST_SAVING = 4
_INFORMED = 1e-6  # the least part of a parameter's score that lies outside the earlier ones'
# A likelihood fit is only a start, so it stops once a step would gain less than this for each row.
_ROUGH = 0.05
_ROUGH_FOR_ALL_ROWS = 1e-3
_RETURNING = 0.1  # a step that lands within this share of its own squared length has arrived
_SAME_VALUE = 1e-9  # two minima whose values differ by this share are the same


class _Origin(IntEnum):
    """Where a stage starts."""

    LAST_STAGE = 0
    INIT = 1
    LIKELIHOOD = 2  # its minimum for all the rows


class _Task(IntEnum):
    """What a stage minimises: the likelihood of some rows, or else the rule."""

    ALL = 0
    BEST_HALF = 1  # the rows that the stage's start suits best
    SUITED = 2  # those, and any that are not much worse
    CENTRE = 3
    SUBSET = 4
    RULE = 5


class _Stage(NamedTuple):
    origin: _Origin
    task: _Task
    max_steps: int  # a refit from nearby needs few, and a descent that takes many is collapsing


_ALWAYS = [
    _Stage(_Origin.INIT, _Task.ALL, max_steps=300),
    _Stage(_Origin.LAST_STAGE, _Task.RULE, max_steps=150),
    # From the half that the likelihood suits best.
    _Stage(_Origin.LIKELIHOOD, _Task.BEST_HALF, max_steps=12),
    _Stage(_Origin.LAST_STAGE, _Task.BEST_HALF, max_steps=6),
    _Stage(_Origin.LAST_STAGE, _Task.SUITED, max_steps=6),
    _Stage(_Origin.LAST_STAGE, _Task.RULE, max_steps=150),
    # From the half nearest the centre, which bad leverage cannot mask.
    _Stage(_Origin.LIKELIHOOD, _Task.CENTRE, max_steps=60),
    _Stage(_Origin.LAST_STAGE, _Task.SUITED, max_steps=6),
    _Stage(_Origin.LAST_STAGE, _Task.RULE, max_steps=150),
]
_FROM_INIT = [_Stage(_Origin.INIT, _Task.RULE, max_steps=300)]
_FROM_SUBSET = [
    _Stage(_Origin.LIKELIHOOD, _Task.SUBSET, max_steps=40),
    _Stage(_Origin.LAST_STAGE, _Task.BEST_HALF, max_steps=12),
    _Stage(_Origin.LAST_STAGE, _Task.SUITED, max_steps=6),
    _Stage(_Origin.LAST_STAGE, _Task.RULE, max_steps=70),
]
# One loop runs them all, so that a single copy of Newton's method is compiled.
_STAGES = np.array(_ALWAYS + _FROM_INIT + _SUBSETS * _FROM_SUBSET)
_LIKELIHOOD_STAGE = 0
_FIRST_RULE_STAGE = 1


class _State(NamedTuple):
    stage: Array
    point: Array  # where the last stage ended
    likelihood: Array  # the likelihood's minimum
    best: Minimum
    agreed: Array  # whether every descent of the rule has ended at the same minimum


def search(objective: Objective, start: Array) -> Minimum:
    """The estimate, in unconstrained parameters."""
    if not isinstance(objective, SumOfLosses) or objective.density is None:
        return objective.descend(start)
    rows = objective.units
    density = objective.density
    assert isinstance(rows, Rows)
    size = max(_SEARCHED_ROWS, _SEARCHED_ROWS_PER_PARAMETER * len(start))
    if len(rows.weights) <= _LEAST_SAVING * size:
        return _Search.of(objective, rows, density, start).run()

    # A parameter that the subsample does not inform keeps the value that the likelihood gives it.
    start = _rough_likelihood_fit(objective, density, start)
    some = _subsample(rows, size)
    free = _informed(objective.space, some, density, start)
    found = _Search.of(objective, some, density, start, free).run()
    return objective.descend(jnp.where(found.converged, found.point, start))


@dataclass(frozen=True)
class _Search:
    objective: SumOfLosses
    rows: Rows
    density: Density
    start: Array
    free: Array | None
    distances: Array  # of the rows from their centre

    @classmethod
    def of(
        cls,
        objective: SumOfLosses,
        rows: Rows,
        density: Density,
        start: Array,
        free: Array | None = None,
    ) -> "_Search":
        distances = distance_from_centre(rows.data, rows.memberships)
        return cls(replace(objective, units=rows), rows, density, start, free, distances)

    def run(self) -> Minimum:
        def goes_on(state: _State) -> Array:
            return state.stage < jnp.where(state.agreed, len(_ALWAYS), len(_STAGES))

        nothing = Minimum(self.start, jnp.zeros(()), code_of(Status.OUT_OF_STEPS))
        first = _State(jnp.array(0), self.start, self.start, nothing, jnp.array(True))
        return jax.lax.while_loop(goes_on, self._advance, first).best

    def _advance(self, state: _State) -> _State:
        origin, task, max_steps = jnp.asarray(_STAGES)[state.stage]
        # A ready-made model's start is only a guess at the likelihood's minimum.
        init = self.start if self.objective.has_init else state.likelihood
        point = jnp.stack([state.point, init, state.likelihood])[origin]
        found = self._descend(state, point, task, max_steps)

        is_candidate = is_code(task, _Task.RULE) & ~is_code(found.status, Status.FAR_ENOUGH)
        found = jax.lax.cond(is_candidate, self.objective.judged, lambda same: same, found)
        is_first = state.stage == _FIRST_RULE_STAGE
        gap = found.value - state.best.value
        tolerance = _SAME_VALUE * jnp.abs(found.value)
        is_lower = ~state.best.converged | (gap < -tolerance)
        is_better = is_first | (is_candidate & found.converged & is_lower)
        agrees = found.converged & (is_first | (jnp.abs(gap) <= tolerance))
        return _State(
            stage=state.stage + 1,
            point=found.point,
            likelihood=jnp.where(state.stage == _LIKELIHOOD_STAGE, found.point, state.likelihood),
            best=choose(is_better, found, state.best),
            agreed=state.agreed & (agrees | ~is_candidate),
        )

    def _descend(self, state: _State, point: Array, task: Array, max_steps: Array) -> Minimum:
        space = self.objective.space
        rule = self.objective.terms
        by_rule = is_code(task, _Task.RULE)
        weights = jax.lax.cond(
            by_rule, lambda: self.rows.weights, lambda: self._chosen(state.stage, task, point)
        )
        rough = _ROUGH * jnp.sum(weights)

        def likelihood(eta: Array) -> Array:
            chosen = replace(self.rows, weights=weights)
            return self.density.likelihood_terms(chosen, space.constrain(eta))

        def expansion(eta: Array) -> Quadratic:
            return jax.lax.cond(by_rule, lambda: expand(rule, eta), lambda: expand(likelihood, eta))

        def enough(target: Array, gain: Array, hessian: Array) -> Array:
            """A start need only be rough. A descent that heads for the best minimum can stop."""
            gap = target - state.best.point
            is_returning = jnp.sum(gap * hessian * gap[:, None]) < _RETURNING * gain
            return jnp.where(by_rule, state.best.converged & is_returning, gain < rough)

        return minimise(
            lambda eta: jax.lax.cond(by_rule, rule, likelihood, eta),
            point,
            bounded=space.bounded,
            free=self.free,
            max_steps=max_steps,
            expansion=expansion,
            enough=enough,
        )

    def _chosen(self, stage: Array, task: Array, point: Array) -> Array:
        """The weights of the rows whose likelihood a stage fits. Each sample keeps its share."""
        samples = self.rows.memberships
        misfits = -self.rows.each(self.density.log_density, self.objective.space.constrain(point))
        ranks = jnp.where(is_code(task, _Task.CENTRE), self.distances, misfits)
        margin = _SUITED_MARGIN * is_code(task, _Task.SUITED)
        is_in_half = ranks <= _by_row(middling(ranks, samples), samples) + margin

        chance = (len(point) + _SPARE_ROWS) / _by_row(jnp.sum(samples, axis=1), samples)
        is_in_subset = _scramble(stage, len(ranks)) <= chance
        is_chosen = jnp.where(is_code(task, _Task.SUBSET), is_in_subset, is_in_half)
        return self.rows.weights * (is_chosen | is_code(task, _Task.ALL))


def _rough_likelihood_fit(objective: SumOfLosses, density: Density, start: Array) -> Array:
    units = objective.units

    def terms(some: Units, eta: Array) -> Array:
        return density.likelihood_terms(some, objective.space.constrain(eta))

    def expansion(eta: Array) -> Quadratic:
        return units.total(lambda block: expand(functools.partial(terms, block), eta))

    return minimise(
        functools.partial(terms, units),
        start,
        bounded=objective.space.bounded,
        expansion=expansion,
        enough=lambda _, gain, __: gain < _ROUGH_FOR_ALL_ROWS * jnp.sum(units.weights),
    ).point


def _subsample(rows: Rows, size: int) -> Rows:
    """A row from each equal share of the total weight, placed so as to follow no period."""
    places = (np.arange(size) + np.random.default_rng(0).random(size)) / size
    totals = jnp.cumsum(rows.weights)
    chosen = jnp.searchsorted(totals, places * totals[-1])
    return rows.take(lambda values: values[chosen]).resampled(jnp.ones(size))


def _informed(space: Space, rows: Rows, density: Density, start: Array) -> Array:
    """The parameters that a subsample can tell from the earlier ones. It may lack a rare level."""
    scores = rows.gradients(density.log_density, space.constrain(start))
    if space.basis is None:
        return jnp.any(scores != 0, axis=0)
    left = jnp.abs(jnp.diag(jnp.linalg.qr(scores, mode="r")))
    return left > _INFORMED * jnp.linalg.norm(scores, axis=0)


def _by_row(values: Array, samples: Array) -> Array:
    """Each sample's value, along the last axis, for each of its rows."""
    return jnp.sum(jnp.where(samples, values[..., None], 0.0), axis=-2)


def distance_from_centre(data: PyTree, samples: Array) -> Array:
    """Each row's squared distance from the middles of the columns, in their own robust units."""
    leaves = [leaf.reshape(len(leaf), -1).astype(float) for leaf in jax.tree.leaves(data)]
    columns = jnp.concatenate(leaves, axis=1).T
    deviations = jnp.abs(columns - _by_row(middling(columns[:, None], samples), samples))
    spreads = _by_row(middling(deviations[:, None], samples), samples)
    return jnp.sum((deviations / jnp.where(spreads > 0, spreads, jnp.inf)) ** 2, axis=0)


def _scramble(stage: Array, count: int) -> Array:
    """Evenly spread numbers in (0, 1), in an order that differs by stage; cheap to compile."""
    step = jnp.sqrt(stage + np.pi)  # irrational, so its multiples never repeat
    return (jnp.arange(count) * step + step**3) % 1
