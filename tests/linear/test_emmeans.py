"""Means, comparisons and their scales, against emmeans."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxrob import fit_mixed, models, scores
from tests.helpers import reference, table

EMMEANS = reference("emmeans")
OATS = table("oats").drop([0, 1, 7, 14, 32, 49, 50])
BREAKS = table("warpbreaks")
REGRESSIONS = {
    "normal": "log(breaks) ~ wool * tension",
    "poisson": "breaks ~ wool * tension",
    "logistic": "I(breaks > 25) ~ wool + tension",
    "gamma": "breaks ~ wool * tension",
}


def agree(ours, theirs, rtol=2e-5):
    for column, values in theirs.items():
        assert_allclose(ours[column], values, rtol=rtol * (20 if column == "p" else 1), atol=1e-10)


@pytest.fixture(scope="module")
def logged():
    formula = "log(yield) ~ Variety * C(nitro) + (1 | Block/Variety)"
    return fit_mixed(formula, OATS, method="REML")


@functools.cache
def likelihood(family):
    return models.regression(REGRESSIONS[family], BREAKS, family=family, score=scores.log)


def test_means_of_a_logarithm_say_so_and_transform_back(logged):
    means = logged.marginal_means("nitro")
    agree(means.table, EMMEANS["log_means"])
    assert "log(yield)" in repr(means)
    back = logged.marginal_means("nitro", scale="response")
    agree(back.table, EMMEANS["log_response"])
    agree(back.pairwise(), EMMEANS["log_ratios"])
    assert back.pairwise().index[0] == "0.0 / 0.2" and "ratios" in repr(back.pairwise())


@pytest.mark.parametrize("adjust", ["tukey", "holm", "bonferroni", "none"])
def test_each_level_of_by_is_a_family_of_its_own(logged, adjust):
    for factors in (["nitro", "Variety"], ["Variety", "nitro"]):
        pairs = logged.marginal_means(factors).pairwise(adjust, by="Variety")
        agree(pairs, EMMEANS[f"by_{adjust}"])
    assert pairs.index[7] == ("Marvellous", "0.0 - 0.4")
    assert adjust in repr(pairs).lower() and pairs.attrs["adjust"] == adjust


def test_an_empty_cell_does_not_count_in_a_family():
    data = table("oats").query("not (Variety == 'Victory' and nitro == 0.6)")
    fit = fit_mixed("yield ~ Variety * C(nitro) + (1 | Block)", data, method="REML")
    means = fit.marginal_means(["Variety", "nitro"])
    tukey, holm = (
        means.pairwise(a, by="Variety").loc["Victory"].dropna() for a in ("tukey", "holm")
    )
    agree(
        tukey,
        {
            "p": [0.114406372, 1.6265717e-4, 0.055396599],
            "lower": [-39.730983, -60.897649, -42.730983],
        },
    )
    agree(holm, {"p": [0.0471854369, 1.672316e-4, 0.0432818074]})


def test_comparisons_with_a_control(logged):
    means = logged.marginal_means("nitro")
    agree(means.pairwise("holm", control=0.2), EMMEANS["control_holm"])
    dunnett = means.pairwise(control=0.2)
    assert list(dunnett.index) == ["0.0 - 0.2", "0.4 - 0.2", "0.6 - 0.2"]
    assert "Dunnett's, for 3 comparisons" in repr(dunnett)
    # emmeans simulates these, to about three decimals.
    for column, values in EMMEANS["control_mvt"].items():
        assert_allclose(dunnett[column], values, atol=1e-3)
    assert means.pairwise("dunnett").index[0] == "0.2 - 0.0"


@pytest.mark.parametrize("left", ["sqrt(yield)", "log(yield + 1)", "log10(yield)", "1/yield"])
def test_other_transformations(left):
    fit = fit_mixed(f"{left} ~ Variety + C(nitro) + (1 | Block)", OATS, method="REML")
    means = fit.marginal_means("nitro", scale="response")
    agree(means.table, EMMEANS[left])
    agree(means.pairwise(), EMMEANS[f"pairs {left}"])


@pytest.mark.parametrize("family", REGRESSIONS)
def test_regressions_on_either_scale(family):
    fit, known = likelihood(family), EMMEANS[family]
    agree(fit.marginal_means("tension").table, known["link"])
    means = fit.marginal_means("tension", scale="response")
    agree(means.table, known["response"])
    agree(means.pairwise(), known["pairs"])


@pytest.mark.parametrize("family", ["poisson", "logistic"])
def test_the_anova_of_a_likelihood_is_cars(family):
    anova = likelihood(family).anova()
    agree(anova, EMMEANS[family]["anova"])
    assert np.isinf(anova["den df"]).all()
