"""The default fit, where some rows' covariates are wrong."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from jaxrob import datasets, fit_mixed
from tests.helpers import SLEEP

FORMULA = "y ~ x + (1 | g)"
TENTH = np.arange(0, 400, 10) + np.arange(40) % 10  # one row of each group


def sloped(draw="normal", seed=0):
    rng = np.random.default_rng(seed)
    x = 1.0 * (rng.random(400) < 0.3) if draw == "binary" else getattr(rng, draw)(size=400)
    g = np.arange(400) // 10
    return pd.DataFrame(
        {"g": g, "x": x, "y": 0.7 * x + rng.normal(size=40)[g] + rng.normal(size=400)}
    )


def spoiled(data, rows, values):
    data = data.copy()
    data.loc[rows, "x"] = values
    return data


@pytest.mark.parametrize(
    ("draw", "typo"), [("normal", 999), ("normal", -1e9), ("binary", 999), ("lognormal", 999)]
)
def test_one_mistyped_covariate_is_as_good_as_left_out(draw, typo):
    data = sloped(draw)
    fit, rest = fit_mixed(FORMULA, spoiled(data, 3, typo)), fit_mixed(FORMULA, data.drop(3))
    assert (np.abs(fit.params - rest.params) < 0.05 * rest.bse).all()
    assert_allclose([*fit.bse, *fit.components], [*rest.bse, *rest.components], rtol=0.02)
    assert fit.design_weights[3] < 1e-6 and (fit.design_weights.drop(3) > 0.99).all()


@pytest.mark.slow
def test_what_follows_from_the_fit_does_without_that_row_too():
    data = sloped()
    fit, rest = fit_mixed(FORMULA, spoiled(data, 3, 999)), fit_mixed(FORMULA, data.drop(3))
    assert "Covariates" in repr(fit)
    assert fit.plot.residuals().collections[0].get_array()[-1] < 0.01
    new = {"x": [0, 5], "g": [0, 7]}
    assert_allclose(fit.predict_interval(new)["se"], rest.predict_interval(new)["se"], rtol=0.02)
    assert_allclose(fit.with_sandwich().bse, rest.with_sandwich().bse, rtol=0.02)
    assert_allclose(fit.df, rest.df, rtol=0.05)
    assert_allclose(fit.bootstrap(300).params.std(), fit.bse, rtol=0.15)
    assert_allclose(fit.bootstrap(300, kind="wild").params.std(), fit.bse, rtol=0.25)


@pytest.mark.slow
@pytest.mark.parametrize("place", [5, 10, 100])
def test_a_cluster_of_bad_leverage_is_withstood(place):
    data = sloped()
    clean, fit = fit_mixed(FORMULA, data), fit_mixed(FORMULA, spoiled(data, TENTH, place))
    assert abs(fit.params["x"] - clean.params["x"]) < clean.bse["x"]
    plain = fit_mixed(FORMULA, spoiled(data, TENTH, place), design_weights=False)
    assert plain.params["x"] < 0.4
    assert_allclose(fit.bootstrap(200).params.std(), fit.bse, rtol=0.25)


def test_good_leverage_keeps_its_weight_beside_bad():
    data = sloped()
    data.loc[:4, "y"] += 0.7 * (12 - data.x[:5])
    fit = fit_mixed(FORMULA, spoiled(spoiled(data, range(5), 12), [50, 60], 12))
    assert (fit.design_weights[:5] == 1).all() and (fit.design_weights[[50, 60]] < 1e-6).all()


@pytest.mark.slow
def test_each_refit_screens_its_own_response_in_any_order_and_units():
    good = sloped()
    good.loc[3, ["x", "y"]] = 30, good.y[3] + 0.7 * (30 - good.x[3])
    bad = good.assign(y=sloped().y)
    fit = fit_mixed(FORMULA, bad)
    batch = fit.refit([good.y, bad.y])
    assert_allclose(batch.bse, [fit_mixed(FORMULA, good).bse, fit.bse], rtol=1e-6)
    other = fit_mixed(FORMULA, bad.assign(x=1000 * bad.x + 5).sample(frac=1, random_state=0))
    assert 1000 * other.params["x"] == pytest.approx(fit.params["x"], rel=1e-5)
    slopes = jax.grad(lambda y: fit.estimator(y).params["x"])(bad.y.to_numpy())
    assert abs(slopes[3]) < 1e-9 and slopes @ bad.x.to_numpy() == pytest.approx(1, abs=1e-5)


def test_a_design_with_no_remote_rows_runs_no_pilot():
    data = sloped()
    fits = [
        fit_mixed(f, data)
        for f in (FORMULA, "y ~ poly(x, 3) + (1 | g)", "y ~ x + I(x^2) + (1 | g)")
    ]
    for fit in [*fits, fit_mixed(SLEEP, datasets.sleepstudy())]:
        assert fit._prepared.pilot is None


@pytest.mark.slow
def test_clean_lognormal_covariates_cost_little_efficiency():
    data = sloped("lognormal")
    screened, plain = (fit_mixed(FORMULA, data, design_weights=w) for w in (None, False))
    responses = plain.simulate(2000, params={"x": 0, "g": 1, "sigma": 1})
    errors = [
        np.mean(fit.refit(responses).params["x"].to_numpy() ** 2) for fit in (plain, screened)
    ]
    print(errors[0] / errors[1])
    assert errors[0] / errors[1] > 0.97
