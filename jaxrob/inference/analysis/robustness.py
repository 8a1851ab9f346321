"""Influence functions, and the weight that a rule gives each row."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from jaxrob.inference.kernels import kernel
from jaxrob.inference.kernels.kernel import Solved
from jaxrob.inference.kernels.objective import Objective
from jaxrob.inference.kernels.starts import distance_from_centre
from jaxrob.inference.kernels.sum_of_losses import SumOfLosses
from jaxrob.inference.kernels.units import Clusters, Rows, Units, for_each
from jaxrob.inference.profiles.pivots import Pivot
from jaxrob.inference.setup.assembly import padded_rows
from jaxrob.inference.setup.scored import Scored
from jaxrob.inference.setup.source import Source
from jaxrob.numerics.arrays import PyTree
from jaxrob.numerics.compiling import compiled
from jaxrob.scores.checking import supremum
from jaxrob.scores.rules import PowerRule
from jaxrob.tables.columns import TableLike

_PROBED_ROWS = 128  # those with the most extreme covariates, where influence is largest


@dataclass(frozen=True)
class Robustness:
    """What a fit's front needs to say how each row moves it."""

    objective: Objective
    solved: Solved
    source: Source

    def weights(self) -> pd.Series:
        """From 1 for a row that counts in full, towards 0."""
        modelled = self.source.require_model("Observation weights")
        if isinstance(self.source.rule, PowerRule):
            weight = modelled.function(Scored.weight, self.source.rule)
            values = for_each(self.objective.units, weight, self.solved.theta)
        else:
            values = _pull(self.objective, self.solved.theta)
        return pd.Series(np.array(values)[: len(self.source.index)], self.source.index)

    def influence(self, data: TableLike) -> pd.DataFrame:
        """IF = −(K/n)⁻¹s."""
        rows, index = self._rows(data)
        changes = np.array(_influence(self.objective, self.solved, rows))[: len(index)]
        space = self.objective.space
        contrasts = np.asarray(space.contrasts(self.solved.theta))
        return pd.DataFrame(changes @ contrasts.T, index, space.labels)

    def root_influence(self, pivot: Pivot, value: float, data: TableLike) -> pd.Series:
        """The influence function of the pivot at ψ = ``value``."""
        rows, index = self._rows(data)
        changes = _root_influence(self.objective, self.solved, pivot, value, rows)
        return pd.Series(np.array(changes)[: len(index)], index)

    def root_influence_bound(self, pivot: Pivot, value: float) -> float:
        """Its supremum over the response, at the rows whose covariates are most extreme."""
        modelled = self.source.require_model("The supremum of the influence")
        extreme = self._extreme_rows()
        probe = modelled.function(Scored.probes, self.source.rule)
        responses = np.asarray(for_each(extreme, probe, self.solved.theta))
        rows, probes_each = responses.shape[:2]
        probes = jax.tree.map(lambda column: np.repeat(column, probes_each, axis=0), extreme.data)
        probes[modelled.response] = responses.reshape(-1, *responses.shape[2:])
        changes = _root_influence(self.objective, self.solved, pivot, value, probes)
        return float(supremum(np.reshape(changes, (rows, probes_each)).T).max())

    def _extreme_rows(self) -> Units:
        """One row for each pattern of covariates, from those farthest from their centre."""
        units = jax.device_get(self.objective.units)
        covariates = [np.zeros(len(units.weights))]  # for a model that has none
        covariates += [column for name, column in units.data.items() if name != units.response]
        distances = np.asarray(
            compiled()(distance_from_centre)(covariates, units.weights[None] > 0)
        )
        table = np.column_stack([-distances, *covariates])[: len(self.source.index)]
        _, firsts = np.unique(table, axis=0, return_index=True)
        return units.take(lambda column: column[firsts[:_PROBED_ROWS]])

    def _rows(self, data: TableLike) -> tuple[PyTree, pd.Index]:
        if self.objective.units.is_composite:
            raise ValueError("A pairwise fit has no influence function for single rows.")
        if data is None:
            return self.objective.units.data, self.source.index
        rows, index = self.source.read(data)
        return padded_rows(rows), index


@compiled()
def _pull(objective: SumOfLosses, theta: Array) -> Array:
    units = objective.units
    density = objective.density
    if density is None:
        return jnp.ones_like(units.weights)
    return density.relative_pull(objective.loss, units, theta, density.outlyingness(units, theta))


@compiled()
def _influence(objective: Objective, solved: Solved, rows: PyTree) -> Array:
    scores = objective.scores_of(replace(objective.units, data=rows), solved.theta)
    return jnp.sum(objective.units.weights) * solved.moves(scores)


@compiled()
def _root_influence(
    objective: Objective, solved: Solved, pivot: Pivot, value: Array, rows: PyTree
) -> Array:
    """Add the rows at weight zero, and differentiate the whole analysis in the case weights."""
    units = objective.units
    count = len(units.weights)
    added = len(jax.tree.leaves(rows)[0])
    data = jax.tree.map(lambda old, new: jnp.concatenate([old, new]), units.data, rows)
    clusters = units.clusters
    if clusters is not None:  # each new row is a cluster of its own
        codes = jnp.append(clusters.codes, len(clusters.repeats) + jnp.arange(added))
        clusters = Clusters(codes, jnp.pad(clusters.repeats, (0, added)))

    leverages = None
    if isinstance(units, Rows) and units.leverages is not None:
        leverages = jnp.pad(units.leverages, (0, added))

    def root(weights: Array) -> Array:
        rows = Rows(data, weights, clusters, units.response, leverages=leverages)
        widened = replace(objective, units=rows)
        settled = kernel.settle(widened, solved.eta, solved.status)
        # A new row may be impossible, which is no fault of the fit.
        return pivot.value_at(widened, settled._replace(status=solved.status), value)

    slopes = jax.grad(root)(jnp.pad(units.weights, (0, added)))
    return jnp.sum(units.weights) * slopes[count:] - units.weights @ slopes[:count]
