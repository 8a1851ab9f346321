"""The restricted score, and the references that allow for few rows."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats

import jaxrob
from jaxrob import families, models, scores
from tests.helpers import fit_line, line_data, table


def test_the_log_score_is_least_squares():
    data = line_data().assign(z=lambda d: d.x**2)
    fit = models.regression("y ~ x + z", data, score=scores.log)
    known = smf.ols("y ~ x + z", data).fit()
    assert fit.params["sigma"] == pytest.approx(known.scale**0.5)
    assert_allclose([fit.bse[:3], fit.pvalues[:3]], [known.bse, known.pvalues], rtol=1e-6)
    assert_allclose(fit.conf_int()[:3], known.conf_int(), rtol=1e-6)
    new = known.get_prediction(data[:3]).summary_frame()[["obs_ci_lower", "obs_ci_upper"]]
    assert_allclose(fit.predict_interval(data[:3], kind="prediction")[["lower", "upper"]], new)
    test = fit.test({"x": 1.9, "z": 0.0})
    assert test.df_denom == 47
    assert test.pvalue == pytest.approx(known.f_test("x = 1.9, z = 0").pvalue, rel=1e-6)
    smaller = models.regression("y ~ x", data, score=scores.log)
    assert fit.compare_lr_test(smaller).pvalue == pytest.approx(known.pvalues["z"], rel=1e-6)
    with pytest.raises(ValueError, match="losses differ"):
        fit.compare_lr_test(models.regression("y ~ x", data[1:], score=scores.log))


def test_a_plain_likelihood_gets_the_t_interval_too():
    known = smf.ols("y ~ x", line_data()).fit()
    fit = fit_line(score=scores.log)
    assert_allclose(fit.conf_int()[:2], known.conf_int(), rtol=1e-6)
    assert np.ptp(fit.conf_int(reference="normal").loc["b"]) < np.ptp(known.conf_int().loc["x"])


def test_two_samples_by_the_log_score_give_welchs_test():
    x, y = np.random.default_rng(0).normal(0, [[1], [3]], (2, 8))
    fit = models.two_sample(x, y, score=scores.log)
    assert_allclose(fit.params[["sigma_x", "sigma_y"]], [x.std(ddof=1), y.std(ddof=1)])
    welch = stats.ttest_ind(x, y, equal_var=False)
    assert fit.confidence("difference", pivot="wald").pvalue(0) == pytest.approx(welch.pvalue)


def test_weights_count_like_repeated_rows():
    data, counts = line_data(), np.arange(50) % 3
    weighted = models.regression("y ~ x", data, weights=counts)
    repeated = models.regression("y ~ x", data.loc[data.index.repeat(counts)])
    assert_allclose([weighted.params, weighted.bse], [repeated.params, repeated.bse], rtol=1e-6)
    assert_allclose(weighted.conf_int(), repeated.conf_int(), rtol=1e-6)
    again = models.regression("y ~ x", data).estimator(weights=counts)
    assert again.params["sigma"] == pytest.approx(weighted.params["sigma"], rel=1e-6)


def test_a_users_nonlinear_model_can_be_restricted():
    data = line_data().assign(y=lambda d: d.y - 2 * d.x + np.exp(d.x))

    def model(p, row):
        return families.Normal(p["a"] + jnp.exp(p["b"] * row["x"]), jnp.exp(p["log_sigma"]))

    init = {"a": 0.0, "b": 0.5, "log_sigma": 0.0}
    fit = jaxrob.fit(model, data, response="y", init=init, restricted=True)
    residuals = data.y - fit.params["a"] - np.exp(fit.params["b"] * data.x)
    assert np.exp(2 * fit.params["log_sigma"]) == pytest.approx(np.sum(residuals**2) / 48)


def test_counts_cannot_be_restricted():
    with pytest.raises(ValueError, match="restricted=True needs a continuous"):
        jaxrob.fit(
            lambda p, row: families.Poisson(p["rate"]),
            {"y": [1, 2, 3]},
            response="y",
            init={"rate": jaxrob.positive(1.0)},
            restricted=True,
        )


def test_a_small_experiment_keeps_its_rows():
    fit = models.regression("yield ~ C(block) + N*P + K", table("npk"))
    assert fit.params["sigma"] == pytest.approx(4, rel=0.1)
    assert fit.observation_weights.min() > 0.3


def test_unequal_variances_are_followed_and_named():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=300)})
    errors = rng.normal(size=300)
    fit = models.regression("y ~ x", data.assign(y=errors * (0.5 + data.x.abs())))
    assert fit.information == "empirical" and "follow the data" in " ".join(str(fit).split())
    modelled = fit.estimator().with_information("weighted")
    assert fit.bse["x"] > 1.3 * modelled.bse["x"]
    assert fit.bootstrap(5).kind == "nonparametric"
    assert models.regression("y ~ x", data.assign(y=errors)).information == "weighted"


def test_few_clusters_give_a_variance_fewer_degrees_of_freedom_than_a_mean():
    rng = np.random.default_rng(0)
    matrix = 2 * rng.normal(size=(15, 1)) + rng.normal(size=(15, 6))
    fit = models.equicorrelated(matrix, information="empirical")
    df = {name: fit.test({name: 1.01 * value}).df_denom for name, value in fit.params.items()}
    assert df["mu"] == pytest.approx(14) and max(df["sigma2"], df["rho"]) < 7
