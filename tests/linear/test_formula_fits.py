"""What every fit with a formula answers."""

import pickle

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import jaxrob
from jaxrob import ConvergenceWarning, datasets, fit_mixed, models, scores
from jaxrob.linear.studentised_range import StudentisedRange
from tests.helpers import table

BREAKS = table("warpbreaks")
CELLS = {"wool": ["A", "B"], "tension": ["H", "H"]}


@pytest.fixture(autouse=True)
def closed_figures():
    yield
    pyplot.close("all")


def likelihood(formula, data=BREAKS, **options):
    return models.regression(formula, data, score=scores.log, **options)


@pytest.fixture(scope="module")
def counts():
    return likelihood("breaks ~ wool * tension", family="poisson")


@pytest.fixture(scope="module")
def probit():
    return models.pairwise_probit("resp ~ age * smoke", datasets.ohio(), cluster="id")


def test_contrasts_and_the_anova_are_the_fits_own_wald_tests(probit):
    row = probit.contrast({"smoke": 1}).iloc[0]
    wald = probit.confidence("smoke", pivot="wald")
    assert_allclose(row[["estimate", "se"]], [probit.params["smoke"], probit.bse["smoke"]])
    assert_allclose(row[["p", "lower", "upper"]], [wald.pvalue(), *wald.interval()])
    assert_allclose(probit.anova().loc["smoke", ["F", "p"]], [row["t"] ** 2, row["p"]])

    clustered = likelihood("breaks ~ wool + tension", cluster=np.arange(54) % 9)
    test = clustered.test({"tension[T.L]": 0, "tension[T.M]": 0}, "wald")
    found = clustered.anova().loc["tension", ["num df", "den df", "p"]]
    assert_allclose(found, [test.df_num, test.df_denom, test.pvalue])


def test_a_probit_gives_means_on_either_scale(probit):
    new = {"age": [0, 1], "smoke": [1, 1]}
    linear = probit.predict_interval(new, scale="link")
    means = probit.predict_interval(new)
    ends = ["estimate", "lower", "upper"]
    assert_allclose(means[ends], special.ndtr(linear[ends]))
    assert_allclose(means["se"], linear["se"] * stats.norm.pdf(linear["estimate"]))
    marginal = probit.marginal_means("age", at={"age": [0, 1], "smoke": 1}, scale="response")
    assert_allclose(marginal.table[means.columns], means)
    assert "stay on the probit scale" in repr(marginal.pairwise())
    assert probit.predict_interval(new, kind="prediction")["upper"].tolist() == [1, 1]
    assert len(probit.plot.qq().figure.axes) == 1  # it has no weights, and so no colour bar


def test_a_normal_prediction_adds_the_residual_variance_and_transforms_back():
    fit = likelihood("log(breaks) ~ wool * tension")
    mean, new = (fit.predict_interval(CELLS, kind=kind) for kind in ("confidence", "prediction"))
    assert_allclose(new["se"] ** 2, mean["se"] ** 2 + fit.params["sigma"] ** 2)
    assert_allclose(new["upper"], mean["estimate"] + stats.t.isf(0.025, 48) * new["se"])
    back = fit.predict_interval(CELLS, kind="prediction", scale="response")
    assert_allclose(back.drop(columns="se"), np.exp(new.drop(columns="se")))
    assert_allclose(fit.predict(CELLS, scale="response"), back["estimate"])


def test_predictions_in_a_cell_are_the_exact_ones_for_a_sample(counts):
    cell = BREAKS.query("wool == 'A' and tension == 'H'")["breaks"]
    new = counts.predict_interval(CELLS, kind="prediction").iloc[0]
    assert_allclose(new[["lower", "upper"]], stats.nbinom.interval(0.95, cell.sum(), 9 / 10))
    gamma = likelihood("breaks ~ wool * tension", family="gamma")
    shape = gamma.params["shape"]
    new = gamma.predict_interval(CELLS, kind="prediction").iloc[0]
    # The mean of nine is worth fewer, by as much as t is wider than the normal.
    worth = 9 * (stats.norm.isf(0.025) / stats.t.isf(0.025, 48)) ** 2
    exact = stats.f.interval(0.95, 2 * shape, 2 * worth * shape, scale=cell.mean())
    assert_allclose(new[["lower", "upper"]], exact)


