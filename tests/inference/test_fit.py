"""Users' own rules, invariances, and failures."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize

import jaxrob
from jaxrob import FitError, families, scores
from tests.helpers import LINE_INIT, compilations, fit_line, line, line_data, slow_except


def spherical(dist, y):
    return -jnp.exp(dist.log_prob(y)) / jnp.sqrt(dist.power_integral(2.0))


@pytest.mark.slow
def test_the_spherical_rule_fits_clean_samples():
    fits = [fit_line(line_data(seed), score=spherical) for seed in range(100)]
    estimates = np.array([fit.params for fit in fits])
    assert all(fit.converged for fit in fits)
    assert_allclose(estimates, np.tile([1, 2, 0.5], (100, 1)), atol=0.5)
    assert estimates[:, 2].min() > 0.15

    def loss(theta, data):
        z = (data.y - theta[0] - theta[1] * data.x).to_numpy() / theta[2]
        return -np.sum(np.exp(-(z**2) / 2)) / theta[2] ** 0.5

    for seed, estimate in enumerate(estimates):
        direct = minimize(loss, [1, 2, 0.5], line_data(seed), method="Nelder-Mead", tol=1e-8)
        assert_allclose(estimate, direct.x, atol=1e-5)


@pytest.mark.parametrize("kind", slow_except(["number", "array", "jitted"], 2))
def test_a_rule_that_reads_an_outer_variable_is_never_stale(kind):
    gammas = np.zeros(2)

    def rule(dist, y):
        inner = jax.jit(lambda z: (z + gammas.copy()).mean())
        value = {"number": gamma, "array": jnp.mean(gammas), "jitted": inner(0.0)}[kind]
        return (value - 1) * dist.power_integral(value) - value * jnp.exp(
            (value - 1) * dist.log_prob(y)
        )

    for gamma in (1.2, 1.8):
        gammas[:] = gamma
        assert_allclose(
            fit_line(score=rule).params, fit_line(score=scores.tsallis(gamma)).params, rtol=1e-8
        )


def test_similar_data_a_new_gamma_and_a_new_null_compile_nothing():
    fit_line().summary()
    with compilations() as compiled:
        fit = fit_line(line_data(1, rows=53), score=scores.tsallis(1.4))
        fit.confidence("b").pvalue(2), fit.summary()
    assert not compiled


@pytest.mark.parametrize(("scale", "shift"), [(1e-6, 0), (1e6, 0), (1, 1e6)])
def test_units_and_a_poor_start(scale, shift):
    data = line_data()
    data.loc[:3, "y"] += 20
    fit, other = fit_line(data), fit_line(data.assign(y=data.y * scale + shift).iloc[::-1])
    move = np.array([shift, 0, 0])
    assert_allclose((other.params - move) / scale, fit.params, rtol=1e-7)
    assert_allclose(other.bse / scale, fit.bse, rtol=1e-6)
    assert_allclose((other.conf_int() - move[:, None]) / scale, fit.conf_int(), rtol=1e-6)


@pytest.mark.parametrize("value", [1e3, 1e8])
def test_far_outliers_are_ignored(value):
    data = line_data()
    data.loc[:7, "y"] = value
    assert_allclose(fit_line(data).params, [1, 2, 0.5], atol=0.2)


@pytest.mark.slow
def test_rejected_leverage_points_are_not_information():
    data = line_data(rows=100)
    data.loc[:4, "x"] = 10.0
    fit = fit_line(data)
    responses = np.array(fit.simulate(600, params={"a": 1.0, "b": 2.0, "sigma": 0.5}))
    responses[:, :5] -= 20
    batch = fit.refit(responses)
    assert batch.converged.all()
    assert 0.92 <= np.mean(abs(batch.params["b"] - 2) < 1.96 * batch.bse["b"]) <= 0.98
    assert fit.bse["b"] > 2 * fit_line(data, information="expected").bse["b"]


def test_case_weights_count_like_repeated_rows():
    data = line_data(rows=50).assign(w=[2, 0, 1, 1, 1] * 10)
    weighted, repeated = fit_line(data, weights="w"), fit_line(data.loc[data.index.repeat(data.w)])
    assert_allclose([*weighted.params, *weighted.bse], [*repeated.params, *repeated.bse], rtol=1e-8)


def test_only_the_columns_used_can_drop_a_row():
    data = line_data(rows=51).assign(note=None, label="text")
    data.loc[50, "x"] = np.nan
    fit = fit_line(data)
    assert fit.nobs == 50 and "1 dropped" in str(fit.summary())
    assert_allclose(fit.params, fit_line(data[:50]).params)


def test_whole_numbers_are_floats_unless_they_index():
    data = {"g": np.arange(20) % 2, "y": np.arange(20)}
    pooled = jaxrob.fit_loss(squares, data, init={"a": 0})
    assert_allclose(pooled.estimator({"y": data["y"] + 0.5}).params["a"], 10)
    split = jaxrob.fit_loss(
        lambda p, row: (row["y"] - p["a"][row["g"]]) ** 2, data, init={"a": [0, 0]}
    )
    assert_allclose(split.params, [9, 10])


def squares(p, row):
    return (row["y"] - p["a"]) ** 2


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda p, row: row["Y"], "'Y'.*Did you mean 'y'"),
        (lambda p, row: row["y"] - p["mu"], "'mu', which is not a parameter. Add it to init"),
        (lambda p, row: np.abs(row["y"] - p["a"]), "cannot be traced.*jax.numpy"),
        (lambda p, row: max(row["y"], p["a"]), "cannot be traced.*jnp.where"),
        (lambda p, row: row["y"] * jnp.ones(3), r"shape \(3,\). Return one number"),
        (lambda p, row: jnp.log(p["a"]) + row["y"], "not finite at the starting values.*positive"),
        (lambda p, row: row["y"] ** 2 + 0 * p["a"], "no curvature in 'a'"),
        (lambda p, row: jnp.exp(-p["a"] * row["y"] ** 2), "no finite minimum"),
    ],
)
def test_bad_loss(loss, message):
    with pytest.raises(ValueError, match=message):
        jaxrob.fit_loss(loss, line_data(), init={"a": 0.0})


def test_an_unidentified_parameter_is_named():
    with pytest.raises(FitError, match="no curvature in 'a' and 'c'"):
        jaxrob.fit_loss(
            lambda p, row: squares(p, row) - 2 * p["c"] * (row["y"] - p["a"]) + p["c"] ** 2,
            line_data(),
            init={"a": 0.0, "c": 0.0},
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": line_data()[:0]}, "no rows"),
        ({"data": line_data().assign(x="a")}, "'x' holds text"),
        ({"data": line_data().assign(y=3.0)}, "'sigma' goes to the edge"),
        (
            {"data": line_data().assign(y=lambda d: d.x + 9 * (d.index == 0))},
            "'sigma' goes to the edge",
        ),
        ({"response": "z"}, "response= needs a column 'z'"),
        (
            {"init": {**LINE_INIT, "sigma": jaxrob.positive(0.0)}},
            "'sigma' is 0.0.*strictly between",
        ),
        ({"init": [0, 0, 1]}, "init must be a dict"),
        ({"information": "observed"}, "information is 'observed'"),
        ({"score": scores.tsallis}, r"tsallis\(1.25\)"),
        ({"model": lambda p, row: p["a"] + row["x"]}, "Return a distribution"),
        ({"model": lambda p, row: families.Exponential(p["sigma"])}, "outside the distr"),
    ],
)
def test_bad_fit(options, message):
    arguments = {"model": line, "data": line_data(), "response": "y", "init": LINE_INIT}
    with pytest.raises(ValueError, match=message):
        jaxrob.fit(**arguments | {"score": scores.tsallis(1.25)} | options)


def test_float32_is_refused():
    with jax.enable_x64(False), pytest.raises(ValueError, match="needs float64"):
        fit_line()
