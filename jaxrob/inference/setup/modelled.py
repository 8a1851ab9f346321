"""What a user's model offers, and the objective that it makes with a rule."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.tree_util import Partial
from numpy.typing import NDArray

from jaxrob import scores
from jaxrob.families.base import Distribution
from jaxrob.families.combined import Censored
from jaxrob.families.custom import FromLogDensity, FromLogMass, as_distribution
from jaxrob.families.joint import for_response
from jaxrob.inference.kernels.expectation import Expectation, Factored, Quadrature
from jaxrob.inference.kernels.locations import Locations
from jaxrob.inference.kernels.loss import Loss
from jaxrob.inference.kernels.objective import Objective
from jaxrob.inference.kernels.rejection import Density
from jaxrob.inference.kernels.sum_of_losses import SumOfLosses
from jaxrob.inference.kernels.units import Function, Rows, Units, for_each
from jaxrob.inference.setup.scored import Scored, reads_row
from jaxrob.inference.setup.sealed import SealedDensity
from jaxrob.inference.setup.user_functions import explained
from jaxrob.numerics.arrays import PyTree
from jaxrob.numerics.compiling import tracing_afresh, tracing_once
from jaxrob.numerics.tracing import evaluate, trace
from jaxrob.parameters import Space
from jaxrob.scores.rules import BuiltIn, Rule

_MOST_OWN_PARAMETERS = 32  # of a distribution; with more, integrating in θ is as cheap
_OPTIONAL = ("quadrature", "cdf", "sample", "loc", "moments", "quantile")


def is_ours(thing: Any) -> bool:
    """Whether its class is the package's. A user's methods may read outer variables."""
    return type(thing).__module__.startswith("jaxrob.")


def reading_all(distribution: Any, y: Array) -> Any:
    """The distribution, once it has read any columns that it reads only in its density."""
    distribution = for_response(as_distribution(distribution), y)
    if hasattr(distribution, "log_prob") and not _is_pytree(distribution):
        getattr(distribution, "log_kernel", distribution.log_prob)(y)
    return distribution


def _is_pytree(distribution: Any) -> bool:
    return is_ours(distribution) and all(map(_is_numbers, jax.tree.leaves(distribution)))


def _is_numbers(leaf: Any) -> bool:
    return isinstance(leaf, Array | np.ndarray | np.generic | float | int)


class Traits(NamedTuple):
    """What a model's distribution is like. The distribution itself lives only within a trace."""

    kind: type
    offers: frozenset[str]  # which of its optional methods and attributes it has
    support: tuple[float, ...] | None  # with NaN for an end that depends on θ or the row
    includes_ends: bool
    is_discrete: bool
    normalised: bool
    is_multivariate: bool
    has_kinks: bool
    has_one_centre: bool
    may_exclude: bool

    @classmethod
    def of(cls, dist: Any) -> Traits:
        """Of any object with ``log_prob``."""
        support = getattr(dist, "support", None)
        ends = None
        if isinstance(support, tuple):
            ends = tuple(end if isinstance(end, float | int) else np.nan for end in support)
        return cls(
            type(dist),
            frozenset(name for name in _OPTIONAL if hasattr(dist, name)),
            ends,
            getattr(dist, "includes_ends", True),
            getattr(dist, "is_discrete", False),
            getattr(dist, "normalised", True),
            getattr(dist, "is_multivariate", False),
            getattr(dist, "has_kinks", False),
            getattr(dist, "has_one_centre", False),
            getattr(dist, "may_exclude", False),
        )


