"""Regressions of counts of successes, of labels and of overdispersed counts."""

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose
from scipy import optimize, stats
from statsmodels.api import GLM, NegativeBinomial, add_constant, families

from jaxrob import ConvergenceWarning, fit_mixed, models, scores, studies

RNG = np.random.default_rng(0)
DATA = pd.DataFrame({"x": RNG.normal(size=40), "n": RNG.integers(1, 60, 40)})
DATA["yes"] = RNG.binomial(DATA.n, 1 / (1 + np.exp(-DATA.x)))
DATA["no"] = DATA.n - DATA.yes
DATA["count"] = RNG.negative_binomial(2, 2 / (2 + np.exp(3 + DATA.x / 2)))


def binomial(data=DATA, left="cbind(yes, no)", score=scores.log):
    return models.regression(f"{left} ~ x", data, family="binomial", score=score)


def test_counts_of_successes_give_the_usual_glm():
    fit = binomial()
    known = GLM(DATA[["yes", "no"]], add_constant(DATA.x), family=families.Binomial()).fit(
        tol=1e-12
    )
    assert_allclose([fit.params, fit.bse], [known.params, known.bse], rtol=1e-6)
    assert_allclose(fit.predict({"x": DATA.x}), known.fittedvalues, rtol=1e-6)
    assert_allclose(fit.resid, DATA.yes / DATA.n - known.fittedvalues, atol=1e-6)
    assert_allclose(binomial(left="cbind(yes, n - yes)").params, fit.params)
    assert "odds ratios" in repr(
        fit.marginal_means("x", at={"x": [0, 1]}, scale="response").pairwise()
    )
    assert_allclose(fit.influence(DATA[:3]), fit.influence()[:3])
    assert np.abs(fit.plot.qq().collections[0].get_offsets()[:, 1]).max() < 3.5
    pyplot.close("all")


def test_a_new_share_of_successes_has_the_spread_of_its_trials():
    fit = binomial()
    new = fit.predict_interval({"x": [0, 0], "yes": [0, 0], "no": [10, 10**6]}, kind="prediction")
    mean = fit.predict_interval({"x": [0]}).iloc[0]
    ends = ["lower", "upper"]
    assert_allclose(10 * new.loc[0, ends], stats.binom.interval(0.95, 10, mean["estimate"]))
    assert_allclose(new.loc[1, ends], mean[ends], rtol=1e-3)


@pytest.mark.slow
def test_the_default_rejects_a_row_whose_counts_are_swapped():
    row = (DATA.n * DATA.x.abs()).argmax()
    swapped = DATA.copy()
    swapped.loc[row, ["yes", "no"]] = DATA.loc[row, ["no", "yes"]].to_numpy()
    robust, plain = binomial(swapped, score=None), binomial(swapped)
    assert robust.params["x"] == pytest.approx(1, abs=0.12) and plain.params["x"] < 0.75
    assert robust.observation_weights[row] < 0.01


def test_a_row_without_trials_counts_for_nothing():
    empty = DATA.copy()
    empty.loc[0, ["yes", "no"]] = 0
    assert_allclose(binomial(empty).bse, binomial(DATA[1:]).bse)


@pytest.mark.parametrize("left", ["cbind(yes, no)", "cbind(yes, n - yes)"])
def test_a_study_keeps_each_rows_trials(left):
    methods = {"batch": lambda d: binomial(d, left), "python": lambda d: binomial(d.copy(), left)}
    methods = {name: studies.Interval(method, pivot="wald") for name, method in methods.items()}
    study = studies.run({"": studies.Scenario(DATA)}, methods, 3, targets="x", intervals=None)
    assert study.in_python == ["python"]
    assert_allclose(*study.replicates["estimate"].to_numpy().reshape(2, 3), rtol=1e-6)


def test_the_second_of_two_labels_is_the_event():
    def logistic(values):
        return models.regression(
            "y ~ x", DATA.assign(y=values), family="logistic", score=scores.log
        )

    event = DATA["count"] > 20
    labels = np.where(event, "yes", "no")
    assert_allclose(logistic(labels).params, logistic(event).params)
    assert "y == 'yes'" in logistic(labels)._heading().title
    assert_allclose(logistic(pd.Categorical(labels, ["yes", "no"])).params, -logistic(event).params)


def test_the_negative_binomial_is_the_usual_one():
    fit = models.regression("count ~ x", DATA, family="negative_binomial", score=scores.log)
    known = NegativeBinomial(DATA["count"], add_constant(DATA.x)).fit(
        method="bfgs", gtol=1e-7, disp=0
    )
    assert_allclose([*fit.params[:2], 1 / fit.params["shape"]], known.params, rtol=1e-5)
    new = fit.predict_interval({"x": [0]}, kind="prediction").iloc[0]
    plain = stats.nbinom(fit.params["shape"], 1 / (1 + new["estimate"] / fit.params["shape"]))
    assert 1 < new["se"] / plain.std() < 1.05


