"""The families that `regression` offers."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxrob import families
from jaxrob.linear.left_sides import LeftSide
from jaxrob.linear.responses import BinomialResponse, CountResponse, GammaResponse, NormalResponse
from jaxrob.linear.scales import LOGIT
from jaxrob.models.predicting import ResponseOf
from jaxrob.numerics.arrays import TINIEST, PyTree


class Family(NamedTuple):
    """A distribution with its link, and what the fit needs to know of it."""

    name: str  # in a sentence
    # Of the linear predictor, then any trials, then any further parameter.
    distribution: Callable[..., families.Distribution]
    response_of: ResponseOf
    # The rows' responses on the predictor's scale, to start from.
    linearised: Callable[[PyTree], NDArray]
    further: tuple[str, ...] = ()
    # The way that each row pulls its predictor without end, if any can.
    sides: Callable[[PyTree], NDArray] | None = None
    takes: LeftSide = LeftSide.NUMBERS
    is_restrictable: bool = False
    wider: str | None = None  # the family that adds a shape, for counts that vary more
    narrower: str | None = None  # the family at an infinite shape


def _bernoulli(linear: Array) -> families.Bernoulli:
    return families.Bernoulli(logit=linear)


def _binomial(linear: Array, trials: Array) -> families.Binomial:
    return families.Binomial(trials, logit=linear)


def _beta_binomial(linear: Array, trials: Array, shape: Array) -> families.BetaBinomial:
    return families.BetaBinomial(trials, linear, shape)


def _poisson(linear: Array) -> families.Poisson:
    return families.Poisson(jnp.exp(linear))


def _negative_binomial(linear: Array, shape: Array) -> families.NegativeBinomial:
    return families.NegativeBinomial(jnp.exp(linear), shape)


def _gamma(linear: Array, shape: Array) -> families.Gamma:
    return families.Gamma(shape, shape * jnp.exp(-linear))


def _log_counts(rows: PyTree) -> NDArray:
    return np.log(np.abs(rows["y"]) + 0.5)


def _logits(rows: PyTree) -> NDArray:
    return np.log((rows["y"] + 0.5) / (rows["trials"] - rows["y"] + 0.5))


def _ends_pull_out(rows: PyTree) -> NDArray:
    return 1.0 * (rows["y"] == rows["trials"]) - (rows["y"] == 0)


def _zeros_pull_down(rows: PyTree) -> NDArray:
    return -1.0 * (rows["y"] == 0)


FAMILIES = {
    "normal": Family(
        "normal",
        families.Normal,
        response_of=lambda params, design: NormalResponse(params["sigma"]),
        linearised=lambda rows: rows["y"],
        further=("sigma",),
        is_restrictable=True,
    ),
    "logistic": Family(
        "logistic",
        _bernoulli,
        response_of=lambda params, design: BinomialResponse(LOGIT),
        linearised=lambda rows: 4 * rows["y"] - 2,  # the logit's tangent at one half
        sides=lambda rows: 2 * rows["y"] - 1,
        takes=LeftSide.SUCCESSES,
    ),
    "binomial": Family(
        "binomial",
        _binomial,
        response_of=lambda params, design: BinomialResponse(LOGIT, design.trials),
        linearised=_logits,
        sides=_ends_pull_out,
        takes=LeftSide.SUCCESSES,
        wider="beta_binomial",
    ),
    "beta_binomial": Family(
        "beta-binomial",
        _beta_binomial,
        response_of=lambda params, design: BinomialResponse(LOGIT, design.trials, params["shape"]),
        linearised=_logits,
        further=("shape",),
        sides=_ends_pull_out,
        takes=LeftSide.SUCCESSES,
        narrower="binomial",
    ),
    "poisson": Family(
        "Poisson",
        _poisson,
        response_of=lambda params, design: CountResponse(),
        linearised=_log_counts,
        sides=_zeros_pull_down,
        wider="negative_binomial",
    ),
    "negative_binomial": Family(
        "negative binomial",
        _negative_binomial,
        response_of=lambda params, design: CountResponse(params["shape"]),
        linearised=_log_counts,
        further=("shape",),
        sides=_zeros_pull_down,
        narrower="poisson",
    ),
    "gamma": Family(
        "gamma",
        _gamma,
        response_of=lambda params, design: GammaResponse(params["shape"]),
        linearised=lambda rows: np.log(np.abs(rows["y"]) + TINIEST),
        further=("shape",),
        is_restrictable=True,
    ),
}
