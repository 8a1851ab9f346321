"""The objective of a scoring rule, a composite likelihood or a bare loss."""

import functools
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxrob.inference.kernels.expectation import Exact, Expectation, Simulation
from jaxrob.inference.kernels.leverage import Leverage, corrected_variability
from jaxrob.inference.kernels.locations import Locations
from jaxrob.inference.kernels.loss import Information, Loss
from jaxrob.inference.kernels.objective import Objective
from jaxrob.inference.kernels.rejection import Density
from jaxrob.inference.kernels.units import Function, Rows, Units
from jaxrob.numerics.newton import Minimum, Quadratic, minimise
from jaxrob.status import Status

MODEL_KINDS = ("weighted", "expected")  # of information, which take expectations under a model
KINDS = (*MODEL_KINDS, "empirical", "outer")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SumOfLosses(Objective):
    """S(θ) = Σ weight·loss(θ, unit)."""

    loss: Loss
    known: Expectation | None = None  # a way to the expected K and J that needs no sampler
    density: Density | None = None
    locations: Locations | None = None
    # Of a leverage, θ and a row: what a restricted score takes off, for fitting that row.
    exact_fit: Function | None = None
    kind: str = field(default="expected", metadata={"static": True})  # of information
    # Whether K and J come from the rows after all, where those contradict the model.
    follows_data: bool = field(default=False, metadata={"static": True})
    # Whether an empirical J allows for leverage. A composite likelihood's is as published.
    corrects_leverage: bool = field(default=False, metadata={"static": True})
    # Whether the start is the user's own, and so worth a descent of its own in the search.
    has_init: bool = field(default=True, metadata={"static": True})

    noun: ClassVar[str] = "loss"
    root_name: ClassVar[str] = "adjusted profile root"

    @property
    def function(self) -> Function:
        return self.loss.function

    @property
    def information_kind(self) -> str:
        return self.kind

    @property
    def expectation(self) -> Expectation | None:
        """The best way that there is to take expectations."""
        if self.known is None and self.sampler is not None:
            return Simulation(self.sampler)
        return self.known

    @property
    def is_simulated(self) -> bool:
        return self.kind in MODEL_KINDS and self.known is None

    @property
    def is_composite(self) -> bool:
        """Whether a cluster's loss is a sum of components."""
        return self.units.is_composite or self.loss.components is not None

    @property
    def has_empirical_variability(self) -> bool:
        """A model of single rows cannot give J for clusters, whatever the kind."""
        is_unmodelled = self.units.has_unmodelled_clusters and not isinstance(self.known, Exact)
        return self.kind not in MODEL_KINDS or is_unmodelled

    @property
    def has_modelled_rows(self) -> bool:
        """Whether K and J are those of independent rows, each with a distribution of one number."""
        is_independent = self.units.clusters is None and not self.has_empirical_variability
        return self.locations is not None and is_independent

    @property
    def is_restricted(self) -> bool:
        """Whether the score of the rows that the coefficients use up is taken off."""
        return isinstance(self.units, Rows) and self.units.leverages is not None

    def losses(self, theta: Array) -> Array:
        losses = self.loss.terms(self.units, theta)
        return losses - self.exact_fits(theta) if self.is_restricted else losses

    def exact_fits(self, theta: Array) -> Array:
        """What a restricted score takes off each row's weighted loss."""
        rows = self.units
        assert isinstance(rows, Rows) and self.exact_fit is not None
        each = jax.vmap(self.exact_fit, (0, None, 0))(rows.leverages, theta, rows.data)
        return rows.weights * each

    def restricted_at(self, theta: Array) -> Self:
        """With the score restricted by the leverages that the model has there."""
        rows = self.units
        assert isinstance(rows, Rows) and self.locations is not None
        leverages = self.locations.moves(rows, theta).hat(rows.frequencies).leverages
        return replace(self, units=replace(rows, leverages=leverages))

    def unrestricted(self) -> Self:
        """With the plain score."""
        if not self.is_restricted:
            return self
        assert isinstance(self.units, Rows)
        return replace(self, units=replace(self.units, leverages=None))

    def expansion(self, eta: Array) -> Quadratic:
        def losses(units: Units, theta: Array) -> Array:
            return replace(self, units=units).losses(theta)

        return self.space.expansion(functools.partial(self.units.expansion, losses), eta)

    def value_and_gradient(self, eta: Array) -> tuple[Array, Array]:
        return self.units.total(
            lambda block: Objective.value_and_gradient(replace(self, units=block), eta)
        )

    def descend(self, start: Array) -> Minimum:
        found = minimise(self.terms, start, bounded=self.space.bounded, expansion=self.expansion)
        if self.density is None:
            return found
        # A robust rule's minimum fails if it fits under half of the rows.
        assert isinstance(self.units, Rows)
        too_few = self.density.fits_too_few(self.units, self.space.constrain(found.point))
        return found._replace(status=jnp.where(too_few, int(Status.FITS_TOO_FEW), found.status))

    def retained(self, theta: Array) -> Array:
        if self.kind == "weighted" and self.density is not None:
            return self.density.retained(self.loss, self.units, theta)
        return super().retained(theta)

    def faults(self, theta: Array, covariance: Array) -> dict[Status, Array]:
        return {} if self.density is None else self.density.faults(self.units, theta, covariance)

    def information_and_leverage(
        self, theta: Array, retained: Array
    ) -> tuple[Information, Leverage | None]:
        if not self.has_empirical_variability:
            return self._expected(theta, retained), None
        hessian = functools.cache(lambda: self.loss.hessian(self.units, theta))
        if self.kind == "empirical":
            sensitivity = hessian()
        elif self.kind == "outer":
            sensitivity = self.loss.component_products(self.units, theta)
        else:
            sensitivity = self._expected(theta, retained).sensitivity
        if not self.corrects_leverage:
            return Information(sensitivity, self.loss.score_products(self.units, theta)), None
        variability, leverage = corrected_variability(
            self.loss, self.units, theta, hessian(), self.space.bounded
        )
        return Information(sensitivity, variability), leverage

    def rough_information(self, theta: Array, retained: Array) -> Information | None:
        """From a small part of a dear simulation; None if K and J are found in any other way."""
        if not self.is_simulated or self.has_empirical_variability:
            return None
        assert self.sampler is not None
        if not Simulation.is_dear(self.loss, self.units, theta):
            return None
        rough = Simulation(self.sampler, is_rough=True)
        return rough.information(self.loss, self.units, theta, retained)

    def component_variability(self, theta: Array, retained: Array) -> Array:
        """M = E[Σ ggᵀ] over the scores g of single components, found in the same way as J."""
        observed = self.loss.component_products
        if self.kind not in MODEL_KINDS:
            return observed(self.units, theta)
        known = None if self.known is None else self.known.component_variability(self.units, theta)
        if known is not None:
            return known
        if not self.is_composite:
            independent = replace(self, units=self.units.unclustered())
            return independent.information(theta, retained).variability
        if self.sampler is None:
            return observed(self.units, theta)
        return Simulation(self.sampler).mean(observed, self.loss, self.units, theta)

    def estimating_function(self, by_component: bool) -> Function:
        return self.loss.estimating_function(by_component)

    def scores_of(self, units: Units, theta: Array) -> Array:
        return self.loss.scores(units, theta)

    def holding(self, *matrices: Array) -> Self:
        """With the same K, J and perhaps M at every θ."""
        return replace(self, known=Exact.constant(*matrices), kind="expected", follows_data=False)

    def _expected(self, theta: Array, retained: Array) -> Information:
        assert self.expectation is not None
        return self.expectation.information(self.loss, self.units, theta, retained)
