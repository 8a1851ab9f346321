"""A study gives what a loop over its data sets would."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats

import jaxrob
from jaxrob import models, scores, studies
from jaxrob.studies import Custom, Scenario
from jaxrob.studies.applying import Trials
from tests.helpers import grouped, line_data, slow_except

LINE = line_data(rows=30)


def least_squares(formula):
    return lambda data: models.regression(formula, data, score=scores.log)


plain = least_squares("y ~ x")


def winsorised(data):
    data["y"] = data["y"].clip(*data["y"].quantile([0.1, 0.9]))
    return plain(data)


def in_python(method):
    """The same method, after a look at the data that keeps it out of the batch."""
    return lambda data: method(data) if str(data) else None


def replicates(study, method):
    return study.replicates.query(f"method == '{method}'").iloc[:, 4:].to_numpy()


@pytest.mark.slow
def test_a_method_that_changes_the_data_gives_its_own_results():
    seen, before = [], LINE.copy()

    def watcher(data):
        seen.append(data.copy())
        return {"x": 0.0}

    scenario = Scenario(LINE, contamination=studies.shift(6, share=0.1))
    methods = {"winsorised": winsorised, "plain": plain, "watcher": watcher}
    study = studies.run({"one": scenario}, methods, 6, targets="x")
    for name in ("winsorised", "plain"):
        expected = sorted(methods[name](data.copy()).params["x"] for data in seen[-6:])
        assert_allclose(sorted(replicates(study, name)[:, 0]), expected)
    pd.testing.assert_frame_equal(LINE, before)
    assert "each data set: winsorised, watcher." in str(study)


def test_only_what_is_proven_joins_the_batch():
    def checks_its_fit(data):
        fit = plain(data)
        return fit if fit.params["x"] > -99 else least_squares("y ~ 1")(data)

    def hides_its_look(data):
        try:
            data = data[data.y < 99]
        except Exception:
            return plain(data)
        return plain(data)

    others = [
        winsorised,
        checks_its_fit,
        hides_its_look,
        lambda data: plain(LINE),
        lambda data: plain(data.dropna() if isinstance(data, pd.DataFrame) else data),
        least_squares("pmin(y, 99) ~ x"),
        least_squares("x ~ y"),
        lambda data: models.regression("y ~ x", data, score=scores.tsallis(efficiency=0.9)),
    ]
    proven = [plain, least_squares("y ~ 1"), lambda d: plain({"y": d["y"], "x": d.x})]
    others.append(lambda data: models.regression("y ~ x", data, score=scores.log, weights="y"))
    trials = Trials(LINE.assign(y=LINE.y + 10), proven + others, None)
    assert [trials.is_batched(f) for f in proven + others] == [True] * 3 + [False] * len(others)


def sandwich(data):
    return jaxrob.fit_mixed("y ~ x + (1 | g)", data, method="REML").with_sandwich()


def by_group(data):
    return models.two_sample(data.y[data.g == 1], data.y[data.g == 0], score=scores.log)


ROUNDED = LINE.assign(y=LINE.y.round(), g=np.arange(30) % 2)
SAME = {
    "sandwich": (sandwich, grouped(8, 4, 1.0), "x"),
    "left side": (least_squares("100 * log(y / z) ~ x"), LINE.assign(z=2.0, y=np.exp(LINE.y)), "x"),
    "holes": (plain, LINE.assign(x=LINE.x.mask(LINE.index == 3)), "x"),
    "polars": (plain, pl.from_pandas(LINE), "x"),
    "samples": (
        lambda d: models.two_sample(d[1], d[0], score=scores.log),
        (ROUNDED.y[:9].tolist(), ROUNDED.y[9:].to_numpy()),
        "difference",
    ),
    "matrix": (models.equicorrelated, pd.DataFrame(LINE.y.to_numpy().reshape(10, 3)), "mu"),
}


@pytest.mark.parametrize(("method", "data", "target"), slow_except(SAME.values(), 0), ids=SAME)
def test_the_batch_and_python_agree(method, data, target):
    assert Trials(data, [method], None).is_batched(method)
    methods = {"batch": method, "python": in_python(method)}
    study = studies.run({"one": Scenario(data, null={target: 0.1})}, methods, 4, targets=target)
    assert np.isfinite(replicates(study, "batch")).all()
    assert_allclose(replicates(study, "python"), replicates(study, "batch"), rtol=1e-6, atol=1e-9)


def test_statsmodels_scipy_and_numpy():
    methods = {
        "statsmodels": lambda data: smf.ols("y ~ x", data).fit(),
        "F": studies.Test(lambda data: smf.ols("y ~ x", data).fit()),
        "scipy": lambda data: stats.linregress(data.x, data.y),
        "number": lambda data: np.polyfit(data.x, data.y, 1)[0],
        "numpy": Custom(lambda y, truth: {"x": {"estimate": np.polyfit(LINE.x, y, 1)[0]}}),
        "ours": plain,
    }
    scenarios = {"one": Scenario(LINE, {"x": 0.1}, null={"x": 0.0})}
    study = studies.run(scenarios, methods, 5, targets="x")
    found = study.replicates.set_index("method")
    for name in ("statsmodels", "scipy", "number", "numpy"):
        assert_allclose(found.loc[name, "estimate"], found.loc["ours", "estimate"])
    for name in ("statsmodels", "F"):
        assert_allclose(found.loc[name, "null_pvalue"], found.loc["scipy", "null_pvalue"])


def test_samples_that_are_cut_from_a_table_with_ties():
    methods = {"t": lambda d: stats.ttest_ind(d.y[d.g == 1], d.y[d.g == 0]), "ours": by_group}
    study = studies.run(
        {"one": Scenario(ROUNDED, {"difference": 50.0})}, methods, 4, targets="difference"
    )
    found = study.replicates.set_index("method")
    assert_allclose(found.loc["t", "estimate"], found.loc["ours", "estimate"])
    assert_allclose(found.loc["t", "estimate"], 50, atol=4)


def test_a_loss_with_two_minima_starts_from_its_init():
    def bumps(data):
        return jaxrob.fit_loss(
            lambda p, y: -jnp.exp(-((y - p["m"]) ** 2)),
            data,
            init={"m": 0.0},
            sample=lambda key, p, y: p["m"] + 0.1 * jax.random.normal(key),
            information="empirical",
        )

    def halves(key, y):
        return y + jnp.where(jnp.arange(20) % 2, -1.0, -4.0) + 1.5

    scenario = Scenario(np.linspace(1.9, 2.1, 20), {"m": 2.0}, halves)
    study = studies.run({"one": scenario}, {"batch": bumps}, 3, intervals=None)
    assert_allclose(study.replicates["estimate"], -0.5, atol=0.2)


@pytest.mark.slow
def test_separated_replicates_keep_the_targets_that_they_determine():
    data = LINE.assign(rare=LINE.index < 2, y=LINE.index % 2)

    def logistic(data):
        return models.regression("y ~ x + rare", data, family="logistic", score=scores.log)

    study = studies.run({"one": Scenario(data)}, {"ML": logistic}, 12, targets=["x", "rare"])
    failures = study.table.query("measure == 'failures'")["value"].tolist()
    assert failures[0] == 0 < failures[1]


def test_errors_count_as_failures_and_are_named():
    def fragile(data):
        return {"x": 1 / int(data.y.iloc[0] >= LINE.y.iloc[0] - 0.1)}

    with pytest.warns(jaxrob.ConvergenceWarning, match="'fragile'.*ZeroDivisionError"):
        study = studies.run({"one": Scenario(LINE)}, {"fragile": fragile}, 20, model=plain)
    assert 0 < study.table.query("measure == 'failures'")["value"].item() < 20


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"a": lambda data: {"x": 1.0}}, "needs a jaxrob fit"),
        ({"a": lambda data: plain(data.assign(y=np.exp(data.y)))}, "needs a jaxrob fit"),
        ({"a": lambda data: plain(data[data.y < 3])}, "needs a jaxrob fit"),
        ({"a": least_squares("scale(y) ~ x")}, "needs a jaxrob fit"),
        ({"a": plain, "b": lambda data: "done"}, "'b'.*names no target"),
    ],
)
def test_bad_methods(methods, message):
    with pytest.raises(ValueError, match=message):
        studies.run({"one": Scenario(LINE)}, methods, 3)


def test_a_checkpoint_with_other_results_is_refused_and_left_whole(tmp_path):
    def study(method):
        scenarios = {"clean": Scenario(LINE), "other": Scenario(LINE, {"x": 0.0})}
        methods = {"plain": plain, "own": lambda data: method(data.y)}
        return studies.run(scenarios, methods, 80, targets="x", intervals=None, checkpoint=path)

    path = tmp_path / "study.npz"
    pd.testing.assert_frame_equal(study(np.mean).replicates, study(np.mean).replicates)
    with pytest.raises(ValueError, match="its results differ"):
        study(np.max)

    with np.load(path) as stored:
        arrays = dict(stored)
    header = json.loads(str(arrays.pop("header"))) | {"software": "jaxrob 0.1.0, jax 0.10.2"}
    arrays["1.1"][75] += 0.01
    np.savez(path, header=json.dumps(header), **arrays)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=r"written by jaxrob 0\.1\.0.*changelog"):
        study(np.mean)
    assert path.read_bytes() == before