@pytest.mark.parametrize("family", ["poisson", "gamma"])
def test_quantile_residuals_are_standard_normal_under_the_model(family):
    fit = likelihood("breaks ~ wool * tension", family=family)
    residuals = []
    for y in fit.simulate(8):
        again = likelihood("breaks ~ wool * tension", BREAKS.assign(breaks=y), family=family)
        residuals += list(again.plot.residuals().collections[0].get_offsets()[:, 1])
    assert stats.kstest(residuals, "norm").pvalue > 0.01


@pytest.mark.parametrize(
    ("left", "undo"),
    [
        ("scale(breaks)", lambda v: v * BREAKS.breaks.std() + BREAKS.breaks.mean()),
        ("log(breaks, 2)", np.exp2),
        ("asin(sqrt(breaks / 100))", lambda v: 100 * np.sin(v) ** 2),
        ("log(breaks / hours)", np.exp),
        ("breaks - hours", np.positive),
    ],
)
def test_left_sides_are_undone_as_far_as_they_are_the_same_in_every_row(left, undo):
    fit = likelihood(f"{left} ~ wool * tension", BREAKS.assign(hours=1 + np.arange(54) % 4))
    assert_allclose(fit.predict(CELLS, scale="response"), undo(fit.predict(CELLS)))


def test_an_interval_stops_at_the_end_of_a_transformations_range():
    options = {"kind": "prediction", "alpha": 1e-12, "scale": "response"}
    assert (
        likelihood("sqrt(breaks) ~ wool * tension").predict_interval(**options).lower == 0
    ).any()
    inverse = likelihood("1 / breaks ~ wool * tension").predict_interval(CELLS, **options)
    assert np.isinf(inverse["upper"]).all() and (inverse["lower"] > 0).all()


def test_a_separated_level_has_its_limit_and_spares_the_others():
    data = BREAKS.assign(breaks=BREAKS.breaks * (BREAKS.tension != "L"))
    with pytest.warns(ConvergenceWarning, match="separated"):
        fit = likelihood("breaks ~ wool + tension", data, family="poisson")
    rest = likelihood("breaks ~ wool + tension", data.query("tension != 'L'"), family="poisson")
    means = fit.marginal_means("tension", scale="response").table
    assert means.loc["L", "estimate"] == 0 and "separated" in repr(means)
    assert_allclose(means.drop("L"), rest.marginal_means("tension", scale="response").table, 1e-6)
    assert_allclose(fit.anova()["p"], [rest.anova()["p"]["wool"], np.nan], 1e-6)
    assert np.isfinite(fit.plot.residuals().collections[0].get_offsets()).all()


def test_rows_without_weight_do_not_count_in_the_anova():
    fit = likelihood("breaks ~ wool + tension", weights=1.0 * (BREAKS.tension != "M"))
    rest = likelihood("breaks ~ wool + tension", BREAKS.query("tension != 'M'"))
    assert_allclose(fit.anova(), rest.anova(), 1e-6)


@pytest.mark.parametrize("arms", [3, 12])
def test_dunnetts_tail_is_the_integral_for_equal_groups(arms):
    rng = np.random.default_rng(0)
    arm, block = np.indices((arms, 4)).reshape(2, -1)
    data = {"arm": arm, "block": block, "y": rng.normal(size=len(arm)) + block + 4 * arm / arms}
    found = fit_mixed("y ~ C(arm) + (1 | block)", data, method="REML").marginal_means("arm")
    found = found.pairwise("dunnett")
    df, z = found["df"].iloc[0], np.linspace(-8, 8, 401)

    def tail(t):
        def given_scale(s):
            inside = special.ndtr(z + 2**0.5 * t * s) - special.ndtr(z - 2**0.5 * t * s)
            beyond = np.trapezoid(stats.norm.pdf(z) * (1 - inside ** (arms - 1)), z)
            return beyond * stats.chi.pdf(s, df, scale=df**-0.5)

        return integrate.quad(given_scale, 0, 4)[0]

    assert_allclose(found["p"], [tail(abs(t)) for t in found["t"]], rtol=0.01)
    first = found.iloc[0]
    assert tail((first["upper"] - first["estimate"]) / first["se"]) == pytest.approx(0.05, abs=5e-4)


