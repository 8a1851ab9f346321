"""Contrasts, marginal means, prediction intervals, variance components and diagnostics."""

import matplotlib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from jaxrob import compare, datasets, fit_mixed
from tests.helpers import SLEEP, grouped, table

matplotlib.use("agg")

# The figures for these unbalanced oats are from lmerTest and emmeans.
OATS = table("oats").drop([0, 6, 7, 19, 32, 33, 34, 59])


def fit_oats(fixed):
    return fit_mixed(f"yield ~ {fixed} + (1 | Block/Variety)", OATS, method="REML")


@pytest.fixture(scope="module")
def oats():
    return fit_oats("nitro * Variety")


@pytest.fixture(scope="module")
def sleep():
    return fit_mixed(SLEEP, datasets.sleepstudy())


def test_f_tables_agree_with_lmertest(oats):
    found = oats.anova()
    assert list(found.index) == ["nitro", "Variety", "nitro:Variety"]
    assert_allclose(found["F"], [102.722391, 1.078407341, 0.176960569], rtol=1e-4)
    assert_allclose(found["den df"], [45.8724586, 24.8228682, 45.5158745], rtol=1e-3)
    found = fit_oats("C(nitro) * Variety").anova()
    assert found["num df"].tolist() == [3, 2, 6]
    assert_allclose(found["F"], [31.501446736, 1.203365433, 0.277311295], rtol=1e-4)
    assert_allclose(found["den df"], [38.59099589, 9.74744711, 38.4695095], rtol=1e-3)


def test_marginal_means_agree_with_emmeans(oats):
    means = oats.marginal_means("Variety")
    assert_allclose(means.table["estimate"], [102.6464833, 106.6711237, 97.1800668], rtol=1e-6)
    assert_allclose(means.table["lower"], [84.7710352, 88.7376038, 79.3548346], rtol=1e-5)
    pairs = means.pairwise()
    assert pairs.index[0] == "Golden Rain - Marvellous"
    assert_allclose(pairs["upper"], [13.2960407, 22.5206255, 26.700036], rtol=1e-4)
    assert_allclose(pairs["p"], [0.8051, 0.6611, 0.3248], atol=1e-4)
    slopes = oats.marginal_means("Variety", slope="nitro").table
    assert_allclose(slopes["upper"], [97.2578532, 98.9201092, 105.209593], rtol=1e-5)
    by_hand = oats.contrast({"nitro": 1, "nitro:Variety[T.Victory]": 1})
    assert_allclose(by_hand, slopes.loc[["Victory"]], rtol=1e-6)


def test_leverage_agrees_with_lme4(oats):
    assert_allclose(oats.leverage[:3], [0.273473593, 0.246367804, 0.292799266], rtol=1e-5)


def test_bad_requests(oats):
    with pytest.raises(ValueError, match="'Nitro'"):
        oats.contrast({"Nitro": 1})
    with pytest.raises(ValueError, match="'Block'"):
        oats.marginal_means("Block")
    with pytest.raises(ValueError, match="'Rye'"):
        oats.marginal_means("Variety", at={"Variety": ["Rye"]})
    with pytest.raises(ValueError, match="Add their interaction"):
        fit_oats("nitro + Variety").marginal_means("Variety", slope="nitro").pairwise()


def test_errors_of_prediction_agree_with_hendersons_equations():
    data = table("sleepstudy_unbalanced")
    fit = fit_mixed(SLEEP, data, weights="w", method="REML")
    subjects, covariance = fit.random_effects["Subject"].index, fit.cov_re["Subject"].to_numpy()

    def design(rows):
        x = np.column_stack([np.ones(len(rows)), rows.Days])
        member = rows.Subject.to_numpy()[:, None] == subjects.to_numpy()
        return np.hstack([x, (member[:, :, None] * x[:, None]).reshape(len(x), -1)])

    precision = design(data).T * data.w.to_numpy() @ design(data) / fit.sigma**2
    precision[2:, 2:] += np.kron(np.eye(len(subjects)), np.linalg.inv(covariance))
    errors = np.linalg.inv(precision)
    assert_allclose(fit.random_effects_se["Subject"].to_numpy().ravel() ** 2, np.diag(errors)[2:])

    new = pd.DataFrame({"Days": [2.0, 12.0], "Subject": [subjects[3], -1]})
    c = design(new)
    between = np.sum(c[:, :2] @ covariance * c[:, :2], axis=1)
    given, fixed = np.diag(c @ errors @ c.T), np.diag(c[:, :2] @ errors[:2, :2] @ c[:, :2].T)
    for options, expected in [
        ({"new_levels": True}, given + between * [0, 1]),
        ({"random": False}, fixed),
        ({"random": False, "kind": "prediction", "weights": 2}, fixed + between + fit.sigma**2 / 2),
    ]:
        found = fit.predict_interval(new, **options)
        assert_allclose(found["se"] ** 2, expected)
        assert_allclose(
            found["estimate"], fit.predict(new, random=options.get("random", True), new_levels=True)
        )


