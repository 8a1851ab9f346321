"""Every kind of batch, and its program as an accelerator would get it."""

from unittest import mock

import jax
import numpy as np
import pandas as pd

import jaxrob
from jaxrob import datasets, models, scores, studies
from jaxrob.simulation import devices, runner

COUNT = 2048
SLEEP = "Reaction ~ Days + (Days | Subject)"


def table(rows):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=rows), "g": np.arange(rows) // 4})
    latent = data.x + rng.normal(size=rows) + rng.normal(size=rows)[data.g]
    return data.assign(y=latent, b=latent > 0, size=rng.gamma(3, np.exp(data.x / 2)))


def line(score=None):
    return models.regression("y ~ x", table(100), score=score)


def refits(fit):
    responses = np.tile(fit.replication().outcomes, (COUNT, 1))
    return lambda: fit.refit(responses)


def sleep(method):
    return jaxrob.fit_mixed(SLEEP, datasets.sleepstudy(), method=method)


def crossed():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"a": rng.integers(280, size=2200), "b": rng.integers(260, size=2200)})
    data["y"] = rng.normal(size=280)[data.a] + rng.normal(size=260)[data.b] + rng.normal(size=2200)
    return jaxrob.fit_mixed("y ~ (1 | a) + (1 | b)", data, method="DASvar")


def study():
    scenarios = {"": studies.Scenario(table(100), contamination=studies.shift(5, share=0.1))}
    return lambda: studies.run(scenarios, {"": lambda d: models.regression("y ~ x", d)}, COUNT)


def calling(function, *arguments, **options):
    return lambda: function(*arguments, **options)


# Each makes its fit, and returns the call that runs the batch.
BATCHES = {
    "simulate": lambda: calling(line().simulate, COUNT),
    "regression refits": lambda: refits(line()),
    "gamma refits, 750 rows": lambda: refits(
        models.regression("size ~ x", table(750), family="gamma")
    ),
    "bootstrap of clusters": lambda: calling(
        models.regression("y ~ x", table(100), cluster="g").bootstrap, COUNT
    ),
    "simulated root": lambda: calling(
        line(scores.log).confidence, "x", pivot="simulated", count=COUNT
    ),
    "bootstrap test": lambda: calling(
        line(scores.log).test, {"x": 1.0}, reference="bootstrap", count=COUNT
    ),
    "probit refits": lambda: refits(models.pairwise_probit("b ~ x", table(100), cluster="g")),
    "calibrated refits": lambda: refits(sleep("calibrated")),
    "DAStau refits": lambda: refits(sleep("DAStau")),
    "sandwich refits": lambda: refits(sleep("REML").with_sandwich()),
    "crossed refits": lambda: refits(crossed()),
    "study": study,
    "median of a million draws": lambda: calling(
        jaxrob.monte_carlo, lambda key: jax.numpy.median(jax.random.normal(key, (10**6,))), COUNT
    ),
}


class _Caught(BaseException):
    """Carries the arguments of a chunk's program out of the runner."""


def traced_for(name, device):
    """The program of that batch's first chunk, with all its items side by side on ``device``."""
    call = BATCHES[name]()

    def catch(batch, *_):
        raise _Caught(batch.devices._arguments(batch.items))

    with (
        mock.patch.object(devices, "is_accelerator", lambda _: True),
        mock.patch.object(runner._Batch, "run", catch),
    ):
        try:
            call()
        except _Caught as caught:
            function, mesh, in_turn, *arrays = caught.args[0]
    leaves, tree = jax.tree.flatten(arrays)
    place = jax.sharding.make_single_device_sharding(device)
    types = [
        jax.ShapeDtypeStruct(t.shape, t.dtype, sharding=place) for t in map(jax.typeof, leaves)
    ]

    def chunk(*leaves):
        return jax.tree.leaves(devices._run(function, mesh, in_turn, *tree.unflatten(leaves)))

    return jax.jit(chunk).trace(*types)
