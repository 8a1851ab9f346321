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
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrob.inference.equations import solve_equations
from jaxrob.inference.objective import Objective
from jaxrob.numerics.newton import Minimum, Outcome, expand, minimise
from jaxrob.numerics.order import middling
from jaxrob.numerics.select import choose

FITS_TOO_FEW = len(Outcome)  # one more way to fail
_SUBSETS = 16
_CENTRAL = 0.01
_SEARCHED_UNITS = 512

# A stage is where it starts, which rows it fits, and the most Newton steps that it may take.
_GO_ON, _FROM_INIT, _FROM_LIKELIHOOD = range(3)
_ALL, _BEST_HALF, _SUITED, _CENTRE, _SUBSET, _RULE = range(6)
_ALWAYS = [
    *[(_FROM_INIT, _ALL, 300), (_GO_ON, _RULE, 150)],
    *[(_FROM_LIKELIHOOD, _BEST_HALF, 12), (_GO_ON, _BEST_HALF, 6)],
    *[(_GO_ON, _SUITED, 6), (_GO_ON, _RULE, 150)],
    *[(_FROM_LIKELIHOOD, _CENTRE, 60), (_GO_ON, _SUITED, 6), (_GO_ON, _RULE, 150)],
]
_RANDOM = [
    *[(_FROM_LIKELIHOOD, _SUBSET, 40), (_GO_ON, _BEST_HALF, 12)],
    *[(_GO_ON, _SUITED, 6), (_GO_ON, _RULE, 70)],
]
_STAGES = np.array([*_ALWAYS, (_FROM_INIT, _RULE, 300), *_RANDOM * _SUBSETS])


class _State(NamedTuple):
    stage: Array
    point: Array
    likelihood: Array  # the likelihood's minimum
    best: Minimum
    agreed: Array


def descend(objective: Objective, start: Array) -> Minimum:
    """The minimum that ``start`` leads to."""
    bounded = objective.space.bounded
    if objective.functions.equations is not None:
        return solve_equations(objective, start)
    found = minimise(objective.terms, start, bounded=bounded, expansion=objective.expansion)
    return _judged(objective, found)


def search(objective: Objective, start: Array) -> Minimum:
    """The estimate, in unconstrained parameters."""
    if objective.functions.log_density is None:
        return descend(objective, start)
    count, wanted = len(objective.weights), max(_SEARCHED_UNITS, 30 * len(start))
    if count <= 4 * wanted:
        return _from_many_starts(objective, start)

    # A parameter that the subsample does not inform keeps the value that the likelihood gives it.
    start = minimise(
        lambda eta: _likelihood(objective, objective.weights, eta),
        start,
        bounded=objective.space.bounded,
        expansion=lambda eta: objective.total(
            lambda block: expand(lambda at: _likelihood(block, block.weights, at), eta)
        ),
        enough=lambda _, gain, __: gain < 1e-3 * jnp.sum(objective.weights),
    ).point
    rows = _subsample(objective.weights, wanted)
    some = objective.take(lambda values: values[rows])
    found = _from_many_starts(some.resampled(jnp.ones(wanted)), start, partial=True)
    return descend(
        objective, jnp.where(found.outcome == int(Outcome.CONVERGED), found.point, start)
    )


def _subsample(weights: Array, size: int) -> Array:
    """A unit from each equal share of the total weight, placed so as to follow no period."""
    places = (np.arange(size) + np.random.default_rng(0).random(size)) / size
    totals = jnp.cumsum(weights)
    return jnp.searchsorted(totals, places * totals[-1])


def _likelihood(objective: Objective, weights: Array, eta: Array) -> Array:
    theta = objective.space.constrain(eta)
    return -weights * jnp.where(
        weights > 0, objective.each(objective.functions.log_density, theta), 0.0
    )


def _samples(objective: Objective) -> Array:
    """Which real units each sample has, along the last axis."""
    real = objective.weights > 0
    return real[None] if objective.samples is None else real & objective.samples.T


def _judged(objective: Objective, found: Minimum) -> Minimum:
    if objective.functions.tail is None:
        return found
    tails = objective.each(objective.functions.tail, objective.space.constrain(found.point))
    surplus = objective.weights * jnp.where(tails >= _CENTRAL, 1.0, -1.0)
    too_few = jnp.any(jnp.sum(_samples(objective) * surplus, axis=1) < 0)
    return found._replace(outcome=jnp.where(too_few, FITS_TOO_FEW, found.outcome))


