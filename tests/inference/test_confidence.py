"""Confidence distributions, tests, and the pure estimator."""

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrob
from jaxrob import ProfileWarning, families, scores
from tests.helpers import fit_line, line_data

matplotlib.use("agg")


@pytest.fixture(scope="module")
def fit():
    return fit_line()


def test_everything_is_read_off_one_distribution(fit):
    cd = fit.confidence("b")
    low, high = cd.interval(0.9)
    assert_allclose(cd.cdf([low, cd.median, high]), [0.05, 0.5, 0.95], atol=1e-6)
    assert_allclose(fit.conf_int(0.1).loc["b"], [low, high])
    assert fit.pvalues["b"] == cd.pvalue(0.0)
    assert fit.test({"b": low}).pvalue == pytest.approx(0.1, rel=1e-6)
    assert fit.confidence("sigma").cdf(-1.0) == 0
    x, y = cd.plot().lines[0].get_data()
    assert x[y.argmin()] == cd.median and x.min() < low and y.max() > 0.99


@pytest.mark.slow
def test_a_function_of_the_parameters_equals_a_reparametrised_model(fit):
    other = jaxrob.fit(
        lambda p, row: families.Normal(p["a"] + p["effect"] * p["sigma"] * row["x"], p["sigma"]),
        line_data(),
        response="y",
        score=scores.tsallis(1.25),
        init={"a": 0.0, "effect": 0.0, "sigma": jaxrob.positive(1.0)},
    )
    derived, direct = fit.confidence(lambda p: p["b"] / p["sigma"]), other.confidence("effect")
    assert_allclose(derived.interval(), direct.interval(), rtol=1e-7)
    assert_allclose(derived.root([0, 3, 6]), direct.root([0, 3, 6]), rtol=1e-7)


def test_a_value_that_a_function_cannot_take(fit):
    cd = fit.confidence(lambda p: jax.nn.sigmoid(p["a"]))
    assert_allclose(
        cd.interval(), jax.nn.sigmoid(np.array(fit.confidence("a").interval())), rtol=1e-7
    )
    assert cd.cdf(1.5) == pytest.approx(1)


def test_an_interval_with_no_finite_end_says_so():
    fit = jaxrob.fit_loss(
        lambda p, y: -jnp.exp(-((y - p["m"]) ** 2) / 2), [-0.9, 0.0, 0.9], init={"m": 0.1}
    )
    with pytest.warns(ProfileWarning, match="edge of its range"):
        assert fit.confidence("m").interval(0.9999) == (-np.inf, np.inf)


@pytest.mark.slow
def test_default_tests_hold_their_level_and_have_power(fit):
    x = line_data().x.to_numpy()

    def replicate(key):
        estimate = fit.estimator(1 + 2 * x + 0.5 * jax.random.normal(key, x.shape))
        return (
            estimate.pvalue("b", 2.0),
            estimate.test({"a": 1.0, "b": 2.0}).pvalue,
            estimate.pvalue("b", 1.5),
        )

    single, joint, false = (np.mean(p < 0.05) for p in jaxrob.monte_carlo(replicate, 2000))
    assert_allclose([single, joint], 0.05, atol=0.02)
    assert false > 0.99


@pytest.mark.slow
def test_refit_estimator_and_a_new_fit_agree(fit):
    responses = np.array(fit.simulate(4, seed=2))
    responses[1, :5] += 30
    responses[2, 0] = np.nan
    batch, again = fit.refit(responses), fit_line(line_data().assign(y=responses[1]))
    assert (
        batch.converged.tolist() == [True, True, False, True] and batch.params.loc[2].isna().all()
    )
    assert_allclose(
        [*batch.params.loc[1], *batch.bse.loc[1]], [*again.params, *again.bse], rtol=1e-8
    )
    assert_allclose(jax.vmap(fit.estimator)(responses).bse["b"], batch.bse["b"], rtol=1e-8)
    with pytest.raises(ValueError, match=r"shape \(data sets, 50\)"):
        fit.refit(responses[0])


@pytest.mark.slow
def test_derivatives_match_finite_differences(fit):
    y, direction = line_data().y.to_numpy(), np.random.default_rng(5).normal(size=50)

    @jax.jit
    def results(t):
        estimate = fit.estimator(
            y + t[0] * direction, score=scores.tsallis(1.25 + t[1]), weights=1 + t[2] * direction
        )
        return estimate.params["b"] + estimate.bse["b"] + estimate.pvalue("b", 1.9)

    expected = [(results(step) - results(-step)) / 2e-5 for step in 1e-5 * np.eye(3)]
    assert_allclose(jax.grad(results)(np.zeros(3)), expected, rtol=1e-5)


@pytest.mark.slow
def test_p_values_agree_with_intervals_beyond_a_ridge():
    fit = jaxrob.models.regression("log.light ~ log.Te", jaxrob.datasets.stars_cyg())
    cd, values = fit.confidence("log.Te"), np.linspace(-2, 2.5, 46)
    one_by_one = np.array([cd.cdf(value) for value in values])
    assert (np.diff(one_by_one) > -1e-7).all() and (np.diff(cd.cdf(values)) >= 0).all()
    assert_allclose(cd.cdf(values), one_by_one, rtol=1e-4)
    pvalue = fit.pvalues["log.Te"]
    assert "rival minimum" in str(fit)
    with pytest.warns(ProfileWarning, match="not monotone"):
        assert cd.interval(1 - 0.999 * pvalue)[0] < 0 < cd.interval(1 - 1.001 * pvalue)[0]
    others = [fit.test({"log.Te": 0.0}).pvalue, fit.estimator().pvalue("log.Te")]
    assert_allclose(others, pvalue, rtol=1e-4)


def test_a_score_test_does_not_forgive_a_far_null(fit):
    far = {"a": 50.0, "b": 2.0, "sigma": 0.5}
    assert fit.test(far, "score").pvalue < 1e-4
    for value in (-5.0, -500.0):
        pvalue = fit.confidence("b", pivot="score").pvalue(value)
        assert fit.test({"b": value}, "score").pvalue == pytest.approx(pvalue, rel=1e-3)
        assert pvalue < 1e-3


@pytest.mark.slow
def test_an_interval_goes_on_where_a_branch_of_minima_ends():
    """In small samples the spherical score often has two minima in σ, and one of them vanishes."""

    def fit_spherical(data):
        return jaxrob.fit(
            lambda p, row: families.Normal(p["mu"], p["sigma"]),
            data,
            response="y",
            score=lambda dist, y: -jnp.exp(dist.log_prob(y)) / jnp.sqrt(dist.power_integral(2.0)),
            init={"mu": 0.0, "sigma": jaxrob.positive(1.0)},
        )

    scenario = jaxrob.studies.Scenario(line_data(rows=20), {"mu": 0.0, "sigma": 1.0})
    method = jaxrob.studies.Interval(fit_spherical, reference="normal")
    study = jaxrob.studies.run({"a": scenario}, {"rule": method}, 4000, targets="mu")
    fits = study.replicates.dropna()
    assert len(fits) > 3800 and np.isfinite(fits[["lower", "upper"]]).all(axis=None)
    assert ((fits.pvalue > 0.05) == (fits.lower * fits.upper < 0)).all()
