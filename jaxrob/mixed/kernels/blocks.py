"""Blocked elimination of the mixed-model equations, and the entries of their inverse that matter.

Effects are held as *loads* a, with b = Σa for a factor's relative covariance Σ, and the system is
(E + ZᵀWZ·Σ) a = right side. Nothing is divided by Σ, so a singular one needs no care. The fixed
effects are one more factor, with one level, Σ = I and E = 0.

Factors that nest are eliminated in turn, each level on its own. The crossed factors and the fixed
effects form one last dense stage, the root. A list of `Effects` has an array of shape
(levels, effects, right sides) for each factor, the fixed effects last.
"""

import functools
from dataclasses import dataclass, field
from itertools import accumulate, combinations_with_replacement
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrob.mixed.kernels.links import Cells, Link, add_up, take
from jaxrob.numerics.matrices import inner, inverse, matmul, outer, row_sums, stored

Effects = list[Array]
Blocks = dict[tuple[int, int], Array]  # by pair of stages, for each level of the earlier one

_DENSE_EFFECTS = 256  # in the root, from which its cubic cost outweighs a pass over the rows
MANY_ROWS = 2**17  # from which a fit takes seconds


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Layout:
    """The model matrices, by factor: the nested ones from finest to coarsest, then the crossed."""

    columns: list[Array]  # (rows, effects) for each factor, then for the fixed effects
    levels: list[Array]  # each row's level
    # For two nested factors, the later one's level for each of the earlier's.
    parents: dict[tuple[int, int], Array]
    counts: tuple[int, ...] = field(metadata={"static": True})  # of levels, ending in 1
    root: int = field(metadata={"static": True})  # the number of nested factors
    cells: Cells | None = None  # if the only nested factor's link to the root is sparse

    @property
    def fixed(self) -> int:
        """The index of the fixed effects among the factors."""
        return len(self.levels)

    @property
    def spans(self) -> dict[int, slice]:
        """Where each factor of the root lies in it."""
        factors = range(self.root, self.fixed + 1)
        ends = list(accumulate(self.counts[f] * self.columns[f].shape[1] for f in factors))
        return dict(zip(factors, map(slice, [0, *ends], ends, strict=False), strict=False))

    @property
    def is_dense(self) -> bool:
        """Whether a factorisation costs as much as dozens of solves."""
        return self.spans[self.fixed].start > _DENSE_EFFECTS

    @property
    def is_large(self) -> bool:
        """Whether a fit takes seconds."""
        return self.is_dense or len(self.columns[-1]) > MANY_ROWS

    def predict(self, effects: Effects) -> Array:
        """Xβ + Zb, of shape (rows, right sides)."""
        total = matmul(self.columns[-1], effects[-1][0])
        for columns, level, effect in zip(self.columns, self.levels, effects, strict=False):
            total += matmul(columns[:, None, :], take(effect, level))[:, 0]
        return total

    def gather(self, values: Array) -> Effects:
        """Zᵀ·values and Xᵀ·values: the transpose of `predict`."""
        return [self._total(f, values) for f in range(self.fixed + 1)]

    def _total(self, factor: int, values: Array) -> Array:
        if factor == self.fixed:
            return inner(self.columns[factor], values)[None]
        return add_up(outer(self.columns[factor], values), self.levels[factor], self.counts[factor])

    def join(self, effects: Effects) -> list[Array]:
        """From an array for each factor to one for each stage."""
        flat = [e.reshape(e.shape[0] * e.shape[1], e.shape[2]) for e in effects[self.root :]]
        return [*effects[: self.root], jnp.concatenate(flat)]

    def split(self, root: Array) -> Effects:
        """The rows of a root array, by factor."""
        return [
            root[span].reshape(self.counts[f], self.columns[f].shape[1], root.shape[1])
            for f, span in self.spans.items()
        ]

    def link(self, stage: int, later: int) -> Link:
        """From a nested stage to a later one."""
        if later < self.root:
            return Link(self.parents[stage, later], self.counts[later])
        return self.cells or Link(None, self.spans[self.fixed].stop)