@dataclass(frozen=True)
class Modelled:
    """A model of a response, ready for any rule.

    Where its distribution is a pytree of arrays, the model is traced once, and the package's own
    code does the rest. Otherwise each function has to be traced whole.
    """

    model: Function
    response: str
    examples: tuple[PyTree, PyTree]  # the shapes of θ and a row
    traits: Traits
    shapes: PyTree  # of the distribution, if it is a pytree
    # What a fit has shown of the user's functions.
    modes: int = 1
    has_kinks: bool = False
    has_jumps: bool = False

    @classmethod
    def of(cls, model: Function, response: str, examples: tuple[PyTree, PyTree]) -> Modelled:
        """Look at what ``model(θ, row)`` returns. One of the package's own needs no trace."""
        if isinstance(model, Partial):
            shapes = evaluate.eval_shape(model, *examples)
            return cls(model, response, examples, Traits.of(shapes), shapes)
        seen = []

        def pytree_or_none(theta: Array, row: PyTree) -> Any:
            dist = as_distribution(model(theta, row))
            if not hasattr(dist, "log_prob"):
                raise ValueError(
                    f"The model returns a {type(dist).__name__}. Return a distribution, such as "
                    "families.Normal(mean, sigma), or use fit_loss for a bare loss."
                )
            dist = for_response(dist, row[response])
            seen.append(Traits.of(dist))
            return dist if _is_pytree(dist) else None

        with explained("The model"):
            traced, shapes = trace(pytree_or_none, *examples)
            traits = seen[0]
            if traits.kind in (FromLogDensity, FromLogMass) and not examples[1][response].shape:
                assert traits.support is not None
                model = SealedDensity.of(
                    model, examples, traits.support, traits.is_discrete, traits.normalised
                )
        return cls(model if shapes is None else traced, response, examples, traits, shapes)

    def function(self, method: Callable[..., Any], rule: Rule, *first: PyTree) -> Function:
        """A method of `Scored`, as a pytree. ``first`` are examples of any arguments before θ."""
        return self._bound(self._scored(rule), method, *first)

    @property
    def integrates(self) -> bool:
        """Whether a row's expectations can be found by quadrature."""
        return "quadrature" in self.traits.offers and self._has_one_distribution

    @property
    def has_centre(self) -> bool:
        """Whether each row has one number, from a distribution that `Centring` can read."""
        is_number = not self.examples[1][self.response].shape
        is_plain = self.traits.has_one_centre and not self.traits.is_multivariate
        return is_number and is_plain and issubclass(self.traits.kind, Distribution)

    @property
    def checks_mass(self) -> bool:
        """Whether it integrates a user's density. The package's own families need no check."""
        is_users = self.shapes is None and issubclass(self.traits.kind, Distribution)
        return is_users and self.integrates

    def is_sealed(self, rule: Rule) -> bool:
        """Whether its functions for that rule can do without tracing the user's code again."""
        return self.shapes is not None or (
            isinstance(self.model, SealedDensity) and isinstance(rule, BuiltIn) and is_ours(rule)
        )

    def hides_limits(self, units: Units, theta: NDArray) -> bool:
        """Whether only the censored rows tell their limits. No K can be expected without them."""
        if self.traits.kind is not Censored:
            return False
        is_infinite = np.isinf(for_each(units, self.function(Scored.limits, scores.log), theta))
        return bool((is_infinite != is_infinite[0]).any())

    @tracing_afresh()
    def objective(self, space: Space, units: Units, rule: Rule) -> SumOfLosses:
        """The rule's loss, with whatever else the distribution can give."""
        bound = functools.partial(self._bound, self._scored(rule))
        loss = bound(Scored.loss)
        with explained("The rule"), tracing_once():
            evaluate.eval_shape(loss, *self.examples)

        has_kinks = self.has_kinks or self.traits.has_kinks or getattr(rule, "has_kinks", False)
        is_rough = has_kinks or self.has_jumps or getattr(rule, "has_jumps", False)
        known = self._expectation(bound, is_rough) if self.integrates else None
        sampler = None
        if "sample" in self.traits.offers and self._is_known:
            sampler = bound(Scored.sampler, jax.eval_shape(jax.random.key, 0))
        density = None
        if rule != scores.log and (self._is_known or self.traits.normalised):
            has_tail = self._is_known and "cdf" in self.traits.offers
            may_diverge = self.integrates and self._has_general_quadrature
            density = Density(
                bound(Scored.log_density),
                tail=bound(Scored.tail) if has_tail else None,
                diverges=bound(Scored.diverges) if may_diverge else None,
                may_exclude=self.traits.may_exclude,
            )
        locations = None
        if self.has_centre:
            expected = None if density is None else bound(Scored.expected)
            locations = Locations(bound(Scored.standing), expected, self.traits.is_discrete)
        exact_fit = None
        if isinstance(units, Rows) and units.leverages is not None:
            exact_fit = bound(Scored.exact_fit, jax.ShapeDtypeStruct((), float))
        mass = bound(Scored.mass) if self.checks_mass else None
        parts = known, density, locations, exact_fit, mass
        return SumOfLosses(space, units, sampler, Loss(loss, has_kinks=has_kinks), *parts)

    def rescored(self, objective: Objective, rule: Rule) -> SumOfLosses:
        """One of this model's objectives, with another rule."""
        assert isinstance(objective, SumOfLosses)
        new = self.objective(objective.space, objective.units, rule)
        of_rule = ("sampler", "loss", "known", "density", "locations", "exact_fit", "mass")
        return replace(objective, **{name: getattr(new, name) for name in of_rule})

    def _expectation(self, bound: Callable[..., Function], is_rough: bool) -> Expectation:
        own = sum(leaf.size for leaf in jax.tree.leaves(self.shapes))
        if 0 < own <= _MOST_OWN_PARAMETERS:
            matrices = Scored.own_rough_information if is_rough else Scored.own_information
            return Factored(bound(Scored.own), bound(matrices))
        if is_rough:
            return Factored(bound(Scored.all_of), bound(Scored.rough_information))
        return Quadrature(bound(Scored.quadrature))

    @property
    def _has_one_distribution(self) -> bool:
        """One rule of nodes cannot stand in for several separate responses in a row."""
        is_vector = bool(self.examples[1][self.response].shape)
        return not is_vector or self.traits.is_multivariate

    @property
    def _is_known(self) -> bool:
        """Whether it has tails and draws, which a bare log density gets only by quadrature."""
        return self._has_one_distribution or not issubclass(self.traits.kind, FromLogDensity)

    @property
    def _has_general_quadrature(self) -> bool:
        return getattr(self.traits.kind, "quadrature", None) is Distribution.quadrature

    def _scored(self, rule: Rule) -> Scored:
        if not callable(rule) or rule in (scores.tsallis, scores.pseudo_spherical):
            raise ValueError(
                f"score is {rule!r}. Give a rule, such as scores.log or scores.tsallis(1.25)."
            )
        scored = Scored(self.model, rule, self.response, self.modes, reads_row(rule))
        if self.shapes is None or (isinstance(rule, BuiltIn) and is_ours(rule)):
            return scored
        with explained("The rule"):
            row = self.examples[1]
            rows = [row] if scored.reads_row else []
            traced = trace(scored._score, self.shapes, row[self.response], *rows)[0]
        return replace(scored, rule=traced)

    def _bound(self, scored: Scored, method: Callable[..., Any], *first: PyTree) -> Function:
        if self.shapes is not None:
            return Partial(method, scored)
        if self.is_sealed(scored.rule):
            return Partial(_evaluated, Partial(method, scored))
        with explained("The rule"):
            return trace(functools.partial(method, scored), *first, *self.examples)[0]


def _evaluated(function: Function, *arguments: Any) -> Any:
    """So that each method is traced once, however often the kernels use it."""
    return evaluate(function, *arguments)
