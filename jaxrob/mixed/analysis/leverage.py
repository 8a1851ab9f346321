"""cᵀPc at the fitted variances: the leverage of a fitted row, or the error of a predicted mean."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxrob.mixed.analysis.prediction import MixedRows
from jaxrob.mixed.kernels import blocks
from jaxrob.mixed.kernels.blocks import Layout
from jaxrob.mixed.kernels.kernel import Prepared, Solved
from jaxrob.mixed.kernels.problem import Problem
from jaxrob.mixed.kernels.spectrum import Spectrum
from jaxrob.numerics.arrays import for_kernel
from jaxrob.numerics.compiling import compiled
from jaxrob.numerics.padding import bucket, pad


def relative_variances(prepared: Prepared, solved: Solved, rows: MixedRows) -> NDArray:
    """cᵀPc for each row, where c has no effects for a level that is new."""
    problem = prepared.problem
    coordinates = prepared.coordinates
    layout = problem.layout
    count = len(rows.fixed.table)
    size = bucket(count)
    parts: list[list[NDArray]] = [[] for _ in layout.levels]
    levels = [np.zeros(count, int)] * len(parts)
    for term, i, transform in zip(
        problem.terms, coordinates.term_order, coordinates.terms, strict=True
    ):
        columns, levels[term.factor] = rows.terms[i]
        parts[term.factor].append((levels[term.factor] >= 0)[:, None] * columns @ transform)
    for (inner, outer), parents in layout.parents.items():
        if ((levels[inner] >= 0) & (parents[levels[inner]] != levels[outer])).any():
            raise ValueError(
                "A row puts a nested level in another outer level than it was fitted in, so its "
                "mean has no standard error. Correct the row, or give the inner level a new "
                "label."
            )
    columns_by_factor = [*map(np.hstack, parts), rows.fixed.matrix @ coordinates.fixed]
    wanted = replace(
        layout,
        columns=[for_kernel(pad(columns, size)) for columns in columns_by_factor],
        levels=[for_kernel(pad(np.maximum(level, 0).astype(np.int32), size)) for level in levels],
        cells=None,  # as a new row may join levels that never met
    )
    return np.asarray(classical_inverse(problem, solved.spectra, wanted).leverage)[:count]


@compiled()
def classical_inverse(
    problem: Problem, spectra: list[Spectrum], wanted: Layout
) -> blocks.SelectedInverse:
    """For the ``wanted`` rows, from the fitted ones as their design weights count them."""
    layout = replace(problem.layout, cells=wanted.cells)
    products = blocks.cross_products(layout, problem.weighted(jnp.ones(len(problem.real))))
    system = blocks.factorise(layout, products, problem.by_factor([s.covariance for s in spectra]))
    return blocks.selected_inverse(wanted, system)


def effect_errors(prepared: Prepared, solved: Solved) -> list[NDArray]:
    """For each term, the root mean squared error of its levels' effects, from Σ − ΣMΣ."""
    problem = prepared.problem
    errors = []
    load_variances = jax.device_get(
        classical_inverse(problem, solved.spectra, problem.layout).load_variances
    )
    for term, covariance, transform in zip(
        problem.terms, solved.covariances, prepared.coordinates.terms, strict=True
    ):
        loading = np.linalg.solve(transform, covariance) / solved.sigma
        left = covariance - loading.T @ term.of(load_variances)[..., term.span] @ loading
        errors.append(np.sqrt(problem.bounds.variance * np.maximum(left.diagonal(0, 1, 2), 0.0)))
    return errors


def mean_variances(prepared: Prepared, solved: Solved, rows: MixedRows) -> NDArray:
    """The squared error of each row's predicted mean, given its levels.

    A robust fit's is the classical one times g_e. A new level adds the variance of its effects.
    """
    variances = (
        prepared.problem.bounds.variance
        * solved.sigma**2
        * relative_variances(prepared, solved, rows)
    )
    for i, covariance in zip(prepared.coordinates.term_order, solved.covariances, strict=True):
        columns, levels = rows.terms[i]
        variances += (levels < 0) * np.sum((columns @ covariance) * columns, axis=1)
    return np.asarray(variances)
