"""cᵀPc at the fitted variances: the leverage of a fitted row, or the error of a predicted mean."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxrob.mixed import blocks
from jaxrob.mixed.blocks import Layout
from jaxrob.mixed.kernel import Model, Parameters
from jaxrob.mixed.prediction import Rows
from jaxrob.mixed.problem import Problem
from jaxrob.mixed.spectrum import Spectrum
from jaxrob.numerics.compiling import compiled
from jaxrob.numerics.padding import bucket, pad


def quadratic_forms(model: Model, fitted: Parameters, rows: Rows) -> NDArray:
    """cᵀPc for each row, where c has no effects for a level that is new."""
    problem, coordinates = model.problem, model.coordinates
    layout, count, size = problem.layout, len(rows.fixed), bucket(len(rows.fixed))
    parts: list[list[NDArray]] = [[] for _ in layout.levels]
    levels = [np.zeros(count, int)] * len(parts)
    for term, i, transform in zip(
        problem.terms, coordinates.term_order, coordinates.terms, strict=True
    ):
        columns, levels[term.factor] = rows.random[i]
        parts[term.factor].append((levels[term.factor] >= 0)[:, None] * columns @ transform)
    for (inner, outer), parents in layout.parents.items():
        if ((levels[inner] >= 0) & (parents[levels[inner]] != levels[outer])).any():
            raise ValueError(
                "A row puts a nested level in another outer level than it was fitted in, so its "
                "mean has no standard error. Correct the row, or give the inner level a new "
                "label."
            )
    columns_by_factor = [*map(np.hstack, parts), rows.fixed @ coordinates.fixed]
    wanted = replace(
        layout,
        columns=[pad(columns, size) for columns in columns_by_factor],
        levels=[pad(np.maximum(level, 0).astype(np.int32), size) for level in levels],
    )
    return np.asarray(_inverse(problem, fitted.spectra, wanted).leverage)[:count]


@compiled()
def _inverse(problem: Problem, spectra: list[Spectrum], wanted: Layout) -> blocks.Inverse:
    products = blocks.cross_products(problem.layout, jnp.ones(len(problem.real)))
    factors = blocks.factorise(
        problem.layout, products, problem.by_factor([s.covariance for s in spectra])
    )
    return blocks.selected_inverse(wanted, factors)


def effect_errors(model: Model, fitted: Parameters) -> list[NDArray]:
    """For each term, the root mean squared error of its levels' effects, from Σ − ΣMΣ."""
    problem, errors = model.problem, []
    information = jax.device_get(_inverse(problem, fitted.spectra, problem.layout).information)
    for term, covariance, transform in zip(
        problem.terms, fitted.covariances, model.coordinates.terms, strict=True
    ):
        loading = np.linalg.solve(transform, covariance) / fitted.sigma
        left = covariance - loading.T @ term.of(information)[..., term.span] @ loading
        errors.append(np.sqrt(problem.bounds.variance * np.maximum(left.diagonal(0, 1, 2), 0.0)))
    return errors


def mean_variances(model: Model, fitted: Parameters, rows: Rows) -> NDArray:
    """The squared error of each row's predicted mean, given its levels.

    A robust fit's is the classical one times g_e. A new level adds the variance of its effects.
    """
    variances = (
        model.problem.bounds.variance * fitted.sigma**2 * quadratic_forms(model, fitted, rows)
    )
    for i, covariance in zip(model.coordinates.term_order, fitted.covariances, strict=True):
        columns, levels = rows.random[i]
        variances += (levels < 0) * np.sum((columns @ covariance) * columns, axis=1)
    return np.asarray(variances)
