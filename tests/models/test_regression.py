"""Regression from a formula."""

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats

from jaxrob import ConvergenceWarning, FitError, models, monte_carlo, scores
from tests.helpers import fit_line, line_data, slow_except, table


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


@pytest.mark.parametrize("family", slow_except(THEIRS, 0))
def test_the_log_score_is_a_glm_and_the_default_is_robust(family):
    data = glm_data(family)
    fit = models.regression("y ~ f + x", data, family=family, score=scores.log)
    scale = 1 / fit.params.get("shape", 1.0)
    theirs = sm.GLM.from_formula("y ~ f + x", data, family=THEIRS[family]).fit(
        tol=1e-13, scale=scale
    )
    assert_allclose([fit.params[:3], fit.bse[:3]], [theirs.params, theirs.bse], rtol=1e-6)
    # With a shape to estimate, the intervals are t's.
    alpha = 2 * stats.norm.sf(stats.t.isf(0.025, 397)) if family == "gamma" else 0.05
    expected = theirs.get_prediction(data[:5]).summary_frame(alpha).iloc[:, [0, 2, 3]]
    assert_allclose(fit.predict_interval(data[:5]).drop(columns="se"), expected, rtol=1e-6)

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


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize("formula", ["y ~ 1", "y ~ x"])
def test_small_clean_samples_do_not_collapse(formula):
    fit = models.regression(formula, line_data(rows=10))
    y = np.random.default_rng(1).normal(size=(200, 10))
    batch = fit.refit(y)
    fitted = batch.params.iloc[:, :-1].to_numpy() @ fit._observations.data["x"].T
    near = np.abs(y - fitted) < 2.58 * batch.params[["sigma"]].to_numpy()
    print(batch.failures, np.sort(batch.params.sigma)[:10], np.bincount(near.sum(axis=1)))
    assert batch.converged.all() and near.sum(axis=1).min() >= 5


@pytest.mark.slow
@pytest.mark.parametrize("origin", [0, 1e6])
def test_large_data_with_a_rare_level_and_leverage(origin):
    data = line_data(rows=30_000).assign(rare=lambda d: d.index % 10_000 == 7001)
    data["y"] += 40 * data.rare
    data.loc[:1999, "x"] += 10
    fit = models.regression("y ~ x + rare", data.assign(x=data.x + origin))
    assert_allclose(fit.params[1:], [2, 40, 0.5], rtol=0.04)
    assert fit.predict({"x": [origin], "rare": [False]})[0] == pytest.approx(1, rel=0.04)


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


@pytest.mark.slow
@pytest.mark.parametrize("family", ["logistic", "poisson"])
@pytest.mark.parametrize("level", ["a", "b"])
def test_a_level_that_separates_leaves_the_others_their_intervals(family, level):
    data = glm_data(family)
    data.loc[data.f == level, "y"] = 0
    with pytest.warns(ConvergenceWarning, match="separated"):
        fit = models.regression("y ~ f + x", data, family=family)
    rest = models.regression("y ~ x", data[data.f != level], family=family, score=fit.score)
    assert_allclose(fit.conf_int().loc["x"], rest.conf_int().loc["x"], rtol=1e-6)
    limits = [-np.inf, np.inf] if level == "a" else [rest.params["Intercept"], -np.inf]
    assert_allclose(fit.params[:2], limits, rtol=1e-6)
    assert np.isnan([fit.bse["f[T.b]"], fit.pvalues["f[T.b]"]]).all() and "separated" in str(fit)
    expected = np.where(data.f == level, 0.0, rest.predict(data))
    assert_allclose([fit.predict(data), fit.fittedvalues], [expected] * 2, atol=1e-6)
    for ask in (lambda: fit.confidence("f[T.b]"), lambda: fit.bootstrap(10)):
        with pytest.raises(FitError, match="separated"):
            ask()


