import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from jaxrob import models
from tests.helpers import reference, slow_except, table

REFERENCE, OHIO = reference("composite")["ohio_probit"], table("ohio")


@pytest.fixture(scope="module")
def fit():
    return models.pairwise_probit("resp ~ age * smoke", OHIO, cluster="id")


def test_ohio_agrees_with_hand_derived_values(fit):
    found = [fit.params, fit.bse, fit.sensitivity, fit.variability, -fit.loss, fit.claic]
    names = ["estimate", "sandwich_se", "H_observed", "J", "pairwise_loglik", "claic"]
    for value, name in zip(found, names, strict=True):
        assert_allclose(value, REFERENCE[name], rtol=1e-6, err_msg=name)
    outer = fit.information_at(information="outer")[0]
    assert_allclose(outer, REFERENCE["H_pair_outer"], rtol=1e-6)
    assert_allclose(fit.predict(OHIO).mean(), OHIO["resp"].mean(), rtol=0.01)


@pytest.mark.slow
def test_nested_models(fit):
    smaller = models.pairwise_probit("resp ~ age", OHIO, cluster="id")
    assert fit.compare_lr_test(smaller) == fit.test({"smoke": 0.0, "age:smoke": 0.0})
    with pytest.raises(ValueError, match="losses differ"):
        fit.compare_lr_test(models.pairwise_probit("resp ~ age", OHIO[4:], cluster="id"))
    with pytest.raises(ValueError, match="larger fit"):
        smaller.compare_lr_test(fit)


@pytest.mark.parametrize(
    ("correlation", "truth"),
    [
        ("exchangeable", {"rho": -0.2}),
        ("ar1", {"rho": -0.6}),
        ("unstructured", {"rho[0,1]": 0.7, "rho[0,3]": -0.2, "rho[1,3]": 0.3}),
    ],
)
@pytest.mark.slow
def test_each_structure_recovers_what_it_simulates(correlation, truth):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"id": np.repeat(np.arange(500), 3), "t": np.tile([0, 1, 3], 500)})
    data = data.assign(y=rng.random(1500) < 0.4).sample(frac=0.9, random_state=0)
    fit = models.pairwise_probit("y ~ t", data, cluster="id", time="t", correlation=correlation)
    truth = truth | {"Intercept": 0.3, "t": -0.2}
    batch = fit.refit(fit.simulate(100, params=truth))
    assert_allclose(batch.params[list(truth)].mean(), list(truth.values()), atol=0.03)
    assert_allclose(batch.bse.mean(), batch.params.std(), rtol=0.25)


@pytest.mark.parametrize("correlation", slow_except(["ar1", "unstructured"], 0))
def test_a_structure_has_the_likelihood_and_the_draws_of_its_correlations(correlation):
    times = np.array([0, 1, 3])
    rng = np.random.default_rng(0)
    y = rng.multivariate_normal(0.3 - 0.2 * times, 0.6 ** abs(times[:, None] - times), 400) > 0
    data = pd.DataFrame({"id": np.repeat(np.arange(400), 3), "t": np.tile(times, 400)})
    data = data.assign(y=y.ravel()).sample(frac=1, random_state=0)
    fit = models.pairwise_probit("y ~ t", data, cluster="id", time="t", correlation=correlation)
    draws = fit.simulate(200)[:, data.index.argsort()].reshape(-1, 3)
    p, loglik = fit.params, 0.0
    for i, j in [(0, 1), (0, 2), (1, 2)]:
        s, t = times[[i, j]]
        rho = p["rho"] ** (t - s) if correlation == "ar1" else p[f"rho[{s},{t}]"]
        linear = p["Intercept"] + p["t"] * np.array([s, t])
        for cell in np.ndindex(2, 2):
            signs = 2 * np.array(cell) - 1
            r = rho * signs.prod()
            chance = stats.multivariate_normal.cdf(signs * linear, cov=[[1, r], [r, 1]])
            loglik += np.sum((y[:, [i, j]] == cell).all(axis=1)) * np.log(chance)
            assert np.mean((draws[:, [i, j]] == cell).all(axis=1)) == pytest.approx(
                chance, abs=0.007
            )
    assert -fit.loss == pytest.approx(loglik, rel=1e-6)


def test_bad_input(fit):
    for data, options, message in [
        (OHIO.assign(resp=OHIO["resp"] + 1), {}, "Code it as 0 or 1"),
        (OHIO, {"correlation": "ar1"}, "time="),
        (OHIO, {"correlation": "ar1", "time": "smoke"}, "occurs twice"),
        (OHIO.assign(id=range(len(OHIO))), {}, "no pair"),
    ]:
        with pytest.raises(ValueError, match=message):
            models.pairwise_probit("resp ~ age", data, cluster="id", **options)
    with pytest.raises(ValueError, match="no joint distribution"):
        fit.simulate(2, params={"rho": -0.9})
