"""Which minimum a robust regression takes, and its rivals."""

import numpy as np
import pandas as pd
import pytest

from jaxrob import models
from tests.helpers import line_data, table

SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "outliers"),
    [
        ("hbk", range(1, 11)),
        pytest.param("coleman", [3, 18], marks=SLOW),
        pytest.param("delivery", [9], marks=SLOW),
    ],
)
def test_classic_tables_have_the_outliers_that_lmrob_finds(name, outliers):
    data = table(name)
    fit = models.regression(f"{data.columns[-1]} ~ {' + '.join(data.columns[:-1])}", data)
    assert list(np.flatnonzero(fit.observation_weights < 0.1) + 1) == list(outliers)


def test_a_rival_minimum_is_named_and_can_be_had():
    fit = models.regression("log.light ~ log.Te", table("starsCYG"))
    assert list(np.flatnonzero(fit.observation_weights < 0.1) + 1) == [11, 20, 30, 34]
    assert "rivals[0]" in str(fit)
    (rival,) = fit.rivals
    assert fit.params["log.Te"] > 2 and rival.params["log.Te"] < 0
    assert rival.predict({"log.Te": [0.0]}).item() == pytest.approx(rival.params["Intercept"])
    clean = models.regression("y ~ x", line_data())
    assert clean.rivals == [] and "rivals[" not in str(clean)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [300, pytest.param(100_000, marks=SLOW)])
def test_a_tight_quarter_of_bad_leverage_is_rejected(rows):
    rng = np.random.default_rng(0)
    x, errors = rng.normal(size=(2, rows))
    is_bad = rng.permutation(rows) < rows / 4
    data = {
        "x": np.where(is_bad, 5 + x / 10, x),
        "y": np.where(is_bad, errors / 10 - 10, x / 2 + errors),
    }
    assert models.regression("y ~ x", data).params["x"] == pytest.approx(0.5, abs=0.2)


def test_a_rare_level_of_a_large_table_is_searched():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=5000), "g": "common"})
    rare = rng.choice(5000, 10, replace=False)
    data.loc[rare, "g"] = "rare"
    for errors in ([20, 20, 100], [1000]):
        y = data.x + rng.normal(size=5000)
        y[rare[: len(errors)]] += errors
        assert abs(models.regression("y ~ x + g", data.assign(y=y)).params["g[T.rare]"]) < 1
