import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from scipy.spatial.distance import cdist

from jaxrob import composite, models
from jaxrob.inference.kernels.expectation import Simulation
from jaxrob.models import fields

RNG = np.random.default_rng(0)
PLACES = RNG.random((150, 2))
GAPS = cdist(PLACES, PLACES)
FIELD = pd.DataFrame(PLACES, columns=["east", "north"])
FIELD["y"] = RNG.multivariate_normal(FIELD["east"], np.exp(-GAPS / 0.1) + 0.3 * np.eye(150))
OPTIONS = {"coordinates": ["east", "north"], "distance": 0.15}


def test_the_likelihood_and_its_exact_information_agree_with_direct_computation():
    fit = models.gaussian_field("y ~ east", FIELD, nugget=True, **OPTIONS)
    covariance = fit.params["sigma2"] * np.exp(-GAPS / fit.params["range"])
    covariance += fit.params["nugget"] * np.eye(150)
    residuals = fit.resid.to_numpy()
    loglik = sum(
        stats.multivariate_normal.logpdf(residuals[pair], cov=covariance[np.ix_(pair, pair)])
        for pair in composite.within_distance(PLACES, 0.15)
    )
    assert_allclose(-fit.loss, loglik)
    mean, new = (fit.predict_interval(kind=kind)["se"] for kind in ("confidence", "prediction"))
    assert_allclose(new**2 - mean**2, covariance[0, 0])
    assert fit.anova().loc["east", "F"] == pytest.approx((fit.params / fit.bse)["east"] ** 2)

    objective = fit._objective
    simulation = Simulation(objective.sampler)
    drawn = jax.jit(simulation.information)(
        objective.loss, objective.units, fit.params.to_numpy(), 1.0
    )
    for exact, mean in zip((fit.sensitivity, fit.variability), drawn, strict=True):
        units = np.sqrt(np.outer(np.diag(exact), np.diag(exact)))
        assert_allclose(exact / units, mean / units, atol=0.06)


def matern(smoothness):
    return lambda d: (
        2 ** (1 - smoothness)
        / special.gamma(smoothness)
        * d**smoothness
        * special.kv(smoothness, d)
    )


@pytest.mark.parametrize(
    ("name", "correlation"),
    [("matern32", matern(1.5)), ("matern52", matern(2.5)), ("gaussian", lambda d: np.exp(-(d**2)))],
)
def test_each_correlation_is_its_textbook_function(name, correlation):
    data = FIELD.assign(replicate=np.arange(150) % 10)
    options = {"correlation": name, "cluster": "replicate", "information": "empirical"}
    fit = models.gaussian_field(
        "y ~ 1", data, coordinates=["east", "north"], distance=0.4, **options
    )
    first, second = np.nonzero(
        np.triu((GAPS <= 0.4) & (data.replicate.values[:, None] == data.replicate.values), 1)
    )
    rho = correlation(GAPS[first, second] / fit.params["range"])
    assert rho.max() > 0.5
    residuals, sigma = fit.resid.to_numpy(), fit.params["sigma2"] ** 0.5
    given = stats.norm(rho * residuals[first], sigma * np.sqrt(1 - rho**2))
    loglik = stats.norm.logpdf(residuals[first], 0, sigma) + given.logpdf(residuals[second])
    assert_allclose(-fit.loss, loglik.sum())


def test_bad_input():
    with pytest.raises(ValueError, match="Rows 0 and 0 are at the same place"):
        models.gaussian_field("y ~ 1", pd.concat([FIELD, FIELD[:1]]), **OPTIONS)
    with pytest.raises(ValueError, match="may have 4,000 places"):
        models.gaussian_field("y ~ 1", pd.concat([FIELD] * 30), **OPTIONS)
    with pytest.raises(ValueError, match="Did you mean 'east'"):
        models.gaussian_field("y ~ 1", FIELD, coordinates="eats")


def test_a_sparse_product_is_the_dense_one(monkeypatch):
    rng = np.random.default_rng(0)
    pairs = np.array([[0, 1], [1, 4], [0, 4], [2, 3]])
    blocks, sigma = rng.normal(size=(4, 2, 2)), jnp.asarray(rng.normal(size=(5, 5)))
    dense = fields._times(pairs, blocks + blocks.mT, sigma)
    monkeypatch.setattr(fields, "_SPARSE", 1)
    assert_allclose(fields._times(pairs, blocks + blocks.mT, sigma), dense)


def test_a_profile_goes_on_where_another_parameter_reaches_its_edge():
    """With little variance in the field, its best range is infinite: a shared effect."""
    rng = np.random.default_rng(1)
    data = pd.DataFrame({"g": np.arange(120) // 4, "t": np.arange(120) % 4})
    data["y"] = rng.normal(size=30)[data.g] + rng.normal(size=(30, 4)).cumsum(axis=1).ravel() / 2
    data["y"] += rng.normal(size=120) / 2
    fit = models.gaussian_field(
        "y ~ 1", data, coordinates="t", cluster="g", nugget=True, distance=2
    )
    small = fit.params["sigma2"] / 4

    # There the pairs are those of an equicorrelated model, whose loss SciPy can minimise.
    first, second = (
        data.y.to_numpy().reshape(30, 4)[:, composite.within_lag(4, 2).T].transpose(1, 0, 2)
    )
    pairs = np.column_stack([first.ravel(), second.ravel()])

    def on_edge(free):
        covariance = small + np.exp(free[1]) * np.eye(2)
        return -stats.multivariate_normal([free[0]] * 2, covariance).logpdf(pairs).sum()

    ratio = 2 * (optimize.minimize(on_edge, [0.0, 0.0]).fun - fit.loss)
    test = fit.test({"sigma2": small}, statistic="ratio")
    assert test.statistic == pytest.approx(ratio, rel=1e-6)
    assert small < fit.confidence("sigma2").interval()[0] < fit.params["sigma2"]
