"""Robust regression from a formula."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from numpy.typing import NDArray

from jaxrob import families, scores
from jaxrob.checks import ConvergenceWarning, require_choice, warn
from jaxrob.inference.kernels.units import Function
from jaxrob.inference.setup.solving import FitParts, solve_model
from jaxrob.linear.left_sides import LeftSide
from jaxrob.linear.responses import BinomialResponse, CountResponse, GammaResponse, NormalResponse
from jaxrob.linear.scales import LOGIT
from jaxrob.linear.whitened import WhitenedDesign, linear_predictor
from jaxrob.models.predicting import PredictingFit, ResponseOf, allowing_separation, unless_it_fails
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


# Counts may be in the Poisson limit if that rejects few rows, and if the squared Pearson residuals
# of the others average little more than 1.
_FEW_REJECTED = 0.2
_NO_EXCESS = 1.5


class _Family(NamedTuple):
    # Of the linear predictor, then any trials, then any further parameter.
    distribution: Callable[..., families.Distribution]
    response_of: ResponseOf
    linearised: Callable[
        [PyTree], NDArray
    ]  # the rows' responses on the predictor's scale, to start
    further: tuple[str, ...] = ()
    # The way that each row pulls its predictor without end, if any can.
    sides: Callable[[PyTree], NDArray] | None = None
    takes: LeftSide = LeftSide.NUMBERS


def _bernoulli(linear: Array) -> families.Bernoulli:
    return families.Bernoulli(logit=linear)


def _binomial(linear: Array, trials: Array) -> families.Binomial:
    return families.Binomial(trials, logit=linear)


def _poisson(linear: Array) -> families.Poisson:
    return families.Poisson(jnp.exp(linear))


def _negative_binomial(linear: Array, shape: Array) -> families.NegativeBinomial:
    return families.NegativeBinomial(jnp.exp(linear), shape)


def _gamma(linear: Array, shape: Array) -> families.Gamma:
    return families.Gamma(shape, shape * jnp.exp(-linear))


def _log_counts(rows: PyTree) -> NDArray:
    return np.log(np.abs(rows["y"]) + 0.5)


def _zeros_pull_down(rows: PyTree) -> NDArray:
    return -1.0 * (rows["y"] == 0)


_FAMILIES = {
    "normal": _Family(
        families.Normal,
        response_of=lambda params, design: NormalResponse(params["sigma"]),
        linearised=lambda rows: rows["y"],
        further=("sigma",),
    ),
    "logistic": _Family(
        _bernoulli,
        response_of=lambda params, design: BinomialResponse(LOGIT),
        linearised=lambda rows: 4 * rows["y"] - 2,  # the logit's tangent at one half
        sides=lambda rows: 2 * rows["y"] - 1,
        takes=LeftSide.SUCCESSES,
    ),
    "binomial": _Family(
        _binomial,
        response_of=lambda params, design: BinomialResponse(LOGIT, design.trials),
        linearised=lambda rows: np.log((rows["y"] + 0.5) / (rows["trials"] - rows["y"] + 0.5)),
        sides=lambda rows: 1.0 * (rows["y"] == rows["trials"]) - (rows["y"] == 0),
        takes=LeftSide.SUCCESSES,
    ),
    "poisson": _Family(
        _poisson,
        response_of=lambda params, design: CountResponse(),
        linearised=_log_counts,
        sides=_zeros_pull_down,
    ),
    "negative_binomial": _Family(
        _negative_binomial,
        response_of=lambda params, design: CountResponse(params["shape"]),
        linearised=_log_counts,
        further=("shape",),
        sides=_zeros_pull_down,
    ),
    "gamma": _Family(
        _gamma,
        response_of=lambda params, design: GammaResponse(params["shape"]),
        linearised=lambda rows: np.log(np.abs(rows["y"]) + TINIEST),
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

    ``family`` is "normal", which adds the parameter "sigma"; "logistic" or "binomial", for a left
    side of 0 and 1, of two labels or like ``cbind(yes, no)``; or with a log link "poisson",
    "negative_binomial" or "gamma", of which the last two add "shape". A formula is code, so it must
    not come from untrusted hands. The other arguments are those of `jaxrob.fit`.

    >>> from jaxrob import datasets
    >>> regression("log.light ~ log.Te", datasets.stars_cyg()).params.round(1).to_dict()
    {'Intercept': -7.0, 'log.Te': 2.7, 'sigma': 0.4}
    """
    require_float64()
    chosen = _FAMILIES[require_choice("family", family, _FAMILIES)]
    design = WhitenedDesign.read(
        formula, data, weights, cluster, chosen.further, takes=chosen.takes
    )
    if chosen.takes == LeftSide.SUCCESSES:  # the left side says which of the two it is
        family = "logistic" if design.counts is None else "binomial"
        chosen = _FAMILIES[family]
    rows = design.observations.data
    if np.ptp(rows["y"]) == 0 and not rows["offset"].any() and design.counts is None:
        raise ValueError(
            f"The response {design.parts.response.label!r} is constant, so there is nothing to fit."
        )
    sides = chosen.sides(rows) if chosen.sides else None

    def fit(design: WhitenedDesign) -> PredictingFit:
        return PredictingFit(_solve(design, family, score, information), design, chosen.response_of)

    def fit_or_poisson(design: WhitenedDesign) -> PredictingFit:
        return unless_it_fails(
            lambda: fit(design), lambda: _poisson_limit(design, score, information)
        )

    return allowing_separation(
        fit_or_poisson if family == "negative_binomial" else fit, design, sides
    )


def _poisson_limit(
    design: WhitenedDesign, score: Rule | None, information: str | None
) -> PredictingFit | None:
    """The negative binomial fit of counts that have no excess variance, if these have none."""
    note = (
        "The counts vary no more than Poisson ones, so this is their fit, with an infinite shape."
    )
    solution = _solve(design, "poisson", score, information)
    solution = solution._replace(source=replace(solution.source, notes=(note,)))
    fit = PredictingFit(solution, design, _FAMILIES["poisson"].response_of, infinite=["shape"])
    weights = design.weights * np.asarray(solution.solved.retained)[: fit.nobs]
    dispersion = np.average(fit.resid**2 / (fit.fittedvalues + TINY), weights=weights)
    if dispersion > _NO_EXCESS or weights.sum() < (1 - _FEW_REJECTED) * design.weights.sum():
        return None
    warn(note, ConvergenceWarning)
    return fit


def _solve(
    design: WhitenedDesign, family: str, score: Rule | None, information: str | None
) -> FitParts:
    chosen = _FAMILIES[family]
    rows = design.observations.data
    linearised = chosen.linearised(rows)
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
    title = f"{family.capitalize().replace('_', ' ')} regression of {design.parts.response.label}"
    return solve_model(
        title,
        Partial(_model, Partial(chosen.distribution)),
        space,
        start,
        design.observations,
        "y",
        score,
        information,
    )


def _model(distribution: Function, theta: Array, row: PyTree) -> families.Distribution:
    trials = [row["trials"]] if "trials" in row else []
    return distribution(linear_predictor(theta, row), *trials, *theta[len(row["x"]) :])
