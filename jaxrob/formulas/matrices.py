"""Model matrices: the columns of each term, with each factor coded so that none repeats another."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxrob.formulas.syntax import Node
from jaxrob.formulas.terms import MOST_COLUMNS, Term, term_label
from jaxrob.formulas.variables import Factor, Variable, fit_variable
from jaxrob.tables.columns import Table, require_finite

INTERCEPT = "Intercept"
MOST_ENTRIES = 300_000_000  # 2.4 GB, of which a fit holds a few copies


class _Part(NamedTuple):
    """A variable within a product."""

    node: Node
    reduced: bool  # a factor's contrasts, in place of a column for each level


_Product = tuple[_Part, ...]


@dataclass(frozen=True, eq=False)
class ModelMatrix:
    """Named columns, and the recipe that builds the same ones for other rows."""

    values: NDArray
    names: list[str]
    spans: dict[Term, slice]  # the columns of each term
    variables: dict[Node, Variable]
    products: list[_Product]

    @classmethod
    def of(cls, terms: Sequence[Term], table: Table) -> ModelMatrix:
        """The matrix of some terms."""
        nodes = dict.fromkeys(node for term in terms for node in term)
        return cls.from_variables(terms, {node: fit_variable(node, table) for node in nodes}, table)

    @classmethod
    def from_variables(
        cls, terms: Sequence[Term], variables: dict[Node, Variable], table: Table
    ) -> ModelMatrix:
        """The same, for variables that have been evaluated."""
        names = list[str]()
        spans = {}
        products = []
        spanned = set[frozenset[_Part]]()
        for term in terms:
            start = len(names)
            _require_few(term, math.prod(len(variables[node].names(False)) for node in term))
            for product in _new_products(term, variables, spanned):
                products.append(product)
                names += _names(product, variables)
            _require_few(term, len(names))
            spans[term] = slice(start, len(names))
        if len(set(names)) < len(names):
            raise ValueError(f"Two columns are named {max(names, key=names.count)!r}. Rename one.")
        own = {node: variable.values for node, variable in variables.items()}
        values = _assemble(products, variables, own, len(table), len(names))
        is_product = [len(term) > 1 for term in terms]
        for span in itertools.compress(spans.values(), is_product):
            for name, column in zip(names[span], values.T[span], strict=True):
                require_finite(column, f"The formula's {name!r}", table.index)
        return cls(values, names, spans, variables, products)

    @property
    def factors(self) -> list[Factor]:
        """The variables that have levels."""
        return [variable for variable in self.variables.values() if isinstance(variable, Factor)]

    def rebuild(self, table: Table) -> NDArray:
        """The same columns for other rows."""
        values = {node: variable.read(table) for node, variable in self.variables.items()}
        return self.assemble(values, len(table))

    def assemble(self, values: Mapping[Node, NDArray], rows: int) -> NDArray:
        """The same columns for these values of the variables."""
        return _assemble(self.products, self.variables, values, rows, len(self.names))


def _new_products(
    term: Term, variables: Mapping[Node, Variable], spanned: set[frozenset[_Part]]
) -> list[_Product]:
    """What a term adds to the ``spanned`` pieces of the earlier ones.

    A factor is its contrasts plus a constant, so a term is a piece for each subset of its factors.
    A piece that lacks one factor joins the piece that has it, which then takes all of its levels.
    """
    choices = [
        [(_Part(node, True),), ()]
        if isinstance(variables[node], Factor)
        else [(_Part(node, False),)]
        for node in term
    ]
    pieces = [sum(chosen, ()) for chosen in itertools.product(*choices)]
    new = sorted((piece for piece in pieces if frozenset(piece) not in spanned), key=len)
    spanned.update(map(frozenset, new))
    products: list[_Product] = []
    for piece in new:
        while (match := _joinable(piece, products)) is not None:
            smaller, extra = match
            products.remove(smaller)
            piece = tuple(part._replace(reduced=False) if part == extra else part for part in piece)
        products.append(piece)
    return sorted(products, key=len)


def _joinable(piece: _Product, products: list[_Product]) -> tuple[_Product, _Part] | None:
    """A product that lacks just one reduced factor of ``piece``, and that factor."""
    for smaller in products:
        extra = set(piece) - set(smaller)
        if len(smaller) == len(piece) - 1 and len(extra) == 1 and (part := extra.pop()).reduced:
            return smaller, part
    return None


def _names(product: _Product, variables: Mapping[Node, Variable]) -> list[str]:
    """As in R, the first variable varies fastest."""
    each = [variables[node].names(reduced) for node, reduced in reversed(product)]
    return [":".join(reversed(names)) or INTERCEPT for names in itertools.product(*each)]


def _assemble(
    products: list[_Product],
    variables: Mapping[Node, Variable],
    values: Mapping[Node, NDArray],
    rows: int,
    width: int,
) -> NDArray:
    if rows * width > MOST_ENTRIES:
        raise ValueError(
            f"The model matrix has {rows:,} rows and {width:,} columns, and the limit is "
            f"{MOST_ENTRIES:,} entries. Use fewer terms, levels or rows."
        )
    columns = np.empty((width, rows))
    start = 0
    for product in products:
        parts = [variables[node].encode(values[node], reduced) for node, reduced in product]
        block = parts[0] if parts else np.ones((1, rows))
        with np.errstate(over="ignore", invalid="ignore"):  # reported afterwards, by name
            for part in parts[1:]:
                block = (part[:, None] * block).reshape(-1, rows)
        columns[start : start + len(block)] = block
        start += len(block)
    return columns.T


def _require_few(term: Term, count: int) -> None:
    if count > MOST_COLUMNS:
        raise ValueError(
            f"With {term_label(term)!r} the model has {count:,} columns or more, and the limit is "
            f"{MOST_COLUMNS:,}. Merge rare levels, or make it a random term of a mixed model."
        )