@pytest.mark.slow
@pytest.mark.parametrize("score", [scores.log, scores.tsallis(1.3)])
def test_no_separated_refit_converges(score):
    rng = np.random.default_rng(0)
    data = glm_data("logistic", rows=40)
    fit = models.regression("y ~ f + x", data, family="logistic", score=score)
    x, level = data.x.to_numpy(), (data.f == "b").to_numpy()
    complete = x > rng.normal(size=(50, 1)) / 2 + rng.normal(size=(50, 1)) * level
    partial = (rng.random((50, 40)) < 0.5) & (level == (rng.random((50, 1)) < 0.5))
    assert not fit.refit(np.vstack([complete, partial])).converged.any()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("terms", "origin"),
    [("u", 20240101), ("u", 1.7e9), ("u + I(u^2) + I(u^3)", 2000), ("f * u", 2e7)],
)
def test_a_far_origin_changes_nothing(terms, origin):
    data = line_data(rows=60).assign(u=np.arange(60) % 25, f=np.arange(60) % 2 == 0)
    near, far = (
        models.regression(f"y ~ x + {terms}", data.assign(u=data.u + o)) for o in (0, origin)
    )
    new = data[:3].assign(u=data.u + origin)
    assert_allclose(far.predict_interval(new), near.predict_interval(data[:3]), atol=1e-5)
    same = ["x", near.params.index[-2], "sigma"]
    for read in (lambda fit: fit.conf_int(), lambda fit: fit.bse, lambda fit: fit.influence().T):
        assert_allclose(read(far).loc[same], read(near).loc[same], rtol=1e-5, atol=1e-6)
    null = {name: 0.0 for name in near.params.index if "u" in name}
    assert far.test(null).pvalue == pytest.approx(near.test(null).pvalue, rel=1e-4)
    assert_allclose(far.refit([data.y]).params.iloc[0], far.params, rtol=1e-5)


@pytest.mark.slow
def test_whitening_is_hidden_from_the_user():
    data = line_data().assign(x=lambda d: d.x + 100)
    fit = models.regression("y ~ x", data, score=scores.tsallis(1.25), restricted=False)
    own, names = fit_line(data), {"Intercept": "a", "x": "b", "sigma": "sigma"}
    assert fit._objective.space.basis is not None
    for read in ("params", "sensitivity", "variability", "pvalues"):
        assert_allclose(getattr(fit, read), getattr(own, read), rtol=1e-6, atol=1e-9)
    assert_allclose(fit.cov_params(), own.cov_params(), rtol=1e-6, atol=1e-12)
    assert_allclose(fit.efficiency(), own.efficiency(), rtol=1e-6)
    assert_allclose(fit.simulate(2, params={"x": 1.0}), own.simulate(2, params={"b": 1.0}))
    root = fit.confidence(lambda p: p["Intercept"] / p["x"]).interval()
    assert_allclose(root, own.confidence(lambda p: p["a"] / p["b"]).interval(), rtol=1e-6)
    assert_allclose(fit.test_interval("x"), own.test_interval("b"), rtol=1e-6)
    at = dict(fit.params * [1.001, 1, 1.1])
    renamed = {names[name]: value for name, value in at.items()}
    assert fit.test(at).pvalue == pytest.approx(own.test(renamed).pvalue, rel=1e-5)
    for kind in ("vertical", "spectral"):
        assert fit.adjusted_loglik(kind)(at) == pytest.approx(own.adjusted_loglik(kind)(renamed))


def test_a_mistyped_date_neither_spoils_the_fit_nor_the_whitening():
    data = line_data().assign(x=lambda d: d.x + 20240115)
    data.loc[0, "x"] = 240115
    assert models.regression("y ~ x", data).params["x"] == pytest.approx(2, abs=0.2)


def test_an_aliased_column_is_dropped():
    data = line_data().assign(z=lambda d: 1 - 2 * d.x)
    fit = models.regression("y ~ x + z", data)
    assert fit.aliased == ["z"] and "earlier columns: z" in str(fit)
    assert_allclose(fit.params, models.regression("y ~ x", data).params)
    assert fit.predict({"x": [1, 1], "z": [-1, 0]}).isna().tolist() == [False, True]
