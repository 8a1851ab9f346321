"""Default intervals hold their level. ``pytest -m slow -s`` prints the manual's figures."""

import functools

import jax
import numpy as np
import pandas as pd
import pytest

import jaxrob
from jaxrob import families, models, scores

pytestmark = pytest.mark.slow
COUNT = 4000
DESIGNS = ["20x2", "20x6", "25x5", "50x10", "100x20", "blocks", "pairs"]


def design(name):
    """A formula, a table, and the coefficient to watch."""
    rng = np.random.default_rng(1)
    if name == "blocks":
        data = pd.DataFrame({"b": np.repeat([*"abcdef"], 4), "t": np.tile([*"pqrs"], 6)})
    elif name == "pairs":
        data = pd.DataFrame({"s": np.repeat([*"abcdefghijklmno"], 2), "t": np.tile([*"pq"], 15)})
    else:
        rows, size = map(int, name.split("x"))
        data = pd.DataFrame(rng.normal(size=(rows, size - 1))).add_prefix("x")
    formula = f"y ~ {' + '.join(data)}"
    return formula, data.assign(y=rng.normal(size=len(data))), "t[T.q]" if "t" in data else "x0"


def noise(rows, kind="clean"):
    """Standard normal, or with a tenth of the errors at 10σ."""
    rng = np.random.default_rng(2)
    errors = rng.normal(size=(COUNT, rows))
    is_bad = rng.random((COUNT, rows)).argsort(axis=1) < round(rows / 10)
    return errors + 10 * is_bad * (kind == "outliers")


def simulator(fit, truth):
    """From responses to the p-values of true values, and the estimates. A failure has NaN."""

    def one(y):
        estimate = fit.estimator(y)
        return {
            name: estimate.pvalue(name, value) for name, value in truth.items()
        }, estimate.params

    return jax.jit(functools.partial(jax.lax.map, one))


def covered(label, pvalues):
    shares = {name: float(np.mean(values > 0.05)) for name, values in pvalues.items()}
    print(label, {name: round(share, 3) for name, share in shares.items()})
    return min(shares.values())


@pytest.mark.parametrize("name", DESIGNS)
def test_the_default_regression(name):
    formula, data, target = design(name)
    simulate = simulator(models.regression(formula, data), {target: 0.0})
    pvalues, params = simulate(noise(len(data)))
    tiny, sigma = np.mean(pvalues[target] < 0.001), np.median(params["sigma"])
    assert 0.935 <= covered(f"{name}, σ {sigma:.3f}, tiny {tiny:.4f}", pvalues) <= 0.965
    assert tiny < 0.003 and abs(sigma - 1) < 0.07
    assert covered("with outliers", simulate(noise(len(data), "outliers"))[0]) >= 0.93


@pytest.mark.parametrize("rule", [scores.log, scores.tsallis(1.25), scores.tsallis(1.5)], ids=repr)
def test_a_users_own_normal_model(rule):
    rng = np.random.default_rng(5)
    fit = jaxrob.fit(
        lambda p, row: families.Normal(p["a"] + row["x"] @ p["b"], p["sigma"]),
        {"x": rng.normal(size=(30, 4)), "y": rng.normal(size=30)},
        response="y",
        init={"a": 0.0, "b": np.zeros(4), "sigma": jaxrob.positive(1.0)},
        score=rule,
    )
    assert covered(rule, simulator(fit, {"b[0]": 0.0, "sigma": 1.0})(noise(30))[0]) >= 0.93


def responses(family, data, count=COUNT):
    rng = np.random.default_rng(3)
    means = np.exp(0.5 * data.x0 - 0.3 * data.x1).to_numpy() * np.ones((count, 1))
    draws = {
        "logistic": lambda: rng.random(means.shape) < means / (1 + means),
        "poisson": lambda: rng.poisson(3 * means),
        "gamma": lambda: rng.gamma(3, means / 3),
        "overdispersed": lambda: rng.poisson(5 * rng.gamma(3, means / 3)),
    }
    return 1.0 * draws[family]()


@pytest.mark.parametrize("family", ["logistic", "poisson", "gamma"])
def test_other_families_at_one_gamma(family):
    formula, data, _ = design("40x5")
    draws = responses(family, data)
    fit = models.regression(formula, data.assign(y=draws[0]), family=family)
    assert covered(family, simulator(fit, {"x0": 0.5})(draws)[0]) >= 0.93


@pytest.mark.filterwarnings("ignore::jaxrob.ProfileWarning")
def test_poisson_slopes_on_negative_binomial_counts():
    formula, data, _ = design("40x5")

    def pvalue(y):
        try:
            fit = models.regression(formula, data.assign(y=y), family="poisson")
            return fit.confidence("x0").pvalue(0.5)
        except jaxrob.FitError, jaxrob.ConvergenceWarning:
            return np.nan

    pvalues = np.array([pvalue(y) for y in responses("overdispersed", data, 2000)])
    assert covered(f"{np.isnan(pvalues).sum()} failed", {"x0": pvalues}) >= 0.93


@pytest.mark.parametrize("ratio", [1, 3])
def test_two_samples_of_eight(ratio):
    draws = noise(16) * np.repeat([1, ratio], 8)
    fit = models.two_sample(draws[0, :8], draws[0, 8:])
    assert covered(ratio, simulator(fit, {"difference": 0.0})(draws)[0]) >= 0.93


def test_unequal_variances():
    formula, data, target = design("300x2")
    simulate = simulator(models.regression(formula, data), {target: 0.0})
    assert covered("unequal", simulate(noise(300) * (0.5 + data.x0.abs().to_numpy()))[0]) >= 0.93


@pytest.mark.parametrize("size", [2, 6, 30])
def test_fifteen_clusters_with_no_sampler(size):
    rng = np.random.default_rng(4)
    draws = (rng.normal(size=(COUNT, 15, 1)) + rng.normal(size=(COUNT, 15, size))) / 2**0.5
    fit = models.equicorrelated(draws[0], information="empirical")
    truth = {"mu": 0.0, "sigma2": 1.0, "rho": 0.5}
    assert covered(size, simulator(fit, truth)(draws)[0]) >= 0.92
