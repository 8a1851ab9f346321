"""Against values from hand-derived formulas, and against closed forms."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats
from scipy.linalg import block_diag

import jaxrob
from jaxrob import families, scores
from tests.helpers import fit_line, line_data, reference, slow_except, table

CASES = reference("scoring")


def setting(name, names):
    """The model, data and starting values of a case."""
    if name.startswith("alcl"):
        data = table("alcl").query("hsp70 != 5.2" if "cleaned" in name else "hsp70 > 0")

        def model(p, row):
            odds = jnp.where(row["case"], 1.0, p["auc"] / (1 - p["auc"]))
            return families.Exponential(p["rate2"] * odds)

        return model, data, {"auc": jaxrob.between(0, 1, 0.5), "rate2": jaxrob.positive(1.0)}
    if name.startswith("los"):

        def gamma(p, row):
            return families.Gamma(p["shape"], p["rate"] if "rate" in p else p["shape"] / p["mean"])

        return gamma, table("los"), dict.fromkeys(names, jaxrob.positive(1.0))
    init = {n: jaxrob.positive(1.0) if n.startswith("sigma") else 0.0 for n in names}
    data = table(CASES[name]["data"])

    def two_samples(p, row):
        august = row["Month"] == 8
        scale = jnp.where(august, p["sigma_aug"], p["sigma_may"])
        return families.Normal(p["mu_may"] + august * p["aug_minus_may"], scale)

    def regression(p, row):
        slopes = zip(names[1:-1], data.columns, strict=False)
        return families.Normal(p[names[0]] + sum(p[n] * row[x] for n, x in slopes), p["sigma"])

    return two_samples if name.startswith("ozone") else regression, data, init


def highest_root(case, data, at_estimate):
    """The stored p-values are from the root at a slope of 0, which lies beyond the root's peak."""
    (x, y), gamma = data.to_numpy().T, case["gamma"]
    intercept, slope, sigma = case["estimate"]
    alpha, held = gamma - 1, [intercept + slope * x.mean(), np.log(sigma)]

    def loss(free, slope):
        densities = stats.norm.pdf(y, free[0] + slope * (x - x.mean()), np.exp(free[1]))
        integral = (2 * np.pi * np.exp(2 * free[1])) ** (-alpha / 2) / gamma**0.5
        return np.sum(alpha * integral - gamma * densities**alpha)

    def root(slope):
        found = optimize.minimize(loss, held, slope, jac="3-point", tol=1e-9)
        held[:] = found.x
        nu = case["inference"]["logTe"]["nu_hat"]
        nu *= 1 if at_estimate else (sigma / np.exp(found.x[1])) ** alpha
        return np.sqrt(2 * (found.fun - case["S"]) / nu)

    slopes = np.linspace(slope, 0, 21)[1:]
    roots = list(map(root, slopes))
    near = np.clip(slopes[np.argmax(roots)] + np.array([-0.2, 0.2]), 0, None)
    return max(*roots, -optimize.minimize_scalar(lambda at: -root(at), bounds=near).fun)


@pytest.mark.parametrize("name", slow_except(CASES, 0, 1, 2, 7, 8))
def test_agrees_with_hand_derived_values(name):
    case = CASES[name]
    model, data, init = setting(name, case["params"])
    rule = scores.log if case["gamma"] == 1 else scores.tsallis(case["gamma"])
    fit = jaxrob.fit(
        model, data, response=data.columns[-1], score=rule, init=init, information="expected"
    )
    if (
        name == "starsCYG_1.25"
    ):  # the stored values are at the lowest minimum, which fits the giants
        (fit,) = fit.rivals

    assert_allclose(
        [*fit.params, *fit.bse, fit.loss], [*case["estimate"], *case["se"], case["S"]], rtol=1e-5
    )
    assert_allclose(fit.sensitivity, case["K"], rtol=1e-5, atol=1e-10)
    assert_allclose(fit.variability, case["J"], rtol=1e-5, atol=1e-10)
    for parameter, expected in case["inference"].items():
        for scale, key in ((None, "wald"), ("logit", "wald_logit"))[: 1 + (parameter == "auc")]:
            cd = fit.confidence(parameter, pivot="wald", scale=scale, reference="normal")
            found = [*cd.interval(), cd.pvalue(expected["null"])]
            assert_allclose(found, [*expected[f"{key}_ci"], expected[f"{key}_p"]], rtol=1e-5)
        for nu, key in ((None, "nu_constrained"), ("estimate", "nu_at_estimate")):
            cd = fit.confidence(parameter, nu=nu, reference="normal")
            null, want = expected["null"], expected[key]
            if name in ("starsCYG_1.5", "starsCYG_2.0"):
                root = highest_root(case, data, at_estimate=nu == "estimate")
                assert root >= want["r_null"] - 1e-7
                want = want | {"p": 2 * stats.norm.sf(root), "cd_null": stats.norm.sf(root)}
            found = [*cd.interval(0.95), cd.median, cd.pvalue(null), cd.cdf(null)]
            assert_allclose(
                found, [*want["ci"], expected["cd_median"], want["p"], want["cd_null"]], rtol=1e-5
            )


