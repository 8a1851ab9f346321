"""Other ψ functions, tuning by efficiency, and design weights."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

from jaxrob import fit_mixed, scores
from jaxrob.mixed.setup.tuning import Tuning
from jaxrob.numerics.distances import robust_squared_distances
from tests.helpers import deviations, grouped

FORMULA = "y ~ x + (1 | g)"


def sloped(groups=40, seed=0):
    data = grouped(groups, 6, 0.7, seed)
    data["x"] = np.random.default_rng(seed + 1).normal(size=len(data))
    return data.assign(y=data.y + 2 * data.x)


def with_bad_leverage(data, every=10):
    bad = np.arange(len(data)) % every == 0
    return data.assign(x=data.x + 15 * bad), bad


@pytest.mark.parametrize(
    ("psi", "efficiency", "k"),
    # The constants that robustbase lists.
    [("huber", 0.95, 1.345), ("bisquare", 0.85, 3.4437), ("lqq", 0.95, 0.98227)],
)
def test_efficiencies_give_the_known_constants(psi, efficiency, k):
    assert Tuning.read(psi, efficiency, []).bounds("g", 1).psi.k == pytest.approx(k, rel=2e-4)


def test_a_number_also_tunes_scales_and_blocks():
    tuning = Tuning.read("smoothed_huber", {"g": 0.95}, ["g"])
    assert tuning.bounds("g", 1).scale_psi.k == pytest.approx(2.28, abs=0.01)
    assert tuning.bounds("g", 2).psi.k == pytest.approx(5.14, abs=0.01)
    assert tuning.bounds("residual", 1).scale_psi.k == 1.345


def test_a_users_constants_match_adaptive_quadrature():
    bounds = Tuning.read(lambda x: 3 * jnp.tanh(x), "default", []).bounds("residual", 1)
    slope = integrate.quad(lambda z: z * np.tanh(z) * stats.norm.pdf(z), -10, 10)[0]
    square = integrate.quad(lambda z: np.tanh(z) ** 2 * stats.norm.pdf(z), -10, 10)[0]
    assert_allclose([bounds.slope, bounds.variance], [slope, square / slope**2], rtol=1e-7)


@pytest.mark.slow
def test_a_users_bisquare_is_the_built_in_one():
    data, bad = with_bad_leverage(sloped())
    own, named = (
        fit_mixed(FORMULA, data, psi=psi)
        for psi in (lambda x: x * jnp.maximum(1 - (x / 4.685) ** 2, 0) ** 2, "bisquare")
    )
    assert_allclose([*own.params, *deviations(own)], [*named.params, *deviations(named)], rtol=1e-5)
    # Its start has to resist leverage, which misleads a monotone ψ.
    assert named.params["x"] == pytest.approx(2, abs=0.2)
    assert (named.observation_weights[bad] == 0).all()
    assert fit_mixed(FORMULA, data, design_weights=False).params["x"] < 0.5


def test_a_redescending_psi_ignores_a_far_level_and_is_consistent():
    data = sloped(groups=2000)
    clean = fit_mixed(FORMULA, data, method="REML")
    data.loc[data.g < 40, "y"] += 1e4
    data.loc[::25, "y"] -= 50
    fit = fit_mixed(FORMULA, data, psi="lqq")
    assert_allclose([*fit.params, *deviations(fit)], [*clean.params, *deviations(clean)], atol=0.02)


def test_design_weights_bound_leverage():
    data, bad = with_bad_leverage(sloped(), every=40)
    fit = fit_mixed(FORMULA, data, design_weights=True)
    assert fit.params["x"] == pytest.approx(2, abs=0.15)
    assert fit.design_weights[bad].max() < 0.05 and fit.design_weights[~bad].mean() > 0.98
    assert "Covariates" in repr(fit)
    # The covariance is that of weighted least squares, over ψ's efficiency.
    x = np.column_stack([np.ones(len(data)), data.x])
    shared = fit.cov_re["g"].iloc[0, 0] * (data.g.values[:, None] == data.g.values)
    pull = np.linalg.solve(shared + np.diag(fit.sigma**2 / fit.design_weights), x).T
    linear = np.linalg.solve(pull @ x, pull)
    covariance = linear @ (shared + fit.sigma**2 * np.eye(len(x))) @ linear.T
    assert_allclose(fit.cov_params(), covariance / 0.95, rtol=2e-3)


@pytest.mark.slow
def test_design_weights_keep_the_estimates_and_their_errors_right():
    fit = fit_mixed(FORMULA, with_bad_leverage(sloped(), every=40)[0], design_weights=True)
    batch = fit.refit(fit.simulate(500))
    assert_allclose(batch.params.std(), batch.bse.mean(), rtol=0.1)
    assert_allclose(batch.components.mean(), fit.components, atol=0.03)


def test_distances_unmask_a_cluster_that_is_odd_only_jointly():
    points = np.random.default_rng(0).multivariate_normal([0, 0], [[1, 0.95], [0.95, 1]], 2000)
    assert_allclose(robust_squared_distances(points).mean(), 2, rtol=0.1)
    points[:300] = 0.1 * points[:300] + [1, -1]
    squared = robust_squared_distances(points)
    assert squared[:300].min() > 20
    assert_allclose(robust_squared_distances(points[::-1] * [1e6, 1] + 7)[::-1], squared, rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"psi": lambda x: x}, "bounded"),
        ({"psi": lambda x: jnp.minimum(x, 1)}, "odd"),
        ({"psi": jnp.sign}, "linear near zero"),
        ({"psi": lambda x: x if abs(x) < 1 else 0.0}, "jnp.where"),
        ({"psi": scores.Huber(-1)}, "positive"),
        ({"tuning": 95}, "from 0.7"),
        ({"tuning": {"h": 0.9}}, "'residual', 'g'"),
        ({"design_weights": True, "method": "REML"}, "calibrated"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        fit_mixed(FORMULA, sloped(), **options)
