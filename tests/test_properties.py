"""What holds for any input: of formulas, and of each estimator under a change of units."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxrob
from jaxrob import models
from jaxrob.mixed.setup.frame import read_frame
from tests.helpers import grouped

settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("quick")

DATA = grouped(12, 5, 1.0).assign(z=np.random.default_rng(1).normal(size=60), h=np.arange(60) % 4)
FIXED = st.lists(st.sampled_from(["x", "z", "x:z", "I(x**2)", "C(h)", "offset(z)"]), unique=True)
RANDOM = st.sampled_from(["(1 | g)", "(x | g)", "(x || g)", "(1 | g) + (1 | h)", "diag(z | g)"])
NAMES = st.text(
    st.characters(categories=["L", "N", "Zs"], include_characters=".|+~()<&"), min_size=2
)


@given(FIXED, RANDOM, st.randoms(use_true_random=False))
def test_the_order_and_spacing_of_terms_do_not_matter(fixed, random, rng):
    def columns(terms, plus):
        frame = read_frame(f"y ~ {plus.join(terms)}", DATA, None)
        table = pd.DataFrame(frame.fixed.values, columns=frame.fixed.names).assign(o=frame.offset)
        return sorted(map(tuple, table.to_numpy().T)), [term.names for term in frame.terms]

    terms = [*fixed, random]
    assert columns(terms, " + ") == columns(rng.sample(terms, len(terms)), "+\n")


@given(NAMES.map("a{}b".format))
def test_any_name_works_in_backticks(name):
    data = DATA.rename(columns={"x": name, "g": f"{name}g"})
    frame = read_frame(f"y ~ `{name}` + (`{name}` | `{name}g`)", data, None)
    assert frame.fixed.names == frame.terms[0].names == ["Intercept", name]
    assert list(frame.groupings) == [f"{name}g"] and (frame.fixed.values[:, 1] == DATA["x"]).all()


def location_and_error(fit, name):
    return np.array([fit.params[name], fit.bse[name]])


def mixed(method):
    return lambda d: location_and_error(
        jaxrob.fit_mixed("y ~ x + (1 | g)", d, method=method), "Intercept"
    )


def weighted_residual(p, row):
    return (row["y"] - p["mu"]) * (1 + row["x"])


ESTIMATORS = {
    **{method: mixed(method) for method in ("calibrated", "DAStau", "DASvar", "REML")},
    "regression": lambda d: location_and_error(models.regression("y ~ x", d), "Intercept"),
    "equations": lambda d: location_and_error(
        jaxrob.fit_equations(weighted_residual, d, init={"mu": 0.0}, cluster="g"), "mu"
    ),
    "equicorrelated": lambda d: location_and_error(
        models.equicorrelated(d.pivot(index="g", columns="x", values="y")), "mu"
    ),
    "field": lambda d: location_and_error(
        models.gaussian_field("y ~ 1", d, coordinates="x", cluster="g", distance=2), "Intercept"
    ),
}


@pytest.mark.parametrize("estimator", ESTIMATORS.values(), ids=ESTIMATORS)
@settings(max_examples=8)
@given(power=st.integers(-8, 8), origin=st.floats(-1e4, 1e4), seed=st.integers(0, 1000))
def test_units_origin_and_row_order_do_not_matter(estimator, power, origin, seed):
    data, unit = grouped(12, 5, 1.0, seed), 10.0**power
    moved = data.assign(y=(data["y"] + origin) * unit).sample(frac=1, random_state=seed)
    assert_allclose(estimator(moved) / unit - [origin, 0], estimator(data), atol=1e-5)
