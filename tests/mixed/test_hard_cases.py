"""Coverage, and kinds of input that have broken other packages."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from jaxrob import datasets, fit_mixed
from jaxrob.numerics.krylov import least_residual
from jaxrob.simulation.runner import run_batch
from tests.helpers import SLEEP, deviations, grouped


def effects(rng, deviation, *columns):
    codes = pd.MultiIndex.from_arrays(columns).factorize()[0]
    return deviation * rng.normal(size=codes.max() + 1)[codes]


@pytest.mark.slow
def test_factors_as_random_slopes():
    rng = np.random.default_rng(0)
    data = pd.MultiIndex.from_product(
        [range(60), [*"LR"], [*"abc"], range(2)], names=[*"gsfr"]
    ).to_frame(index=False)
    data["cond"] = data.f == "a"
    data["y"] = (
        effects(rng, 1, data.g) + effects(rng, 0.7, data.g, data.f) + rng.normal(size=len(data))
    )
    for term in ("(f | g)", "(f || g)", "(cond | g/s)"):
        robust, reml = (
            fit_mixed(f"y ~ f + {term}", data, method=m) for m in ("calibrated", "REML")
        )
        assert_allclose(deviations(robust), deviations(reml), atol=0.2)
        if "||" in term:
            assert np.count_nonzero(robust.cov_re["g"]) == 3


@pytest.mark.slow
def test_uniform_weights_in_a_crossed_design_without_variance():
    rng = np.random.default_rng(0)
    data = {
        "a": rng.integers(20, size=300),
        "b": rng.integers(8, size=300),
        "w": rng.uniform(size=300),
    }
    fit = fit_mixed(
        "y ~ (1 | a) + (1 | b)", data | {"y": rng.normal(size=300) / data["w"] ** 0.5}, weights="w"
    )
    assert_allclose(deviations(fit), [1, 0, 0], atol=0.3)
    assert fit.refit(fit.simulate(100, params={"a": 0, "b": 0})).converged.all()


def test_a_group_level_effect_without_group_variance():
    data = grouped(40, 4, 0.0).assign(x=lambda d: d.g % 2)
    fit = fit_mixed("y ~ x + (1 | g)", data.assign(y=data.y + 3 * data.x))
    assert_allclose([fit.params["x"], *deviations(fit)], [3, 1, 0], atol=0.35)


@pytest.mark.slow
def test_pure_noise_in_three_groups():
    fit = fit_mixed("y ~ (1 | g)", grouped(3, 10, 0.0))
    batch = fit.refit([grouped(3, 10, 0.0, seed).y for seed in range(200)])
    assert batch.converged.all() and batch.cov_re["g"].max() < 2
    assert batch.sigma.mean() == pytest.approx(1, abs=0.05)


@pytest.mark.slow
def test_incomes_with_large_crossed_factors():
    rng = np.random.default_rng(0)
    a, b = rng.integers(4000, size=20_000), rng.integers(400, size=20_000)
    y = 25_000 + effects(rng, 3000, a) + effects(rng, 1500, b) + 4000 * rng.normal(size=len(a))
    fit = fit_mixed("y ~ (1 | a) + (1 | b)", {"y": y, "a": a, "b": b})
    assert_allclose([*fit.params, *deviations(fit)], [25_000, 4000, 3000, 1500], rtol=0.1)


@pytest.mark.slow
def test_a_large_crossed_block_with_far_rows_and_levels():
    rng = np.random.default_rng(0)
    a, b = rng.integers(400, size=4000), rng.integers(300, size=4000)
    y = effects(rng, 30, a) + effects(rng, 0.7, b) + rng.normal(size=len(a))
    fit = fit_mixed("y ~ (1 | a) + (1 | b)", {"y": y, "a": a, "b": b})
    far = (a < 5) + (np.arange(len(a)) % 100 == 0)
    batch = fit.refit([y + 1e3 * far, y + 1e7 * far])
    assert_allclose(batch.components.iloc[0], batch.components.iloc[1], rtol=1e-3)
    assert_allclose(batch.components.iloc[0], [30, 0.7, 1], rtol=0.1)


def test_krylov_steps_solve_a_large_crossed_block(monkeypatch):
    def watched(*arguments):
        solution, left = least_residual(*arguments)
        jax.debug.callback(lambda left: residuals.append(float(left)), left)
        return solution, left

    residuals = []
    monkeypatch.setattr("jaxrob.mixed.kernels.effects.least_residual", watched)
    rng = np.random.default_rng(0)
    data = {"a": rng.integers(280, size=2200), "b": rng.integers(260, size=2200)}
    y = effects(rng, 1, data["a"]) + effects(rng, 0.7, data["b"]) + rng.standard_t(3, 2200)
    fit = fit_mixed("y ~ (1 | a) + (1 | b)", data | {"y": y}, method="DASvar")
    assert len(residuals) > 5 and max(residuals) <= 1e-2  # so none fell back on a factorisation
    # Each level's rows pull as hard as its prior does.
    forces = fit.observation_weights * fit.resid / fit.sigma**2
    for name, codes in data.items():
        prior = fit.group_weights[name] * fit.random_effects[name] / fit.cov_re[name].iloc[0, 0]
        assert_allclose(forces.groupby(codes).sum(), prior.iloc[:, 0], atol=1e-5)


def designs():
    weak = grouped(40, 4, 1.0).assign(x=lambda d: d.g % 2)
    sleep, plates = datasets.sleepstudy(), datasets.penicillin()
    plates["x"] = plates.plate < "m"
    plates["within"] = (plates.plate.factorize()[0] + plates["sample"].factorize()[0]) % 2
    return {
        "weak": ("y ~ x + (1 | g)", weak, {"sigma": 1, "g": 0.15 / 0.85}),
        "sleepstudy": (
            SLEEP,
            sleep,
            {"sigma": 25.6, "Subject": [[612, 9.6], [9.6, 35.1]]},
        ),  # REML's
        "crossed": ("diameter ~ x + within + (1 | plate) + (1 | sample)", plates, {}),
    }


@pytest.mark.slow
@pytest.mark.parametrize("share", [0, 0.05])
@pytest.mark.parametrize("name", ["weak", "sleepstudy", "crossed"])
def test_intervals_cover(name, share):
    from scipy.stats import t

    formula, data, params = designs()[name]
    robust, reml = (fit_mixed(formula, data, method=m) for m in ("calibrated", "REML"))
    y, rng = robust.simulate(4000, params=params), np.random.default_rng(1)
    y += (
        (rng.random(y.shape) < share)
        * rng.choice([-10, 10], y.shape)
        * params.get("sigma", robust.sigma)
    )

    def intervals(fit):
        def one(_, y):
            estimate = fit.estimator(y)
            tests = [estimate.test({key: value}) for key, value in robust.params.items()]
            return (
                [test.pvalue for test in tests],
                [test.df for test in tests],
                [estimate.bse[key] for key in robust.params.index],
            )

        pvalues, df, errors = np.array(run_batch(one, (), y))
        return np.mean(pvalues > 0.05, axis=1), np.mean(errors * t.ppf(0.975, df), axis=1)

    coverage, length = intervals(robust)
    relative = length / intervals(reml)[1]
    print(name, share, coverage.round(3), relative.round(2))
    assert (coverage >= 0.93).all() and (share or (coverage <= 0.97).all())
    if share:
        # Between plates or samples, their own variances dwarf that of the outlying rows, so REML's
        # intervals hardly widen, and robust ones can only match them. Within both, they must gain.
        assert (relative <= ([1.1, 1.0, 0.8] if name == "crossed" else 0.8)).all()


@pytest.mark.slow
def test_uncorrelated_slopes_in_calendar_years():
    data = grouped(20, 8, 2.0).assign(x=lambda d: d.x + 2010)
    ours, joint = (
        fit_mixed(f"y ~ x + {term}", data, method="REML") for term in ("(x || g)", "diag(x | g)")
    )
    responses = ours.simulate(24, params={"g": np.diag([2.0, 2e-7])})
    batch = ours.refit(responses)
    assert batch.converged.all()
    assert_allclose(batch.bse, joint.refit(responses).bse, rtol=1e-4)
    assert fit_mixed(ours.formula, data).refit(responses).converged.all()
