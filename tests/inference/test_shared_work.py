"""What is found together, roughly or late is the same as what is found one at a time."""

import cloudpickle
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrob
from jaxrob import datasets, families, models, scores
from jaxrob.inference import confidence
from jaxrob.inference.kernels import expectation
from tests.helpers import line_data

DATA = line_data(rows=60).assign(g=np.arange(60) // 3)
DATA["weak"] = DATA.y - 1.9 * DATA.x
FITS = {
    "model": lambda: models.regression("weak ~ x", DATA),
    "counts": lambda: models.regression("I(g % 5) ~ x", DATA, family="poisson", score=scores.log),
    "clusters": lambda: models.regression("weak ~ I(x + 100)", DATA, cluster="g"),
    "exact": lambda: models.equicorrelated((DATA.weak + np.sin(DATA.g)).to_numpy().reshape(20, 3)),
    "field": lambda: models.gaussian_field(
        "I(weak + sin(t / 3)) ~ x", DATA.assign(t=np.arange(60)), coordinates="t"
    ),
    "ridge": lambda: models.regression("log.light ~ log.Te", datasets.stars_cyg()),
}


@pytest.mark.parametrize("name", FITS)
def test_a_table_has_each_parameters_own_interval_and_p_value(name):
    fit = FITS[name]()
    cds = [fit.confidence(label) for label in fit.params.index]
    intervals = np.array([cd.interval() for cd in cds])
    pvalues = np.array([cd.pvalue(0.0) for cd in cds])
    assert_allclose(fit.conf_int(), intervals, rtol=1e-7)
    assert_allclose(fit.pvalues, pvalues, rtol=1e-6)
    printed = fit.summary().tables["Parameters"]
    assert_allclose(printed[["2.5%", "97.5%"]], intervals, rtol=1e-6)
    is_shown = printed["p"].notna()
    assert_allclose(printed["p"][is_shown].clip(1e-4), pvalues[is_shown].clip(1e-4), atol=1e-6)


def test_a_plain_summary_walks_along_no_profile(monkeypatch):
    monkeypatch.setattr(confidence, "follow", None)
    assert "<0.0001" in str(models.regression("y ~ x", DATA))


def scale_fit(rows=60):
    return jaxrob.fit_loss(
        lambda p, y: -families.Normal(p["mu"], p["sigma"]).log_prob(y),
        DATA.weak.to_numpy()[:rows],
        init={"mu": 0.0, "sigma": jaxrob.positive(1.0)},
        sample=lambda key, p, y: p["mu"] + p["sigma"] * jax.random.normal(key),
    )


def test_a_rough_simulation_carries_k_and_j_to_other_values(monkeypatch):
    monkeypatch.setattr(expectation, "_DEAR_TERMS", 0)
    fit = scale_fit(40)
    assert fit._solved.rough is not None
    for matrix in fit.information_at({"mu": 3.0, "sigma": 2.0}):
        assert_allclose(np.diag(matrix), [40 / 4, 80 / 4], rtol=0.03)


def test_refits_simulate_k_and_j_only_when_asked():
    fit = scale_fit()
    y = DATA.weak.to_numpy()
    params = jax.jit(lambda y: fit.estimator(y).params["mu"])
    errors = jax.jit(lambda y: fit.estimator(y).bse["mu"])
    assert ["threefry" in f.lower(y).as_text() for f in (params, errors)] == [False, True]
    batch = cloudpickle.loads(cloudpickle.dumps(fit.refit([y, 2 * y])))
    assert_allclose(batch.params["mu"], [y.mean(), 2 * y.mean()])
    assert "std err" not in str(batch)
    assert_allclose(batch.bse["mu"], np.array([1, 2]) * y.std() / 60**0.5, rtol=0.02)