def _from_many_starts(objective: Objective, start: Array, partial: bool = False) -> Minimum:
    space, samples = objective.space, _samples(objective)
    distance = distance_from_centre(objective.data, samples)
    free = _informed(objective, start) if partial else None

    def chosen_rows(stage: Array, rows: Array, point: Array) -> Array:
        lack = -objective.each(objective.functions.log_density, space.constrain(point))
        rank = jnp.where(rows == _CENTRE, distance, lack)
        kept = rank <= _by_unit(middling(rank, samples), samples) + 3.0 * (rows == _SUITED)
        share = (len(start) + 3) / _by_unit(jnp.sum(samples, axis=1), samples)
        kept = jnp.where(rows == _SUBSET, _scramble(stage, len(rank)) <= share, kept)
        return objective.weights * (kept | (rows == _ALL))

    def fit_stage(state: _State) -> _State:
        origin, rows, max_steps = jnp.asarray(_STAGES)[state.stage]
        # A ready-made model's start is only a guess at the likelihood's minimum.
        init = start if objective.has_init else state.likelihood
        point = jnp.stack([state.point, init, state.likelihood])[origin]
        by_rule, had_one = rows == _RULE, state.best.outcome == int(Outcome.CONVERGED)
        weights = jax.lax.cond(
            by_rule, lambda: objective.weights, lambda: chosen_rows(state.stage, rows, point)
        )
        likelihood, rough = (
            functools.partial(_likelihood, objective, weights),
            0.05 * jnp.sum(weights),
        )

        def enough(target: Array, gain: Array, hessian: Array) -> Array:
            """A start need only be rough. A descent that heads for the best minimum can stop."""
            gap = target - state.best.point
            returns = had_one & (jnp.sum(gap * hessian * gap[:, None]) < 0.1 * gain)
            return jnp.where(by_rule, returns, gain < rough)

        found = minimise(
            lambda eta: jax.lax.cond(by_rule, objective.terms, likelihood, eta),
            point,
            bounded=space.bounded,
            free=free,
            max_steps=max_steps,
            expansion=lambda eta: jax.lax.cond(
                by_rule, lambda: expand(objective.terms, eta), lambda: expand(likelihood, eta)
            ),
            enough=enough,
        )
        known = ~by_rule | (found.outcome == int(Outcome.FAR_ENOUGH))
        found = jax.lax.cond(known, lambda: found, lambda: _judged(objective, found))
        valid, first = found.outcome == int(Outcome.CONVERGED), state.stage == 1
        gap, tolerance = found.value - state.best.value, 1e-9 * jnp.abs(found.value)
        better = first | (~known & valid & (~had_one | (gap < -tolerance)))
        return _State(
            state.stage + 1,
            found.point,
            jnp.where(state.stage == 0, found.point, state.likelihood),
            choose(better, found, state.best),
            state.agreed & (known | (valid & (first | (jnp.abs(gap) <= tolerance)))),
        )

    nothing = Minimum(start, jnp.zeros(()), jnp.array(int(Outcome.OUT_OF_STEPS)))
    return jax.lax.while_loop(
        lambda state: state.stage < jnp.where(state.agreed, len(_ALWAYS), len(_STAGES)),
        fit_stage,
        _State(jnp.array(0), start, start, nothing, jnp.array(True)),
    ).best


def _informed(objective: Objective, start: Array) -> Array:
    """The parameters that a subsample can tell from the earlier ones. It may lack a rare level."""
    scores = objective.scores(objective.functions.log_density, objective.space.constrain(start))
    if objective.space.basis is None:
        return jnp.any(scores != 0, axis=0)
    left = jnp.abs(jnp.diag(jnp.linalg.qr(scores, mode="r")))
    return left > 1e-6 * jnp.linalg.norm(scores, axis=0)


def _by_unit(values: Array, samples: Array) -> Array:
    """Each sample's value, along the last axis, for each of its units."""
    return jnp.sum(jnp.where(samples, values[..., None], 0.0), axis=-2)


def distance_from_centre(data: Any, samples: Array) -> Array:
    """Each row's squared distance from the middles of the columns, in their own robust units."""
    leaves = [leaf.reshape(len(leaf), -1).astype(float) for leaf in jax.tree.leaves(data)]
    columns = jnp.concatenate(leaves, axis=1).T
    deviations = jnp.abs(columns - _by_unit(middling(columns[:, None], samples), samples))
    spreads = _by_unit(middling(deviations[:, None], samples), samples)
    return jnp.sum((deviations / jnp.where(spreads > 0, spreads, jnp.inf)) ** 2, axis=0)


def _scramble(stage: Array, count: int) -> Array:
    """Evenly spread numbers in (0, 1), in an order that differs by stage; cheap to compile."""
    step = jnp.sqrt(stage + np.pi)
    return (jnp.arange(count) * step + step**3) % 1
