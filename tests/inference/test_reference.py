"""Against values from hand-derived formulas, and against closed forms."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrob
from jaxrob import families, scores
from tests.helpers import fit_line, line_data, reference, table

CASES = reference("scoring")


def setting(name, names):
    """The model, data and starting values of a case."""
    if name.startswith("alcl"):
        data = table("alcl").query("hsp70 != 5.2" if "cleaned" in name else "hsp70 > 0")

        def model(p, row):
            odds = jnp.where(row["case"], 1.0, p["auc"] / (1 - p["auc"]))
            return families.Exponential(p["rate2"] * odds)

        return model, data, {"auc": jaxrob.between(0, 1, 0.5), "rate2": jaxrob.positive(1.0)}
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


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_hand_derived_values(name):
    case = CASES[name]
    model, data, init = setting(name, case["params"])
    rule = scores.log if case["gamma"] == 1 else scores.tsallis(case["gamma"])
    fit = jaxrob.fit(
        model, data, response=data.columns[-1], score=rule, init=init, information="expected"
    )

    assert_allclose(
        [*fit.params, *fit.bse, fit.loss], [*case["estimate"], *case["se"], case["S"]], rtol=1e-5
    )
    assert_allclose(fit.sensitivity, case["K"], rtol=1e-5, atol=1e-10)
    assert_allclose(fit.variability, case["J"], rtol=1e-5, atol=1e-10)
    for parameter, expected in case["inference"].items():
        for nu, key in ((None, "nu_constrained"), ("estimate", "nu_at_estimate")):
            cd, null, want = fit.confidence(parameter, nu=nu), expected["null"], expected[key]
            found = [*cd.interval(0.95), cd.median, cd.pvalue(null), cd.cdf(null)]
            assert_allclose(
                found, [*want["ci"], expected["cd_median"], want["p"], want["cd_null"]], rtol=1e-5
            )


def test_the_log_score_gives_least_squares_and_the_likelihood_ratio():
    data = line_data()
    fit, x = fit_line(data, score=scores.log), np.column_stack([np.ones(50), data.x])
    beta, (squares,) = np.linalg.lstsq(x, data.y)[:2]
    assert_allclose(fit.params, [*beta, (squares / 50) ** 0.5], rtol=1e-10)
    assert_allclose(fit.cov_params().iloc[:2, :2], squares / 50 * np.linalg.inv(x.T @ x), rtol=1e-9)
    ratio = 50 * np.log(np.var(data.y - 1.9 * data.x) / (squares / 50))
    assert fit.confidence("b").root(1.9) ** 2 == pytest.approx(ratio, rel=1e-8)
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
        fit.params["b[1]"] + np.array([-1, 1]) * 1.959964 * fit.bse["b[1]"],
        rtol=1e-7,
    )
