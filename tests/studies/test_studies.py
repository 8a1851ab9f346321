import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose
from scipy import stats

import jaxrob
from jaxrob import models, scores, studies
from jaxrob.studies import Custom, Interval, Scenario
from jaxrob.studies.contamination import draw_contaminated
from tests.helpers import grouped

GROUPED, TRUTH = grouped(10, 4, 1.0), {"Intercept": 0.0, "x": 0.5, "sigma": 1.0, "g": 4.0}


def reml(data):
    return jaxrob.fit_mixed("y ~ x + (1 | g)", data, method="REML")


def picked(study, scenario, method, measure, target, level=None):
    rows = study.table.set_index(["scenario", "method", "measure", "target"])
    rows = rows.sort_index().loc[[(scenario, method, measure, target)]]
    return (rows if level is None else rows[rows["level"] == level]).iloc[0]


def test_measures_agree_with_closed_forms():
    def first_half(y, truth):
        """The within-group slope of five groups, which fails when it is far too large."""
        slope = y[:20] @ (GROUPED["x"][:20] - 1.5).to_numpy() / 25
        return {"x": {"estimate": jnp.where(slope > 1.1, jnp.nan, slope)}}

    scenario = Scenario(GROUPED, TRUTH, null={"x": 0.2})
    methods = {"REML": reml, "half": Custom(first_half), "F": studies.Test(reml)}
    study = studies.run({"normal": scenario}, methods, 4000, targets="x")
    error, t = 50**-0.5, stats.t.ppf(0.975, 29)
    expected = {
        ("REML", "bias", None): 0,
        ("REML", "rmse", None): error,
        ("REML", "coverage", 0.9): 0.9,
        ("REML", "length", 0.95): 2 * t * error * stats.chi.mean(29) / 29**0.5,
        ("F", "power", 0.95): stats.ncf.sf(t**2, 1, 29, (0.3 / error) ** 2),
        ("half", "efficiency", None): 0.5,
    }
    for (method, measure, level), value in expected.items():
        row = picked(study, "normal", method, measure, "x", level)
        assert abs(row["value"] - value) < 3 * row["mc_error"] < 0.05, measure
    assert picked(study, "normal", "REML", "bias", "x")["mc_error"] == pytest.approx(
        error / 4000**0.5, rel=0.05
    )
    failed = study.replicates.query("method == 'half'")["estimate"].isna().sum()
    assert picked(study, "normal", "half", "failures", "x")["value"] == failed > 0
    assert "0.14" in str(study) and "power" in study._repr_html_()
    for figure in (study.plot_coverage(), study.plot_estimates(), study.plot_pvalues()):
        figure.canvas.draw()
        pyplot.close(figure)


@pytest.mark.parametrize(
    ("contamination", "mean", "between", "within"),
    [
        (None, 0, 4, 1),
        (studies.shift(10, share=0.1), 1, 4, 10),
        (studies.shift(10, share=0.1, level="g"), 1, 13, 1),
        (studies.scale(3, share=0.5), 0, 4, 5),
        ([studies.scale(2, share=1, level="g"), studies.heavy_tails(10)], 0, 16, 1.25),
    ],
)
def test_contamination_has_the_moments_that_it_should(contamination, mean, between, within):
    generator = reml(GROUPED).generator(TRUTH | {"x": 0.0})
    assert generator.truth["sd(Intercept | g)"] == 2
    y = jaxrob.monte_carlo(lambda key: draw_contaminated(generator, contamination, key), 4000)
    covariance = np.cov(y.reshape(-1, 4).T)
    assert y.mean() == pytest.approx(mean, abs=0.06)
    assert_allclose([covariance[0, 1], covariance[0, 0]], [between, between + within], rtol=0.06)


def test_scale_keeps_a_normal_mean_and_a_positive_support():
    x = np.arange(1.0, 9)
    for fit, centre in [
        (models.two_sample(x, x + 100, score=scores.log), np.repeat([4.5, 104.5], 8)),
        (models.auc(x, x, family="exponential", score=scores.log), 0),
    ]:
        generator, key = fit.generator(), jax.random.key(0)
        clean = draw_contaminated(generator, None, key)
        spoiled = draw_contaminated(generator, studies.scale(3, at=[0, -1]), key)
        assert_allclose((spoiled - centre) / (clean - centre), [3, *[1] * 14, 3])


def test_bad_input():
    scenarios = {"one": Scenario(GROUPED)}
    for options, message in [
        ({"scenarios": [GROUPED]}, "scenarios must be a dict"),
        ({"methods": {"REML": reml(GROUPED)}}, "needs a function that fits"),
        ({"targets": "slope"}, "A target is 'slope'"),
        ({"levels": [95]}, "levels is 95"),
        ({"scenarios": {"s": Scenario(GROUPED, None, studies.shift(1, at=40))}}, "has 40 units"),
        ({"scenarios": {"s": Scenario(GROUPED, None, studies.scale(2, at=0, level="G"))}}, "'g'"),
    ]:
        with pytest.raises(ValueError, match=message):
            studies.run(**{"scenarios": scenarios, "methods": {"REML": reml}, "count": 5} | options)
    with pytest.raises(ValueError, match="either share="):
        studies.shift(3)


@pytest.mark.slow
def test_the_published_auc_study_agrees_with_a_separate_program_of_10_000_replicates():
    def by(rule):
        return lambda d: models.auc(*d, family="exponential", score=rule, information="expected")

    rng, tsallis = np.random.default_rng(0), by(scores.tsallis(1.19719))
    data, truth = (
        (rng.exponential(0.3, 20), rng.exponential(1.5, 40)),
        {"auc": 0.85, "rate_cases": 2 / 3},
    )
    study = studies.run(
        {"clean": Scenario(data, truth), "spoiled": Scenario(data, truth, studies.shift(3, at=19))},
        {
            "likelihood": by(scores.log),
            "root": Interval(tsallis, nu="estimate"),
            "Wald": Interval(tsallis, pivot="wald", scale="logit"),
        },
        100_000,
        targets="auc",
        levels=[0.95],
        intervals=None,
    )
    known = np.array([0.950, 0.948, 0.947, 0.644, 0.923, 0.908])
    gaps = study.table.query("measure == 'coverage'")["value"] - known
    assert (gaps.abs() < 3 * np.sqrt(known * (1 - known) * 1.1e-4)).all()
