import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose
from scipy import special, stats

import jaxrob
from jaxrob import bivariate_normal_cdf, bivariate_normal_logcdf, weighted_chi2_logsf
from jaxrob.numerics.order import lexical_order
from tests.helpers import reference

REFERENCE = reference("composite")


def test_the_bivariate_normal_agrees_with_mpmath_far_into_the_tails():
    cases = REFERENCE["bivariate_normal"]["cases"]
    h, k, rho, cdf, logcdf = np.array([list(case.values()) for case in cases]).T
    assert_allclose(bivariate_normal_logcdf(h, k, rho), logcdf, rtol=1e-10)
    assert_allclose(bivariate_normal_cdf(h, k, rho), cdf, rtol=1e-9, atol=1e-300)


def test_its_limits_are_univariate():
    h, k = np.random.default_rng(0).normal(size=(2, 34)) * 4
    ones, log = np.ones(34), special.log_ndtr
    assert_allclose(bivariate_normal_logcdf(h, k, 0 * ones), log(h) + log(k), rtol=1e-9)
    assert_allclose(bivariate_normal_logcdf(h, k, ones), log(np.minimum(h, k)), rtol=1e-9)
    assert_allclose(bivariate_normal_logcdf(h, np.inf * ones, 0.6 * ones), log(h), rtol=1e-9)
    assert_allclose(bivariate_normal_logcdf(h, -np.inf * ones, 0.6 * ones), -np.inf)
    lowest = np.maximum(special.ndtr(h) - special.ndtr(-k), 0)
    assert_allclose(bivariate_normal_cdf(h, k, -ones), lowest, atol=1e-15)
    assert np.isnan(bivariate_normal_cdf(h, k, 1.1 * ones)).all()


@pytest.mark.parametrize("function", [bivariate_normal_cdf, bivariate_normal_logcdf])
def test_it_has_two_derivatives(function):
    points = np.array([[0, 0, 0], [0.5, -0.3, 0.9], [-30, -25, 0.5], [2, 0, -0.7], [9, -9, 0.2]])
    check_grads(function, tuple(points.T), order=2, modes=["fwd"], eps=1e-5, rtol=1e-5)


@pytest.mark.parametrize("case", REFERENCE["weighted_chisq"]["cases"])
def test_the_weighted_tail_agrees_with_mpmath(case):
    weights = np.pad(case["weights"], (0, 10 - len(case["weights"])))
    assert_allclose(weighted_chi2_logsf(float(case["x"]), weights), case["log_sf"], rtol=1e-10)


@pytest.mark.parametrize("df", [1, 200])
def test_equal_weights_give_chi_square(df):
    x = np.r_[0, stats.chi2.isf([1 - 1e-9, 0.9, 0.5, 0.3, 1e-5, 1e-200], df), np.inf]
    assert_allclose(weighted_chi2_logsf(3 * x, np.full(df, 3.0)), stats.chi2.logsf(x, df), 1e-9)


def test_empirical_likelihood_agrees_with_mpmath_up_to_the_hull_and_is_infinite_beyond():
    values = jaxrob.datasets.stackloss()[["stack.loss", "Air.Flow", "Water.Temp"]].to_numpy()
    cases = REFERENCE["empirical_likelihood"]["cases"]
    found = jaxrob.empirical_likelihood_ratio([values - case["mu"] for case in cases])
    assert_allclose(found, [float(case["minus2logR"]) for case in cases], rtol=1e-9, atol=1e-20)


def test_empirical_likelihood_on_a_face_with_counts_and_with_a_repeated_equation():
    ratio, rng = jaxrob.empirical_likelihood_ratio, np.random.default_rng(0)
    on_face = np.array([[-1.0, 0], [2, 0], [0.3, 1], [-2, 3], [1, 1]])
    assert np.isinf(ratio(on_face @ rng.normal(size=(20, 2, 2)))).all()
    values, counts = rng.normal(size=(12, 2)), np.arange(12) % 3
    assert_allclose(ratio(values, counts), ratio(values.repeat(counts, axis=0)), rtol=1e-10)
    assert_allclose(ratio(values[:, [0, 1, 1]] * [1e-9, 1e9, 1]), ratio(values), rtol=1e-8)
    shifted = jax.jit(lambda mean: ratio(values - mean))
    check_grads(shifted, (jnp.array([0.1, 0.3]),), order=2, modes=["fwd"], rtol=1e-5)


def test_a_lexical_order_is_numpys():
    rng = np.random.default_rng(0)
    keys = [rng.integers(9, size=500), rng.integers(20, size=500) * 1e-3, rng.integers(3, size=500)]
    keys[1][0] = 1e15  # beside which the other values' gaps round away
    for count in (1, 2, 3):
        assert list(lexical_order(keys[:count])) == list(np.lexsort(keys[:count][::-1]))
