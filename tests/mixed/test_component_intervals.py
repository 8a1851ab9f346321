"""The default intervals of variance components."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from jaxrob import fit_mixed
from tests.helpers import grouped

FORMULA = "y ~ x + (1 | g)"


def test_they_are_the_exact_ones_where_there_are_such():
    data = grouped(18, 10, 1.0)
    fit = fit_mixed(FORMULA, data, method="REML")
    found = fit.bootstrap(4000).components_conf_int()
    # The group means' variance is a scaled χ² on 17 df, and σ² on 161, which is as good as known.
    between = data.groupby("g").y.mean().var() * 17 / stats.chi2.ppf([0.975, 0.025], 17)
    assert_allclose(found.iloc[0], np.sqrt(between - fit.sigma**2 / 10), rtol=0.015)
    within = fit.sigma**2 * 161 / stats.chi2.ppf([0.975, 0.025], 161)
    assert_allclose(found.loc["sigma"], np.sqrt(within), rtol=0.005)


def test_a_variance_of_zero_has_room_above_it_in_any_units():
    data = grouped(18, 10, 0.0)
    data["y"] -= 0.9 * data.groupby("g").y.transform("mean")
    fits = [fit_mixed(FORMULA, data.assign(y=unit * data.y), method="REML") for unit in (1, 1e6)]
    plain, scaled = (fit.bootstrap(2000).components_conf_int() for fit in fits)
    upper = fits[0].sigma * np.sqrt((17 / stats.chi2.ppf(0.025, 17) - 1) / 10)
    assert_allclose(plain.iloc[0], [0, upper], rtol=0.15)
    assert_allclose(scaled, 1e6 * plain, rtol=1e-4)
    with pytest.raises(ValueError, match="too few"):
        fits[0].bootstrap(4).components_conf_int()


@pytest.mark.slow
def test_they_cover_with_ten_levels():
    data = grouped(10, 6, 1.0)
    responses = fit_mixed(FORMULA, data).simulate(2000, seed=10**6, params={"g": 1, "sigma": 1})
    covered = []
    for seed, y in enumerate(responses):
        draws = fit_mixed(FORMULA, data.assign(y=y), method="REML").bootstrap(200, seed=seed)
        intervals = draws.components_conf_int()
        covered.append((intervals[0] <= 1) & (intervals[1] >= 1))
    print(np.mean(covered, axis=0))
    assert_allclose(np.mean(covered, axis=0), 0.95, atol=0.015)
