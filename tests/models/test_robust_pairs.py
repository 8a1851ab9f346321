"""Pairs that are scored by a robust rule."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import jaxrob
from jaxrob import datasets, families, models, scores

RULE = scores.tsallis(1.3)


def clusters(count, share, seed=0):
    """Data sets of 40 clusters of 10, with variance 1 and correlation ½, and some values at 10σ."""
    rng = np.random.default_rng(seed)
    clean = (rng.normal(size=(count, 40, 1)) + rng.normal(size=(count, 40, 10))) / 2**0.5
    return np.where(rng.random(clean.shape) < share, 10.0, clean)


def test_a_pairwise_tsallis_fit_is_the_minimum_that_scipy_finds():
    matrix = clusters(1, 0.05)[0, :15, :4]
    pairs = matrix[:, jaxrob.composite.all_pairs(4)].reshape(-1, 2)

    def loss(theta):
        covariance = theta[1] * np.array([[1, theta[2]], [theta[2], 1]])
        integral = (2 * np.pi * np.linalg.det(covariance) ** 0.5) ** -0.3 / 1.3
        densities = stats.multivariate_normal([theta[0]] * 2, covariance).pdf(pairs)
        return np.sum(0.3 * integral - 1.3 * densities**0.3)

    def model(p, row, other):
        return families.MultivariateNormal(jnp.full(2, p["mu"]), p["sigma2"] * p["rho"])

    best = optimize.minimize(loss, [0, 1, 0.5], method="Nelder-Mead", tol=1e-10)
    data = pd.DataFrame({"y": matrix.ravel(), "g": np.arange(60) // 4})
    init = {"mu": 50.0, "sigma2": jaxrob.positive(1.0), "rho": jaxrob.correlation(np.eye(2))}
    fit = jaxrob.fit_pairwise(model, data, response="y", score=RULE, init=init, cluster="g")
    ready = models.equicorrelated(matrix, score=RULE, information="empirical")
    for found in (fit, ready):
        np.testing.assert_allclose([*found.params, found.loss], [*best.x, best.fun], atol=1e-6)
    np.testing.assert_allclose(fit.bse, ready.bse, rtol=1e-6)


def test_a_probit_scored_by_a_nearly_logarithmic_rule_is_the_likelihood_fit():
    plain, scored = (
        models.pairwise_probit("resp ~ age", datasets.ohio()[1400:], cluster="id", score=rule)
        for rule in (scores.log, scores.tsallis(1 + 1e-6))
    )
    np.testing.assert_allclose([scored.params, scored.bse], [plain.params, plain.bse], rtol=1e-4)


def test_a_wild_value_does_not_move_a_fields_robust_fit():
    data = pd.DataFrame({"g": np.arange(120) // 4, "t": np.arange(120) % 4})
    data["y"] = clusters(1, 0.0)[0, :30, :4].ravel()
    clean, spoiled = (
        models.gaussian_field(
            "y ~ 1", table, coordinates="t", cluster="g", score=RULE, information="empirical"
        )
        for table in (data, data.assign(y=data.y + 1e6 * (data.index == 5)))
    )
    assert (abs(spoiled.params - clean.params) < clean.bse / 2).all()


@pytest.mark.slow
def test_it_resists_wild_values_and_is_efficient_without_them():
    clean = clusters(2000, 0.0)
    robust, classical = (models.equicorrelated(clean[0], score=r) for r in (RULE, scores.log))
    spoiled = robust.refit(clusters(2000, 0.05, seed=1))
    efficiencies = classical.refit(clean).params.var() / robust.refit(clean).params.var()
    means = spoiled.params.mean(skipna=False)
    print(means, efficiencies)
    assert abs(means["rho"] - 0.5) < 0.05 and abs(means["sigma2"] - 1) < 0.1
    assert efficiencies.min() > 0.8
