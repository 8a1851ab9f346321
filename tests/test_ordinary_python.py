"""Fits can be copied, sent to another process, and printed to any file."""

import copy
import pickle
import subprocess
import sys

import cloudpickle
import jax
import jax.numpy as jnp
import pytest
from numpy.testing import assert_allclose

import jaxrob
from jaxrob import datasets, families, models, scores
from tests.helpers import fit_line, grouped, line_data, slow_except

LINE, GROUPED = line_data(), grouped(12, 5, 1.0)


def bare_loss(power=2):
    def loss(p, y):
        gap = y - p["m"]
        return jax.nn.softplus(gap) + jax.lax.cond(y > 0, lambda: gap**power, lambda: gap**2)

    return jaxrob.fit_loss(loss, LINE.y.to_numpy(), init={"m": 0.0})


def own_density():
    def model(p, row):
        return families.from_log_density(lambda y: p["m"] - y - 2 * jnp.logaddexp(0, p["m"] - y))

    return jaxrob.fit(model, LINE, response="y", init={"m": 0.0}, information="empirical")


FITS = {
    "model": fit_line,
    "loss": bare_loss,
    "density": own_density,
    "regression": lambda: models.regression("y ~ ns(x, 2) + C(g % 2, contr.sum)", GROUPED),
    "samples": lambda: models.two_sample(LINE.x, LINE.y),
    "adjusted": lambda: fit_line().adjusted_loglik(),
    "mixed": lambda: jaxrob.fit_mixed("y ~ x + (1 | g)", GROUPED, psi=jnp.tanh).with_sandwich(),
}


@pytest.mark.parametrize("make", slow_except(FITS.values(), 0, 1, 2, 5, 6), ids=FITS)
def test_a_fit_survives_copying_and_prints_in_cp1252(make):
    fit = make()
    for other in (copy.deepcopy(fit), pickle.loads(cloudpickle.dumps(fit))):
        assert str(other) == str(fit)
    assert str(fit).encode("cp1252")


def test_a_pickle_opens_in_another_process():
    fit = bare_loss(4)
    program = "import pickle, sys; print(*pickle.load(sys.stdin.buffer).confidence('m').interval())"
    done = subprocess.run(
        [sys.executable, "-c", program],
        input=cloudpickle.dumps(fit),
        capture_output=True,
        check=True,
    )
    assert_allclose(list(map(float, done.stdout.split())), fit.confidence("m").interval())


def test_notes_and_other_results_print_in_cp1252():
    stars = models.regression("log.light ~ log.Te", datasets.stars_cyg())
    singular = jaxrob.fit_mixed("y ~ x + (x | g)", grouped(12, 5, 0.0), tuning={"g": 0.9})
    assert singular.singular["g"]
    shown = [stars, singular, singular.marginal_means("x"), scores.check(scores.log)]
    shown.append(stars.confidence(lambda p: 2 * p["sigma"], pivot="wald"))
    assert "".join(map(str, shown)).encode("cp1252")
