"""Regression from a formula."""

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

from jaxrob import FitError, models, monte_carlo, scores
from tests.helpers import line_data, table


def glm_data(family, rows=400):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=rows), "f": rng.choice([*"ab"], rows)})
    linear = 1 + 0.8 * data.x - 0.5 * (data.f == "b")
    draws = {
        "logistic": lambda: rng.random(rows) < 1 / (1 + np.exp(-linear)),
        "poisson": lambda: rng.poisson(np.exp(linear)),
        "gamma": lambda: rng.gamma(4, np.exp(linear) / 4),
    }
    return data.assign(y=1.0 * draws[family]())


THEIRS = {
    "logistic": sm.families.Binomial(),
    "poisson": sm.families.Poisson(),
    "gamma": sm.families.Gamma(sm.families.links.Log()),
}


@pytest.mark.parametrize("family", THEIRS)
def test_the_log_score_is_a_glm_and_the_default_is_robust(family):
    data = glm_data(family)
    fit = models.regression("y ~ f + x", data, family=family, score=scores.log)
    scale = 1 / fit.params.get("shape", 1.0)
    theirs = sm.GLM.from_formula("y ~ f + x", data, family=THEIRS[family]).fit(
        tol=1e-13, scale=scale
    )
    assert_allclose([fit.params[:3], fit.bse[:3]], [theirs.params, theirs.bse], rtol=1e-6)
    expected = theirs.get_prediction(data[:5]).summary_frame().iloc[:, [0, 2, 3]]
    assert_allclose(fit.predict_interval(data[:5]), expected, rtol=1e-6)

    data.loc[:11, ["x", "y"]] = [9.0, 0.0] if family == "logistic" else [-3.0, 300.0]
    robust = models.regression("y ~ f + x", data, family=family)
    assert_allclose(robust.params[:3], theirs.params, atol=0.15)
    assert robust.efficiency()[:3].min() >= 0.9 - 1e-2
    assert robust.observation_weights[:12].max() < 0.1


def test_clusters_give_the_usual_sandwich():
    data = table("ohio")
    fit = models.regression(
        "resp ~ age + smoke", data, family="logistic", score=scores.log, cluster="id"
    )
    theirs = sm.Logit.from_formula("resp ~ age + smoke", data).fit(
        disp=0, cov_type="cluster", cov_kwds={"groups": data.id, "use_correction": False}
    )
    assert_allclose(fit.bse, theirs.bse, rtol=1e-6)
    assert_allclose(fit.bootstrap(300).params.std(), fit.bse, rtol=0.15)


def test_prediction_with_an_offset_and_a_missing_value():
    data = line_data().assign(o=lambda d: d.x**2)
    fit = models.regression("y ~ x + offset(o)", data.assign(y=data.y + data.o))
    new = pd.DataFrame({"x": [1, None], "o": [10, 0]}, index=["p", "q"])
    assert_allclose(fit.predict(new)[["p", "q"]], [10 + fit.params[:2].sum(), np.nan])
    assert_allclose(fit.resid, data.y - fit.params["Intercept"] - fit.params["x"] * data.x)


def test_intervals_cover_with_bad_leverage_points():
    data = line_data(rows=100)
    x = data.x.to_numpy().copy()
    data.loc[:4, "x"] = 8 + 0.5 * x[:5]
    fit = models.regression("y ~ x", data)

    def replicate(key):
        estimate = fit.estimator(1 + 2 * x + 0.5 * jax.random.normal(key, (100,)))
        return [estimate.pvalue("x", 2.0, pivot=pivot) for pivot in ("wald", "root")]

    coverage = np.mean(np.array(monte_carlo(replicate, 2000)) > 0.05, axis=1)
    assert (coverage >= 0.92).all(), coverage


@pytest.mark.parametrize("formula", ["y ~ 1", "y ~ x"])
def test_small_clean_samples_do_not_collapse(formula):
    fit = models.regression(formula, line_data(rows=10))
    y = np.random.default_rng(1).normal(size=(200, 10))
    batch = fit.refit(y)
    fitted = batch.params.iloc[:, :-1].to_numpy() @ fit._units.data["x"].T
    near = np.abs(y - fitted) < 2.58 * batch.params[["sigma"]].to_numpy()
    print(batch.failures, np.sort(batch.params.sigma)[:10], np.bincount(near.sum(axis=1)))
    assert batch.converged.all() and near.sum(axis=1).min() >= 5


def test_large_data_with_a_rare_level_and_leverage():
    data = line_data(rows=30_000).assign(rare=lambda d: d.index % 10_000 == 7001)
    data["y"] += 40 * data.rare
    data.loc[:1999, "x"] += 10
    fit = models.regression("y ~ x + rare", data)
    assert_allclose(fit.params, [1, 2, 40, 0.5], rtol=0.04)


@pytest.mark.slow
def test_hundreds_of_parameters():
    rng = np.random.default_rng(0)
    g, effects = np.arange(2500) % 250, 5 * rng.normal(size=250)
    y = effects[g] + rng.normal(size=2500) + 50 * (np.arange(2500) < 100)
    fit = models.regression("y ~ 0 + C(g)", {"y": y, "g": g})
    assert np.std(fit.params[:250] - effects) < 0.45 and 0.8 < fit.params["sigma"] < 1.1


X = np.arange(16.0)


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (X + 9 * (X == 3), {}, "'sigma' goes to the edge"),
        (X, {}, "'sigma' goes to the edge"),
        (0 * X, {}, "is constant"),
        (X > 7, {"family": "logistic"}, "separated"),
        (X > 7, {"family": "logistic", "score": scores.log}, "separated"),
        (X, {"family": "logistic"}, "is 2 in row 2.*between 0 and 1"),
        (X / 2, {"family": "poisson"}, "is 0.5 in row 1.*whole numbers"),
        (X, {"family": "gamma"}, "is 0 in row 0.*strictly between"),
        (X, {"family": "probit"}, "family is 'probit'"),
    ],
)
def test_data_with_no_estimate(y, options, message):
    with pytest.raises(ValueError, match=message):
        models.regression("y ~ x", {"x": X, "y": y}, **options)


def test_a_level_that_separates():
    data = glm_data("logistic")
    data.loc[data.f == "b", "y"] = 0
    with pytest.raises(FitError, match="separated"):
        models.regression("y ~ f + x", data, family="logistic")
