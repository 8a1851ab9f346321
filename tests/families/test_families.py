"""Each family, and each way to give one's own, against SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as npd
import pytest
from jax.scipy.special import gammaln
from numpy.testing import assert_allclose
from scipy import integrate, stats

from jaxrob import families, scores
from jaxrob.families import exponential_family, from_log_density
from jaxrob.families.custom import as_distribution

HALF = (0, np.inf)
GAMMA = exponential_family(
    lambda y: jnp.array([jnp.log(y), -y]),
    lambda t: gammaln(t[0] + 1) - (t[0] + 1) * jnp.log(t[1]),
    HALF,
)
POISSON = exponential_family(
    lambda y: y, jnp.exp, HALF, base=lambda y: -gammaln(y + 1), discrete=True
)
CONTINUOUS = {
    "normal": (families.Normal(3.0, 0.2), stats.norm(3, 0.2)),
    "t": (families.StudentT(3.5, 1.0, 20.0), stats.t(3.5, 1, 20)),
    "exponential": (families.Exponential(4.0), stats.expon(0, 0.25)),
    "gamma": (families.Gamma(0.8, 3.0), stats.gamma(0.8, 0, 1 / 3)),
    "lognormal": (families.LogNormal(1.0, 0.7), stats.lognorm(0.7, 0, np.e)),
    "weibull": (families.Weibull(2.5, 100.0), stats.weibull_min(2.5, 0, 100)),
    "beta": (families.Beta(2.0, 0.9), stats.beta(2, 0.9)),
    "far and narrow": (
        from_log_density(lambda y: 900 - ((y - 1e4) / 0.01) ** 2 / 2, normalised=False),
        stats.norm(1e4, 0.01),
    ),
    "exponential family": (GAMMA([39.0, 2.0]), stats.gamma(40, 0, 0.5)),
    "numpyro": (as_distribution(npd.Gumbel(5.0, 2.0)), stats.gumbel_r(5, 2)),
}
DISCRETE = {
    "bernoulli": (families.Bernoulli(0.3), stats.bernoulli(0.3)),
    "binomial": (families.Binomial(12, logit=0.0), stats.binom(12, 0.5)),
    "binomial near its top": (families.Binomial(5000, 0.999), stats.binom(5000, 0.999)),
    "poisson": (families.Poisson(0.4), stats.poisson(0.4)),
    "large poisson": (families.Poisson(3e4), stats.poisson(3e4)),
    "beta-binomial": (families.BetaBinomial(300.0, 0.0, 5.0), stats.betabinom(300, 2.5, 2.5)),
    "negative binomial": (families.NegativeBinomial(800.0, 0.6), stats.nbinom(0.6, 0.6 / 800.6)),
    "exponential family": (POISSON(np.log(20.0)), stats.poisson(20)),
    "numpyro": (as_distribution(npd.Geometric(0.02)), stats.geom(0.02, -1)),
}


def common(ours, theirs, y):
    """∫f^1.7 and the CRPS at the second value, after checking the rest."""

    @jax.jit
    def results():
        moments = ours.expect(lambda y: jnp.array([1, y - theirs.mean()]) ** jnp.array([1, 2]))
        draws = ours.sample(jax.random.key(0), (2000,))
        return (
            ours.log_prob(y),
            ours.cdf(y),
            moments,
            draws,
            ours.power_integral(1.7),
            scores.crps(ours, y[1]),
        )

    logs, cdf, moments, draws, power, crps = jax.device_get(results())
    assert_allclose(logs, theirs.logpmf(y) if ours.is_discrete else theirs.logpdf(y), rtol=1e-7)
    assert_allclose(cdf, theirs.cdf(y), rtol=1e-7, atol=2e-4 * ours.is_discrete)
    assert_allclose(moments, [1, theirs.var()], rtol=1e-7)
    assert_allclose(np.mean(draws[:, None] <= y, axis=0), theirs.cdf(y), atol=0.03)
    return power, crps


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.slow] * (n == "far and narrow")) for n in CONTINUOUS],
)
def test_continuous(name):
    ours, theirs = CONTINUOUS[name]
    y = theirs.ppf([1e-4, 0.3, 0.99])
    power, crps = common(ours, theirs, y)
    assert ours.support == theirs.support()
    assert power == pytest.approx(
        integrate.quad(lambda u: theirs.pdf(theirs.ppf(u)) ** 0.7, 0, 1)[0]
    )
    pinball = integrate.quad(lambda u: ((u > 0.3) - u) * (theirs.ppf(u) - y[1]), 0, 1, points=[0.3])
    assert crps == pytest.approx(2 * pinball[0])


@pytest.mark.parametrize("name", DISCRETE)
def test_discrete(name):
    ours, theirs = DISCRETE[name]
    y, every = theirs.ppf([1e-4, 0.3, 0.99]), np.arange(10**5)
    power, crps = common(ours, theirs, y)
    assert power == pytest.approx(np.sum(theirs.pmf(every) ** 1.7), rel=1e-7)
    assert crps == pytest.approx(np.sum((theirs.cdf(every) - (every >= y[1])) ** 2), rel=3e-3)


def test_the_multivariate_normal():
    covariance, y = np.array([[2.0, 0.6], [0.6, 1.0]]), np.array([0.3, -2.0])
    ours = families.MultivariateNormal(np.ones(2), covariance)
    assert ours.log_prob(y) == pytest.approx(
        stats.multivariate_normal([1, 1], covariance).logpdf(y)
    )
    assert_allclose(ours.expect(lambda y: jnp.outer(y - 1, y - 1)), covariance)
    assert_allclose(
        ours.power_integral(1.5), ours.expect(lambda y: jnp.exp(ours.log_prob(y) / 2)), rtol=1e-3
    )
    assert_allclose(np.cov(ours.sample(jax.random.key(0), (20_000,)).T), covariance, atol=0.05)


def test_a_divergent_power_integral_is_infinite():
    assert families.Gamma(0.4, 1.0).power_integral(2.0) == np.inf
    assert jax.jit(as_distribution(npd.Gamma(0.4)).power_integral)(2.0) == np.inf