@pytest.mark.slow
@pytest.mark.parametrize("bare", [False, True])
def test_k_and_j_equal_their_closed_forms(bare):
    def model(p, row):
        mean = 1e3 + p["a"] * jnp.exp(p["b"] * row["x"])
        if not bare:
            return families.Normal(mean, jnp.sqrt(p["variance"]))
        return families.from_log_density(
            lambda y: (
                -((y - mean) ** 2) / (2 * p["variance"]) - jnp.log(2 * jnp.pi * p["variance"]) / 2
            )
        )

    data, alpha = line_data(), 0.4
    data["y"] += 1e3 + 5 * np.exp(0.5 * data.x) - 1 - 2 * data.x
    init = {"a": 1.0, "b": 0.0, "variance": jaxrob.positive(1.0)}
    fit = jaxrob.fit(
        model, data, response="y", score=scores.tsallis(1.4), init=init, information="expected"
    )
    a, b, variance = fit.params
    m = np.exp(b * data.x.values)[:, None] * np.column_stack([np.ones(50), a * data.x])

    def constants(alpha):
        common = (2 * np.pi * variance) ** (-alpha / 2) / variance
        return common * (1 + alpha) ** -1.5, common / variance / 4 * (2 + alpha**2) * (
            1 + alpha
        ) ** -2.5

    (xi, sigma), (xi2, sigma2), scale = constants(alpha), constants(2 * alpha), 1.4 * alpha
    assert_allclose([a, b], [5, 0.5], rtol=0.1)
    assert_allclose(
        fit.sensitivity, scale * block_diag(xi * m.T @ m, 50 * sigma), rtol=1e-6, atol=1e-7
    )
    expected = scale**2 * block_diag(xi2 * m.T @ m, 50 * (sigma2 - alpha**2 * xi**2 / 4))
    assert_allclose(fit.variability, expected, rtol=1e-6, atol=1e-7)


def test_the_log_score_gives_least_squares_and_the_likelihood_ratio():
    data = line_data()
    fit, x = fit_line(data, score=scores.log), np.column_stack([np.ones(50), data.x])
    beta, (squares,) = np.linalg.lstsq(x, data.y)[:2]
    assert_allclose(fit.params, [*beta, (squares / 50) ** 0.5], rtol=1e-10)
    assert_allclose(fit.cov_params().iloc[:2, :2], squares / 50 * np.linalg.inv(x.T @ x), rtol=1e-9)
    ratio = 50 * np.log(np.var(data.y - 1.9 * data.x) / (squares / 50))
    assert fit.confidence("b", reference="normal").root(1.9) ** 2 == pytest.approx(ratio, rel=1e-8)
    assert fit.test({"b": 1.9}).statistic == pytest.approx(ratio, rel=1e-8)


def test_a_bare_loss_gives_whites_covariance():
    data = line_data()
    x = np.column_stack([np.ones(50), data.x])
    fit = jaxrob.fit_loss(
        lambda p, row: (row["y"] - row["x"] @ p["b"]) ** 2,
        {"x": x, "y": data.y},
        init={"b": np.zeros(2)},
    )
    spread = np.linalg.pinv(x) * (data.y - x @ np.linalg.lstsq(x, data.y)[0]).to_numpy()
    assert list(fit.params.index) == ["b[0]", "b[1]"]
    assert_allclose(fit.cov_params(), spread @ spread.T, rtol=1e-9)
    assert_allclose(
        fit.confidence("b[1]").interval(),
        fit.params["b[1]"]
        + np.array(stats.t.interval(0.95, 49)) * (50 / 49) ** 0.5 * fit.bse["b[1]"],
        rtol=1e-7,
    )
