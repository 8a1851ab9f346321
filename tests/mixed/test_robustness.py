"""Outliers, units, row order, boundaries and consistency."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from jaxrob import ConvergenceWarning, FitError, datasets, fit_mixed
from jaxrob.mixed.kernels import kernel, solver
from jaxrob.scores.psi import Identity
from tests.helpers import SLEEP, deviations, grouped, slow_except

ROBUST = ["calibrated", "DAStau", "DASvar"]
METHODS = [*ROBUST, "REML"]


def numbers(fit):
    return np.concatenate([fit.params, fit.bse, deviations(fit)])


@pytest.mark.parametrize("method", ROBUST)
def test_the_size_of_an_outlier_does_not_matter(method):
    data = datasets.sleepstudy()
    clean, fits = fit_mixed(SLEEP, data, method=method), []
    for value in (1e3, 1e5, 1e8):
        data.loc[23, "Reaction"] = value
        fits.append(fit_mixed(SLEEP, data, method=method))
        assert fits[-1].observation_weights.idxmin() == 23
        assert_allclose(numbers(fits[-1]), numbers(fits[0]), rtol=1e-3)
    assert_allclose((fits[0].params - clean.params) / clean.bse, 0, atol=0.15)
    assert_allclose(deviations(fits[0]), deviations(clean), rtol=0.06)


@pytest.mark.parametrize("method", METHODS)
def test_units_and_row_order(method):
    data = datasets.sleepstudy()
    fit = fit_mixed(SLEEP, data, method=method)
    for scale in (1e-6, 1e6):
        other = fit_mixed(SLEEP, data.assign(Reaction=data.Reaction * scale), method=method)
        assert_allclose(numbers(other) / scale, numbers(fit), rtol=1e-7)
        other = fit_mixed(SLEEP, data.assign(Days=data.Days * scale), method=method)
        assert_allclose(numbers(other) * [1, scale, 1, scale, 1, 1, scale], numbers(fit), rtol=1e-7)
        assert_allclose(other.df, fit.df, rtol=1e-6)
    shifted = fit_mixed(SLEEP, data.assign(Reaction=data.Reaction + 1e9), method=method)
    assert_allclose(deviations(shifted), deviations(fit), rtol=1e-6)
    shuffled = fit_mixed(SLEEP, data.sample(frac=1, random_state=0), method=method)
    assert_allclose(numbers(shuffled), numbers(fit), rtol=1e-7)
    assert_allclose(shuffled.resid.sort_index(), fit.resid, atol=1e-5)


def test_without_bounds_the_calibrated_method_is_reml():
    reml = fit_mixed(SLEEP, datasets.sleepstudy(), method="REML")
    assert_allclose(
        numbers(fit_mixed(SLEEP, datasets.sleepstudy(), psi=Identity(1.0))),
        numbers(reml),
        rtol=1e-6,
    )


@pytest.mark.slow
@pytest.mark.parametrize(("size", "deviation"), [(2, 0.7), (4, 0.3), (4, 0.5), (10, 0.3)])
def test_calibrated_is_consistent_for_weak_components(size, deviation):
    data = grouped(60_000 // size, size, deviation)
    robust, reml = (
        deviations(fit_mixed("y ~ (1 | g)", data, method=m)) for m in ("calibrated", "REML")
    )
    assert_allclose(robust, reml, atol=0.03)


@pytest.mark.parametrize(
    ("formula", "data"),
    [(SLEEP, datasets.sleepstudy()), ("y ~ x + (1 | g)", grouped(40, 4, 0.6))],
    ids=["sleepstudy", "weak"],
)
@pytest.mark.slow
def test_the_seed_matters_far_less_than_the_data(formula, data):
    fits = [fit_mixed(formula, data, seed=seed) for seed in range(20)]
    draws = fits[0].bootstrap(200)
    variances = (np.diagonal(c, axis1=1, axis2=2) for c in draws.cov_re.values())
    errors = np.column_stack([draws.params, draws.sigma, *map(np.sqrt, variances)]).std(axis=0)
    spread = np.std([[*fit.params, *deviations(fit)] for fit in fits], axis=0)
    assert (spread > 0).all() and (spread < errors / 4).all()


@pytest.mark.parametrize("method", METHODS)
def test_boundaries_are_reached_exactly_and_flagged(method):
    data = grouped(18, 10, 0.0)
    x = np.column_stack([np.ones(10), np.arange(10)])
    within = (data.y.to_numpy().reshape(18, 10) @ (np.eye(10) - x @ np.linalg.pinv(x))).ravel()
    none = fit_mixed("y ~ x + (x | g)", data.assign(y=within), method=method)
    assert (none.cov_re["g"].to_numpy() == 0).all() and none.singular["g"]
    assert "variance of zero" in str(none.summary())

    effects = np.linspace(-2, 2, 18)[data.g]
    tied = fit_mixed(
        "y ~ x + (x | g)", data.assign(y=within + effects * (1 + data.x / 5)), method=method
    )
    covariance = tied.cov_re["g"].to_numpy()
    assert covariance[0, 1] ** 2 == pytest.approx(covariance[0, 0] * covariance[1, 1], rel=1e-12)
    assert tied.singular["g"] and "correlation of ±1" in str(tied.summary())
    for fit in (none, tied):
        assert fit.converged
        assert np.isfinite(
            [*fit.pvalues, *fit.resid, *fit.random_effects["g"].to_numpy().flat]
        ).all()


@pytest.mark.parametrize("method", slow_except(METHODS, 0))
@pytest.mark.parametrize("term", ["(1 | g)", "(x | g)"])
def test_huge_variances_and_a_far_group(method, term):
    formula = f"y ~ x + {term}"
    wide = fit_mixed(formula, grouped(18, 10, 1000.0), method=method)
    assert_allclose(deviations(wide)[:2], [1, 1000], rtol=0.3)
    assert wide.refit(wide.simulate(30)).converged.all()

    data = grouped(18, 10, 1.0)
    data["y"] += 0.3 * np.random.default_rng(1).normal(size=18)[data.g] * data.x * ("x" in term)
    far = fit_mixed(formula, data.assign(y=data.y + 1e5 * (data.g == 2)), method=method)
    assert far.converged and far.sigma == pytest.approx(1, abs=0.2)
    if method != "REML":
        assert deviations(far)[1] < 2 and far.group_weights["g"].loc[2].max() < 1e-3


@pytest.mark.slow
def test_levels_of_one_row_under_a_random_slope():
    rng = np.random.default_rng(0)
    g = np.repeat(np.arange(900), rng.choice([1, 1, 6], 900))
    x = rng.normal(size=len(g))
    y = rng.normal(size=900)[g] + 0.7 * rng.normal(size=900)[g] * x + rng.normal(size=len(g))
    data = pd.DataFrame({"g": g, "x": x, "y": y})
    robust, reml = (fit_mixed("y ~ x + (x | g)", data, method=m) for m in ("calibrated", "REML"))
    assert_allclose(deviations(robust), deviations(reml), atol=0.05)


def test_an_exact_fit_is_an_error():
    data = grouped(18, 10, 1.0)
    with pytest.raises(FitError, match="residual variance falls to zero"):
        fit_mixed("y ~ x + (1 | g)", data.assign(y=data.g + 2 * data.x))


def test_a_fit_that_stops_short_says_so(monkeypatch):
    monkeypatch.setattr(solver, "_MAX_SWEEPS", 2)
    monkeypatch.setattr(
        kernel, "fit", kernel.jax.jit(lambda *a, fit=kernel.fit.__wrapped__: fit(*a))
    )
    with pytest.warns(ConvergenceWarning, match="did not converge"):
        fit = fit_mixed("y ~ (1 | g)", grouped(7, 3, 1.0), method="DASvar")
    assert not fit.converged and "did not converge" in str(fit.summary())
    assert np.isnan(fit.estimator().sigma)
    with pytest.raises(FitError):
        fit.conf_int()
