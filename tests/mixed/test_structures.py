"""diag, cs and ar1 covariances."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize

from jaxrob import datasets, fit_mixed
from tests.helpers import deviations, grouped, slow_except

SIZE = 4
LAGS = np.abs(np.subtract(*np.indices((SIZE, SIZE))))


def matrix(pattern, spreads, rho):
    lags = {"diag": LAGS, "cs": np.minimum(LAGS, 1), "ar1": LAGS}[pattern]
    return np.outer(spreads, spreads) * (0.0 if pattern == "diag" else rho) ** lags


def series(covariance, groups=30, repeats=2, seed=0):
    rng = np.random.default_rng(seed)
    data = grouped(groups, SIZE * repeats, 0.0, seed + 1).assign(t=lambda d: d.x // repeats)
    effects = rng.multivariate_normal(np.zeros(SIZE), covariance, groups)
    data["y"] += effects[data.g, data.t.astype(int)]
    return data.sample(frac=0.9, random_state=0)


def dense_reml(data, pattern, equal):
    """σ and the covariance, from the likelihood written out in full."""
    t, same = data.t.to_numpy(int), np.equal.outer(*[data.g.to_numpy()] * 2)
    x, y = np.column_stack([np.ones(len(data)), data.x]), data.y.to_numpy()

    def covariance(p):
        return matrix(pattern, np.broadcast_to(p[2:], SIZE), p[1])

    def deviance(p):
        v = p[0] ** 2 * np.eye(len(y)) + same * covariance(p)[np.ix_(t, t)]
        vx, vy = np.linalg.solve(v, x), np.linalg.solve(v, y)
        fitted = x.T @ vy @ np.linalg.solve(x.T @ vx, x.T @ vy)
        return np.linalg.slogdet(v)[1] + np.linalg.slogdet(x.T @ vx)[1] + y @ vy - fitted

    count, least = 1 if equal else SIZE, -1 if pattern == "ar1" else -1 / (SIZE - 1)
    limits = [(0.1, None), (least, 1)] + [(0, None)] * count
    options = {"ftol": 1e-15, "gtol": 1e-7}
    found = minimize(deviance, [1, 0] + [1] * count, jac="3-point", bounds=limits, options=options)
    return found.x[0], covariance(found.x)


@pytest.mark.parametrize(
    ("pattern", "option", "equal"),
    [
        ("diag", "", False),
        ("cs", "", False),
        ("ar1", "", True),
        pytest.param("cs", ", hom=TRUE", True, marks=pytest.mark.slow),
        pytest.param("ar1", ", hom=False", False, marks=pytest.mark.slow),
    ],
)
def test_reml_maximises_the_dense_likelihood(pattern, option, equal):
    data = series(matrix("ar1", [1, 2, 0.7, 1.5], 0.6), groups=16)
    fit = fit_mixed(f"y ~ x + {pattern}(0 + C(t) | g{option})", data, method="REML")
    sigma, covariance = dense_reml(data, pattern, equal)
    assert fit.sigma == pytest.approx(sigma, rel=1e-5)
    assert_allclose(fit.cov_re["g"], covariance, atol=1e-4)


def test_diag_is_the_double_bar_under_reml():
    block, scalars = (
        fit_mixed(f"Reaction ~ Days + {term}", datasets.sleepstudy(), method="REML")
        for term in ("diag(Days | Subject)", "(Days || Subject)")
    )
    assert_allclose(block.cov_re["Subject"], scalars.cov_re["Subject"], rtol=1e-5)
    assert_allclose(block.df, scalars.df, rtol=1e-5)


@pytest.mark.slow
def test_a_robust_series_with_outliers():
    truth = matrix("ar1", [2] * SIZE, 0.7)
    data = series(truth, groups=400)
    data.iloc[::200, data.columns.get_loc("y")] += 100
    fit = fit_mixed("y ~ x + ar1(0 + C(t) | g)", data)
    assert_allclose(deviations(fit), [1, 2, 2, 2, 2], atol=0.25)
    assert fit.components["ar1(g)"] == pytest.approx(0.7, abs=0.08)
    assert "(ar1)" in repr(fit)


def test_boundaries_are_reached_exactly():
    fit = fit_mixed("y ~ x + cs(0 + C(t) | g)", series(np.eye(SIZE), groups=16), method="REML")
    ones, none = (
        fit.refit(fit.simulate(100, params={"g": size * np.ones((SIZE, SIZE))})) for size in (1, 0)
    )
    assert ones.converged.all() and none.converged.all()
    assert np.mean(ones.components["cs(g)"] > 1 - 1e-14) > 0.3
    assert (none.cov_re["g"] == 0).any(axis=(1, 2)).mean() > 0.5


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("ar1(C(t) | g)", "has an intercept"),
        ("ar1(0 + t | g)", "inside C"),
        ("cs(0 + C(t) | g, hom=maybe)", "malformed"),
        ("cs(0 + C(t) || g)", "malformed"),
        ("toep(0 + C(t) | g)", r"diag\(\), cs\(\) or ar1\(\)"),
        ("cs(0 + C(x) | g)", "as many effects"),
    ],
)
def test_bad_terms(term, message):
    with pytest.raises(ValueError, match=message):
        fit_mixed(f"y ~ {term}", series(np.eye(SIZE)))


def timed_series(times, rho, groups=300):
    rng = np.random.default_rng(0)
    covariance = rho ** np.abs(np.subtract.outer(times, times))
    effects = rng.multivariate_normal(np.zeros(len(times)), covariance, groups)
    g, t, _ = np.indices((groups, len(times), 2)).reshape(3, -1)
    y = effects[g, t] + 0.3 * rng.normal(size=len(g))
    return pd.DataFrame({"g": g, "t": np.asarray(times)[t], "y": y})


def series_fit(data, times="C(t)"):
    return fit_mixed(f"y ~ ar1(0 + {times} | g)", data, method="REML")


@pytest.mark.parametrize(
    ("times", "rho"),
    slow_except(
        [([1, 2, 4, 8, 12], 0.8), ([0, 1, 3, 4, 6], -0.6), ([0, 0.01, 1.5, 2.2, 6], 0.7)], 0
    ),
)
def test_a_series_has_its_real_lags_in_any_unit(times, rho):
    data = timed_series(times, rho)
    found = series_fit(data).components["ar1(g)"]
    assert found == pytest.approx(rho, abs=0.04)
    daily = series_fit(data.assign(t=7 * data.t)).components["ar1(g)"]
    assert daily**7 == pytest.approx(found, rel=1e-5)


def test_labels_of_times():
    data = timed_series([1, 2, 4, 8, 12], 0.8)
    expected = series_fit(data).components["ar1(g)"]
    visits, words = data.t.map("V{}".format), np.array([*"zyxwvutsrqpon"])
    for labels in (
        visits,
        visits.astype("category"),
        pd.to_datetime(data.t, unit="D"),
        pd.Categorical(words[data.t], words, ordered=True),
    ):
        assert series_fit(data.assign(t=labels)).components["ar1(g)"] == pytest.approx(expected)
    assert list(series_fit(data.assign(t=visits), "t").cov_re["g"])[-2:] == ["t[V8]", "t[V12]"]
    with pytest.raises(ValueError, match="do not show their order"):
        series_fit(data.assign(t=words[data.t]), "t")