def test_tables_are_dataframes_that_print_as_summaries(counts):
    tables = counts.anova(), counts.contrast({"wool[T.B]": 1}), counts.marginal_means("wool").table
    for shown in tables:
        assert isinstance(shown, pd.DataFrame) and type(shown.round(2)) is pd.DataFrame
        assert "e-" not in repr(shown) and "=====" in repr(shown)
        assert repr(pickle.loads(pickle.dumps(shown))) == repr(shown)
    assert "<0.0001" in repr(tables[0]) and "&lt;0.0001" in tables[0]._repr_html_()
    assert "no term" in repr(likelihood("breaks ~ 1").anova())
    marked = likelihood("breaks ~ wool + tension", BREAKS.replace("A", "<b>"))
    assert "<b>" not in marked.marginal_means("wool").pairwise()._repr_html_()


def test_plots_name_the_worst_outliers():
    stars = datasets.stars_cyg()
    stars.index = [f"star {i}" for i in range(1, 48)]
    fit = models.regression("log.light ~ log.Te", stars)
    giants = {"star 11", "star 20", "star 30", "star 34"}
    for draw in (fit.plot.residuals, fit.plot.qq):
        assert {text.get_text() for text in draw(labels=4).texts} == giants
        assert not draw(labels=0).texts
    assert_allclose(np.sort(fit.plot.qq().collections[0].get_offsets()[:, 1]), np.sort(fit.resid))


def test_the_plot_of_means_has_a_trace_for_each_other_level(counts):
    means = counts.marginal_means(["wool", "tension"], scale="response")
    ax = means.plot()
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["A", "B"]
    assert_allclose(ax.lines[1].get_ydata(), means.table.loc["B", "estimate"])
    bars = np.array(ax.collections[1].get_segments())[..., 1]
    assert_allclose(bars, means.table.loc["B", ["lower", "upper"]])
    assert len(means.plot("wool").lines) == 3 and ax.get_ylabel() == "mean of breaks"


def test_bad_choices_are_refused_by_name(counts):
    means = counts.marginal_means(["wool", "tension"])
    curved = likelihood("sin(breaks) ~ wool * tension")
    sloped = likelihood("log(breaks) ~ wool + x", BREAKS.assign(x=np.arange(54)))
    calls = {
        "adjust is 'scheffe'": lambda: means.pairwise("scheffe"),
        "by is 'loom'": lambda: means.pairwise(by="loom"),
        "leave one to compare": lambda: means.pairwise(by=["wool", "tension"]),
        "control is 'X'": lambda: means.pairwise(by="wool", control="X"),
        "for all pairs": lambda: means.pairwise("tukey", control=("A", "L")),
        "nothing to compare": counts.marginal_means("wool", at={"wool": "A"}).pairwise,
        "x is 'loom'": lambda: means.plot("loom"),
        "scale is 'log'": lambda: counts.predict(scale="log"),
        "kind is 'mean'": lambda: counts.predict_interval(kind="mean"),
        "no value on the log": lambda: counts.predict_interval(kind="prediction", scale="link"),
        "cannot be undone": lambda: curved.marginal_means("wool", scale="response"),
        "no response scale": lambda: sloped.marginal_means("wool", slope="x", scale="response"),
        "labels is -1": lambda: counts.plot.qq(labels=-1),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_results_are_exported(counts):
    assert isinstance(counts, jaxrob.FormulaFit) and isinstance(counts, jaxrob.Fit)
    assert type(counts.marginal_means("wool")) is jaxrob.MarginalMeans
    assert type(counts.anova()) is jaxrob.ResultTable and type(counts.plot) is jaxrob.Plots


@pytest.mark.parametrize("means", [2, 5, 30])
def test_the_studentised_range_is_scipys(means):
    t, df = np.array([0.5, 2.0, 3.5, 6.0]), np.array([np.inf, 1.0, 7.5, 40.0])
    widest = StudentisedRange.of(means)
    assert_allclose(widest.tail(t, df), stats.studentized_range.sf(t * 2**0.5, means, df), 1e-6)
    assert_allclose(widest.tail(widest.quantile(0.05, df), df), 0.05)
