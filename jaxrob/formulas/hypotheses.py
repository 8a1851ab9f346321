"""Type III hypotheses: a term's coefficients are zero, when each factor's contrasts sum to zero."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from jaxrob.formulas.aliasing import Aliasing
from jaxrob.formulas.fixed import FixedPart
from jaxrob.formulas.matrices import ModelMatrix
from jaxrob.formulas.nesting import Nesting, nestings
from jaxrob.formulas.terms import Term, term_label

_NEGLIGIBLE = 1e-8  # a singular value of a matrix with unit columns that is only rounding


def term_hypotheses(fixed: FixedPart) -> dict[str, NDArray]:
    """Contrasts of the coefficients for each term. One that cannot be tested has none."""
    matrix = fixed.matrix
    recoded = _recoded(matrix, nestings(matrix))[fixed.counted]
    aliasing = Aliasing.of(recoded, matrix.names)
    if aliasing.kept.sum() != len(fixed.names):  # as when only the inner factor has a slope
        recoded = _recoded(matrix, [])[fixed.counted]
        aliasing = Aliasing.of(recoded, matrix.names)
    axes, triangle = np.linalg.qr(recoded[:, aliasing.kept])
    counted = fixed.values[fixed.counted]
    change = np.linalg.solve(triangle, axes.T @ counted)  # from β to the recoded β

    terms = list(matrix.spans)
    owners = np.concatenate(
        [np.full(span.stop - span.start, t) for t, span in enumerate(matrix.spans.values())]
    )
    kept = owners[aliasing.kept]
    dropped = owners[~aliasing.kept]
    hypotheses = {}
    for t, term in enumerate(terms):
        # A term that was dropped whole is out of the model, and is in no other term's way.
        rivals = np.isin(dropped, kept) & (dropped != t)
        free = _unconfounded(aliasing.relations[np.ix_(kept == t, rivals)])
        if len(free) < free.shape[1] and _is_marginal(term, [terms[k] for k in set(kept)]):
            free = free[:0]  # an empty cell leaves a main effect without its average
        if term:
            contrasts = free @ change[kept == t]
            own = owners[fixed.aliasing.kept] == t
            hypotheses[term_label(term)] = _in_own_coefficients(contrasts, own)
    return hypotheses


def _recoded(matrix: ModelMatrix, nested: list[Nesting]) -> NDArray:
    """A nested factor's contrasts sum to zero within each level of the factor that holds it."""
    variables = dict(matrix.variables)
    parents = {nesting.inner.node: nesting.parents for nesting in nested}
    for factor in matrix.factors:
        family = parents.get(factor.node, np.zeros(len(factor.levels)))
        siblings = family[:, None] == family
        means = siblings @ factor.contrasts / siblings.sum(axis=1, keepdims=True)
        variables[factor.node] = replace(factor, contrasts=factor.contrasts - means)
    values = {node: variable.values for node, variable in variables.items()}
    return replace(matrix, variables=variables).assemble(values, len(matrix.values))


def _unconfounded(relations: NDArray) -> NDArray:
    """The combinations of a term's coefficients that no column of another term can imitate."""
    relations = relations[:, relations.any(axis=0)]
    if not relations.size:
        return np.eye(len(relations))
    directions, sizes, _ = np.linalg.svd(relations / np.linalg.norm(relations, axis=0))
    return directions.T[np.sum(sizes > _NEGLIGIBLE) :]


def _is_marginal(term: Term, others: list[Term]) -> bool:
    return any(set(term) < set(other) for other in others)


def _in_own_coefficients(contrasts: NDArray, own: NDArray) -> NDArray:
    """The df depend a little on the basis. Take lmerTest's, in the term's own coefficients."""
    block = contrasts[:, own]
    is_regular = 0 < len(block) == own.sum() and np.linalg.matrix_rank(block) == len(block)
    return np.linalg.solve(block, contrasts) if is_regular else contrasts
