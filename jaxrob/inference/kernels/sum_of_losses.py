"""The objective of a scoring rule, a composite likelihood or a bare loss."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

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
from jaxrob.inference.kernels.window import Axes, steadied, windowed_slopes
from jaxrob.numerics.newton import Minimum, Quadratic
from jaxrob.numerics.quasi_newton import minimise_kinked
from jaxrob.status import Status

MODEL_KINDS = ("weighted", "expected")  # of information, which take expectations under a model
KINDS = (*MODEL_KINDS, "empirical", "outer")
MASS_ERROR = 1e-4  # far above the quadrature's own error, and far below a missing constant's
_SIMULATED_REACH = 1.0  # standard errors; the draws together have ample rows in so narrow a window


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
    mass: Function | None = None  # what the quadrature makes of ∫f, if f is a user's
    pilot: Loss | None = None  # for a robust rule of pairs: their likelihood, which gives a start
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
    def has_kinks(self) -> bool:
        return self.loss.has_kinks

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

    def minimise(self, terms: Callable[[Array], Array], start: Array, **options: Any) -> Minimum:
        if not self.has_kinks:
            return super().minimise(terms, start, **options)
        steps = self.axes(start).first_steps
        if (free := options.get("free")) is not None:
            steps *= free[:, None]
        return minimise_kinked(terms, start, steps, self.space.bounded)

    def axes(self, eta: Array) -> Axes:
        """Of the scores in η. Those of a composite loss are its components'."""
        objective, eta = jax.lax.stop_gradient((self, eta))
        units = objective.units.unclustered()
        theta = objective.space.constrain(eta)
        loss = objective.loss
        if loss.components is None:
            scores = loss.scores(units, theta)
            weights = units.weights
        else:
            scores, weights = units.independent_rows(
                units.each(loss.estimating_function(True), theta)
            )
        losses = units.each(loss.components or loss.function, theta).ravel()
        return Axes.of(scores * objective.space.stretch(eta), losses, weights)

    def observed_sensitivity(self, theta: Array) -> Array:
        """K from the data."""
        if not self.has_kinks:
            return self.loss.hessian(self.units, theta)
        axes = self.axes(self.space.unconstrain(theta))
        fixed = jax.lax.stop_gradient(self.unrestricted())
        return self._windowed(fixed.gradient, theta, axes, axes.reaches, axes.crossings)

    def descend(self, start: Array) -> Minimum:
        found = self.minimise(self.terms, start, expansion=self.expansion)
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
        faults = {}
        if self.mass is not None:
            masses = self.units.distinct().each(self.mass, theta)
            faults[Status.BAD_INTEGRAL] = jnp.any(jnp.abs(masses - 1) > MASS_ERROR)
        if self.density is not None:
            faults |= self.density.faults(self.units, theta, covariance)
        return faults

    def information_and_leverage(
        self, theta: Array, retained: Array
    ) -> tuple[Information, Leverage | None]:
        if not self.has_empirical_variability:
            return self._expected(theta, retained), None
        hessian = functools.cache(lambda: self.observed_sensitivity(theta))
        if self.kind == "empirical":
            sensitivity = hessian()
        elif self.kind == "outer":
            sensitivity = self.loss.component_products(self.units, theta)
        else:
            sensitivity = self._expected(theta, retained).sensitivity
        if self.has_kinks or not self.corrects_leverage:  # a kink hides a row's leverage
            return Information(sensitivity, self.loss.score_products(self.units, theta)), None
        variability, leverage = corrected_variability(
            self.loss, self.units, theta, hessian(), self.space.bounded
        )
        return Information(sensitivity, variability), leverage

    def rough_information(self, theta: Array, retained: Array) -> Information | None:
        """From a small part of a dear simulation; None if K and J are found in any other way."""
        if not self.is_simulated or self.has_empirical_variability or self.has_kinks:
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
        information = self.expectation.information(self.loss, self.units, theta, retained)
        if self.has_kinks and self.is_simulated:
            return self._with_simulated_window(theta, information)
        return information

    def _with_simulated_window(self, theta: Array, information: Information) -> Information:
        """Simulated Hessians miss the kinks too, so K is the slope of the draws' mean score."""
        fixed, drawn_at = jax.lax.stop_gradient((self, theta))

        def mean_gradient(eta: Array) -> Array:
            def gradient(drawn: Units, _: Array) -> Array:
                return replace(fixed, units=drawn).gradient(eta)

            assert fixed.sampler is not None
            return Simulation(fixed.sampler).mean(gradient, fixed.loss, fixed.units, drawn_at)

        eta = self.space.unconstrain(drawn_at)
        stretch = self.space.stretch(eta)
        variability = jax.lax.stop_gradient(information.variability) * jnp.outer(stretch, stretch)
        axes = self.axes(eta)._replace(variability=variability)
        reaches = jnp.full(len(theta), _SIMULATED_REACH)
        sensitivity = self._windowed(mean_gradient, theta, axes, reaches, jnp.inf * reaches)
        return information._replace(sensitivity=sensitivity)

    def _windowed(
        self, gradient: Function, theta: Array, axes: Axes, reaches: Array, crossings: Array
    ) -> Array:
        """K in θ, from a ``gradient`` in η."""
        eta = self.space.unconstrain(jax.lax.stop_gradient(theta))
        slopes = windowed_slopes(lambda move: gradient(eta + move), axes, reaches)
        root = axes.root / self.space.stretch(eta)[:, None]
        return root @ steadied(slopes, crossings) @ root.T
