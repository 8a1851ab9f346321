import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrob
from jaxrob import models
from tests.helpers import PUBLISHED_NAMES, reference, slow_except, table

REFERENCE, DATA = reference("composite")["equicorrelated"], table("equicorrelated")
NULL = {"mu": 0.0, "sigma2": 1.0, "rho": 0.5}


@pytest.fixture(scope="module")
def fit():
    return models.equicorrelated(DATA)


@pytest.mark.parametrize("convention", slow_except(REFERENCE["conventions"], 0))
def test_every_statistic_agrees_with_hand_derived_values(fit, convention):
    expected, (kind, at) = REFERENCE["conventions"][convention], convention.split("_at_")
    matrices = fit.information_at(NULL if at == "null" else None, kind)
    assert_allclose(matrices, [expected["H"], expected["J"]], rtol=1e-8, atol=1e-7)
    if kind == "empirical":  # the reference takes the Hessian for M as well
        fit = models.equicorrelated(DATA, information=lambda p: (*matrices, matrices[0]))
    found = fit.tests(NULL, [PUBLISHED_NAMES[name] for name in expected["statistics"]], at=at)
    assert_allclose(found["statistic"], list(expected["statistics"].values()), rtol=1e-6)
    assert_allclose(found["pvalue"], list(expected["p_values"].values()), rtol=1e-6)


@pytest.mark.slow
def test_defaults_are_the_published_ones(fit):
    assert_allclose(fit.params, REFERENCE["estimate"], rtol=1e-9)
    assert_allclose(-fit.loss, REFERENCE["pairwise_loglik_at_estimate"])
    found = fit.tests(NULL)
    for convention, names in REFERENCE["published_convention"].items():
        for name in (name.split()[0] for name in names):
            expected = REFERENCE["conventions"][convention]["statistics"][name]
            assert_allclose(found["statistic"][PUBLISHED_NAMES[name]], expected, rtol=1e-6)
    assert_allclose(found["statistic"]["empirical"], REFERENCE["pwe_clusters"], rtol=1e-6)
    assert_allclose(found.loc["ratio"].iloc[[0, 2]].tolist(), [REFERENCE["pw"], 0.07313049503])
    full = models.equicorrelated(DATA, likelihood="full")
    assert_allclose(full.test(NULL, "ratio").statistic, REFERENCE["w"], rtol=1e-6)
    assert_allclose(full.cov_params(), fit.cov_params(), atol=1e-12)


@pytest.mark.slow
def test_intervals_and_regions_invert_the_tests(fit):
    assert_allclose(fit.test_interval("sigma2"), fit.confidence("sigma2").interval(), rtol=1e-6)
    wald = fit.params["rho"] + 1.959964 * fit.bse["rho"] * np.array([-1, 1])
    assert_allclose(fit.test_interval("rho", "wald"), wald, rtol=1e-6)
    low, _ = fit.test_interval("mu", "empirical", reference="chi2")
    means = DATA.mean(axis=1).to_numpy()
    assert_allclose(jaxrob.empirical_likelihood_ratio(means - low), 3.841459, rtol=1e-5)
    assert fit.test({"mu": 9.0}, "empirical") == (np.inf, 1, 0)
    points = fit.region(["mu", "rho"], level=0.9)
    assert_allclose([fit.test(dict(points.iloc[i])).pvalue for i in (0, 17, 30)], 0.1, rtol=1e-5)
    assert fit.plot_region(["mu", "rho"], "wald").get_ylabel() == "rho"


@pytest.mark.slow
def test_the_bootstrap_is_exact_for_a_full_null(fit):
    # The Wald test is far off at 15 clusters: by χ² its p-value is 0.27.
    draws = fit.simulate(4000, seed=1, params=NULL)
    walds = jax.lax.map(lambda y: fit.estimator(y).test(NULL, "wald").statistic, draws)
    result = fit.test(NULL, "wald", reference="bootstrap", count=4000)
    assert result.pvalue == pytest.approx(np.mean(np.array(walds) >= result.statistic), abs=0.03)
    assert result.pvalue > 0.33


@pytest.mark.slow
def test_defaults_hold_their_level_and_have_power(fit):
    unmodelled = models.equicorrelated(DATA, information="empirical")

    def analyse(y):
        estimate = fit.estimator(y)
        tests = estimate.test(NULL), unmodelled.estimator(y).test(NULL)
        pvalues = [test.pvalue for test in (*tests, estimate.test(NULL, "empirical"))]
        return pvalues + [estimate.pvalue(name, value) for name, value in NULL.items()]

    run = jax.jit(lambda draws: jax.lax.map(analyse, draws))
    draws = fit.simulate(4000, params=NULL)
    covered = np.mean(np.array(run(draws)) > 0.05, axis=1)
    assert 0.94 <= covered[0] <= 0.96 and min(covered[1:3]) >= 0.9 and min(covered[3:]) >= 0.92
    for shift in (2, 50):
        assert np.mean(np.array(run(draws + shift))[:3] < 0.05, axis=1).min() >= 0.95


def test_bad_input(fit):
    with pytest.raises(ValueError, match="at least two columns"):
        models.equicorrelated(DATA.iloc[:, :1])
    with pytest.raises(ValueError, match="K is not positive"):
        fit.test(NULL | {"mu": 5.0}, information="empirical", at="null")
    with pytest.raises(ValueError, match="reference is 'F'"):
        fit.test(NULL, reference="F")
    with pytest.raises(ValueError, match="two parameters"):
        fit.region(["mu"])
