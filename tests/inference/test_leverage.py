"""The empirical sandwich where rows or clusters have leverage."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxrob
from jaxrob import FitError, models, scores
from tests.helpers import grouped, slow_except


def levels(*sizes):
    rng = np.random.default_rng(0)
    f = np.repeat([*"abcd"][: len(sizes)], sizes)
    return pd.DataFrame({"f": f, "x": rng.normal(size=len(f)), "y": rng.normal(size=len(f))})


@pytest.mark.parametrize("score", slow_except([scores.log, None], 0))
@pytest.mark.parametrize("sizes", [(40, 40, 1), (1, 40, 40)])
def test_a_level_with_one_row_has_the_others_variance(score, sizes):
    fit = models.regression("y ~ f + x", levels(*sizes), score=score, information="empirical")
    assert fit.bse["f[T.c]"] == pytest.approx(fit.params["sigma"], rel=0.25)
    assert "Single rows decide" in str(fit)


def test_a_bare_loss_too():
    data = levels(60, 1).assign(b=lambda d: d.f == "b")
    init = {"a": 0.0, "b": 0.0}
    fit = jaxrob.fit_loss(lambda p, r: (r["y"] - p["a"] - p["b"] * r["b"]) ** 2, data, init=init)
    assert fit.bse["b"] == pytest.approx(data.y[:60].std(), rel=0.05)


def test_small_levels_get_welchs_standard_error_and_few_df():
    data = levels(300, 3)
    fit = models.regression("y ~ f", data, score=scores.log, information="empirical")
    error = np.sqrt((data.groupby("f").y.sem() ** 2).sum())
    assert fit.bse["f[T.b]"] == pytest.approx(error, rel=0.02)
    low, high = fit.confidence("f[T.b]", pivot="wald").interval()
    assert (high - low) / 2 == pytest.approx(stats.t.ppf(0.975, 2) * error, rel=0.04)
    assert fit.test({"f[T.b]": low}, "wald").pvalue == pytest.approx(0.05)
    assert fit.estimator().pvalue("f[T.b]", low, pivot="wald") == pytest.approx(0.05)
    ends = fit.predict_interval({"f": ["b"]}).loc[0, ["lower", "upper"]]
    assert_allclose(ends, stats.ttest_1samp(data.y[300:], 0).confidence_interval(), rtol=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("groups", slow_except([8, 30], 0))
def test_an_effect_for_each_cluster_leaves_the_slope_its_t_test(groups):
    data = grouped(groups, 6, 1.0)
    fit = models.regression("y ~ x + C(g)", data, score=scores.log, cluster="g")
    expected = stats.ttest_1samp(np.polyfit(range(6), data.y.to_numpy().reshape(-1, 6).T, 1)[0], 0)
    assert_allclose(fit.confidence("x", pivot="wald").interval(), expected.confidence_interval())
    assert fit.bse.dropna().index.tolist() == ["x", "sigma"] and "Single clusters" in str(fit)
    assert fit.predict_interval(data[:2])["lower"].isna().all()
    for ask in (lambda: fit.confidence("Intercept"), lambda: fit.test({"x": 0, "C(g)[T.1]": 0})):
        with pytest.raises(FitError, match=r"decides? .*alone"):
            ask()


def test_an_empirical_likelihood_is_refused_where_scores_do_not_vary():
    fit = models.regression("y ~ x + C(g)", grouped(8, 6, 1.0), score=scores.log, cluster="g")
    for ask in (lambda: fit.test({"x": 0.0}, "empirical"), fit.empirical_loglik):
        with pytest.raises(FitError, match="more clusters than parameters"):
            ask()


@pytest.mark.slow
def test_a_probit_coefficient_of_one_cluster_has_no_standard_error():
    data = grouped(40, 8, 0.5).assign(y=lambda d: d.y > 0, first=lambda d: d.g == 0)
    fit = models.pairwise_probit("y ~ x + first", data, cluster="g")
    assert fit.bse.isna().tolist() == [False, False, True, False]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("formula", "cluster", "target"),
    [
        ("y ~ x + I(x > 8.5 & g < 2)", None, -2),
        ("y ~ x + I(x > 8.5 & g < 5)", None, -2),
        ("y ~ x + I(x > 8.5 & g < 1)", None, -2),
        ("y ~ x + I(g < 3)", "g", -2),
        ("y ~ x + C(g)", "g", 1),
    ],
)
@pytest.mark.parametrize("score", [scores.log, None])
def test_intervals_cover(formula, cluster, target, score):
    data = grouped(12, 10, 0.0)
    fit = models.regression(formula, data, score=score, cluster=cluster, information="empirical")
    g, name = data.g.to_numpy(), fit.params.index[target]

    def replicate(key):
        z = jax.random.normal(key, (3, len(g)))
        shared = z[1][g] + 0.2 * z[2][g] * data.x.to_numpy() if cluster else 0.0
        return fit.estimator(z[0] + shared).pvalue(name, 0.0)

    pvalues = jaxrob.monte_carlo(replicate, 2000)
    print(formula, score, np.mean(pvalues > 0.05), np.isnan(pvalues).sum())
    assert np.mean(pvalues > 0.05) > 0.92
