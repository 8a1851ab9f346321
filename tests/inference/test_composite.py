"""The pairwise likelihood of equicorrelated normals, whose estimate and information are known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrob
from tests.helpers import reference, table

CLUSTERS, SIZE = 30, 4
INIT = {"mu": 0.0, "sigma2": jaxrob.positive(1.0), "rho": jaxrob.between(0, 1, 0.3)}
RNG = np.random.default_rng(0)
DATA = 2 + RNG.normal(size=(CLUSTERS, 1)) + RNG.normal(size=(CLUSTERS, SIZE))


def pairs(p, cluster):
    first, second = (cluster[index] - p["mu"] for index in np.triu_indices(len(cluster), 1))
    rest = 1 - p["rho"] ** 2
    form = (first**2 + second**2 - 2 * p["rho"] * first * second) / (p["sigma2"] * rest)
    return -jnp.log(p["sigma2"]) - jnp.log(rest) / 2 - form / 2


def sample(key, p, cluster):
    z = jax.random.normal(key, (SIZE + 1,))
    return p["mu"] + jnp.sqrt(p["sigma2"]) * (
        jnp.sqrt(p["rho"]) * z[0] + jnp.sqrt(1 - p["rho"]) * z[1:]
    )


def test_with_a_sampler_the_information_is_fishers():
    fit = jaxrob.fit_composite(pairs, DATA, init=INIT, sample=sample)
    sigma2 = DATA.var()
    rho = (SIZE * DATA.mean(axis=1).var() / sigma2 - 1) / (SIZE - 1)
    assert_allclose(fit.params, [DATA.mean(), sigma2, rho], rtol=1e-9)
    inflation = 1 + (SIZE - 1) * rho
    variances = [
        sigma2 * inflation / SIZE,
        2 * sigma2**2 * (1 + (SIZE - 1) * rho**2) / SIZE,
        2 * (1 - rho) ** 2 * inflation**2 / (SIZE * (SIZE - 1)),
    ]
    assert fit.information == "expected"
    assert_allclose(fit.bse, np.sqrt(np.divide(variances, CLUSTERS)), rtol=0.03)

    draws = fit.simulate(20, params={"mu": 7.0})
    assert draws.shape == (20, CLUSTERS, SIZE) and draws.mean() == pytest.approx(7, abs=0.2)
    assert_allclose(fit.refit(draws).params["mu"], draws.mean(axis=(1, 2)))


def test_without_one_clusters_are_resampled():
    fit = jaxrob.fit_composite(pairs, DATA, init=INIT)
    assert fit.bse["mu"] == pytest.approx(DATA.mean(axis=1).std() / CLUSTERS**0.5, rel=1e-8)
    assert fit.bootstrap(1000).params["mu"].std() == pytest.approx(fit.bse["mu"], rel=0.1)
    assert fit.estimator(DATA + 1).params["mu"] == pytest.approx(DATA.mean() + 1)
    with pytest.raises(ValueError, match="needs a sampler"):
        fit.simulate(2, params={"mu": 0.0})
    with pytest.raises(ValueError, match=r"from 1 independent units.*sample="):
        jaxrob.fit_composite(pairs, DATA[:1], init=INIT)


@pytest.mark.parametrize(("statistic", "expected"), reference("composite").items())
def test_statistics_agree_with_hand_derived_values(statistic, expected):
    fit = jaxrob.fit_composite(pairs, table("equicorrelated").to_numpy(), init=INIT)
    result = fit.test({"mu": 0.0, "sigma2": 1.0, "rho": 0.5}, statistic)
    assert_allclose([result.statistic, result.pvalue], expected, rtol=1e-6)
