"""The sensitivity K and the variability J, as totals over the sample in the user's parameters."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jaxrob.inference.checks import require_choice
from jaxrob.inference.expectation import in_batches, simulated
from jaxrob.inference.leverage import Leverage, corrected_variability
from jaxrob.inference.objective import Function, Functions, Objective
from jaxrob.numerics.matrices import inner, matmul, scaled_inverse
from jaxrob.numerics.newton import expand

_RIDGE = 1e-12  # for a level whose rows are all rejected, or fitted exactly
KINDS = ("weighted", "expected", "empirical", "outer")


class Information(NamedTuple):
    """K and J."""

    sensitivity: Array
    variability: Array

    @property
    def naive(self) -> Array:
        """K⁻¹."""
        return scaled_inverse(self.sensitivity)

    @property
    def sandwich(self) -> Array:
        """V = K⁻¹JK⁻ᵀ."""
        return matmul(matmul(self.naive, self.variability), self.naive.T)


def read_kind(kind: Any, functions: Functions) -> str:
    """Check a user's choice of how K and J are found."""
    choices = ["empirical"] if functions.equations else KINDS
    if require_choice("information", kind, choices) in KINDS[:2] and not has_model(functions):
        raise ValueError(
            f"information={kind!r} needs a model to take expectations under. Give a way to "
            "sample from it, or use information='empirical'."
        )
    return kind


def has_model(functions: Functions) -> bool:
    """Whether expectations can be taken."""
    return bool(functions.quadrature or functions.sampler or functions.exact)


def information(objective: Objective, theta: Array, shares: Array) -> Information:
    """K and J at ``theta``, with each unit counted by its share."""
    return information_and_leverage(objective, theta, shares)[0]


def information_and_leverage(
    objective: Objective, theta: Array, shares: Array
) -> tuple[Information, Leverage | None]:
    """The same, and the leverages if J allows for them."""
    if objective.functions.equations is not None:
        godambe = efficient_scores(objective, theta)[1]
        return Information(godambe, godambe), None
    if not objective.has_empirical_variability:
        return _expected(objective, theta, shares), None
    hessian = _hessian(objective, theta)
    if objective.information == "empirical":
        sensitivity = hessian
    elif objective.information == "outer":
        sensitivity = _component_products(objective, theta)
    else:
        sensitivity = _expected(objective, theta, shares).sensitivity
    if not objective.corrects_leverage:
        return Information(sensitivity, _variability(objective, theta)), None
    variability, leverage = corrected_variability(objective, theta, hessian)
    return Information(sensitivity, variability), leverage


def _expected(objective: Objective, theta: Array, shares: Array) -> Information:
    if objective.functions.exact is not None:
        return Information(*objective.functions.exact(theta, objective)[:2])
    counted = replace(objective, weights=objective.weights * shares)
    if is_simulated(objective):
        return simulated(counted, theta, observed)
    if objective.samples is not None:  # whose rows all have the same distribution
        first, totals = jnp.argmax(objective.samples, axis=0), counted.weights @ objective.samples
        counted = replace(counted.take(lambda values: values[first]), weights=totals)
    return counted.total(lambda block: _integrated(block, theta))


def is_simulated(objective: Objective) -> bool:
    """Whether K comes from the sampler."""
    functions = objective.functions
    is_known = functions.quadrature is not None or functions.exact is not None
    return objective.information in KINDS[:2] and not is_known


def component_variability(objective: Objective, theta: Array, shares: Array) -> Array:
    """M = E[Σ ggᵀ] over the scores g of single components, found in the same way as J."""
    functions = objective.functions
    if objective.information not in KINDS[:2]:
        return _component_products(objective, theta)
    if functions.exact is not None and len(exact := functions.exact(theta, objective)) == 3:
        return exact[2]
    if functions.components is None and objective.pairs is None:
        return information(replace(objective, clusters=None), theta, shares).variability
    if functions.sampler is None:
        return _component_products(objective, theta)
    return simulated(objective, theta, _component_products)


def as_equations(objective: Objective, by_component: bool = False) -> Objective:
    """The scores of the clusters, or of single components, as estimating equations."""
    functions = objective.functions
    if functions.equations is None:
        parts = functions.components if by_component and functions.components else functions.loss
        functions = Functions(None, functions.sampler, equations=Partial(_scores_of, parts))
    clusters = None if by_component else objective.clusters
    return replace(objective, functions=functions, information="empirical", clusters=clusters)


