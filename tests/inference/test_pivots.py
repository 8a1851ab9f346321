"""The other pivots, and the measures of robustness."""

import jax.numpy as jnp
import matplotlib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from jaxrob import models, scores
from tests.helpers import fit_line, line_data, slow_except

matplotlib.use("agg")


@pytest.fixture(scope="module")
def fit():
    return fit_line()


@pytest.mark.parametrize("pivot", ["root", "wald", "score"])
def test_the_parts_of_a_distribution_agree(fit, pivot):
    cd = fit.confidence("b", pivot=pivot)
    low, high = cd.interval(0.8)
    grid = np.linspace(low, high, 201)
    assert_allclose(
        [cd.evidence(low, high), np.trapezoid(cd.pdf(grid), grid), cd.curve(low)], 0.8, rtol=1e-4
    )
    assert_allclose(
        [cd.pvalue(low, "greater"), cd.pvalue(high, "less"), cd.evidence(high, np.inf)],
        0.1,
        rtol=1e-6,
    )
    assert cd.plot(kind="density", label=pivot).get_ylabel() == "confidence density"


def test_wald_on_any_scale(fit):
    estimate, error = fit.params["sigma"], fit.bse["sigma"]
    options = {"pivot": "wald", "scale": lambda s: -1 / s**2, "reference": "normal"}
    cd = fit.confidence("sigma", **options)
    expected = estimate / np.sqrt(1 + np.array([2, -2]) * stats.norm.ppf(0.975) * error / estimate)
    assert_allclose(cd.interval(), expected)
    assert_allclose(fit.estimator().interval("sigma", **options), expected)
    assert fit.confidence("sigma", pivot="wald", scale="log").cdf(-1) == 0


def test_the_simulated_root_gives_the_t_interval():
    y = np.random.default_rng(0).normal(size=6)
    fit = models.regression("y ~ 1", {"y": y}, score=scores.log, restricted=False)
    cd, exact = fit.confidence("Intercept", pivot="simulated", count=8000), stats.ttest_1samp(y, 0)
    assert_allclose(cd.cdf(exact.confidence_interval(0.9)), [0.05, 0.95], atol=0.007)
    plain = fit.confidence("Intercept", reference="normal")
    assert plain.cdf(exact.confidence_interval(0.9)[0]) < 0.035
    assert_allclose(cd.cdf(cd.interval(0.9)), [0.05, 0.95], rtol=1e-5)


def test_influence_is_the_derivative_in_a_rows_share():
    data, point, share = line_data(rows=49), {"x": [1.0], "y": [3.6]}, 1e-6
    fit = fit_line(data, information="empirical")
    mixed = pd.concat([data.assign(w=1 - share), pd.DataFrame(point).assign(w=49 * share)])
    moved = fit_line(mixed, weights="w", information="empirical")
    assert_allclose(fit.influence(point).iloc[0], (moved.params - fit.params) / share, rtol=1e-3)


def test_tail_area_influence(fit):
    point, share, cd = {"x": [1.0], "y": [3.6]}, 1e-6, fit.confidence("b")
    mixed = pd.concat([line_data().assign(w=1 - share), pd.DataFrame(point).assign(w=50 * share)])
    change = (fit_line(mixed, weights="w").confidence("b").cdf(1.85) - cd.cdf(1.85)) / share
    assert cd.tail_influence(1.85, point).iloc[0] == pytest.approx(change, rel=1e-3)


@pytest.mark.parametrize("score", slow_except([scores.tsallis(1.25), scores.log], 0))
def test_the_supremum_of_the_influence(score):
    cd = fit_line(score=score).confidence("b", pivot="wald")
    bound, x = cd.tail_influence_bound(1.85), line_data().x.max()
    if score is scores.log:
        assert bound == np.inf
    else:
        ends = [
            {"x": np.full(400, x), "y": 1 + 2 * x + np.linspace(-4, 4, 400)}
            for x in (x, line_data().x.min())
        ]
        assert bound == pytest.approx(
            max(cd.tail_influence(1.85, rows).abs().max() for rows in ends), rel=1e-3
        )


def test_weights_and_the_path_in_gamma():
    data = line_data()
    data.loc[:4, "y"] += 10
    fit = fit_line(data)
    z = (data.y - fit.params["a"] - fit.params["b"] * data.x) / fit.params["sigma"]
    assert_allclose(
        fit.observation_weights, jnp.minimum(1.25**0.5 * np.exp(-0.125 * z.values**2), 1)
    )
    path = fit.gamma_path("a", [1, 1.25])
    assert_allclose(path.loc[1.25], [fit.params["a"], *fit.conf_int().loc["a"]])
    assert path.loc[1, "estimate"] == pytest.approx(np.polyfit(data.x, data.y, 1)[1], rel=1e-5)
    assert len(fit.plot_gamma_path("a").lines[0].get_xdata()) == 21
