"""From the user's matrices to the kernels' `Problem`, and the maps between their coordinates.

Rows are weighted, sorted and padded, and columns are whitened, so that the kernels see the same
numbers whatever the order of the rows or the units of the covariates.
"""

from itertools import combinations

import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxrob.formulas.aliasing import Aliasing, triangle_of
from jaxrob.mixed.kernels.blocks import Layout
from jaxrob.mixed.kernels.patterns import Patterned
from jaxrob.mixed.kernels.problem import Coordinates, Problem, Term
from jaxrob.mixed.kernels.structures import Unstructured
from jaxrob.mixed.setup.cells import with_cells
from jaxrob.mixed.setup.frame import Frame, FrameTerm
from jaxrob.mixed.setup.tuning import RESIDUAL, Tuning
from jaxrob.numerics.arrays import for_kernel
from jaxrob.numerics.order import lexical_order
from jaxrob.numerics.padding import bucket, pad
from jaxrob.tables.groups import Grouping

MAX_DENSE_ENTRIES = 150_000_000  # 1.2 GB, of which a fit holds several copies
_NEGLIGIBLE = 1e-9  # beside 1, in whitened columns, is only rounding


def build_problem(frame: Frame, tuning: Tuning, sorts: bool = True) -> tuple[Problem, Coordinates]:
    """Lay the model out for blocked elimination. Sorting the rows pays only in a robust fit."""
    groupings, parents, root = _elimination_order(frame)
    rows = len(frame.table)
    size = bucket(rows)
    counts = [bucket(grouping.count) for grouping in groupings]
    widths = [len(frame.effects(grouping.name)) for grouping in groupings]
    _refuse_too_dense(groupings, np.multiply(counts, widths), root)
    _refuse_too_wide(frame, groupings, widths)

    order = _row_order(frame, groupings) if sorts else np.arange(rows)
    root_weights = np.sqrt(frame.weights[order])
    x, fixed_transform = _orthonormal(
        frame.fixed.values.take(order, axis=0) * root_weights[:, None]
    )
    if rows <= x.shape[1] + 1:
        raise ValueError(
            f"{rows} rows are too few for {x.shape[1]} fixed effects. Use fewer terms."
        )

    def padded(values: NDArray, length: int = size) -> Array:
        return for_kernel(pad(values, length))

    levels = [grouping.codes[order].astype(np.int32) for grouping in groupings]
    columns = []
    terms = []
    transforms = []
    term_order = []
    for factor, grouping in enumerate(groupings):
        parts: list[NDArray] = []
        for place, term in enumerate(frame.terms):
            if term.grouping is not grouping:
                continue
            z, transform = _whiten(term, term.values.take(order, axis=0) * root_weights[:, None])
            ranks, unseen = _visible_directions(term, z, x, levels[factor], counts[factor])
            bounds = tuning.bounds(grouping.name, z.shape[1])
            structure = (
                Patterned.of(transform, *term.pattern)
                if term.pattern
                else Unstructured(bounds.size)
            )
            start = sum(part.shape[1] for part in parts)
            terms.append(
                Term(factor, start, bounds, structure, for_kernel(ranks), for_kernel(unseen))
            )
            parts.append(z)
            transforms.append(for_kernel(transform))
            term_order.append(place)
        columns.append(padded(np.hstack(parts)))

    layout = Layout(
        columns=[*columns, padded(x)],
        levels=list(map(padded, levels)),
        parents={pair: padded(parent, counts[pair[0]]) for pair, parent in parents.items()},
        counts=(*counts, 1),
        root=root,
    )
    bounds = tuning.bounds(RESIDUAL, 1)
    problem = Problem(
        with_cells(layout, rows),
        terms,
        bounds,
        real=padded(np.ones(rows, bool)),
        free=padded(np.einsum("ij,ij->i", x, x) < 1 - _NEGLIGIBLE),
        uniform=all(term.bounds.variance == bounds.variance for term in terms),
    )
    constant = root_weights @ x
    has_intercept = np.abs(x @ constant / root_weights - 1).max() < _NEGLIGIBLE
    coordinates = Coordinates(
        order=for_kernel(np.concatenate([order, np.arange(rows, size)])),
        offset=padded(frame.offset[order]),
        root_weights=padded(root_weights),
        fixed=for_kernel(fixed_transform),
        terms=transforms,
        constant=for_kernel(constant * has_intercept),
        term_order=tuple(term_order),
    )
    return problem, coordinates


def level_sums(values: NDArray, levels: NDArray, count: int) -> NDArray:
    """The sums of each column within each level."""
    return np.stack([np.bincount(levels, column, count) for column in values.T], axis=1)


def level_products(left: NDArray, right: NDArray, levels: NDArray, count: int) -> NDArray:
    """leftᵀ·right within each level."""
    return np.stack([level_sums(c[:, None] * right, levels, count) for c in left.T], axis=1)