@pytest.mark.slow
def test_variance_components(sleep):
    intervals = sleep.bootstrap(200).components_conf_int()
    assert list(intervals.index) == list(sleep.components.index)
    assert ((intervals[0] < sleep.components) & (sleep.components < intervals[1])).all()
    assert sleep.components["sd(Days | Subject)"] ** 2 == pytest.approx(
        sleep.cov_re["Subject"].iloc[1, 1]
    )
    assert sleep.test_variance("Subject", "Days", count=199).pvalue == pytest.approx(1 / 200)


def test_the_variance_test_is_the_exact_f_test_in_a_balanced_design():
    from scipy.stats import f_oneway

    data = grouped(12, 5, 0.45, seed=3)
    exact = f_oneway(*data.y.to_numpy().reshape(12, 5)).pvalue
    found = fit_mixed("y ~ (1 | g)", data, method="REML").test_variance("g", count=4999)
    assert found.statistic > 0 and found.pvalue == pytest.approx(
        exact, abs=3 * (exact / 4999) ** 0.5
    )


def test_diagnostics_and_comparison(sleep):
    assert (
        sleep.down_weighted(2)["label"].tolist()
        == sleep.observation_weights.nsmallest(2).index.tolist()
    )
    assert_allclose(
        np.sort(sleep.plot.qq().collections[0].get_offsets()[:, 1]), np.sort(sleep.resid)
    )
    assert sleep.plot.residuals().collections[0].get_array()[-1] == sleep.observation_weights.min()
    lowest = sleep.plot.effects("Subject", "Days").get_yticklabels()
    assert "335" in [label.get_text() for label in lowest if label.get_position()[1] == 0]
    text = str(compare(sleep, fit_mixed(SLEEP, datasets.sleepstudy(), method="REML")))
    assert "251.41 (6.82)" in text and "corr(Intercept, Days | Subject)" in text


def test_influence_is_exact_deletion_at_fixed_variances(oats):
    x = np.column_stack(
        [np.ones(len(OATS)), OATS.nitro, *[OATS.Variety == v for v in ("Marvellous", "Victory")]]
    )
    x = np.column_stack([x, x[:, 1:2] * x[:, 2:]])
    block, variety = (
        OATS[name].to_numpy()[:, None] == OATS[name].to_numpy() for name in ("Block", "Variety")
    )
    between, within = (covariance.iloc[0, 0] for covariance in oats.cov_re.values())
    v = block * (between + within * variety) + oats.sigma**2 * np.eye(len(x))

    def change(kept):
        weighted = np.linalg.solve(v[np.ix_(kept, kept)], x[kept]).T
        return oats.params - np.linalg.solve(weighted @ x[kept], weighted @ OATS["yield"][kept])

    rows, blocks = oats.influence(), oats.influence("Block")
    assert_allclose(rows.dfbeta.loc[9], change(OATS.index != 9), rtol=1e-6)
    expected = change((OATS.Block != "II").to_numpy())
    assert_allclose(blocks.dfbeta.loc["II"], expected, rtol=1e-6)
    distance = expected @ np.linalg.solve(oats.cov_params(), expected) / 6
    assert blocks.cooks_distance["II"] == pytest.approx(distance)


def test_robust_influence_follows_refits_in_a_crossed_design():
    data, formula = table("penicillin_contaminated"), "diameter ~ (1 | plate) + (1 | sample)"
    fit = fit_mixed(formula, data, method="DASvar")
    found = fit.influence("plate").dfbeta["Intercept"]
    without = [
        fit_mixed(formula, data[data.plate != p], method="DASvar").params.iloc[0]
        for p in found.index
    ]
    assert_allclose(found, fit.params.iloc[0] - np.array(without), atol=0.25 * found.abs().max())