def _spread(blocks: Array) -> Array:
    """A stack of blocks as one block-diagonal matrix."""
    count, size, _ = blocks.shape
    same = jnp.eye(count, dtype=bool)[:, None, :, None]
    return jnp.where(same, blocks[:, :, None, :], 0.0).reshape(count * size, count * size)


def cross_products(layout: Layout, weights: Array) -> Blocks:
    """[Z, X]ᵀ·diag(weights)·[Z, X], without its structural zeros."""
    root = layout.root
    factors = range(layout.fixed + 1)

    @functools.cache
    def product(f: int, g: int) -> Array:
        weighted = weights[:, None] * layout.columns[g]
        if g < root or g in (f, layout.fixed):
            return layout._total(f, weighted)
        rows = layout.counts[f]
        across = layout.counts[g]
        cell = layout.levels[f] * across + layout.levels[g]
        cells = add_up(outer(layout.columns[f], weighted), cell, rows * across)
        cells = cells.reshape(rows, across, *cells.shape[1:]).swapaxes(1, 2)
        return cells.reshape(rows, cells.shape[1], -1)

    def border(f: int) -> Array:
        if layout.cells is None:
            return jnp.concatenate([product(f, g) for g in factors[root:]], axis=-1)
        others = weights[:, None] * jnp.hstack(layout.columns[root:])
        return layout.cells.total(layout.columns[f], others)

    def dense(f: int, g: int) -> Array:
        if f == g:
            return _spread(product(f, f))
        return dense(g, f).T if f > g else jax.lax.collapse(product(f, g), 0, 2)

    blocks = {pair: product(*pair) for pair in combinations_with_replacement(range(root), 2)}
    blocks |= {(f, root): border(f) for f in range(root)}
    blocks[root, root] = jnp.block([[dense(f, g) for g in factors[root:]] for f in factors[root:]])
    return blocks


def scale(covariances: list[Array], loads: Effects) -> Effects:
    """The effects b = Σa."""
    return [*map(matmul, covariances, loads, strict=False), loads[-1]]


def _scale_root(layout: Layout, covariances: list[Array], root: Array) -> Array:
    effects = scale(covariances[layout.root :], layout.split(root))
    return jnp.concatenate([jax.lax.collapse(effect, 0, 2) for effect in effects])


class Factorisation(NamedTuple):
    """The system after elimination. G is a stage's own cross product when its turn comes."""

    covariances: list[Array]
    own: list[Array]  # G
    pivots: list[Array]  # (E + GΣ)⁻¹
    borders: Blocks  # the pivot times the cross product with a later stage


def factorise(
    layout: Layout, products: Blocks, covariances: list[Array], curvatures: Effects | None = None
) -> Factorisation:
    """Eliminate each stage in turn. ``curvatures`` holds E for each level, by default I."""
    root = layout.root
    products = dict(products)
    if curvatures is None:
        curvatures = [
            jnp.broadcast_to(np.eye(len(covariance)), (count, *covariance.shape))
            for count, covariance in zip(layout.counts, covariances, strict=False)
        ]
    pivots = []
    borders = {}
    for stage in range(root):
        covariance = covariances[stage]
        later = range(stage + 1, root + 1)
        block = curvatures[stage] + matmul(products[stage, stage], covariance)
        pivot = stored(inverse(block))
        pivots.append(pivot)
        links = {g: layout.link(stage, g) for g in later}
        for g, link in links.items():
            border = matmul(link.aligned(pivot), products[stage, g])
            if len(covariance) > 1:
                # Refine: a large Σ would magnify the rounding of a level with too few rows.
                left = products[stage, g] - matmul(link.aligned(block), border)
                border += matmul(link.aligned(pivot), left)
            borders[stage, g] = stored(border)
        for f, g in combinations_with_replacement(later, 2):
            effect = matmul(covariance, borders[stage, g])
            products[f, g] -= links[f].up_with_border(products[stage, f], effect)
    system = _scale_root(layout, covariances, products[root, root]).T
    for f, span in list(layout.spans.items())[:-1]:
        system += jnp.pad(_spread(curvatures[f]), (span.start, len(system) - span.stop))
    own = [products[stage, stage] for stage in range(root + 1)]
    return Factorisation(covariances, own, [*pivots, inverse(system)], borders)


