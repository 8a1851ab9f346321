"""Named, constrained and array parameters, as one vector θ and as one unconstrained vector η."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike, NDArray

from jaxrob.checks import FitError
from jaxrob.numerics.arrays import Values, for_kernel, namespace
from jaxrob.numerics.newton import Quadratic
from jaxrob.numerics.ranges import Range


@dataclass(frozen=True)
class BoundedStart:
    """A starting value, with the open interval that the parameter stays in."""

    low: float
    high: float
    start: ArrayLike


def positive(start: ArrayLike) -> BoundedStart:
    """A parameter, or an array of them, that stays above zero."""
    return BoundedStart(0.0, np.inf, start)


def between(low: float, high: float, start: ArrayLike) -> BoundedStart:
    """A parameter, or an array of them, that stays between two bounds. Either may be infinite."""
    return BoundedStart(low, high, start)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Space:
    """The layout of the parameters, in the order of ``init``.

    A formula's coefficients may be nearly collinear. The engine's θ then has those of whitened
    columns, and `reported` turns it into what the user sees. Bounded parameters are never mixed.
    """

    shapes: tuple[tuple[str, tuple[int, ...]], ...] = field(metadata={"static": True})
    lows: tuple[float, ...] = field(metadata={"static": True})
    highs: tuple[float, ...] = field(metadata={"static": True})
    basis: Array | None = None  # the reported parameters are this upper triangle times θ
    # Coefficients that have no finite estimate. Those in θ only stand in for their combinations.
    undetermined: tuple[str, ...] = field(default=(), metadata={"static": True})

    @functools.cached_property
    def labels(self) -> list[str]:
        """A name for each element, such as ``b[0]``."""
        return [
            f"{name}[{','.join(map(str, index))}]" if shape else name
            for name, shape in self.shapes
            for index in np.ndindex(shape)
        ]

    @property
    def bounded(self) -> NDArray:
        """Which elements have a bound."""
        return self._ranges.is_bounded

    @property
    def size(self) -> int:
        """The number of elements."""
        return len(self.lows)

    @property
    def unnamed(self) -> Space:
        """With all the elements in one vector."""
        return replace(self, shapes=(("", (self.size,)),), undetermined=())

    def named(self, vector: Values) -> dict[str, Values]:
        """The last axis of ``vector`` as the dict that users' functions take."""
        parts = {}
        start = 0
        for name, shape in self.shapes:
            end = start + math.prod(shape)
            parts[name] = vector[..., start:end].reshape(vector.shape[:-1] + shape)
            start = end
        return parts

    def reported(self, theta: Values) -> Values:
        """The user's parameters, along the last axis. It serves η too, and changes in either."""
        if self.basis is None:
            return theta
        return theta @ namespace(theta).asarray(self.basis).T

    def from_reported(self, values: Values) -> Values:
        """The inverse of `reported`, for a vector or the columns of a matrix."""
        if self.basis is None:
            return values
        xp = namespace(values)
        return xp.linalg.solve(xp.asarray(self.basis), values)

    @property
    def contrasts(self) -> Array:
        """A row ∂ψ/∂θ for each reported parameter ψ."""
        return for_kernel(np.eye(self.size)) if self.basis is None else self.basis

    def for_users(self, theta: Values) -> dict[str, Any]:
        """θ as the dict that users' functions take."""
        return self.named(self.reported(theta)) | dict.fromkeys(self.undetermined, np.nan)

    def placeholders(self) -> dict[str, Array]:
        """Parameters of the right shapes, for seeing what a function reads."""
        return self.named(jnp.ones(len(self.lows)))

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
        by_name = self.named(np.arange(self.size))
        by_label = {label: [place] for place, label in enumerate(self.labels)}
        return by_label | {name: places.ravel().tolist() for name, places in by_name.items()}

    def position(self, name: str) -> int:
        """The one element that ``name`` stands for."""
        first, *others = self.positions(name)
        if others:
            raise ValueError(
                f"{name!r} is an array. Name one element, like {self.labels[first]!r}."
            )
        return first

    def select(self, values: Mapping[str, Any]) -> tuple[NDArray, Array]:
        """The positions and values of some parameters. Values that are known must be inside."""
        if not len(values):
            raise ValueError(
                f"No parameter is named. Give a dict like {{{self.labels[0]!r}: 0.0}}."
            )
        positions = []
        parts = []
        for name, value in values.items():
            where = self.positions(name)
            if np.size(value) not in (1, len(where)):
                raise ValueError(f"{name!r} has {len(where)} elements, not {np.size(value)}.")
            if not isinstance(value, jax.core.Tracer):
                _require_inside(name, value, self.lows[where[0]], self.highs[where[0]])
            positions += where
            parts.append(jnp.broadcast_to(jnp.ravel(jnp.asarray(value, dtype=float)), len(where)))
        return np.array(positions), jnp.concatenate(parts)

    def replaced(self, theta: Array, values: Mapping[str, ArrayLike] | None) -> Array:
        """θ with other values for some parameters."""
        if values is None:
            return theta
        positions, new = self.select(values)
        theta = jnp.asarray(theta)
        if self.basis is None:
            return theta.at[positions].set(new)
        change = jnp.zeros_like(theta).at[positions].set(new - self.reported(theta)[positions])
        return theta + self.from_reported(change)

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

    def constrain_one(self, positions: NDArray, values: NDArray) -> NDArray:
        """`constrain`, where each value is of the element at its own position."""
        return self._ranges_at(positions).from_line(values)

    def unconstrain_one(self, positions: NDArray, value: float) -> NDArray:
        """One value for each of those elements; infinite on or beyond a bound."""
        ranges = self._ranges_at(positions)
        with np.errstate(divide="ignore"):
            return ranges.to_line(np.clip(value, ranges.low, ranges.high))

    def _ranges_at(self, positions: NDArray) -> Range:
        return Range(np.array(self.lows)[positions], np.array(self.highs)[positions])

    def stretch(self, eta: Array) -> Array:
        """dθ/dη. Each element of θ depends on its own element of η alone."""
        return jax.jvp(self.constrain, (eta,), (jnp.ones_like(eta),))[1]

    @property
    def _ranges(self) -> Range:
        return Range(np.array(self.lows), np.array(self.highs))


def read_init(init: Mapping[str, Any]) -> tuple[Space, NDArray]:
    """The layout of ``init``, and its starting θ."""
    if not isinstance(init, Mapping) or not init:
        raise ValueError("init must be a dict of starting values, like {'mu': 0.0}.")
    shapes = []
    lows = []
    highs = []
    starts = []
    for name, given in init.items():
        spec = given if isinstance(given, BoundedStart) else BoundedStart(-np.inf, np.inf, given)
        start = _require_inside(name, spec.start, spec.low, spec.high)
        shapes.append((name, start.shape))
        lows += [float(spec.low)] * start.size
        highs += [float(spec.high)] * start.size
        starts.append(start.ravel())
    return Space(tuple(shapes), tuple(lows), tuple(highs)), np.concatenate(starts)


def _require_inside(name: str, value: Any, low: float, high: float) -> NDArray:
    try:
        numbers = np.array(value, dtype=float)
    except TypeError, ValueError:
        raise ValueError(f"{name!r} is {value!r}. Give a number or an array of numbers.") from None
    if not ((low < numbers) & (numbers < high)).all():
        raise ValueError(f"{name!r} is {value}. Give a value strictly between {low} and {high}.")
    return numbers
