"""What a mixed fit offers: labelled results, prediction and batches."""

from dataclasses import replace

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

from jaxrob import ConvergenceWarning, datasets, fit_mixed, monte_carlo
from tests.helpers import SLEEP, compilations, table


@pytest.fixture(scope="module")
def data():
    return datasets.sleepstudy()


@pytest.fixture(scope="module")
def fit(data):
    return fit_mixed(SLEEP, data)


def test_summary_shows_the_method_components_and_what_was_down_weighted(data):
    far = data.assign(Reaction=data.Reaction + 400 * (data.Subject == 335))
    text = str(fit_mixed(SLEEP, far.rename(index=lambda i: f"r{i}")).summary())
    for part in ("calibrated", "Days", "Variance components", "Residual", "r56 (0.", "335 (0."):
        assert part in text


def test_results_line_up_with_the_users_rows(data, fit):
    messy = pd.concat([data, data[:2].assign(Days=np.nan, Other="x")]).set_axis([7] * 182)
    before = messy.copy()
    other = fit_mixed(SLEEP, messy)
    assert messy.equals(before) and "2 dropped" in str(other.summary())
    assert list(other.resid.index) == [7] * 180
    assert_allclose(other.fittedvalues.to_numpy() + other.resid.to_numpy(), data.Reaction)
    assert_allclose(other.estimator(messy.Reaction).sigma, fit.sigma)
    assert other.predict(messy).isna().tolist() == [False] * 180 + [True] * 2


@pytest.mark.parametrize(
    "convert",
    [
        lambda d: pl.DataFrame(d.to_dict("list")),
        lambda d: d.to_dict("list"),
        lambda d: d.convert_dtypes(),
        lambda d: d.assign(Subject=pd.Categorical(d.Subject, range(400))),
        lambda d: d.assign(Subject=pd.to_datetime(d.Subject, unit="D")),
    ],
)
def test_kinds_of_table(data, fit, convert):
    other = fit_mixed(SLEEP, convert(data))
    assert_allclose(other.predict(convert(data)), fit.fittedvalues)


def test_prediction(fit):
    new = pd.DataFrame({"Days": [2, 3], "Subject": [308, 1]})
    population = fit.params["Intercept"] + fit.params["Days"] * new.Days
    own = fit.random_effects["Subject"].loc[308] @ [1, 2]
    assert_allclose(fit.predict(new[["Days"]], random=False), population)
    assert_allclose(fit.predict(new, new_levels=True), population + np.array([own, 0]))
    with pytest.raises(ValueError, match=r"'Subject' has the level '1'.*new_levels"):
        fit.predict(new)


def test_nested_levels_and_new_fixed_levels():
    oats = table("oats")
    fit = fit_mixed("yield ~ nitro + Variety + (1 | Block/Variety)", oats, method="REML")
    assert fit.random_effects["Block:Variety"].index[0] == "I:Golden Rain"
    assert_allclose(fit.predict(oats[5:6]), fit.fittedvalues[5:6])
    with pytest.raises(ValueError, match="'Variety' has the level 'Rye'"):
        fit.predict(oats.assign(Variety="Rye"), random=False)


@pytest.mark.slow
def test_refit_estimator_and_a_new_fit_agree(data, fit):
    responses = fit.simulate(5, seed=1)
    batch, again = fit.refit(responses), fit_mixed(SLEEP, data.assign(Reaction=responses[3]))
    assert_allclose(batch.params.loc[3], again.params, rtol=1e-9)
    assert_allclose(batch.bse.loc[3], again.bse, rtol=1e-9)
    assert_allclose(batch.cov_re["Subject"][3], again.cov_re["Subject"], rtol=1e-9)
    mapped = jax.vmap(fit.estimator)(responses)
    assert_allclose(mapped.sigma, batch.sigma, rtol=1e-8)
    assert_allclose(mapped.bse["Days"], batch.bse["Days"], rtol=1e-8)


def test_failed_refits_keep_their_rows(fit):
    responses = fit.simulate(4)
    responses[1, 0], responses[2] = np.nan, 5.0
    batch = fit.refit(responses)
    assert batch.converged.tolist() == [True, False, False, True]
    assert batch.params.isna().all(axis=1).tolist() == [False, True, True, False]
    bootstrap = replace(fit.bootstrap(2), **vars(batch))
    with pytest.warns(ConvergenceWarning, match="2 of 4 refits failed"):
        assert np.isfinite(bootstrap.conf_int().to_numpy()).all()


def test_simulate_has_the_models_moments():
    data = table("sleepstudy_unbalanced")
    fit = fit_mixed(
        "Reaction ~ Days + offset(base) + (Days | Subject)", data, weights="w", method="REML"
    )
    covariance = np.array([[4.0, 1.0], [1.0, 0.5]])
    params = {"Intercept": 0, "Days": 1, "sigma": 2, "Subject": covariance}
    draws, z = fit.simulate(40_000, params=params), np.column_stack([np.ones(len(data)), data.Days])
    same = data.Subject.to_numpy() == data.Subject.to_numpy()[:, None]
    expected = same * (z @ covariance @ z.T) + np.diag(4 / data.w)
    units = np.diag(expected) ** 0.5
    assert_allclose((draws.mean(axis=0) - data.Days - data.base) / units, 0, atol=0.025)
    assert_allclose((np.cov(draws.T) - expected) / np.outer(units, units), 0, atol=0.035)
    assert (fit.simulate(3, params=params) == draws[:3]).all()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["calibrated", pytest.param("DAStau", marks=pytest.mark.slow)])
def test_the_gradient_matches_finite_differences(data, method):
    fit, y = fit_mixed(SLEEP, data, method=method), data.Reaction.to_numpy()

    def summary(y):
        estimate = fit.estimator(y)
        return estimate.params["Days"] + estimate.bse["Days"] + estimate.cov_re["Subject"][0, 1]

    direction = np.random.default_rng(0).normal(size=len(y)) / 100
    expected = (summary(y + direction) - summary(y - direction)) / 2
    assert_allclose(jax.grad(summary)(y) @ direction, expected, rtol=1e-3)


def test_pvalues_inside_monte_carlo(data):
    fit = fit_mixed("Reaction ~ Days + (1 | Subject)", data, method="REML")
    assert fit.estimator().pvalue("Days") == pytest.approx(fit.pvalues["Days"], rel=1e-6, abs=0)
    pvalues = monte_carlo(
        lambda key: fit.estimator(jax.random.normal(key, (180,))).pvalue("Days"), 1000
    )
    assert np.mean(pvalues < 0.05) == pytest.approx(0.05, abs=0.02)


def test_similar_data_compile_nothing(data, fit):
    fit.summary()
    with compilations() as compiled:
        fit_mixed(SLEEP, data[data.Subject != 308], tuning="efficient", seed=3).summary()
    assert not compiled
