"""Marginal means and type III tests where the design is awkward."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxrob import fit_mixed
from tests.helpers import table

DATA = table("formula_table")


def reml(terms, data=DATA):
    return fit_mixed(f"post ~ {terms} + (1 | g)", data, method="REML")


def test_an_empty_cell():
    fit = reml("f * gap")
    assert fit.aliased == ["f[T.mid]:gap[T.r]"] and "columns: f[T.mid]:gap[T.r]" in str(fit)
    # The figures are from lmerTest and emmeans.
    assert_allclose(fit.anova()["F"], [np.nan, np.nan, 1.29822], rtol=1e-5)
    assert fit.anova()["num df"].tolist() == [0, 0, 3]
    means = fit.marginal_means("f")
    assert_allclose(means.table["se"], [np.nan, 0.941, 0.933], atol=5e-4)
    assert means.pairwise()["p"].isna().tolist() == [True, True, False]
    assert "not estimable" in str(means)
    new = {"f": ["high", "mid"], "gap": ["r", "r"]}
    assert fit.predict_interval(new, random=False).isna().all(axis=1).tolist() == [True, False]
    cell = {"Intercept": 1, "f[T.mid]": 1, "gap[T.r]": 1, "f[T.mid]:gap[T.r]": 1}
    assert fit.contrast(cell)["estimate"][0] == pytest.approx(fit.predict(new, random=False)[1])
    assert np.isnan(fit.contrast({"f[T.mid]:gap[T.r]": 1})["estimate"][0])


@pytest.mark.parametrize("terms", ["arm + site", "arm/site", "site + arm"])
def test_sites_within_arms_agree_with_emmeans(terms):
    fit = reml(terms)
    assert_allclose(sorted(fit.anova()["F"]), [1.078, 5.406], atol=5e-4)
    assert_allclose(fit.marginal_means("arm").table["se"], [0.790, 0.782], atol=5e-4)
    assert len(fit.marginal_means(["arm", "site"]).table) == 4


def test_arms_count_equally_whatever_their_sites():
    data = DATA.assign(site=DATA.site.replace("drug_2", "drug_1"))
    fit = reml("arm + site + t", data)
    arms, times = (fit.marginal_means(by).table["estimate"] for by in ("arm", "t"))
    assert times.mean() == pytest.approx(arms.mean())


@pytest.mark.parametrize("made", ["factor(dose > 1)", "I(z > 2)", "I(f == 'low')", "flag"])
def test_a_factor_that_the_formula_makes_counts_like_a_column(made):
    values = DATA.eval(made.removeprefix("factor").removeprefix("I"))
    fit, plain = reml(f"{made} * t + z"), reml("c * t + z", DATA.assign(c=values.map("v{}".format)))
    assert_allclose(fit.anova(), plain.anova(), rtol=1e-6)
    for ours, theirs in (("t", "t"), (made, "c")):
        assert_allclose(fit.marginal_means(ours).table, plain.marginal_means(theirs).table, 1e-6)


def test_a_factor_follows_a_column_that_is_set():
    fit, new = reml("dose * factor(dose > 2)"), {"dose": [2, 8]}
    means = fit.marginal_means("dose", at=new).table["estimate"]
    assert_allclose(means, fit.predict(new, random=False))
    slopes = fit.marginal_means("dose", at=new, slope="dose").table["estimate"]
    assert_allclose(slopes, np.cumsum(fit.params.iloc[[1, 3]]))


def test_summaries_and_offsets_are_evaluated_on_the_grid():
    fit, new = reml("t + I(z - z.mean()) + offset(10 * log(z))"), {"z": [1.0, 4.0], "t": ["am"] * 2}
    means = fit.marginal_means("z", at={"z": new["z"], "t": "am"})
    expected = fit.predict(new, random=False)
    assert_allclose(means.table["estimate"], expected)
    assert means.pairwise()["estimate"].iloc[0] == pytest.approx(expected[0] - expected[1])
    slopes = fit.marginal_means("t", slope="z").table["estimate"]
    assert_allclose(slopes, fit.params.iloc[2] + 10 / DATA.z.mean())
    known = reml("t + offset(dose)").marginal_means("dose", at={"dose": [1, 2, 8]}).pairwise()
    assert_allclose(known[["estimate", "lower", "se"]], [[-1, -1, 0], [-7, -7, 0], [-6, -6, 0]])


def test_a_cubic_in_the_calendar_year_is_the_centred_one():
    data, terms = DATA.assign(u=DATA["count"] % 25), "t + u + I(u^2) + I(u^3)"
    near, far = reml(terms, data), reml(terms, data.assign(u=data.u + 2000))
    null = dict.fromkeys(near.params.index[2:], 0.0)
    for first, second in ((near, far), (near.with_sandwich(), far.with_sandwich())):
        assert_allclose(second.marginal_means("t").table, first.marginal_means("t").table, 1e-5)
        assert_allclose(
            second.predict_interval(random=False), first.predict_interval(random=False), 1e-5
        )
        assert second.test(null).statistic == pytest.approx(first.test(null).statistic, rel=1e-5)
        assert_allclose(second.influence().cooks_distance, first.influence().cooks_distance, 1e-4)
