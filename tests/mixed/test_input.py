"""Bad input gets an error that names the cause."""

import numpy as np
import pandas as pd
import pytest

from jaxrob import datasets, fit_mixed
from tests.helpers import SLEEP

DATA = datasets.sleepstudy()


def changed(column, value, dtype=float):
    values = DATA[column].astype(dtype)
    values[3] = value
    return DATA.assign(**{column: values})


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("Reaction ~ days + (1 | Subject)", "'days'.*Did you mean 'Days'"),
        ("Reaction ~ scale(Age) + (1 | Subject)", "'Age'.*Use one of 'Reaction'"),
        ("Reaction ~ Days + (1 | Person)", "'Person'"),
        ("Reaction ~ Days", "no random term. Add one"),
        ("Reaction ~ Days * + (1 | Subject)", "part of another term"),
        ("Reaction ~ nope(Days) + (1 | Subject)", "nope"),
        ("Reaction ~ Days^2 + (1 | Subject)", r"like I\(Days\^2\)"),
        ("Reaction ~ log(Days) + (1 | Subject)", r"'log\(Days\)' is -inf in row 0"),
        ("Reaction ~ (Days + I(2 * Days) | Subject)", "a linear combination of the others"),
        ("Reaction ~ C(Subject) + (1 | Subject)", "as fixed or as random"),
        ("Reaction ~ (1 | Subject:Days)", "one row for each level"),
        ("Reaction ~ (1 | Subject) + (Days | Subject)", "'Intercept' is in two terms"),
        ("Reaction ~ (C(Days) | Subject)", "as many effects"),
        ("poly(Reaction, 2) ~ (1 | Subject)", "several columns"),
    ],
)
def test_bad_formula(formula, message):
    with pytest.raises(ValueError, match=message):
        fit_mixed(formula, DATA)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (DATA[:0], {}, "no rows. Check"),
        (DATA.to_numpy(), {}, "Give a pandas or polars table"),
        (DATA.assign(Days=np.nan), {}, "'Days' is missing in 180"),
        (changed("Reaction", np.inf), {}, "'Reaction' is inf in row 3"),
        (changed("Reaction", "n/a", str), {}, "'Reaction'.*'n/a'"),
        (changed("Days", "1,5", str), {}, "'Days'.*'1,5'"),
        (DATA.assign(Days=pd.to_datetime(DATA.Days, unit="D")), {}, "'Days' holds dates"),
        (DATA.assign(Days="early"), {}, "'Days' has one level"),
        (DATA[::-1], {"weights": DATA.Days + 1}, "another index"),
        (DATA.assign(Reaction=1.0), {}, "constant"),
        (DATA.assign(Reaction=DATA.Reaction > 300), {}, "binary data"),
        (DATA.assign(Subject=1), {}, "one level"),
        (pd.concat([DATA, DATA.Days], axis=1), {}, "several columns named 'Days'"),
        (DATA, {"weights": "w"}, "weights= needs a column 'w'"),
        (DATA, {"weights": DATA.Days - 1}, "cannot be negative"),
        (DATA, {"weights": "Days"}, "row 0 is zero"),
        (DATA, {"weights": [1, 2]}, "differ in length"),
        (DATA, {"method": "ML"}, "method is 'ML'. Use one of 'calibrated'"),
        (DATA, {"tuning": 0.95j}, "tuning is"),
    ],
)
def test_bad_data_or_option(data, options, message):
    with pytest.raises(ValueError, match=message):
        fit_mixed(SLEEP, data, **options)


def test_a_covariate_named_like_a_parameter():
    with pytest.raises(ValueError, match="'sigma'"):
        fit_mixed("Reaction ~ sigma + (1 | Subject)", DATA.assign(sigma=DATA.Days))


def test_a_crossed_design_that_is_too_dense_is_refused():
    rng = np.random.default_rng(0)
    data = {name: rng.integers(30_000, size=200_000) for name in "aby"}
    with pytest.raises(ValueError, match=r"dense block.*the limit is"):
        fit_mixed("y ~ (1 | a) + (1 | b)", data)