def solve(layout: Layout, system: Factorisation, right: Effects) -> Effects:
    """The loads that solve the system."""
    root = layout.root
    sides = layout.join(right)
    for stage in range(root):
        scaled = matmul(system.covariances[stage], sides[stage])
        for g in range(stage + 1, root + 1):
            sides[g] -= layout.link(stage, g).up(system.borders[stage, g], scaled)
    last = matmul(system.pivots[root], sides[root])
    loads = layout.split(last)
    effects = {root: _scale_root(layout, system.covariances, last)}
    for stage in reversed(range(root)):
        load = matmul(system.pivots[stage], sides[stage])
        for g, effect in effects.items():
            load -= layout.link(stage, g).times(system.borders[stage, g], effect)
        loads.insert(0, load)
        effects[stage] = matmul(system.covariances[stage], load)
    return loads


class SelectedInverse(NamedTuple):
    """What the scale equations and standard errors need of P, the inverse of the system."""

    leverage: Array  # h, for each row
    load_variances: Effects  # M = Zₖᵀ(I − H)Zₖ for each level, so that Qₖ = UᵀMU
    fixed_columns: Effects  # the columns of P for the fixed effects, as loads


def selected_inverse(layout: Layout, system: Factorisation) -> SelectedInverse:
    """Back-substitute for the entries of P where the cross products are not zero."""
    root = layout.root
    covariances = system.covariances
    fixed = layout.spans[layout.fixed]
    corner = _scale_root(layout, covariances, system.pivots[root])
    # Rounding cancels in a quadratic form only if both triangles carry it.
    entries = {(root, root): (corner + corner.T) / 2}
    crossed = zip(
        layout.split(system.pivots[root])[:-1], layout.split(system.own[root]), strict=False
    )
    load_variances = [jnp.sum(pivot[:, :, None] * own[:, None], axis=-1) for pivot, own in crossed]
    fixed_columns = layout.split(system.pivots[root][:, fixed])

    for stage in reversed(range(root)):
        covariance = covariances[stage]
        pivot = system.pivots[stage]
        later = range(stage + 1, root + 1)
        links = {g: layout.link(stage, g) for g in later}
        explained = jnp.zeros_like(pivot)
        for g, link in links.items():
            loads = jnp.zeros_like(system.borders[stage, g])
            for f in later:
                entry = links[min(f, g)].down(entries[min(f, g), max(f, g)])
                loads -= link.times_inverse(system.borders[stage, f], entry if f <= g else entry.mT)
            loads = stored(loads)
            entries[stage, g] = matmul(covariance, loads)
            explained -= link.within(loads, system.borders[stage, g])
        entries[stage, stage] = matmul(covariance, pivot + matmul(explained, covariance))
        load_variances.insert(0, matmul(pivot, system.own[stage]) - explained)
        fixed_columns.insert(0, links[root].last_columns(loads, fixed.stop - fixed.start))
    return SelectedInverse(_leverage(layout, entries), load_variances, fixed_columns)


def _leverage(layout: Layout, entries: Blocks) -> Array:
    root = layout.root
    spans = layout.spans
    x = layout.columns[-1]
    by_factor = dict(zip(spans, layout.split(entries[root, root]), strict=True))
    total = row_sums(matmul(x, by_factor[layout.fixed][0][:, spans[layout.fixed]]) * x)
    for f, level in enumerate(layout.levels):
        border = entries[f, root] if f < root else by_factor[f]
        for g in range(f, layout.fixed + 1):
            if g < root:
                entry = take(entries[f, g], level)
            elif f < root and layout.cells is not None:
                ends = np.cumsum([0] + [columns.shape[1] for columns in layout.columns[root:]])
                entry = layout.cells.at_rows(border, slice(ends[g - root], ends[g - root + 1]))
            elif g == layout.fixed:
                entry = take(border[..., spans[g]], level)
            else:
                cells = border[..., spans[g]].reshape(*border.shape[:2], layout.counts[g], -1)
                entry = cells[level, :, layout.levels[g]]
            form = matmul(matmul(layout.columns[f][:, None], entry), layout.columns[g][..., None])
            total += (1 if f == g else 2) * form[:, 0, 0]
    return total
