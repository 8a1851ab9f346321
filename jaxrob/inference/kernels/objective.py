"""What the engine minimises. Every profile and statistic is written for this one interface."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxrob.inference.kernels.leverage import Leverage
from jaxrob.inference.kernels.loss import Information
from jaxrob.inference.kernels.units import Function, Units
from jaxrob.numerics.arrays import PyTree
from jaxrob.numerics.newton import Minimum, Quadratic, expand, minimise
from jaxrob.parameters import Space
from jaxrob.status import Status


@dataclass(frozen=True)
class Objective(ABC):
    """A sum over units, as a function of θ or of the unconstrained η."""

    space: Space
    units: Units
    sampler: Function | None  # takes a key first, and returns outcomes

    # What the sum has added to it, so that it has a scale for its rounding even at zero.
    baseline: ClassVar[float] = 0.0
    noun: ClassVar[str]  # for messages
    root_name: ClassVar[str]

    @property
    @abstractmethod
    def function(self) -> Function:
        """What the user gave, as a function of θ and one unit."""

    @property
    @abstractmethod
    def information_kind(self) -> str:
        """How K and J are found, by the name that users give it."""

    @property
    @abstractmethod
    def has_empirical_variability(self) -> bool:
        """Whether J comes from the data."""

    @abstractmethod
    def losses(self, theta: Array) -> Array:
        """The terms of the sum."""

    @abstractmethod
    def descend(self, start: Array) -> Minimum:
        """The minimum that ``start`` leads to."""

    @abstractmethod
    def information_and_leverage(
        self, theta: Array, retained: Array
    ) -> tuple[Information, Leverage | None]:
        """K and J with each unit counted by its ``retained`` part; and any leverages in J."""

    @abstractmethod
    def estimating_function(self, by_component: bool) -> Function:
        """The rows, for one unit, whose mean is zero at the true θ."""

    @abstractmethod
    def scores_of(self, units: Units, theta: Array) -> Array:
        """A row s for each of some units, which would move the estimate by −K⁻¹s."""

    @property
    def is_simulated(self) -> bool:
        """Whether K comes from the sampler."""
        return False

    @property
    def has_kinks(self) -> bool:
        """Whether the slope of the sum jumps."""
        return False

    def minimise(self, terms: Callable[[Array], Array], start: Array, **options: Any) -> Minimum:
        """For its own terms or some like them, with the options of Newton's method."""
        return minimise(terms, start, bounded=self.space.bounded, **options)

    @property
    def unnamed(self) -> Self:
        """For a kernel whose results have no names, so that other names share its program."""
        return replace(self, space=self.space.unnamed)

    @property
    def can_draw(self) -> bool:
        """Whether the model can draw whole data sets."""
        return self.sampler is not None and not self.units.has_unmodelled_clusters

    def terms(self, eta: Array) -> Array:
        """`losses`, at unconstrained parameters."""
        return self.losses(self.space.constrain(eta))

    def expansion(self, eta: Array) -> Quadratic:
        """Their sum, to second order."""
        return expand(self.terms, eta)

    def gradient(self, eta: Array) -> Array:
        """The gradient of their sum."""
        return self.value_and_gradient(eta)[1]

    def value_and_gradient(self, eta: Array) -> tuple[Array, Array]:
        """Their sum and its gradient."""
        return jax.value_and_grad(lambda at: jnp.sum(self.terms(at)))(eta)

    def information(self, theta: Array, retained: Array) -> Information:
        """K and J alone."""
        return self.information_and_leverage(theta, retained)[0]

    def rough_information(self, theta: Array, retained: Array) -> Information | None:
        """A cheap likeness of K and J, where those are dear."""
        return None

    def retained(self, theta: Array) -> Array:
        """How much of each unit counts as information."""
        return jnp.ones_like(self.units.weights)

    def faults(self, theta: Array, covariance: Array) -> dict[Status, Array]:
        """The ways in which a minimum may still be no estimate."""
        return {}

    def is_possible(self, value: Array) -> Array:
        """Whether a sum of ``value`` leaves its parameters possible at all."""
        return jnp.array(True)

    def draw(self, key: Array, theta: Array) -> PyTree:
        """An outcome for every row, from the model."""
        assert self.sampler is not None
        return self.units.draw(self.sampler, key, theta)

    def with_outcomes(self, outcomes: PyTree) -> Self:
        """The same objective for other outcomes."""
        return replace(self, units=self.units.with_outcomes(outcomes))

    def redrawn(self, key: Array, theta: Array) -> Self:
        """The same objective for a data set from the model."""
        return self.with_outcomes(self.draw(key, theta))

    def resampled(self, key: Array) -> Self:
        """The same objective for a resample of the independent clusters."""
        return replace(self, units=self.units.resampled(self.units.drawn_counts(key, 1)[0]))
