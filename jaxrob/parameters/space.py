"""The layout of the parameters: the user's names and arrays, θ, and the unconstrained η."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike, NDArray

from jaxrob.checks import FitError
from jaxrob.numerics.arrays import Values, for_kernel, namespace
from jaxrob.numerics.compiling import compiled
from jaxrob.numerics.newton import Quadratic
from jaxrob.numerics.ranges import Range
from jaxrob.parameters.structures import Structure


class Block(NamedTuple):
    """One of the user's numbers or arrays."""

    path: tuple[str, ...]  # its keys in nested dicts
    shape: tuple[int, ...]
    structure: Structure | None = None

    @property
    def name(self) -> str:
        """Like "mix.shares"."""
        return ".".join(map(str, self.path))

    @property
    def indices(self) -> list[tuple[int, ...]]:
        """Of the elements that are reported."""
        return list(np.ndindex(self.shape)) if self.structure is None else self.structure.indices

    def label(self, index: tuple[int, ...]) -> str:
        """Like ``b[0]``."""
        return f"{self.name}[{','.join(map(str, index))}]" if index else self.name


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Space:
    """The layout of the parameters, in the order of ``init``.

    `reported` turns the engine's θ into the elements that the user sees. They differ where an array
    has a structure, and where a formula's nearly collinear columns are whitened by a ``basis``. A
    *position* counts those elements, and a *coordinate* the numbers in θ.
    """

    blocks: tuple[Block, ...] = field(metadata={"static": True})
    lows: tuple[float, ...] = field(metadata={"static": True})  # of the coordinates
    highs: tuple[float, ...] = field(metadata={"static": True})
    basis: Array | None = None  # an upper triangle, which never mixes bounded parameters
    # Coefficients that have no finite estimate. Those in θ only stand in for their combinations.
    undetermined: tuple[str, ...] = field(default=(), metadata={"static": True})

    @functools.cached_property
    def labels(self) -> list[str]:
        """A name for each element."""
        return [block.label(index) for block in self.blocks for index in block.indices]

    @property
    def coordinate_labels(self) -> list[str]:
        """A name for each coordinate, which a structure's all share."""
        labels: list[str] = []
        for block, positions, coordinates in self._spans():
            count = coordinates.stop - coordinates.start
            labels += count * [block.name] if block.structure else self.labels[positions]
        return labels

    @property
    def bounded(self) -> NDArray:
        """Which coordinates have a bound."""
        return self._ranges.is_bounded

    @property
    def size(self) -> int:
        """The number of coordinates."""
        return len(self.lows)

    @property
    def has_structures(self) -> bool:
        """Whether the elements are other than linear in θ."""
        return any(block.structure for block in self.blocks)

    @property
    def unnamed(self) -> Space:
        """Without what no kernel reads."""
        if self.has_structures:
            return replace(self, blocks=tuple(block._replace(path=()) for block in self.blocks))
        return replace(self, blocks=(Block((), (self.size,)),), undetermined=())

    def named(self, elements: Values, ones: float = 1.0) -> dict[str, Any]:
        """The last axis as the dict that users' functions take. See `Structure.arranged`."""
        tree: dict[str, Any] = {}
        for block, positions, _ in self._spans():
            own = elements[..., positions]
            *outer, last = block.path
            branch = functools.reduce(lambda parent, key: parent.setdefault(key, {}), outer, tree)
            if block.structure is None:
                branch[last] = own.reshape(elements.shape[:-1] + block.shape)
            else:
                branch[last] = block.structure.arranged(own, ones)
        return tree

    def reported(self, theta: Values) -> Values:
        """The user's elements."""
        xp = namespace(theta)
        if self.has_structures:
            parts = [
                block.structure.elements(theta[span]) if block.structure else theta[span]
                for block, _, span in self._spans()
            ]
            return xp.concatenate(parts)
        return theta if self.basis is None else theta @ xp.asarray(self.basis).T

    def from_reported(self, values: Values) -> Values:
        """The inverse of the ``basis``, for a vector or the columns of a matrix."""
        if self.basis is None:
            return values
        xp = namespace(values)
        return xp.linalg.solve(xp.asarray(self.basis), values)

    def contrasts(self, theta: Any) -> Array:
        """A row ∂ψ/∂θ for each element ψ."""
        if self.has_structures:
            return _slopes(self.unnamed, theta)
        return for_kernel(np.eye(self.size)) if self.basis is None else self.basis

    def for_users(self, theta: Values) -> dict[str, Any]:
        """θ as the dict that users' functions take."""
        return self.named(self.reported(theta)) | dict.fromkeys(self.undetermined, np.nan)

    def placeholders(self) -> dict[str, Array]:
        """Parameters of the right shapes, for seeing what a function reads."""
        return self.named(jnp.ones(len(self.labels)))

    def positions(self, name: str) -> list[int]:
        """The elements that a parameter's name, or one element's label, stands for."""
        if name in self.undetermined:
            raise FitError(f"{name!r} has no finite estimate, as the data are separated.")
        if name in self._positions:
            return list(self._positions[name])
        labels = self.labels
        raise ValueError(f"There is no parameter {name!r}. Use one of {', '.join(labels[:20])}.")

    @functools.cached_property
    def _positions(self) -> dict[str, list[int]]:
        found = {}
        for block, span, _ in self._spans():
            for position, index in enumerate(block.indices, span.start):
                found[block.label(index)] = [position]
                if block.structure:  # whose matrices are symmetric
                    found[block.label(index[::-1])] = [position]
            found[block.name] = list(range(span.start, span.stop))
        return found

    def position(self, name: str) -> int:
        """The one element that ``name`` stands for."""
        first, *others = self.positions(name)
        if others:
            raise ValueError(
                f"{name!r} is an array. Name one element, like {self.labels[first]!r}."
            )
        return first

    @functools.cached_property
    def coordinates(self) -> NDArray:
        """Each element's own, or −1 for one of a structure."""
        found = np.full(len(self.labels), -1)
        for block, positions, span in self._spans():
            if block.structure is None:
                found[positions] = np.arange(span.start, span.stop)
        return found

    def ranges_at(self, positions: Any) -> Range:
        """The bounds of some elements."""
        bounds = np.array([self.lows, self.highs]).T[self.coordinates]
        for block, span, _ in self._spans():
            if block.structure is not None:
                bounds[span] = block.structure.element_bounds
        return Range(*bounds[positions].T)

    def select(self, values: Mapping[str, Any]) -> tuple[NDArray, Array]:
        """The positions and values of some elements. Values that are known must be inside."""
        if not len(values):
            raise ValueError(
                f"No parameter is named. Give a dict like {{{self.labels[0]!r}: 0.0}}."
            )
        positions = []
        parts = []
        for name, value in flattened_names(values).items():
            where = self.positions(name)
            if (structure := self._structures.get(name)) and np.ndim(value):
                # Its other elements follow from these, and would count twice in a test.
                where = where[: len(structure.coordinate_bounds)]
                value = structure.elements(coordinates_of(name, structure, value))[: len(where)]
            if np.size(value) not in (1, len(where)):
                raise ValueError(f"{name!r} has {len(where)} elements, not {np.size(value)}.")
            if not isinstance(value, jax.core.Tracer):
                lows, highs = self.ranges_at(where)
                numbers_inside(name, value, np.min(lows), np.max(highs))
            positions += where
            parts.append(jnp.broadcast_to(jnp.ravel(jnp.asarray(value, dtype=float)), len(where)))
        return np.array(positions), jnp.concatenate(parts)

    def replaced(self, theta: Array, values: Mapping[str, ArrayLike] | None) -> Array:
        """θ with other values for some parameters. A structure has to be replaced whole."""
        if values is None:
            return theta
        theta = jnp.asarray(theta)
        plain = flattened_names(values)
        for block, _, span in self._spans():
            if block.structure and block.name in plain:
                array = plain.pop(block.name)
                theta = theta.at[span].set(coordinates_of(block.name, block.structure, array))
        if len(values) and not plain:
            return theta
        positions, new = self.select(plain)
        if (is_bound := self.coordinates[positions] < 0).any():
            label = self.labels[positions[is_bound.argmax()]]
            raise ValueError(f"{label!r} cannot change alone. Give its whole array.")
        if self.basis is None:
            return theta.at[self.coordinates[positions]].set(new)
        change = jnp.zeros_like(theta).at[positions].set(new - self.reported(theta)[positions])
        return theta + self.from_reported(change)

    def theta_of(self, params: Mapping[str, Any]) -> Array:
        """The inverse of `for_users`. It is NaN where a structure does not hold."""
        given = flattened_names(params)
        parts = []
        for block in self.blocks:
            if block.name not in given or jnp.size(given[block.name]) != np.prod(block.shape):
                raise ValueError(f"params needs a value of shape {block.shape} for {block.name!r}.")
            array = jnp.asarray(given[block.name], float).reshape(block.shape)
            parts.append(block.structure.coordinates(array) if block.structure else array.ravel())
        return self.from_reported(jnp.concatenate(parts))

    @property
    def _structures(self) -> dict[str, Structure | None]:
        return {block.name: block.structure for block in self.blocks}

    def _spans(self) -> Iterator[tuple[Block, slice, slice]]:
        """Each block, with its positions and its coordinates."""
        positions = coordinates = slice(0, 0)
        for block in self.blocks:
            count = len(block.indices)
            free = len(block.structure.coordinate_bounds) if block.structure else count
            positions = slice(positions.stop, positions.stop + count)
            coordinates = slice(coordinates.stop, coordinates.stop + free)
            yield block, positions, coordinates

    def constrain(self, eta: Values) -> Values:
        """θ from η."""
        return self._ranges.from_line(eta)

    def unconstrain(self, theta: Values) -> Values:
        """η from θ. Each is increasing in the other."""
        return self._ranges.to_line(theta)

    def expansion(self, in_theta: Callable[[Array], Quadratic], eta: Array) -> Quadratic:
        """A sum to second order in η, from the same in θ."""
        found = in_theta(self.constrain(eta))
        if not self.bounded.any():
            return found
        stretch, bend = jax.jvp(self.stretch, (eta,), (jnp.ones_like(eta),))
        hessian = (
            stretch * found.hessian * stretch[:, None] + np.eye(self.size) * found.gradient * bend
        )
        return found._replace(gradient=stretch * found.gradient, hessian=hessian)

    def stretch(self, eta: Array) -> Array:
        """dθ/dη. Each element of θ depends on its own element of η alone."""
        return jax.jvp(self.constrain, (eta,), (jnp.ones_like(eta),))[1]

    @property
    def _ranges(self) -> Range:
        return Range(np.array(self.lows), np.array(self.highs))