def _elimination_order(frame: Frame) -> tuple[list[Grouping], dict[tuple[int, int], NDArray], int]:
    """The chain of nested factors with most effects, then the others; its parents; its length."""
    groupings = sorted(frame.groupings.values(), key=lambda g: (-g.count, g.name))
    effects = [g.count * len(frame.effects(g.name)) for g in groupings]
    pairs = combinations(range(len(groupings)), 2)
    nesting = {(i, j): groupings[i].parents_in(groupings[j]) for i, j in pairs}
    chains: list[list[int]] = []
    for j in range(len(groupings)):
        inner: list[list[int]] = [[]] + [chains[i] for i in range(j) if nesting[i, j] is not None]
        chains.append([*max(inner, key=lambda chain: sum(effects[i] for i in chain)), j])
    for (i, j), parents in nesting.items():
        if parents is not None and groupings[i].count == groupings[j].count:
            _refuse_same_effects(frame, groupings[i], groupings[j])
    chain = max(chains, key=lambda chain: sum(effects[i] for i in chain))
    ordered = [groupings[i] for i in chain] + [g for i, g in enumerate(groupings) if i not in chain]
    links = {
        (a, b): np.asarray(nesting[chain[a], chain[b]])
        for a, b in combinations(range(len(chain)), 2)
    }
    return ordered, links, len(chain)


def _refuse_same_effects(frame: Frame, first: Grouping, second: Grouping) -> None:
    if set(frame.effects(first.name)) & set(frame.effects(second.name)):
        raise ValueError(
            f"{first.name!r} and {second.name!r} group the rows in the same way, so their "
            "variances cannot be told apart. Keep one of them."
        )


def _refuse_too_dense(groupings: list[Grouping], effects: NDArray, root: int) -> None:
    entries = effects.sum() * effects[root:].sum()
    if entries > MAX_DENSE_ENTRIES:
        crossed = ", ".join(f"{g.name!r} ({g.count:,} levels)" for g in groupings[root:])
        raise ValueError(
            f"Crossing {groupings[0].name!r} ({groupings[0].count:,} levels) with {crossed} needs "
            f"a dense block of {entries:,} entries, and the limit is {MAX_DENSE_ENTRIES:,}. Merge "
            "rare levels, or fit a part of the data."
        )


def _refuse_too_wide(frame: Frame, groupings: list[Grouping], widths: list[int]) -> None:
    """Each level has a block for its own effects, and one that links them to the coefficients."""
    for grouping, width in zip(groupings, widths, strict=True):
        entries = grouping.count * width * (width + len(frame.fixed.names))
        if entries > MAX_DENSE_ENTRIES:
            raise ValueError(
                f"The {grouping.count:,} levels of {grouping.name!r}, with {width:,} effects each "
                f"and {len(frame.fixed.names):,} coefficients, need {entries:,} entries, and the "
                f"limit is {MAX_DENSE_ENTRIES:,}. Use fewer terms."
            )


def _row_order(frame: Frame, groupings: list[Grouping]) -> NDArray:
    """An order that depends on the design alone, so that each row always meets the same draws."""
    matrices = [frame.fixed.values, *(term.values for term in frame.terms)]
    keys = [g.codes for g in groupings] + [c for m in matrices for c in m.T] + [frame.weights]
    return lexical_order([key for key in keys if (key != key[0]).any()])


def _orthonormal(values: NDArray) -> tuple[NDArray, NDArray]:
    """Orthonormal columns ``values @ transform``, and that upper-triangular transform."""
    transform = np.linalg.inv(triangle_of(values))
    return values @ transform, transform


def _whiten(term: FrameTerm, values: NDArray) -> tuple[NDArray, NDArray]:
    aliasing = Aliasing.of(values, term.names)
    if not aliasing.kept.all():
        raise ValueError(
            f"The random effect {term.names[aliasing.kept.argmin()]!r} of {term.grouping.name!r} "
            "is zero, or a linear combination of the others in its term. Drop it from the term."
        )
    z, transform = _orthonormal(values)
    return z * term.grouping.count**0.5, transform * term.grouping.count**0.5


def _visible_directions(
    term: FrameTerm, z: NDArray, x: NDArray, levels: NDArray, count: int
) -> tuple[NDArray, NDArray]:
    """The rank of each level's design beyond the fixed effects, and the projection on the rest."""
    own = level_products(z, z, levels, count)
    shared = level_products(z, x, levels, count)
    values, vectors = np.linalg.eigh(own - shared @ shared.mT)
    hidden = values <= _NEGLIGIBLE * np.trace(own, axis1=1, axis2=2)[:, None]
    unseen = (vectors * hidden[:, None, :]) @ vectors.mT
    if np.linalg.eigvalsh(unseen.mean(axis=0))[-1] > 1 - _NEGLIGIBLE:
        name = term.grouping.name
        raise ValueError(
            f"The fixed effects already fit each level of {name!r} its own "
            f"{' or '.join(term.names)}, so that variance cannot be estimated. Use {name!r} as "
            "fixed or as random, not both."
        )
    ranks = (~hidden).sum(axis=1)
    if ranks.sum() >= len(z):
        raise ValueError(
            f"{term.grouping.name!r} has as many effects ({', '.join(term.names)} for each level) "
            "as rows, so their variance cannot be told from the residual's. Use a simpler term."
        )
    return ranks.astype(np.int32), unseen
