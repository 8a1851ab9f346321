"""Test results, tails and bootstrap intervals."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxrob
from jaxrob import datasets, families
from jaxrob.results import tails
from tests.helpers import SLEEP, fit_line

SKEWED = np.random.default_rng(0).lognormal(size=30)


def squared_error(p, y):
    return (y - p["mean"]) ** 2 / 2


@pytest.mark.parametrize("df", [1.0, 7.3, np.inf])
@pytest.mark.parametrize("kind", [np.asarray, jnp.asarray])
def test_tails_are_the_same_on_the_host_and_in_a_kernel(kind, df):
    t = np.array([0.1, 2.0, 9.0])
    assert_allclose(tails.t_tail(kind(t), df), 2 * stats.t.sf(t, df))
    expected = stats.chi2.sf(3 * t, 3) if np.isinf(df) else stats.f.sf(t, 3, df)
    assert_allclose(tails.f_tail(kind(t), 3, df), expected)
    own = df if np.isinf(df) else kind(df)
    assert_allclose(tails.t_quantile(0.01, own), stats.t.isf(0.005, df))


def test_a_test_has_both_degrees_of_freedom_and_unpacks_into_three():
    mixed = jaxrob.fit_mixed(SLEEP, datasets.sleepstudy())
    null = {"Intercept": 250.0, "Days": 9.0}
    result = mixed.test(null)
    statistic, df, pvalue = result
    assert (result.df_num, result.df_denom) == (2, df)
    assert pvalue == pytest.approx(stats.f.sf(statistic, 2, df))
    for same in (
        mixed.estimator().test(null),
        copy.deepcopy(result),
        pickle.loads(pickle.dumps(result)),
    ):
        assert_allclose([*same, same.df_num, same.df_denom], [*result, 2, df])
    # A checkpoint has an array for each leaf, and those that are stored have three.
    assert len(jax.tree.leaves(result)) == 3

    assert fit_line().test({"b": 1.8}).df_denom == 48
    known = fit_line().test({"b": 1.8}, reference="chi2")
    assert (known.df, known.df_num, known.df_denom) == (1, 1, np.inf)
    assert "df_num=1, df_denom=inf" in repr(known) and len(jax.tree.leaves(known)) == 3


def test_an_empirical_test_of_a_mean_is_students():
    fit = jaxrob.fit_loss(squared_error, SKEWED, init={"mean": 0.0})
    result = fit.test({"mean": 1.0}, "wald")
    assert_allclose([result.df_num, result.df_denom], [1, 29])
    assert result.pvalue == pytest.approx(stats.ttest_1samp(SKEWED, 1.0).pvalue)


def test_the_nonparametric_bca_interval_of_a_mean_is_scipys():
    draws = jaxrob.fit_loss(squared_error, SKEWED, init={"mean": 0.0}).bootstrap(4000)
    known = stats.bootstrap([SKEWED], np.mean, n_resamples=9, method="percentile")
    known.bootstrap_distribution = draws.params["mean"].to_numpy()
    bca = stats.bootstrap([SKEWED], np.mean, n_resamples=0, bootstrap_result=known, method="BCa")
    found = draws.conf_int(method="bca").loc["mean"]
    assert_allclose(found, bca.confidence_interval, rtol=1e-3)
    assert found[1] > 1.02 * draws.conf_int().loc["mean", 1]
    assert "Nonparametric bootstrap" in repr(draws)


def test_the_parametric_bca_interval_of_an_exponential_mean_is_exact():
    y = np.random.default_rng(0).exponential(size=12)
    fit = jaxrob.fit(
        lambda p, row: families.Exponential(1 / p["mean"]),
        {"y": y},
        response="y",
        init={"mean": jaxrob.positive(1.0)},
    )
    draws = fit.bootstrap(20_000)
    exact = y.sum() / stats.gamma.ppf([0.95, 0.05], 12)
    assert draws.acceleration["mean"] == pytest.approx(1 / (3 * 12**0.5), abs=0.01)
    assert_allclose(draws.conf_int(0.1, "bca").loc["mean"], exact, rtol=0.02)
    assert draws.conf_int(0.1).loc["mean", 1] < 0.9 * exact[1]


def test_a_bootstrap_reference_from_the_model_is_the_exact_test():
    def sample(key, p, y):
        return p["mean"] * jax.random.exponential(key)

    y = np.random.default_rng(0).exponential(size=8)
    fit = jaxrob.fit_loss(squared_error, y, init={"mean": 1.0}, sample=sample)
    null = y.mean() / 1.8
    result = fit.test({"mean": null}, "wald", reference="bootstrap", count=4000)
    # With the null's variance, only a large mean is that far off. χ² would give 0.024.
    exact = stats.gamma.sf(8 * 1.8, 8) + stats.gamma.cdf(8 * 0.2, 8)
    assert result.pvalue == pytest.approx(exact, abs=0.008)
    assert result.pvalue < 0.25 * fit.test({"mean": null}, "wald").pvalue


def test_a_bootstrap_reference_from_resamples_is_the_studentised_test():
    fit = jaxrob.fit_loss(squared_error, SKEWED, init={"mean": 0.0})
    null = SKEWED.mean() + 2 * fit.bse["mean"]
    resamples = np.random.default_rng(1).choice(SKEWED, (40_000, 30))
    t = (resamples.mean(axis=1) - SKEWED.mean()) / stats.sem(resamples, axis=1, ddof=0)
    expected = np.mean(np.abs(t) > 2)
    result = fit.test({"mean": null}, "wald", reference="bootstrap", count=8000)
    assert result.pvalue == pytest.approx(expected, abs=0.01)
    assert abs(fit.test({"mean": null}, "wald").pvalue - expected) > 0.015


@pytest.mark.slow
def test_a_bootstrap_does_not_turn_bad_leverage_points_into_information():
    fit = jaxrob.models.regression("log.light ~ log.Te", datasets.stars_cyg())
    assert_allclose(fit.bootstrap(300).params.std(), fit.bse, rtol=0.2)