def test_counts_with_no_excess_variance_give_the_poisson_limit():
    data = DATA.assign(count=np.exp(3 + DATA.x / 2).round() + np.arange(40) % 3)
    with pytest.warns(ConvergenceWarning, match="no more than Poisson"):
        fit = models.regression("count ~ x", data, family="negative_binomial", score=scores.log)
    poisson = models.regression("count ~ x", data, family="poisson", score=scores.log)
    assert_allclose(fit.params, [*poisson.params, np.inf])
    assert_allclose(
        fit.predict_interval(kind="prediction"), poisson.predict_interval(kind="prediction")
    )


def test_bad_responses_are_refused_by_name():
    calls = {
        "failures 'n - yes' are -1 in row 0": lambda: binomial(
            DATA.assign(n=DATA.yes - 1), "cbind(yes, n - yes)"
        ),
        "successes 'x' are 0.125": lambda: binomial(left="cbind(x, no)"),
        r"cbind\(successes, failures\)": lambda: binomial(left="cbind(yes)"),
        "'maybe', 'no', 'yes'": lambda: binomial(
            DATA.assign(y=["no", "yes", "maybe", "no"] * 10), "y"
        ),
        "family='binomial'": lambda: models.regression("cbind(yes, no) ~ x", DATA),
        "counts of successes": lambda: fit_mixed("cbind(yes, no) ~ x + (1 | n)", DATA),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_the_default_poisson_fit_allows_for_overdispersion():
    fit = models.regression("count ~ x", DATA, family="poisson")
    means = np.exp(3 + DATA.x / 2)
    columns = add_constant(DATA.x).to_numpy()
    true_errors = (
        np.diag(np.linalg.inv(columns.T * (means / (1 + means / 2)).values @ columns)) ** 0.5
    )
    assert list(fit.params.index) == ["Intercept", "x"]
    assert_allclose(fit.bse, true_errors, rtol=0.3)
    (note,) = fit._source.notes
    assert "overdispersed" in note and "'negative_binomial'" in note
    assert fit.observation_weights.min() > 0.01
    # What it simulates is still the family that was named.
    draws = fit.simulate(500)
    assert np.mean(draws.var(axis=0) / draws.mean(axis=0)) == pytest.approx(1, abs=0.05)


def test_gross_outliers_are_no_overdispersion():
    means = np.exp(3 + DATA.x / 2)
    counts = (means + np.resize([-1, 0, 1], 40) * means**0.5).round() + 120 * (DATA.index < 4)
    fit = models.regression("count ~ x", DATA.assign(count=counts), family="poisson")
    assert not fit._source.notes and fit.observation_weights[:4].max() < 0.01


def test_a_likelihood_stays_classical_and_names_the_dispersion():
    fit = models.regression("count ~ x", DATA, family="poisson", score=scores.log)
    known = GLM(DATA["count"], add_constant(DATA.x), family=families.Poisson()).fit(tol=1e-12)
    assert_allclose(fit.bse, known.bse, rtol=1e-6)
    assert f"{known.pearson_chi2 / 38:.3g} times" in fit._source.notes[0]
    assert "ignore" in fit._source.notes[0]


def overdispersed_successes():
    chances = 1 / (1 + np.exp(-DATA.x))
    yes = stats.betabinom(DATA.n, 4 * chances, 4 * (1 - chances)).rvs(random_state=1)
    return DATA.assign(yes=yes, no=DATA.n - yes)


def test_the_beta_binomial_maximises_its_likelihood():
    data = overdispersed_successes()
    fit = models.regression("cbind(yes, no) ~ x", data, family="beta_binomial", score=scores.log)

    def loss(theta):
        chances = 1 / (1 + np.exp(-theta[0] - theta[1] * data.x))
        return (
            -stats.betabinom(data.n, theta[2] * chances, theta[2] * (1 - chances))
            .logpmf(data.yes)
            .sum()
        )

    best = optimize.minimize(loss, [0, 1, 4], method="Nelder-Mead", tol=1e-9)
    assert_allclose(fit.params, best.x, atol=1e-5)
    new = fit.predict_interval({"x": [0], "yes": [0], "no": [50]}, kind="prediction").iloc[0]
    chance = new["estimate"]
    spread = stats.betabinom(50, best.x[2] * chance, best.x[2] * (1 - chance)).std() / 50
    assert 1 < new["se"] / spread < 1.05
    with pytest.raises(ValueError, match="several trials"):
        models.regression("I(yes > no) ~ x", data, family="beta_binomial")


@pytest.mark.slow
def test_the_default_binomial_fit_allows_for_overdispersion():
    data = overdispersed_successes()
    fit = binomial(data, score=None)
    assert "'beta_binomial'" in fit._source.notes[0]
    assert (fit.bse > 2 * binomial(data).bse).all()
