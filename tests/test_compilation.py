"""What must not compile again."""

import numpy as np
import pytest

import jaxrob
from jaxrob import models, scores
from jaxrob.numerics.padding import bucket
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
    with compilations() as compiled:
        analysis(1)
    assert not compiled


def test_all_sizes_up_to_a_million_share_few_programs():
    assert len({bucket(int(size)) for size in np.geomspace(1, 1e6, 20_000)}) < 200
