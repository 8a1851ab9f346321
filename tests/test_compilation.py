"""What must not compile again."""

import gc

import jax.extend
import numpy as np
import pytest

import jaxrob
from jaxrob import models, scores
from jaxrob.numerics.compiling import compiled
from tests.helpers import compilations, fit_line, grouped, line_data


def scoring(k):
    fit = fit_line(line_data(k, 50 + k), score=scores.tsallis(1.25 + k / 10))
    return fit.summary(), fit.test({"b": 2.0 + k / 10}), fit.confidence("a").pvalue(k)


def mixed(k):
    fit = jaxrob.fit_mixed("y ~ x + (1 | g)", grouped(29 + k, 4, 1.0, k))
    return fit.summary(), fit.test({"x": k / 10}), fit.predict()


def pairwise(k):
    data = grouped(41 + k, 3, 1.0, k)
    fit = models.pairwise_probit("y ~ x", data.assign(y=data["y"] > 0), cluster="g")
    return fit.test({"rho": 0.4 + k / 10, "x": 0.0, "Intercept": 0.0})


@pytest.mark.parametrize("analysis", [scoring, mixed, pairwise])
def test_other_data_of_a_similar_size_gamma_and_null(analysis):
    analysis(0)
    with compilations() as seen:
        analysis(1)
    assert not seen


def test_only_the_programs_used_last_are_kept():
    double = compiled(at_once=True)(lambda x: 2 * x)
    before = len(jax.extend.backend.get_backend().live_executables())
    for size in range(100):
        double(np.ones(size))
    gc.collect()
    assert len(jax.extend.backend.get_backend().live_executables()) < before + 60
