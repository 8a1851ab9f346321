"""Influence functions, and the weight that a rule gives each row."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from numpy.typing import NDArray

from jaxrob.inference import kernel, pivots
from jaxrob.inference.information import of_equations, outlyingness, relative_pull
from jaxrob.inference.kernel import Solved
from jaxrob.inference.objective import Function, Objective
from jaxrob.inference.pivots import Pivot
from jaxrob.inference.scored import Scored
from jaxrob.inference.search import distance_from_centre
from jaxrob.inference.source import Source
from jaxrob.numerics.compiling import compiled
from jaxrob.numerics.matrices import scaled_inverse
from jaxrob.numerics.padding import bucket, pad
from jaxrob.scores.checking import supremum
from jaxrob.scores.rules import PowerRule

_PROBED_ROWS = 128


@dataclass(frozen=True)
class Robustness:
    """What a fit's front needs to say how each row moves it."""

    objective: Objective
    solved: Solved
    source: Source

    def weights(self) -> pd.Series:
        """From 1 for a row that counts in full, towards 0."""
        modelled, rule = self.source.require_model("Observation weights"), self.source.rule
        if isinstance(rule, PowerRule):
            weight = modelled.function(Scored.weight, rule)
            values = each(self.objective, weight, self.solved.theta)
        else:
            values = _pull(self.objective, self.solved.theta)
        return pd.Series(np.array(values)[: len(self.source.index)], self.source.index)

    def influence(self, data: Any) -> pd.DataFrame:
        """IF = −(K/n)⁻¹s."""
        rows, index = self._rows(data)
        changes = np.array(_influence(self.objective, self.solved, rows))[: len(index)]
        space = self.objective.space
        return pd.DataFrame(space.reported(changes), index, space.labels)

    def root_influence(self, pivot: Pivot, value: float, data: Any) -> pd.Series:
        """The influence function of the pivot at ψ = ``value``."""
        rows, index = self._rows(data)
        changes = _root_influence(self.objective, self.solved, pivot, value, rows)
        return pd.Series(np.array(changes)[: len(index)], index)

    def root_influence_bound(self, pivot: Pivot, value: float) -> float:
        """Its supremum over the response, at the rows whose covariates are most extreme."""
        modelled = self.source.require_model("The supremum of the influence")
        rows = jax.device_get(self.objective.data)
        probe = modelled.function(Scored.probes, self.source.rule)
        covariates = [np.zeros(len(self.objective.weights))]
        covariates += [column for name, column in rows.items() if name != modelled.response]
        distances = np.asarray(
            compiled()(distance_from_centre)(covariates, self.objective.weights[None] > 0)
        )
        # One row of each pattern of covariates.
        table = np.column_stack([-distances, *covariates])[: len(self.source.index)]
        chosen = np.unique(table, axis=0, return_index=True)[1][:_PROBED_ROWS]
        some = self.objective.take(lambda column: np.asarray(column)[chosen])
        responses = np.asarray(each(some, probe, self.solved.theta))
        probes = jax.tree.map(
            lambda column: np.repeat(column, responses.shape[1], axis=0), some.data
        )
        probes[modelled.response] = responses.reshape(-1, *responses.shape[2:])
        changes = _root_influence(self.objective, self.solved, pivot, value, probes)
        return float(supremum(np.reshape(changes, responses.shape[:2]).T).max())

    def _rows(self, data: Any) -> tuple[Any, pd.Index]:
        if self.objective.pairs is not None:
            raise ValueError("A pairwise fit has no influence function for single rows.")
        if data is None:
            return self.objective.data, self.source.index
        rows, index = self.source.read(data)
        return jax.tree.map(lambda column: pad(column, bucket(len(index)), column[-1]), rows), index


@compiled()
def each(objective: Objective, function: Function, theta: NDArray) -> Any:
    """`Objective.each`, compiled."""
    return objective.each(function, jnp.asarray(theta))


@compiled()
def _pull(objective: Objective, theta: Array) -> Array:
    if objective.functions.log_density is None:
        return jnp.ones_like(objective.weights)
    outlying = outlyingness(objective, theta) if objective.functions.tail else jnp.zeros(())
    return relative_pull(objective, theta, outlying)


@compiled()
def _influence(objective: Objective, solved: Solved, rows: Any) -> Array:
    others = replace(objective, data=rows)
    if objective.functions.equations is None:
        scores = others.scores(objective.functions.loss, solved.theta)
    else:
        slopes, products = of_equations(objective, solved.theta)
        values = others.each(objective.functions.equations, solved.theta)[:, 0]
        scores = values @ scaled_inverse(products) @ slopes
    return -jnp.sum(objective.weights) * scores @ solved.information.naive.T


@compiled()
def _root_influence(
    objective: Objective, solved: Solved, pivot: Pivot, value: Array, rows: Any
) -> Array:
    """Add the rows at weight zero, and differentiate the whole analysis in the case weights."""
    count, added = len(objective.weights), len(jax.tree.leaves(rows)[0])
    data = jax.tree.map(lambda old, new: jnp.concatenate([old, new]), objective.data, rows)
    clusters = objective.clusters
    if clusters is not None:
        own = len(clusters.repeats) + jnp.arange(added)
        clusters = replace(
            clusters,
            codes=jnp.append(clusters.codes, own),
            repeats=jnp.pad(clusters.repeats, (0, added)),
        )

    def root(weights: Array) -> Array:
        widened = replace(objective, data=data, weights=weights, clusters=clusters, samples=None)
        settled = kernel.settle(widened, solved.eta, solved.outcome)._replace(
            outcome=solved.outcome
        )
        return pivots.value_at(widened, settled, pivot, value)

    slopes = jax.grad(root)(jnp.pad(objective.weights, (0, added)))
    return jnp.sum(objective.weights) * slopes[count:] - objective.weights @ slopes[:count]
