"""Adjusted and empirical log-likelihoods, and estimating equations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

import jaxrob
from jaxrob import datasets, models, scores
from tests.helpers import reference, table

CHANDWICH = reference("composite")["chandler_bate"]["ohio_logistic"]
Y = datasets.stackloss()["stack.loss"].to_numpy(float)
MOMENTS_INIT = {"mean": 0.0, "variance": jaxrob.positive(1.0)}


@pytest.fixture(scope="module")
def ohio():
    options = {"family": "logistic", "score": scores.log, "cluster": "id"}
    return models.regression("resp ~ age + smoke", table("ohio"), **options)


@pytest.mark.parametrize("kind", CHANDWICH["ci95"])
def test_adjusted_likelihoods_agree_with_chandwich(ohio, kind):
    loglik = ohio.adjusted_loglik(kind)
    probe = dict(zip(ohio.params.index, CHANDWICH["probe"], strict=True))
    assert_allclose(loglik(probe), CHANDWICH["adjusted_loglik_at_probe"][kind], rtol=1e-8)
    assert_allclose(loglik.bse, CHANDWICH["se" if kind == "none" else "adjusted_se"], rtol=1e-6)
    # chandwich interpolates its intervals on a grid.
    assert_allclose(loglik.conf_int(), CHANDWICH["ci95"][kind], atol=1e-4)


def test_a_sampler_can_start_at_the_estimate(ohio):
    height, slopes = jax.value_and_grad(ohio.adjusted_loglik())(dict(ohio.params))
    assert_allclose([height, *slopes.values()], [CHANDWICH["loglik"], 0, 0, 0], atol=1e-8)


def moments(p, y):
    return [y - p["mean"], (y - p["mean"]) ** 2 - p["variance"]]


@pytest.mark.slow
def test_equations_have_a_sandwich_and_a_profile_empirical_likelihood():
    fit = jaxrob.fit_equations(moments, Y + 1e6, init=MOMENTS_INIT)
    assert_allclose(fit.params - [1e6, 0], [Y.mean(), Y.var()], rtol=1e-8)
    spreads = [Y.std(), np.std((Y - Y.mean()) ** 2)]
    assert_allclose(fit.bse, np.divide(spreads, np.sqrt(21)), rtol=1e-7)
    assert_allclose(fit.sensitivity, -21 * np.eye(2), atol=1e-6)
    assert_allclose(fit.influence()["mean"], Y - Y.mean(), atol=1e-6)

    def ratio(mean):
        values = moments({"mean": mean, "variance": 60.0}, Y)
        return float(jaxrob.empirical_likelihood_ratio(np.column_stack(values)))

    best = optimize.minimize_scalar(ratio, bounds=(12, 22), options={"xatol": 1e-8})
    assert_allclose(fit.test({"variance": 60.0}).statistic, best.fun, rtol=1e-7)
    loglik = fit.empirical_loglik()
    assert_allclose(loglik({"mean": 1e6 + best.x, "variance": 60.0}), -best.fun / 2, rtol=1e-7)
    assert loglik({"mean": 0.0, "variance": 60.0}) == -np.inf
    _, high = fit.confidence("variance").interval()
    assert_allclose(fit.test({"variance": high}, reference="F").pvalue, 0.05, rtol=1e-6)
    assert fit.test({"variance": 1e4}).statistic == np.inf
    assert "empirical likelihood root" in str(fit.summary())
    assert_allclose(fit.bootstrap(500).bse["mean"].mean(), fit.bse["mean"], rtol=0.1)


def test_more_equations_than_parameters_agree_with_a_direct_maximum():
    y = np.random.default_rng(0).poisson(4.0, 60).astype(float)

    def poisson(p, y):
        return moments({"mean": p["rate"], "variance": p["rate"]}, y)

    fit = jaxrob.fit_equations(poisson, y, init={"rate": jaxrob.positive(1.0)})
    best = optimize.minimize_scalar(
        lambda rate: float(
            jaxrob.empirical_likelihood_ratio(np.array(poisson({"rate": rate}, y)).T)
        ),
        bounds=(3, 5),
        options={"xatol": 1e-9},
    )
    assert_allclose([fit.params["rate"], 2 * fit.loss], [best.x, best.fun], rtol=1e-6)


def test_equations_without_a_solution_or_too_few():
    with pytest.raises(ValueError, match="returns 1 values"):
        jaxrob.fit_equations(lambda p, y: y - p["mean"], Y, init=MOMENTS_INIT)
    with pytest.raises(jaxrob.FitError, match="no isolated solution"):
        jaxrob.fit_equations(lambda p, y: y + jnp.square(p["a"]), Y, init={"a": 1.0})
