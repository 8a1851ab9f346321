"""Robust regression from a formula."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from numpy.typing import NDArray

from jaxrob import families, scores
from jaxrob.checks import require_choice
from jaxrob.inference.kernels.units import Function
from jaxrob.inference.setup.solving import solve_model
from jaxrob.linear.responses import BinaryResponse, GammaResponse, NormalResponse, PoissonResponse
from jaxrob.linear.scales import LOGIT
from jaxrob.linear.whitened import WhitenedDesign, linear_predictor
from jaxrob.models.predicting import PredictingFit, ResponseOf, allowing_separation
from jaxrob.numerics.arrays import TINIEST, TINY, PyTree
from jaxrob.numerics.precision import require_float64
from jaxrob.parameters import positive
from jaxrob.scores.rules import Rule
from jaxrob.tables.columns import ColumnLike, TableLike
from jaxrob.tables.sealing import entry_point

USUAL_EFFICIENCY = 0.9
# A normal mean has efficiency (1 + α²/(1 + 2α))^(−3/2), which spares a pilot fit.
_EXCESS = USUAL_EFFICIENCY ** (-2 / 3) - 1
NORMAL_RULE = scores.tsallis(1 + _EXCESS + np.sqrt(_EXCESS * (1 + _EXCESS)))


class _Family(NamedTuple):
    distribution: Callable[
        ..., families.Distribution
    ]  # of the predictor, and any further parameter
    response_of: ResponseOf
    linearised: Callable[[NDArray], NDArray]  # a response on the predictor's scale, for the start
    further: tuple[str, ...] = ()
    # The way that each response pulls its predictor without end, if any can.
    sides: Callable[[NDArray], NDArray] | None = None


def _bernoulli(linear: Array) -> families.Bernoulli:
    return families.Bernoulli(logit=linear)


def _poisson(linear: Array) -> families.Poisson:
    return families.Poisson(jnp.exp(linear))


def _gamma(linear: Array, shape: Array) -> families.Gamma:
    return families.Gamma(shape, shape * jnp.exp(-linear))


_FAMILIES = {
    "normal": _Family(
        families.Normal,
        response_of=lambda params: NormalResponse(params["sigma"]),
        linearised=np.positive,
        further=("sigma",),
    ),
    "logistic": _Family(
        _bernoulli,
        response_of=lambda _: BinaryResponse(LOGIT),
        linearised=lambda y: 4 * y - 2,  # the logit's tangent at one half
        sides=lambda y: 2 * y - 1,
    ),
    "poisson": _Family(
        _poisson,
        response_of=lambda _: PoissonResponse(),
        linearised=lambda y: np.log(np.abs(y) + 0.5),
        sides=lambda y: -1.0 * (y == 0),
    ),
    "gamma": _Family(
        _gamma,
        response_of=lambda params: GammaResponse(params["shape"]),
        linearised=lambda y: np.log(np.abs(y) + TINIEST),
        further=("shape",),
    ),
}


@entry_point
def regression(
    formula: str,
    data: TableLike,
    *,
    family: str = "normal",
    score: Rule | None = None,
    weights: ColumnLike = None,
    cluster: ColumnLike = None,
    information: str | None = None,
) -> PredictingFit:
    """Regression by a scoring rule; by default Tsallis's, at 90% efficiency for the coefficients.

    ``family`` is "normal" (which adds the parameter "sigma"), "logistic", "poisson" or "gamma"
    (which adds "shape"). The last two have a log link. A formula is code, so it must not come from
    untrusted hands. The other arguments are those of `jaxrob.fit`.

    >>> from jaxrob import datasets
    >>> regression("log.light ~ log.Te", datasets.stars_cyg()).params.round(1).to_dict()
    {'Intercept': -7.0, 'log.Te': 2.7, 'sigma': 0.4}
    """
    require_float64()
    chosen = _FAMILIES[require_choice("family", family, _FAMILIES)]
    design = WhitenedDesign.read(formula, data, weights, cluster, chosen.further)
    rows = design.observations.data
    if np.ptp(rows["y"]) == 0 and not rows["offset"].any():
        raise ValueError(
            f"The response {design.parts.response.label!r} is constant, so there is nothing to fit."
        )
    sides = chosen.sides(rows["y"]) if chosen.sides else None
    return allowing_separation(lambda at: _fit(at, family, score, information), design, sides)


def _fit(
    design: WhitenedDesign, family: str, score: Rule | None, information: str | None
) -> PredictingFit:
    chosen = _FAMILIES[family]
    rows = design.observations.data
    linearised = chosen.linearised(rows["y"])
    beta = design.least_squares(linearised)
    # Even an exact fit needs a start that is inside the range of a scale or a shape.
    least = max(1e-3 * np.std(linearised), TINY)
    spread = max(np.std(linearised - linear_predictor(beta, rows)), least)
    starts = {"sigma": spread, "shape": 1 + min(spread**-2, 1e6)}
    space, start = design.parameters(beta, {n: positive(starts[n]) for n in chosen.further})

    if score is None and family == "normal":
        score = NORMAL_RULE
    elif score is None:
        determined = [name for name in design.names if name not in space.undetermined]
        score = scores.tsallis(efficiency=USUAL_EFFICIENCY, target=determined or None)
    title = f"{family.title()} regression of {design.parts.response.label}"
    solution = solve_model(
        title,
        Partial(_model, Partial(chosen.distribution)),
        space,
        start,
        design.observations,
        "y",
        score,
        information,
    )
    return PredictingFit(solution, design, chosen.response_of)


def _model(distribution: Function, theta: Array, row: PyTree) -> families.Distribution:
    return distribution(linear_predictor(theta, row), *theta[len(row["x"]) :])
