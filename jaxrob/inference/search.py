"""Which minimum is the estimate.

A robust score can have several minima, and can fall without bound as a scale shrinks onto a few
points. The estimate is the lowest interior minimum that fits at least half of the observations. A
bare loss or a likelihood takes the minimum that its start leads to.

Each start is a likelihood fit to some of the rows, refitted to the rows that it suits. Three are
always tried: all rows, the half that these suit best, and the half nearest the centre of the data.
Small random subsets follow only if those three do not agree.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrob.inference.objective import Objective
from jaxrob.numerics.newton import Minimum, Outcome, expand, minimise
from jaxrob.numerics.order import rough_median
from jaxrob.numerics.select import choose

FITS_TOO_FEW = len(Outcome)  # one more way to fail
_SUBSETS = 16
_CENTRAL = 0.01

# A stage is where it starts, which rows it fits, and the most Newton steps that it may take.
_GO_ON, _FROM_INIT, _FROM_LIKELIHOOD = range(3)
_ALL, _BEST_HALF, _SUITED, _CENTRE, _SUBSET, _RULE = range(6)
_ALWAYS = [
    *[(_FROM_INIT, _ALL, 200), (_GO_ON, _RULE, 100)],
    *[
        (_FROM_LIKELIHOOD, _BEST_HALF, 8),
        (_GO_ON, _BEST_HALF, 4),
        (_GO_ON, _SUITED, 4),
        (_GO_ON, _RULE, 100),
    ],
    *[(_FROM_LIKELIHOOD, _CENTRE, 40), (_GO_ON, _SUITED, 4), (_GO_ON, _RULE, 100)],
]
_RANDOM = [
    (_FROM_LIKELIHOOD, _SUBSET, 30),
    (_GO_ON, _BEST_HALF, 8),
    (_GO_ON, _SUITED, 4),
    (_GO_ON, _RULE, 50),
]
_STAGES = np.array([*_ALWAYS, (_FROM_INIT, _RULE, 200), *_RANDOM * _SUBSETS])


class _State(NamedTuple):
    stage: Array
    point: Array
    likelihood: Array  # the likelihood's minimum
    best: Minimum
    agreed: Array


def search(objective: Objective, start: Array) -> Minimum:
    """The estimate, in unconstrained parameters."""
    space = objective.space
    if objective.log_density is None:
        return minimise(objective.terms, start, bounded=space.bounded)
    real, distance = objective.weights > 0, _distance_from_centre(objective)

    def fit_stage(state: _State) -> _State:
        origin, rows, max_steps = jnp.asarray(_STAGES)[state.stage]
        point = jnp.stack([state.point, start, state.likelihood])[origin]
        lack = -objective.each(objective.log_density, space.constrain(point))
        rank = jnp.select(
            [rows == _CENTRE, rows == _SUBSET], [distance, _scramble(state.stage, real)], lack
        )
        limit = jnp.select(
            [rows == _ALL, rows == _SUBSET],
            [jnp.inf, (len(start) + 3) / jnp.sum(real)],
            rough_median(rank, real) + 3.0 * (rows == _SUITED),
        )

        def likelihood(eta: Array) -> Array:
            values = objective.each(objective.log_density, space.constrain(eta))
            return -objective.weighted(jnp.where(rank <= limit, values, 0.0))

        by_rule = rows == _RULE
        found = minimise(
            lambda eta: jax.lax.cond(by_rule, objective.terms, likelihood, eta),
            point,
            bounded=space.bounded,
            max_steps=max_steps,
            expansion=lambda eta: jax.lax.cond(
                by_rule, lambda: expand(objective.terms, eta), lambda: expand(likelihood, eta)
            ),
        )
        if objective.tail is not None:
            fitted = objective.each(objective.tail, space.constrain(found.point)) >= _CENTRAL
            too_few = 2 * jnp.sum(objective.weighted(fitted)) < jnp.sum(objective.weights)
            found = found._replace(outcome=jnp.where(too_few, FITS_TOO_FEW, found.outcome))
        valid, had_one = (m.outcome == int(Outcome.CONVERGED) for m in (found, state.best))
        gap, tolerance = found.value - state.best.value, 1e-9 * jnp.abs(found.value)
        first = state.stage == 1
        better = first | (by_rule & valid & (~had_one | (gap < -tolerance)))
        return _State(
            state.stage + 1,
            found.point,
            jnp.where(state.stage == 0, found.point, state.likelihood),
            choose(better, found, state.best),
            state.agreed & (~by_rule | (valid & (first | (jnp.abs(gap) <= tolerance)))),
        )

    nothing = Minimum(start, jnp.zeros(()), jnp.array(int(Outcome.OUT_OF_STEPS)))
    return jax.lax.while_loop(
        lambda state: state.stage < jnp.where(state.agreed, len(_ALWAYS), len(_STAGES)),
        fit_stage,
        _State(jnp.array(0), start, start, nothing, jnp.array(True)),
    ).best


def _distance_from_centre(objective: Objective) -> Array:
    """Each row's squared distance from the medians of the columns, in their own robust units."""
    real = objective.weights > 0
    columns = [
        leaf.reshape(len(real), -1).astype(float) for leaf in jax.tree.leaves(objective.data)
    ]
    table = jnp.concatenate(columns, axis=1)
    medians = jax.vmap(rough_median, in_axes=(1, None))
    deviations = jnp.abs(table - medians(table, real))
    spreads = medians(deviations, real)
    return jnp.sum((deviations / jnp.where(spreads > 0, spreads, jnp.inf)) ** 2, axis=1)


def _scramble(stage: Array, real: Array) -> Array:
    """Evenly spread numbers in (0, 1), in an order that differs by stage; cheap to compile."""
    step = jnp.sqrt(stage + np.pi)
    return (jnp.cumsum(real) * step + step**3) % 1
