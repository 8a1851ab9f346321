"""Every way in treats a table alike."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import jaxrob
from jaxrob import datasets, models, scores

SLEEP = datasets.sleepstudy().set_axis(["y", "x", "g"], axis=1)
SLEEP = SLEEP.assign(f=np.tile(["a", "b"], 90), late=SLEEP["x"] > 4, w=1.0)


def squares(p, row):
    return (row["y"] - p["a"] - p["b"] * row["x"] - row["late"]) ** 2


def gaps(p, row, other):
    return -squares(p, row) - squares(p, other)


INIT, TERMS = {"a": 0.0, "b": 0.0}, "x + f + late"
WAYS = {
    "mixed": lambda data, terms=TERMS: jaxrob.fit_mixed(
        f"y ~ {terms} + (1 | g)", data, method="REML", weights="w"
    ),
    "regression": lambda data, terms=TERMS: models.regression(
        f"y ~ {terms}", data, cluster="g", score=scores.log, weights="w"
    ),
    "loss": lambda data: jaxrob.fit_loss(squares, data, init=INIT, cluster="g", weights="w"),
    "pairwise": lambda data: jaxrob.fit_pairwise(gaps, data, init=INIT, cluster="g", weights="w"),
}
FORMS = {
    "duplicate index": lambda d: d.set_axis([7] * len(d)),
    "nullable": lambda d: d.convert_dtypes(),
    "arrow": lambda d: d.convert_dtypes(dtype_backend="pyarrow"),
    "float32": lambda d: d.astype({"x": "float32"}),
    "unused levels": lambda d: d.astype({"g": pd.CategoricalDtype([1, *SLEEP["g"].unique()])}),
    "dates": lambda d: d.assign(g=pd.to_datetime(d["g"], unit="D")),
    "strings": lambda d: d.assign(g=d["g"].map("Größe {}".format, na_action="ignore")),
    "polars": pl.from_pandas,
    "lists": lambda d: d.to_dict("list"),
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_every_form_of_a_table_with_holes_gives_the_fit_of_the_cleaned_one(way):
    holed = SLEEP.astype({"late": "boolean"})
    for row, name in enumerate(["y", "x", "g", "late", "w"]):
        holed.loc[row, name] = None
    holed.loc[0, "f"] = np.nan
    clean = way(SLEEP[5:])
    for name, form in FORMS.items():
        fit = way(form(holed))
        assert_allclose([fit.params, fit.bse], [clean.params, clean.bse], rtol=1e-6, err_msg=name)
        assert fit.nobs == 175
    if hasattr(fit, "predict"):
        assert "175 (5 dropped" in str(fit.summary())
        assert_allclose(fit.predict(holed)[5:], clean.predict(SLEEP[5:]), rtol=1e-6)
        assert_allclose(fit.refit([SLEEP["y"]]).params.iloc[0], clean.params, rtol=1e-6)


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_faults_are_named(way):
    first = SLEEP.index == 0
    for changes, message in [
        ({"x": SLEEP["x"].astype(object).mask(first, "n/a")}, "'x' holds text.*'n/a'"),
        ({"x": SLEEP["x"].map("−1 00{},5".format)}, "'x' holds text.*,5'"),
        ({"y": SLEEP["y"].mask(first, np.inf)}, "'y' is inf in row 0"),
        ({"g": np.where(first, np.inf, SLEEP["g"])}, "'g' is inf in row 0"),
        ({"w": -SLEEP["w"]}, "'w' is -1.0"),
    ]:
        with pytest.raises(ValueError, match=message):
            way(SLEEP.assign(**changes))
    accents = SLEEP["g"].map("é{}".format).mask(first, "e\N{COMBINING ACUTE ACCENT}308")
    with pytest.warns(jaxrob.DataWarning, match=r"both 'e\\u0301308' and '\\xe9308'.*normalize"):
        way(SLEEP.assign(g=accents))
    for label, message in [
        ("s308 ", "both 'S308' and 's308 '"),
        ("S308.", r"and 'S308\.'"),
        ("", "a blank label"),
    ]:
        with pytest.warns(jaxrob.DataWarning, match=message):
            way(SLEEP.assign(g=SLEEP["g"].map("S{}".format).mask(first, label)))


@pytest.mark.parametrize("name", ["mixed", "regression"])
def test_formulas_on_awkward_columns(name):
    way = WAYS[name]
    large = way(SLEEP.assign(x=SLEEP["x"] * 10**10), "I(x**2) + f + late")
    assert_allclose(large.predict(), way(SLEEP, "I(x**2) + f + late").predict(), rtol=1e-6)
    renamed = SLEEP.rename(columns={"x": "<b>día 1", "f": "类别", "late": "is.late"})
    page = way(renamed, "`<b>día 1` + 类别 + is.late")._repr_html_()
    assert "&lt;b&gt;día 1" in page and "<b>" not in page
    with pytest.raises(ValueError, match=r"'x' holds text.*'1,5'"):
        way(SLEEP.assign(x="1,5"), "scale(x)")
    many = pd.concat([SLEEP] * 1000).assign(f=np.arange(180_000))
    with pytest.raises(ValueError, match="'f' has one row for each level"):
        way(many, "C(f)")
