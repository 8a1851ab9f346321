"""A formula means what it does in R, for the fitted rows and for new ones."""

import formulaic
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from jaxrob import fit_mixed
from jaxrob.formulas.fixed import FixedPart
from jaxrob.formulas.terms import parse_formula
from jaxrob.tables.columns import read_table
from tests.helpers import reference, table

DATA = table("formula_table")


def read(data):
    return read_table(data, list(data))


def fixed_part(formula, data=DATA):
    return FixedPart.of(parse_formula(formula), read(data))


@pytest.mark.parametrize("case", reference("formulas"), ids=lambda case: case["formula"])
def test_mixed_fits_agree_with_lme4(case):
    fit = fit_mixed(case["formula"], DATA, method="REML")
    assert fit.sigma == pytest.approx(case["sigma"], rel=1e-4)
    for fitted in (fit.fittedvalues[::12], fit.predict(DATA[::12])):
        assert_allclose(fitted, case["fitted"], atol=1e-4 * case["sigma"])
    if "F" in case:
        assert_allclose(sorted(fit.anova()["F"]), case["F"], rtol=1e-4)


@pytest.mark.parametrize("case", reference("formulas_lm"), ids=lambda case: case["formula"])
def test_single_new_rows_agree_with_lm(case):
    fixed = fixed_part(case["formula"])
    lengths = np.linalg.norm(fixed.values, axis=0)
    beta = np.linalg.lstsq(fixed.values / lengths, fixed.y - fixed.offset())[0] / lengths
    rows = [read(DATA[i : i + 1]) for i in range(0, 144, 24)]
    assert len(beta) == case["rank"]
    found = [fixed.rebuild(row) @ beta + fixed.offset(row) for row in rows]
    assert_allclose(np.ravel(found), case["fitted"], rtol=1e-6)


@pytest.mark.parametrize(
    "terms",
    [
        "t:f + x",
        "0 + x:f + t",
        "f * t * x",
        "x + f/t/z",
        "f:t:m - 1",
        "t:x + x:z + f*t",
        "log(`age.yr`) + I((x**2)+1) + {x**3} + Q('z') + np.log( z )",
        'C(f,contr.treatment("mid")) + I(m=="q") + C(dose // 3) + C(z>3)',
        "C(f, Sum) * C(m, contr.helmert) + C(dose, contr.poly)",
        "poly(x,2) + poly(z,2,raw=True) + bs(pre,df=4) + scale(dose) + center(count)",
        "x.clip(0) + np.where(z>2, 1, 0) + z.map(lambda v: v**2)",
        "f.map({'low':1,'mid':2,'high':4})",
    ],
)
def test_names_and_columns_are_formulaics(terms):
    ours, theirs = fixed_part(f"post ~ {terms}").matrix, formulaic.model_matrix(terms, DATA)
    assert ours.names == list(theirs)
    assert_allclose(ours.values, theirs.to_numpy(float), atol=1e-12)


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("I(x - x.mean())", DATA.x - DATA.x.mean()),
        ("I(x / np.std(x))", DATA.x / DATA.x.std(ddof=0)),
        ("I(g.map(x.groupby(g).mean()))", DATA.x.groupby(DATA.g).transform("mean")),
        ("np.digitize(z, np.quantile(z, [0.5]))", DATA.z >= DATA.z.median()),
        ("I(~flag)", ~DATA.flag),
        ("as.numeric(as.character(factor(dose)))", DATA.dose),
        ("cut(count + 2e7, c(2e7, 2e7 + 100, 2e7 + 999))", DATA["count"] > 100),
        ("exp(flag)", np.exp(1.0 * DATA.flag)),
        ("np.power(count, 10)", DATA["count"] ** 10.0),
        ("count.pow(11)", DATA["count"] ** 11.0),
        ("I(count * count * 10000000000000000)", DATA["count"] ** 2 * 1e16),
        ("log(z, count)", np.log(DATA.z) / np.log(DATA["count"])),
        ("as.numeric(day)", DATA["count"]),
    ],
)
def test_pythons_spellings_on_new_rows(term, expected):
    data = DATA.assign(day=pd.to_datetime(DATA["count"], unit="D"))
    before = data.copy(deep=True)
    fixed = fixed_part(f"post ~ {term}", data)
    assert_allclose(fixed.rebuild(read(data[5:8]))[:, 1], expected[5:8], rtol=1e-12)
    pd.testing.assert_frame_equal(data, before)


@pytest.mark.parametrize(
    ("term", "new", "message"),
    [
        ("x.rank()", {}, "depends on the other rows"),
        ("np.cumsum(x)", {}, "depends on the other rows"),
        ("x.groupby(g).transform('mean')", {}, "depends on the other rows"),
        ("C(dose // 5)", {"dose": 12}, "the level 2"),
        ("ifelse(x > 0, f, 'none')", {"x": 1.0, "f": "new"}, "the level 'new'"),
        ("cut(z, 3)", {"z": 99.0}, "99 is in none"),
        ("f", {"f": "Low"}, "'f'.*the level 'Low'"),
        ("I(x + 1)", {"x": "1,5"}, "'x' holds text"),
    ],
)
def test_new_rows_without_a_value_are_refused(term, new, message):
    fixed = fixed_part(f"post ~ {term}")
    with pytest.raises(ValueError, match=message):
        fixed.rebuild(read(DATA[5:8].assign(**new)))


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("np.log(z, dose)", r"write log\(x, base\)"),
        ("max(x, 0)", "pmax"),
        ("I(log(x) > 0)", "not a number"),
        ("I(f == c('low', 'mid'))", "Write %in%"),
        ("I(x - x[1])", "R counts rows from 1"),
        ("ifelse(is.na(x), 0, x)", "Fill the column"),
        ("I(f + t)", "'f' holds text"),
        ("I(f == 'lo')", "has one level"),
        ("relevel(factor(dose), ref=2)", "in quotes"),
        ("factor(f, levels=c('low', 'mid'))", "the level 'high'"),
        ("sqr(z)", r"Did you mean sqrt\(\)"),
        ("C(f, contr.treatment('none'))", "do not suit"),
    ],
)
def test_what_would_mislead_is_refused(term, message):
    with pytest.raises(ValueError, match=message):
        fixed_part(f"post ~ {term}")


def test_aliasing_is_told_from_a_far_origin():
    data = DATA.assign(year=1990 + DATA["count"] % 30, start=1.7e9 + DATA.pre)
    assert not fixed_part("post ~ year + I(year^2) + I(year^3) + start", data).aliased
    assert fixed_part("post ~ start + I(start + z) + z + x", data).aliased == ["z"]
    with pytest.raises(ValueError, match="lost in rounding"):
        fixed_part("post ~ I(year + 2e7) + I((year + 2e7)^2)", data)


@pytest.mark.parametrize(
    ("terms", "message"),
    [("a", "20,000 levels, and the limit is 2,000"), ("b * c", "'b:c'.*the limit is 2,000")],
)
def test_too_many_levels_are_refused(terms, message):
    codes = np.arange(40_000)
    data = {n: [f"L{i}" for i in codes % k] for n, k in {"a": 20_000, "b": 99, "c": 50}.items()}
    with pytest.raises(ValueError, match=message):
        fixed_part(f"y ~ {terms}", data | {"y": codes})
