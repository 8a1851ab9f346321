"""The cluster sandwich, and bootstrap intervals."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from jaxrob import ConvergenceWarning, datasets, fit_mixed, monte_carlo
from tests.helpers import grouped

FORMULA = "Reaction ~ Days + (1 | Subject)"  # without the random slope that the data have


@pytest.fixture(scope="module")
def reml():
    return fit_mixed(FORMULA, datasets.sleepstudy(), method="REML")


def subject_slopes():
    return np.polyfit(np.arange(10), datasets.sleepstudy().Reaction.values.reshape(18, 10).T, 1)[0]


def test_a_balanced_sandwich_is_the_t_test_of_the_subjects_slopes(reml):
    fit, expected = reml.with_sandwich(), stats.ttest_1samp(subject_slopes(), 0)
    assert_allclose([fit.tvalues["Days"], fit.df["Days"]], [expected.statistic, 17], rtol=1e-6)
    assert_allclose(fit.conf_int().loc["Days"], expected.confidence_interval(), rtol=1e-6)
    assert fit.anova().loc["Days", "p"] == pytest.approx(fit.test({"Days": 0}).pvalue)
    assert "sandwich by Subject" in repr(fit) and "sandwich" not in repr(reml)
    assert reml.bse["Days"] < 0.6 * fit.bse["Days"]


def test_clusters_by_label(reml):
    pairs = np.arange(180) // 20
    expected = stats.sem(subject_slopes().reshape(9, 2).mean(axis=1))
    assert reml.with_sandwich(pairs).bse["Days"] == pytest.approx(expected)
    with pytest.raises(ValueError, match="a label for each row"):
        reml.with_sandwich(pairs[1:])


def test_few_treated_clusters_give_few_degrees_of_freedom():
    data = grouped(18, 10, 1.0)
    fit = fit_mixed("y ~ x + (1 | g)", data.assign(x=data.g < 3), method="REML")
    assert fit.with_sandwich().df["x"] < 4
    with pytest.raises(ValueError, match="level '0' of 'g'"):
        fit_mixed("y ~ x + (1 | g)", data.assign(x=data.g < 1), method="REML").with_sandwich()


@pytest.mark.slow
def test_crossed_designs_agree_with_a_model_that_is_right():
    rng = np.random.default_rng(0)
    a, b = np.indices((60, 50)).reshape(2, -1)
    y = rng.normal(size=60)[a] + rng.normal(size=50)[b] + 3 * rng.normal(size=len(a))
    data = {"y": y, "a": a, "b": b, "x": b % 2, "z": rng.normal(size=len(a))}
    fit = fit_mixed("y ~ x + z + (1 | a) + (1 | b)", data, method="REML")
    assert_allclose(fit.with_sandwich().bse, fit.bse, rtol=0.2)
    assert_allclose(fit.bootstrap(400, kind="wild").params.std(), fit.bse, rtol=0.2)


def test_the_wild_bootstrap_sees_the_missing_slope(reml):
    wild = reml.bootstrap(2000, kind="wild")
    assert wild.params["Days"].std() == pytest.approx(stats.sem(subject_slopes()), rel=0.07)
    assert "Wild bootstrap" in repr(wild) and "Failed: 0" in repr(wild)
    with pytest.raises(ValueError, match="parametric"):
        wild.components_conf_int()


def test_the_wild_bca_interval_leans_as_the_subjects_slopes_do():
    data = datasets.sleepstudy()
    data["Reaction"] += 60 * data.Days * (data.Subject == 308)
    slopes = subject_slopes() + 60 * (np.arange(18) == 0)
    wild = fit_mixed(FORMULA, data, method="REML").bootstrap(2000, kind="wild")
    # Efron's formula, with the jackknife acceleration of a mean.
    draws = wild.params["Days"]
    bias = stats.norm.ppf(np.mean(draws < slopes.mean()))
    z = bias + stats.norm.ppf([0.05, 0.95])
    levels = stats.norm.cdf(bias + z / (1 - z * stats.skew(slopes) / (6 * 18**0.5)))
    found = wild.conf_int(0.1, "bca").loc["Days"]
    assert_allclose(found, draws.quantile(levels), rtol=1e-3)
    assert (found > 1.02 * wild.conf_int(0.1).loc["Days"]).all()


def test_bca_reaches_the_exact_interval_of_a_variance():
    # With σ far smaller, the group variance is a scaled χ² on 17 degrees of freedom.
    fit = fit_mixed("y ~ x + (1 | g)", grouped(18, 10, 30.0), method="REML")
    exact = fit.components.iloc[0] * np.sqrt(17 / stats.chi2.ppf([0.95, 0.05], 17))
    draws = fit.bootstrap(10_000)
    assert_allclose(draws.components_conf_int(0.1, "bca").iloc[0], exact, rtol=0.02)
    assert draws.components_conf_int(0.1, "percentile").iloc[0, 1] < 0.92 * exact[1]


@pytest.mark.slow
@pytest.mark.parametrize("crossed", [False, True])
def test_the_sandwich_covers_where_the_model_omits_a_slope(crossed):
    rng, (a, b), covered = np.random.default_rng(0), np.indices((12, 10)).reshape(2, -1), []
    for _ in range(1000):
        x = rng.normal(size=len(a))
        y = rng.normal(size=12)[a] + rng.normal(size=12)[a] * x + rng.standard_t(4, len(a))
        y += crossed * rng.normal(size=10)[b]
        formula = "y ~ x + (1 | a)" + crossed * " + (1 | b)"
        fit = fit_mixed(formula, {"y": y, "x": x, "a": a, "b": b})
        covered.append(fit.with_sandwich().pvalues > 0.05)
    print(np.mean(covered, axis=0))
    assert (np.abs(np.mean(covered, axis=0) - 0.95) < 0.025).all()


def test_a_balanced_f_test_is_hotellings():
    data = datasets.sleepstudy()
    fit = fit_mixed("Reaction ~ C(Days) + (1 | Subject)", data, method="REML").with_sandwich()
    changes = np.diff(data.Reaction.to_numpy().reshape(18, 10))
    square = 18 * changes.mean(axis=0) @ np.linalg.solve(np.cov(changes.T), changes.mean(axis=0))
    assert_allclose(fit.anova().iloc[0, :3], [square / 17, 9, 9], rtol=1e-6)
    few = fit_mixed(fit.formula, data[:90], method="REML").with_sandwich()
    with pytest.raises(ValueError, match="too few to test 9"):
        few.test(dict.fromkeys(few.params.index[1:], 0.0))
    with pytest.warns(ConvergenceWarning, match="too few"):
        assert few.anova()["p"].isna().all()


def test_refits_keep_the_sandwich(reml):
    fit, y = reml.with_sandwich(), reml.simulate(2)
    again = fit_mixed(FORMULA, datasets.sleepstudy().assign(Reaction=y[1]), method="REML")
    again, estimate, null = (
        again.with_sandwich(),
        fit.estimator(y[1]),
        {"Intercept": 250, "Days": 9},
    )
    assert_allclose(fit.refit(y).bse.iloc[1], again.bse)
    assert_allclose(estimate.interval("Days"), again.conf_int().loc["Days"])
    assert_allclose(estimate.test(null), again.test(null))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["REML", "calibrated"])
@pytest.mark.parametrize(
    ("groups", "factor", "share"),
    [(18, "x", 1.0), (18, "x", 0.7), (12, "x % 4", 0.6), (18, "g % 6", 1.0), (30, "g**2 % 7", 0.6)],
)
def test_the_f_test_holds_its_size(method, groups, factor, share):
    data = grouped(groups, 10, 1.0).sample(frac=share, random_state=0)
    fit = fit_mixed(f"y ~ C({factor}) + (1 | g)", data, method=method).with_sandwich()
    null, g, x = dict.fromkeys(fit.params.index[1:], 0.0), data.g.to_numpy(), data.x.to_numpy()

    def replicate(key):
        z = jax.random.normal(key, (3, len(g)))
        return fit.estimator(z[0][g] + 0.2 * z[1][g] * x + z[2]).test(null).pvalue

    pvalues = monte_carlo(replicate, 2000)
    print(method, groups, factor, share, np.mean(pvalues < 0.05))
    assert np.isfinite(pvalues).all() and np.mean(pvalues < 0.05) < 0.075
