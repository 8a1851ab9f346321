"""Losses and rules whose slope jumps, with nothing declared."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import integrate, optimize, stats

import jaxrob
from jaxrob import families, models, scores

Y = np.random.default_rng(0).normal(size=2000)
INIT = {"mu": 0.0, "sigma": jaxrob.positive(1.0)}
# The slope and the variance of the skipped mean's ψ are both this.
SKIPPED = 2 * stats.norm.cdf(1.5) - 1 - 3 * stats.norm.pdf(1.5)


def skipped(p, y):
    return jnp.minimum((y - p["mu"]) ** 2, 1.5**2)


def skipped_rule(dist, y):
    return skipped({"mu": dist.loc}, y)


def censored_rule(dist, y):
    return -jnp.where(y > 0.5, dist.log_prob(y), jnp.log(dist.cdf(0.5)))


def normal(p, row):
    return families.Normal(p["mu"], p.get("sigma", 1.0))


def pinball_line(level):
    def loss(p, row):
        residual = row["y"] - p["a"] - p["b"] * row["x"]
        return jnp.maximum(level * residual, (level - 1) * residual)

    return loss


def least_pinball(x, y, level):
    """By the dual linear programme."""
    dual = optimize.linprog(-y, A_eq=x.T, b_eq=(1 - level) * x.sum(axis=0), bounds=(0, 1))
    return -dual.fun - (1 - level) * y.sum()


def test_a_skipped_mean_has_the_closed_form_error_as_a_bare_loss():
    y = np.random.default_rng(1).normal(size=20_000)
    fit = jaxrob.fit_loss(skipped, y, init={"mu": 0.0})
    assert fit.bse["mu"] == pytest.approx((SKIPPED * len(y)) ** -0.5, rel=0.07)
    assert fit.params["mu"] == pytest.approx(y[abs(y - fit.params["mu"]) < 1.5].mean(), abs=1e-6)


def test_a_sampler_gives_it_too():
    def sample(key, p, y):
        return p["mu"] + jax.random.normal(key)

    fit = jaxrob.fit_loss(skipped, Y[:200], init={"mu": 0.0}, sample=sample)
    assert fit.bse["mu"] == pytest.approx((SKIPPED * 200) ** -0.5, rel=0.07)


def test_it_has_that_error_as_a_rule_and_its_check_agrees():
    fit = jaxrob.fit(normal, {"y": Y}, response="y", init={"mu": 0.0}, score=skipped_rule)
    assert fit.bse["mu"] == pytest.approx((SKIPPED * len(Y)) ** -0.5, rel=0.01)
    check = scores.check(skipped_rule, scale=1.0)
    assert check.proper and check.table.loc["loc", "efficiency"] == pytest.approx(SKIPPED, 1e-5)


def test_the_censored_score_has_the_errors_of_its_fisher_information():
    fit = jaxrob.fit(normal, {"y": Y}, response="y", init=INIT, score=censored_rule)
    mu, sigma = fit.params
    cut = (0.5 - mu) / sigma

    def products(z):
        return np.outer([z, z**2 - 1], [z, z**2 - 1]) * stats.norm.pdf(z)

    atom = np.outer([1, cut], [1, cut]) * stats.norm.pdf(cut) ** 2 / stats.norm.cdf(cut)
    information = len(Y) * (integrate.quad_vec(products, cut, np.inf)[0] + atom) / sigma**2
    np.testing.assert_allclose(fit.bse, np.diag(np.linalg.inv(information)) ** 0.5, rtol=0.01)
    assert scores.check(censored_rule).proper


def test_an_end_that_moves_counts_in_k():
    """The median of an exponential that starts at `start` has the variance 1/n."""
    check = scores.check(
        lambda dist, y: jnp.abs(y - dist.support[0] - np.log(2)),
        lambda start: families.from_log_density(lambda y: start - y, (start, np.inf)),
        start=2.0,
    )
    assert check.proper
    assert check.table.loc["start", "efficiency"] == pytest.approx(1.0, rel=1e-4)


def test_a_bare_pinball_loss_has_the_profile_of_linear_programmes():
    x = Y[100:160]
    y = x + Y[:60]
    fit = jaxrob.fit_loss(pinball_line(0.7), {"x": x, "y": y}, init={"a": 0.0, "b": 0.0})
    ones = np.ones((60, 1))
    assert fit.loss == pytest.approx(least_pinball(np.c_[ones, x], y, 0.7), abs=1e-8)
    rises = [
        least_pinball(ones, y - end * x, 0.7) - fit.loss
        for end in fit.confidence("b", reference="normal").interval()
    ]
    ratio = fit.bse["b"] ** 2 / np.linalg.inv(fit.sensitivity)[1, 1]
    np.testing.assert_allclose(2 * np.array(rises) / ratio, stats.chi2.ppf(0.95, 1), rtol=1e-5)


@pytest.mark.parametrize("level", [0.1, 0.5])
def test_quantile_regression_is_exact_with_ties_levels_and_odd_units(level):
    rng = np.random.default_rng(2)
    data = pd.DataFrame({"x": 2000.0 + rng.integers(30, size=90), "f": np.tile([*"abc"], 30)})
    data["y"] = 1e3 * np.round(data.x / 10 + rng.normal(size=90))
    fit = models.quantile_regression("y ~ x + f", data, level=level)
    x = np.c_[np.ones(90), data.x - 2000, data.f == "b", data.f == "c"]
    assert fit.loss == pytest.approx(least_pinball(x, data.y.to_numpy(), level), rel=1e-10)
    assert (fit.bse > 0).all() and len(fit.anova()) == 2


@pytest.mark.parametrize("decimals", [12, 0], ids=["distinct", "tied"])
def test_a_large_one_is_exact_too(decimals):
    data = pd.DataFrame({"x": Y[::-1], "y": Y + Y[::-1]}).round(decimals)
    fit = models.quantile_regression("y ~ x", data, level=0.3)
    least = least_pinball(np.c_[np.ones(len(Y)), data.x], data.y.to_numpy(), 0.3)
    assert fit.loss == pytest.approx(least, abs=1e-8)


def test_a_cluster_may_not_decide_a_quantiles_coefficient_alone():
    data = {"g": np.repeat([*"abcdef"], 10), "y": Y[:60]}
    with pytest.raises(ValueError, match="cluster 'a' decides"):
        models.quantile_regression("y ~ g", data, cluster="g")


def test_a_laplace_likelihood_finds_the_median():
    y = Y[:101]
    fit = jaxrob.fit(
        lambda p, row: families.Laplace(p["mu"], p["sigma"]), {"y": y}, response="y", init=INIT
    )
    scale = np.abs(y - np.median(y)).mean()
    np.testing.assert_allclose(fit.params, [np.median(y), scale], atol=1e-6)
    np.testing.assert_allclose(fit.bse, scale / 101**0.5, rtol=1e-5)


def test_a_smooth_loss_that_chooses_keeps_its_hessian():
    def huber(p, y):
        size = jnp.abs(y - p["mu"])
        return jnp.where(size < 1, size**2 / 2, size - 0.5)

    fit = jaxrob.fit_loss(huber, Y[:100], init={"mu": 0.0})
    assert fit.sensitivity.iloc[0, 0] == np.sum(abs(Y[:100] - fit.params["mu"]) < 1)


def test_a_loss_or_an_equation_that_jumps_is_refused():
    def trimmed(power):
        return lambda p, y: jnp.where(jnp.abs(y - p["mu"]) < 1.5, (y - p["mu"]) ** power, 0.0)

    with pytest.raises(jaxrob.FitError, match="loss jumps"):
        jaxrob.fit_loss(trimmed(2), Y[:100], init={"mu": 0.0})
    with pytest.raises(jaxrob.FitError, match="estimating function jumps"):
        jaxrob.fit_equations(trimmed(1), Y[:100], init={"mu": 0.0})


def covered(fit, outcomes, truth):
    """The share of 95% intervals, by pivot and parameter. A failure is a miss."""

    def pvalues(key):
        estimate = fit.estimator(outcomes(key))
        return {
            f"{name}, {pivot}": estimate.pvalue(name, value, pivot=pivot)
            for name, value in truth.items()
            for pivot in ("root", "wald")
        }

    shares = {name: np.mean(p > 0.05) for name, p in jaxrob.monte_carlo(pvalues, 2000).items()}
    print(shares)
    return list(shares.values())


@pytest.mark.slow
@pytest.mark.parametrize("level", [0.5, 0.9])
def test_pinball_intervals_hold_their_level_with_unequal_variances(level):
    x = np.random.default_rng(3).uniform(0, 2, 200)
    data = {"x": x, "y": x + (0.5 + x) * Y[:200]}
    fit = models.quantile_regression("y ~ x", data, level=level)
    z = stats.norm.ppf(level)
    truth = {"Intercept": z / 2, "x": 1 + z}
    shares = covered(fit, lambda key: x + (0.5 + x) * jax.random.normal(key, (200,)), truth)
    assert min(shares) > 0.93 and max(shares) < 0.97


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bare", "skipped", "censored"])
def test_the_other_intervals_hold_theirs(kind):
    y = Y[:500]
    if kind == "bare":
        fit = jaxrob.fit_loss(skipped, y, init={"mu": 0.0})
    else:
        rule, init = (skipped_rule, {"mu": 0.0}) if kind == "skipped" else (censored_rule, INIT)
        fit = jaxrob.fit(normal, {"y": y}, response="y", init=init, score=rule)
    shares = covered(fit, lambda key: jax.random.normal(key, y.shape), {"mu": 0.0})
    assert min(shares) > 0.93 and max(shares) < 0.97