def _scores_of(parts: Function, theta: Array, unit: Any) -> Array:
    return jnp.atleast_2d(jax.jacfwd(parts)(theta, unit))


def of_equations(objective: Objective, theta: Array) -> Information:
    """The derivative of the equations' sum, and their outer products."""
    values, counts = objective.estimating_values(theta)
    slopes = jax.jacfwd(lambda at: counts @ objective.estimating_values(at)[0])(theta)
    return Information(slopes, inner(counts[:, None] * values, values))


def efficient_scores(objective: Objective, theta: Array) -> tuple[Array, Array]:
    """The best combinations of the equations, KᵀJ⁻¹g; and KᵀJ⁻¹K, which is both their K and J."""
    slopes, products = of_equations(objective, theta)
    combinations = scaled_inverse(products) @ slopes
    return objective.estimating_values(theta)[0] @ combinations, slopes.T @ combinations


def _component_products(objective: Objective, theta: Array) -> Array:
    single = as_equations(objective, by_component=True)
    return single.total(lambda block: of_equations(block, theta).variability)


def observed(objective: Objective, theta: Array) -> Information:
    """The Hessian, and the outer products of the clusters' scores."""
    return Information(_hessian(objective, theta), _variability(objective, theta))


def _hessian(objective: Objective, theta: Array) -> Array:
    hessian = objective.total(lambda block: expand(block.losses, theta).hessian)
    return (hessian + hessian.T) / 2


def _variability(objective: Objective, theta: Array) -> Array:
    scores, counts = objective.by_cluster(objective.scores(objective.functions.loss, theta))
    return inner(counts[:, None] * scores, scores)


def _integrated(objective: Objective, theta: Array) -> Information:
    functions = objective.functions
    if functions.moments is not None:
        slopes, *products = objective.each(functions.moments, theta)
        slopes = jax.lax.collapse(objective.weights[:, None, None] * slopes, 0, 2)
        return Information(*(slopes.T @ jax.lax.collapse(part, 0, 2) for part in products))

    def one(node: tuple[Array, Array]) -> Information:
        weights = objective.weights * node[1]
        return observed(
            replace(objective.with_outcomes(node[0]), weights=weights, clusters=None), theta
        )

    outcomes, masses = objective.each(functions.quadrature, theta)
    parts = in_batches(one, (outcomes.swapaxes(0, 1), masses.T), len(objective.weights))
    return jax.tree.map(lambda part: part.sum(axis=0), parts)


def held(objective: Objective, *matrices: Array) -> Objective:
    """With the same K, J and perhaps M at every θ."""
    functions = objective.functions._replace(exact=Partial(_constant, matrices))
    return replace(objective, functions=functions, information="expected")


def _constant(matrices: tuple[Array, ...], *_: Any) -> tuple[Array, ...]:
    return matrices


def outlyingness(objective: Objective, theta: Array) -> Array:
    """0 in the central 99% of a unit's distribution, rising smoothly to 1 at 99.9%."""
    tail = jnp.maximum(objective.each(objective.functions.tail, theta), 1e-10)
    depth = jnp.clip(-jnp.log10(tail) - 2, 0.0, 1.0)
    return depth**2 * (3 - 2 * depth)


def relative_pull(objective: Objective, theta: Array, outlying: Array) -> Array:
    """The length of a unit's score over that of its likelihood score, up to the central units'."""
    central, functions = objective.weights * (1 - outlying), objective.functions
    own, likelihood = (objective.scores(f, theta) for f in (functions.loss, functions.log_density))
    # Lengths in the whole of the likelihood's information do not depend on a covariate's origin.
    products = inner(central[:, None] * likelihood, likelihood)
    metric = scaled_inverse(products + jnp.diag(_RIDGE * jnp.diag(products) + 1e-200))
    own, likelihood = (jnp.sum(matmul(s, metric) * s, axis=1) for s in (own, likelihood))
    ratio = (own / (central @ own) + 1e-300) / (likelihood / (central @ likelihood) + 1e-100)
    return jnp.sqrt(jnp.minimum(ratio, 1.0))


def information_shares(objective: Objective, theta: Array) -> Array:
    """How much of each unit counts as information: all, unless the rule has rejected it."""
    if objective.information != "weighted" or objective.functions.tail is None:
        return jnp.ones_like(objective.weights)
    outlying = outlyingness(objective, theta)
    return 1 - outlying * (1 - relative_pull(objective, theta, outlying))
