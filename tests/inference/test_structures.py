"""Nested and structured parameters, several responses, tests of functions, and predictions."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxrob
from jaxrob import families, scores
from jaxrob.parameters import read_init

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(RNG.multivariate_normal([0, 1], [[4, 1], [1, 1]], 80), columns=["a", "b"])
MATRIX = np.array([[4.0, 1.0, -3.0], [1.0, 1.0, 0.3], [-3.0, 0.3, 9.0]])
LINE = {"line": {"level": 0.0, "slope": 0.0}, "sigma": jaxrob.positive(1.0)}


def line(p, row):
    return families.Normal(p["line"]["level"] + p["line"]["slope"] * row["a"], p["sigma"])


def test_each_structure_gives_back_its_start():
    starts = {
        "covariance": MATRIX,
        "correlation": MATRIX / np.outer([2, 1, 3], [2, 1, 3]),
        "simplex": np.array([0.2, 0.5, 0.3]),
        "ordered": np.array([-4.0, -1.0, 7.0]),
    }
    space, theta = read_init({"in": {n: getattr(jaxrob, n)(v) for n, v in starts.items()}})
    assert space.size == 6 + 3 + 2 + 3
    for name, value in space.for_users(theta)["in"].items():
        np.testing.assert_allclose(value, starts[name])
    np.testing.assert_allclose(space.theta_of({"in": starts}), theta)


@pytest.mark.parametrize(
    ("start", "demand"),
    [
        (jaxrob.covariance([[1, 2], [2, 1]]), "positive definite"),
        (jaxrob.correlation(MATRIX), "ones on its diagonal"),
        (jaxrob.simplex([0.5, 0.6]), "add up to 1"),
        (jaxrob.ordered([1, 1]), "increasing"),
    ],
)
def test_a_start_must_have_its_structure(start, demand):
    with pytest.raises(ValueError, match=f"'m.x' is .*{demand}"):
        read_init({"m": {"x": start}})


def test_shares_have_the_multinomial_errors_and_profiles():
    counts = np.array([12, 30, 18])
    fit = jaxrob.fit_loss(
        lambda p, y: -jnp.log(p["shares"][y]),
        np.repeat(np.arange(3), counts),
        init={"shares": jaxrob.simplex(np.ones(3) / 3)},
    )
    shares = counts / 60
    np.testing.assert_allclose(fit.params, shares)
    np.testing.assert_allclose(fit.bse, np.sqrt(shares * (1 - shares) / 60))
    ends = np.array(fit.confidence("shares[2]", reference="normal").interval())
    ratios = 2 * (stats.binom.logpmf(18, 60, 0.3) - stats.binom.logpmf(18, 60, ends))
    np.testing.assert_allclose(ratios, stats.chi2.ppf(0.95, 1), rtol=1e-6)
    test = fit.test({"shares": np.ones(3) / 3}, "ratio", reference="chi2")
    assert (test.statistic, test.df) == pytest.approx((2 * counts @ np.log(3 * shares), 2))


def test_a_users_vector_distribution_fits_two_columns_with_a_covariance():
    class Pair(families.Distribution):
        def __init__(self, p):
            self.log_prob = families.MultivariateNormal(p["mean"], p["cov"]).log_prob

        def log_prob(self, y):
            raise NotImplementedError

    init = {"mean": np.zeros(2), "cov": jaxrob.covariance(np.eye(2))}
    fit = jaxrob.fit(lambda p, row: Pair(p), TABLE, response=["a", "b"], init=init)
    covariance = np.cov(TABLE.T, bias=True)
    np.testing.assert_allclose(fit.params, [*TABLE.mean(), *covariance[np.tril_indices(2)]])
    np.testing.assert_allclose(fit.predict(TABLE[:1]).loc[0, ["a", "b"]], TABLE.mean(), rtol=1e-5)


def test_a_function_is_tested_as_the_parameters_that_it_fixes():
    fit = jaxrob.fit(line, TABLE, response="b", init=LINE)
    by_name = fit.test({"line": {"level": 1.0, "slope": 0.2}})
    by_function = fit.test(
        {lambda p: p["line"]["slope"] / p["line"]["level"]: 0.2, "line.level": 1.0}
    )
    assert tuple(by_function) == pytest.approx(tuple(by_name), rel=1e-6)

    def ratio(p):
        return p["line"]["slope"] / p["sigma"]

    assert fit.test({ratio: 0.2}).pvalue == pytest.approx(fit.confidence(ratio).pvalue(0.2), 1e-6)


def test_a_rule_may_read_the_row_and_predictions_do_without_its_columns():
    weights = np.exp(TABLE.a / 4)
    fit = jaxrob.fit(
        line,
        TABLE.assign(w=weights),
        response="b",
        init=LINE,
        score=lambda dist, y, row: row["w"] * scores.log(dist, y),
    )
    slope, level = np.polyfit(TABLE.a, TABLE.b, 1, w=weights**0.5)
    new = {"a": [0.0, np.nan, 2.0]}
    np.testing.assert_allclose(fit.predict(new), level + slope * np.array(new["a"]))
    upper = fit.predict_interval(new, quantile=0.9).iloc[0]
    contrast = np.array([1, 0, stats.norm.ppf(0.9)])
    assert upper["estimate"] == pytest.approx(contrast @ fit.params)
    assert upper["se"] == pytest.approx((contrast @ fit.cov_params() @ contrast) ** 0.5)


def test_studies_of_known_variance_combine_into_their_pooled_mean():
    def study(y):
        model = lambda p, row: families.Normal(p["mu"], 2.0)  # noqa: E731
        return jaxrob.fit(model, {"y": y}, response="y", init={"mu": 0.0}).confidence("mu")

    combined = jaxrob.combine({"small": study(TABLE.a[:10]), "large": study(TABLE.a[10:])})
    pooled = stats.norm(TABLE.a.mean(), 2 / 80**0.5)
    np.testing.assert_allclose(combined.interval(), pooled.interval(0.95), atol=1e-7)
    assert combined.cdf(0.1) == pytest.approx(pooled.cdf(0.1))
    with pytest.raises(ValueError, match="weights must be"):
        jaxrob.combine([combined], weights=[1, 2])
