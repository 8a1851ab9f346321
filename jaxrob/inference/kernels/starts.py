"""The stages of a search, and the rows whose likelihood each one fits to make a start.

Three starts are always tried: all rows, the half that these suit best, and the half nearest the
centre of the data. Small random subsets follow only if those do not agree.

None of these attends to a small level of a factor, which outliers can capture or strand. So where
rejected rows hold most of what is known about some direction, one more start mends that. It is
the fit of least absolute deviations, which gives each level its median however few rows it has.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrob.inference.kernels.locations import plausibility
from jaxrob.inference.kernels.minima import KEPT
from jaxrob.inference.kernels.sum_of_losses import SumOfLosses
from jaxrob.inference.kernels.units import Rows
from jaxrob.numerics.arrays import TINY, PyTree
from jaxrob.numerics.order import middling
from jaxrob.numerics.select import is_code

_SUBSETS = 16  # each is small, so that most likely one of them has no outlier
_SPARE_ROWS = 3  # of a subset, beyond the parameters, so that it is seldom fitted exactly
_SUITED_MARGIN = 3.0  # in log density below the median row's; for a normal, about 2.5 σ
_ROWS_FOR_CENTRE = 256  # that place the middle of a column well enough to choose a half
_ROWS_FOR_TYPICAL = 2048  # that place the middle of the responses well enough to break a tie
_REJECTED_COUNT_FOR = 0.01  # so that a level whose rows are all rejected still has a leverage
_STRANDED = 0.45  # the rejected rows' share of a direction; just under a half, to take in a tie
_BEND = 2.0  # in median deviances; beyond it a row pulls no harder
_LEAST_COUNT_DEVIANCE = 0.5  # half of some counts may lie on their centres


class Origin(IntEnum):
    """Where a stage starts."""

    LAST_STAGE = 0
    INIT = 1
    LIKELIHOOD = 2  # its minimum for all the rows
    LEADER = 3  # the best end so far
    SEED = 4  # a minimum for a subsample


class Task(IntEnum):
    """What a stage minimises: the likelihood of some rows, or else the rule."""

    RULE = 0
    ALL = 1
    BEST_HALF = 2  # the rows that the stage's start suits best
    SUITED = 3  # those, and any that are not much worse
    CENTRE = 4
    SUBSET = 5
    # These mend. Each weighs all the rows, and a row of high leverage less.
    SQUARES = 6
    DEVIATIONS = 7  # which is repeated until its weights settle
    NEAREST = 8  # which leaves a median between two rows for the more typical one


class Stage(NamedTuple):
    """One minimisation."""

    origin: Origin
    task: Task
    max_steps: int  # a refit from nearby needs few, and a descent that takes many is collapsing


_FROM_SEEDS = KEPT * [Stage(Origin.SEED, Task.RULE, max_steps=150)]
_ALWAYS = [
    Stage(Origin.INIT, Task.ALL, max_steps=300),
    Stage(Origin.LAST_STAGE, Task.RULE, max_steps=150),
    # From the half that the likelihood suits best.
    Stage(Origin.LIKELIHOOD, Task.BEST_HALF, max_steps=12),
    Stage(Origin.LAST_STAGE, Task.BEST_HALF, max_steps=6),
    Stage(Origin.LAST_STAGE, Task.SUITED, max_steps=6),
    Stage(Origin.LAST_STAGE, Task.RULE, max_steps=150),
    # From the half nearest the centre, which bad leverage cannot mask.
    Stage(Origin.LIKELIHOOD, Task.CENTRE, max_steps=60),
    Stage(Origin.LAST_STAGE, Task.SUITED, max_steps=6),
    Stage(Origin.LAST_STAGE, Task.RULE, max_steps=150),
]
_FROM_SUBSET = [
    Stage(Origin.LIKELIHOOD, Task.SUBSET, max_steps=40),
    Stage(Origin.LAST_STAGE, Task.BEST_HALF, max_steps=12),
    Stage(Origin.LAST_STAGE, Task.SUITED, max_steps=6),
    Stage(Origin.LAST_STAGE, Task.RULE, max_steps=70),
]
_IF_IN_DOUBT = [Stage(Origin.INIT, Task.RULE, max_steps=300), *_SUBSETS * _FROM_SUBSET]
_MENDING = [
    Stage(Origin.LEADER, Task.SQUARES, max_steps=6),
    Stage(Origin.LAST_STAGE, Task.DEVIATIONS, max_steps=6),
    *4 * [Stage(Origin.LAST_STAGE, Task.NEAREST, max_steps=6)],
    Stage(Origin.LAST_STAGE, Task.SUITED, max_steps=6),
    Stage(Origin.LAST_STAGE, Task.RULE, max_steps=150),
]
_PARTS = [_FROM_SEEDS, _ALWAYS, _IF_IN_DOUBT, _MENDING]
STAGES = np.array([stage for part in _PARTS for stage in part])
# Where each part begins, after the seeds.
ALWAYS, IF_IN_DOUBT, MENDING, END = np.cumsum([len(part) for part in _PARTS]).tolist()


class Mending(NamedTuple):
    """What the stages that mend learn from the leader."""

    is_needed: Array
    weights: Array  # for each row, in inverse proportion to its leverage among the fitted rows
    moves_centres: Array  # for each parameter


@dataclass(frozen=True)
class Starts:
    """Chooses the rows for each stage. Each sample keeps its share."""

    objective: SumOfLosses
    rows: Rows
    typicality: Array  # of each response: 1 at the middle of them all, and towards 0 far out

    @classmethod
    def of(cls, objective: SumOfLosses) -> Starts:
        """For a robust rule's objective."""
        rows = objective.units
        assert isinstance(rows, Rows)
        if objective.locations is None:
            return cls(objective, rows, jnp.ones_like(rows.weights))
        stride = (len(rows.weights) // _ROWS_FOR_TYPICAL) | 1
        is_real = rows.weights[::stride] > 0
        distances = jnp.abs(rows.outcomes - middling(1.0 * rows.outcomes[::stride], is_real))
        spread = middling(distances[::stride], is_real) + TINY
        return cls(objective, rows, jax.lax.rsqrt(1 + jnp.minimum(distances / spread, 1e6) ** 2))

    def weights(self, stage: Array, task: Array, theta: Array, mending: Mending) -> Array:
        """Of the rows, in the stage that starts from ``theta``."""
        ways = [lambda: self.rows.weights, lambda: self._chosen(stage, task, theta)]
        if self.objective.locations is not None:
            ways.append(lambda: self._softened(task, theta) * mending.weights)
        return jax.lax.switch(1 * (task > int(Task.ALL)) + (task >= int(Task.SQUARES)), ways)

    def nothing_to_mend(self) -> Mending:
        """Until there is a leader."""
        moves = jnp.ones(self.objective.space.size, bool)
        return Mending(jnp.array(False), self.rows.weights, moves)

    def mending(self, theta: Array) -> Mending:
        """For the leader ``theta``."""
        assert self.objective.locations is not None
        rows = self.rows
        fitted = plausibility(self.objective.locations.standings(rows, theta).deviance)
        moves = self.objective.locations.moves(rows, theta)
        hat = moves.hat(rows.weights * jnp.maximum(fitted, _REJECTED_COUNT_FOR))
        # In these axes the fitted rows' information is nearly the identity.
        rejected = hat.sum_of_squares(rows.weights * (1 - fitted))
        margin = _STRANDED / (1 - _STRANDED) * jnp.eye(len(theta)) - rejected
        mean_leverage = len(theta) / jnp.sum(rows.weights)
        return Mending(
            is_needed=~jnp.isfinite(jnp.linalg.cholesky(margin)[-1, -1]),
            weights=rows.weights * jnp.minimum(mean_leverage / hat.leverages, 1.0),
            moves_centres=jnp.diag(hat.products) > 0,
        )

    def _chosen(self, stage: Array, task: Array, theta: Array) -> Array:
        assert self.objective.density is not None
        log_density = self.objective.density.log_density
        rows = self.rows
        samples = rows.memberships
        ranks = jax.lax.cond(
            is_code(task, Task.CENTRE),
            lambda: distance_from_centre(rows.data, samples),
            lambda: -rows.each(log_density, theta),
        )
        # With (n + p + 1)/2 rows, a half cannot be fitted exactly.
        spare = len(theta) // len(samples)
        margin = _SUITED_MARGIN * is_code(task, Task.SUITED)
        is_in_half = ranks <= _by_row(middling(ranks, samples, spare), samples) + margin

        chance = (len(theta) + _SPARE_ROWS) / _by_row(jnp.sum(samples, axis=1), samples)
        is_in_subset = _scramble(stage, len(ranks)) <= chance
        return rows.weights * jnp.where(is_code(task, Task.SUBSET), is_in_subset, is_in_half)

    def _softened(self, task: Array, theta: Array) -> Array:
        """The weights of one round of reweighted least squares, whatever the fitted spread."""
        locations = self.objective.locations
        assert locations is not None
        deviances = locations.standings(self.rows, theta).deviance
        least = _LEAST_COUNT_DEVIANCE if locations.is_discrete else TINY
        usual = jnp.maximum(middling(deviances, self.rows.weights > 0, len(theta)), least)
        nearness = 1 / (1 + deviances / (_BEND * usual))
        weights = jnp.where(is_code(task, Task.DEVIATIONS), jnp.sqrt(nearness), 1.0)
        return jnp.where(is_code(task, Task.NEAREST), self.typicality * nearness**2, weights)


def _by_row(values: Array, samples: Array) -> Array:
    """Each sample's value, along the last axis, for each of its rows."""
    return jnp.sum(jnp.where(samples, values[..., None], 0.0), axis=-2)


def distance_from_centre(data: PyTree, samples: Array) -> Array:
    """Each row's squared distance from the middles of the columns, in their own robust units."""
    leaves = [leaf.reshape(len(leaf), -1).astype(float) for leaf in jax.tree.leaves(data)]
    columns = jnp.concatenate(leaves, axis=1).T
    # Every row counts where there are several samples, as one of them may be small.
    some = slice(None, None, (columns.shape[1] // _ROWS_FOR_CENTRE) | 1 if len(samples) == 1 else 1)

    def middles(values: Array) -> Array:
        return _by_row(middling(values[:, None, some], samples[:, some]), samples)

    deviations = jnp.abs(columns - middles(columns))
    spreads = middles(deviations)
    return jnp.sum((deviations / jnp.where(spreads > 0, spreads, jnp.inf)) ** 2, axis=0)


def _scramble(stage: Array, count: int) -> Array:
    """Evenly spread numbers in (0, 1), in an order that differs by stage; cheap to compile."""
    step = jnp.sqrt(stage + np.pi)  # irrational, so its multiples never repeat
    return (jnp.arange(count) * step + step**3) % 1
