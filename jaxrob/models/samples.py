"""Two independent samples: the difference of their means, and the area under the ROC curve."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from jax.scipy.special import ndtri
from numpy.typing import NDArray

from jaxrob import families, scores
from jaxrob.checks import require_choice
from jaxrob.inference.kernels.units import Function
from jaxrob.inference.result import Fit
from jaxrob.inference.setup.solving import solve_model
from jaxrob.models.regressions import NORMAL_RULE, USUAL_EFFICIENCY
from jaxrob.numerics.arrays import PyTree
from jaxrob.numerics.precision import require_float64
from jaxrob.parameters import between, positive, read_init
from jaxrob.scores.rules import Rule
from jaxrob.tables.columns import Table, read_table
from jaxrob.tables.observations import Observations
from jaxrob.tables.sealing import entry_point


@entry_point
def two_sample(
    x: Any,
    y: Any,
    *,
    score: Rule | None = None,
    information: str | None = None,
    restricted: bool = True,
) -> Fit:
    """Two normal samples with unequal variances. "difference" is the mean of x less that of y.

    The default rule is Tsallis's, at 90% efficiency for the difference, and is ``restricted`` as in
    `jaxrob.fit`. The fit's response is ``x`` followed by ``y``; new rows have the response "y", and
    "second" is 1 for those of ``y``.

    >>> fit = two_sample([5.1, 4.9, 5.6, 5.3, 4.7, 50.0], [4.1, 4.4, 3.6, 4.0, 3.9, 4.5])
    >>> print(round(fit.params["difference"], 1))
    1.0
    """
    observations, (first, second) = _read({"x": x, "y": y}, fewest=3)

    def model(theta: Array, row: PyTree) -> families.Normal:
        difference, mean, *sigmas = theta
        return families.Normal(mean + (1 - row["second"]) * difference, _either(row, *sigmas))

    init = {
        "difference": first.mean() - second.mean(),
        "mean_y": second.mean(),
        "sigma_x": positive(first.std()),
        "sigma_y": positive(second.std()),
    }
    rule = score or NORMAL_RULE
    return _fit("Two normal samples", model, init, observations, rule, information, restricted)


@entry_point
def auc(
    controls: Any,
    cases: Any,
    *,
    family: str = "normal",
    score: Rule | None = None,
    information: str | None = None,
) -> Fit:
    """The parameter "auc" is P(control < case), for "normal" or "exponential" samples.

    The default rule is Tsallis's, at 90% efficiency for the AUC. The fit's response is the controls
    followed by the cases; new rows have the response "y", and "second" is 1 for a case.
    """
    is_normal = require_choice("family", family, ("normal", "exponential")) == "normal"
    observations, (first, second) = _read(
        {"controls": controls, "cases": cases}, fewest=2 + is_normal
    )

    def normal(theta: Array, row: PyTree) -> families.Normal:
        area, mean, *sigmas = theta
        shift = ndtri(area) * jnp.hypot(*sigmas)
        return families.Normal(mean + row["second"] * shift, _either(row, *sigmas))

    def exponential(theta: Array, row: PyTree) -> families.Exponential:
        area, rate = theta
        return families.Exponential(_either(row, rate * area / (1 - area), rate))

    init = {"auc": between(0, 1, 0.5), "rate_cases": positive(1 / np.abs(second).mean())}
    if is_normal:
        spreads = {"sigma_controls": positive(first.std()), "sigma_cases": positive(second.std())}
        init = {"auc": init["auc"], "mean_controls": first.mean(), **spreads}
    score = score or scores.tsallis(efficiency=USUAL_EFFICIENCY, target="auc")
    model = normal if is_normal else exponential
    return _fit(f"AUC of two {family} samples", model, init, observations, score, information)


def _either(row: PyTree, first: Array, second: Array) -> Array:
    return jnp.where(row["second"] > 0, second, first)


def _read(samples: dict[str, Any], fewest: int) -> tuple[Observations, list[NDArray]]:
    require_float64()
    tables = {name: read_table({name: values}, [name]) for name, values in samples.items()}
    values = [table.numbers(name) for name, table in tables.items()]
    for name, sample in zip(samples, values, strict=True):
        if sample.ndim != 1 or len(sample) < fewest or np.ptp(sample) == 0:
            raise ValueError(
                f"{name} must be a list of at least {fewest} numbers, not all the same."
            )
    kept = np.concatenate([table.kept for table in tables.values()])
    places = np.concatenate([table.index for table in tables.values()])
    labels = pd.MultiIndex.from_arrays([np.repeat(list(tables), list(map(len, values))), places])
    labels = labels.set_levels(labels.levels[1].astype(object), level=1)
    rows = {"y": np.concatenate(values), "second": np.repeat([0.0, 1.0], list(map(len, values)))}
    table = Table(dict(rows), labels, kept)
    return Observations(rows, np.ones(len(labels)), table), values


def _fit(
    title: str,
    model: Function,
    init: dict[str, Any],
    observations: Observations,
    score: Rule,
    information: str | None,
    restricted: bool = False,
) -> Fit:
    samples = observations.data["second"][:, None] == [0, 1]
    leverages = samples @ (1 / samples.sum(axis=0)) if restricted else None
    space, start = read_init(init)
    solution = solve_model(
        title,
        model,
        space,
        start,
        observations,
        "y",
        score,
        information,
        samples,
        leverages=leverages,
    )
    return Fit(*solution)