@compiled()
def _slopes(space: Space, theta: Array) -> Array:
    return jax.jacfwd(space.reported)(theta)


def flattened_names(values: Mapping[Any, Any]) -> dict[Any, Any]:
    """Nested dicts as one, with names like "mix.shares"."""
    flat: dict[Any, Any] = {}
    for name, value in values.items():
        if isinstance(value, Mapping):
            flat |= {f"{name}.{key}": leaf for key, leaf in flattened_names(value).items()}
        else:
            flat[name] = value
    return flat


def coordinates_of(name: str, structure: Structure, value: Any) -> NDArray:
    """Of a user's array, if it has that structure."""
    array = numbers_inside(name, value, -np.inf, np.inf)
    if array.shape != structure.shape or not structure.admits(array):
        raise ValueError(f"{name!r} is {array.tolist()}. Give {structure.demand}.")
    return structure.coordinates(array)


def numbers_inside(name: str, value: Any, low: float, high: float) -> NDArray:
    """A user's value as an array, if it lies strictly between the bounds."""
    try:
        numbers = np.array(value, dtype=float)
    except TypeError, ValueError:
        raise ValueError(f"{name!r} is {value!r}. Give a number or an array of numbers.") from None
    if not ((low < numbers) & (numbers < high)).all():
        raise ValueError(f"{name!r} is {value}. Give a value strictly between {low} and {high}.")
    return numbers
