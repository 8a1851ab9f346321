"""Fits by each rule, to each kind of distribution."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as npd
import pytest
from numpy.testing import assert_allclose

import jaxrob
from jaxrob import FitError, datasets, families, positive, scores
from tests.helpers import fit_line, line_data, table

SHAPE_RATE = {"shape": positive(1.0), "rate": positive(1.0)}


def fit_sample(family, y, init, **options):
    return jaxrob.fit(lambda p, row: family(**p), {"y": y}, response="y", init=init, **options)


@pytest.mark.slow
@pytest.mark.parametrize("rule", [scores.tsallis, scores.pseudo_spherical])
def test_a_power_rule_tends_to_the_likelihood(rule):
    near, limit = fit_line(score=rule(1 + 1e-11)), fit_line(score=scores.log)
    assert_allclose([near.params, near.bse], [limit.params, limit.bse], rtol=1e-8)
    assert_allclose(near.confidence("b").interval(), limit.confidence("b").interval(), rtol=1e-8)
    assert near.loss == pytest.approx(-50)


def test_gamma_for_an_efficiency():
    for target, gamma in (("b", 1.3521597394), (None, 1.2323406842)):
        fit = fit_line(score=scores.tsallis(efficiency=0.9, target=target))
        assert fit.score.gamma == pytest.approx(gamma, rel=1e-7)


def test_gamma_from_the_data():
    data = line_data(rows=50)
    clean = fit_line(data, score=scores.tsallis("auto"))
    data.loc[:7, "y"] += 3
    assert clean.score.gamma < 1.2 < fit_line(data, score=scores.tsallis("auto")).score.gamma


@pytest.mark.slow
def test_numpyro_equals_the_built_in_family():
    ours, theirs = (
        fit_sample(family, table("los").y, SHAPE_RATE, score=scores.tsallis(1.25))
        for family in (families.Gamma, lambda shape, rate: npd.Gamma(shape, rate))
    )
    assert_allclose([theirs.params, theirs.bse], [ours.params, ours.bse], rtol=1e-6)


@pytest.mark.parametrize(
    ("family", "truth", "rule"),
    [
        (families.StudentT, {"df": 4.0, "loc": 3.0, "scale": 2.0}, scores.crps),
        (families.Beta, {"a": 4.0, "b": 6.0}, scores.hyvarinen),
        (families.NegativeBinomial, {"mean": 40.0, "shape": 2.0}, scores.brier),
        (families.Weibull, {"shape": 3.0, "scale": 50.0}, scores.pseudo_spherical(1.3)),
    ],
)
@pytest.mark.slow
def test_standard_errors_match_simulation(family, truth, rule):
    y = family(**truth).sample(jax.random.key(0), (400,))
    fit = fit_sample(family, y, {name: positive(2.5) for name in truth}, score=rule)
    assert (np.abs(fit.params - list(truth.values())) < 3 * fit.bse).all()
    influence = fit.influence({"y": fit.simulate(50).ravel()})
    assert_allclose(influence.std() / 20, fit.bse, rtol=0.05)


def test_score_matching_needs_no_constant():
    y = np.random.default_rng(0).multivariate_normal([0, 0], [[2, 1], [1, 1]], 200)

    def kernel(diagonal, off):
        return families.from_log_density(
            lambda y: -diagonal @ y**2 / 2 - off * y[0] * y[1], normalised=False
        )

    fit = fit_sample(
        kernel, y, {"diagonal": positive(np.ones(2)), "off": 0.0}, score=scores.hyvarinen
    )
    assert_allclose(fit.params, np.linalg.inv(y.T @ y / 200).flat[[0, 3, 1]], rtol=1e-8)


@pytest.mark.slow
def test_a_multivariate_normal_finds_outliers_that_no_margin_shows():
    y = np.random.default_rng(0).multivariate_normal([0, 0], [[1, 0.9], [0.9, 1]], 200)
    y[:20] = 0.2 * y[:20] + [1.5, -1.5]

    def family(mean, rho):
        return families.MultivariateNormal(mean, jnp.array([[1, rho], [rho, 1]]))

    init = {"mean": np.zeros(2), "rho": jaxrob.between(-1, 1, 0.0)}
    fit = fit_sample(family, y, init, score=scores.tsallis(1.5))
    assert fit.params["rho"] == pytest.approx(0.9, abs=0.04)
    assert fit.efficiency()["mean[0]"] == pytest.approx((1 + 0.25 / 2) ** -2, rel=2e-3)


def test_a_divergent_variance_is_named():
    y = np.random.default_rng(0).gamma(0.35, size=200)
    with pytest.raises(FitError, match="power integral diverges"):
        fit_sample(families.Gamma, y, SHAPE_RATE, score=scores.tsallis(1.4))


def test_a_density_that_lacks_its_constant_is_named():
    def family(mu, sigma):
        return families.from_log_density(lambda y: -(((y - mu) / sigma) ** 2) / 2)

    with pytest.raises(FitError, match="normalised=False"):
        fit_sample(family, datasets.newcomb().y, {"mu": 0.0, "sigma": positive(1.0)})


def test_a_count_above_its_total_is_named():
    data = {"y": [1, 2, 7, 3, 2, 1], "n": [5] * 6}
    with pytest.raises(FitError, match="row 2 is impossible"):
        jaxrob.fit(
            lambda p, row: families.Binomial(row["n"], logit=p["a"]),
            data,
            response="y",
            init={"a": 0.0},
            score=scores.tsallis(1.25),
        )
