"""Against lme4, lmerTest and robustlmm."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import block_diag

from jaxrob import fit_mixed
from jaxrob.mixed.setup.tuning import Tuning, scale_efficiency
from tests.helpers import reference, table

CASES = reference("mixed")
SOURCES = {
    "lmer": ("REML", 1e-4),
    "rlmer_DASvar": ("DASvar", 1e-4),
    "DAStau_accurate": ("DAStau", 2e-3),
    "rlmer_DAStau": ("DAStau", 3e-2),  # the error of robustlmm's quadrature
}


def covariances_by_group(terms):
    blocks = {}
    for term in terms:
        key = frozenset(term["group"].removesuffix(".1").split(":"))
        blocks.setdefault(key, []).append(term["covariance"])
    return {key: block_diag(*parts) for key, parts in blocks.items()}


@pytest.mark.parametrize(
    ("name", "source"),
    [
        pytest.param(name, source, marks=[pytest.mark.slow] * (name in ("mathachieve", "insteval")))
        for name, case in CASES.items()
        for source in SOURCES
        if source in case
    ],
)
def test_agrees_with_r(name, source):
    case, (method, tolerance) = CASES[name], SOURCES[source]
    options = {key: case[key] for key in ("weights", "psi", "tuning") if key in case}
    fit = fit_mixed(case["formula"], table(case["data"]), method=method, **options)
    expected = case[source]

    assert fit.converged
    assert_allclose((fit.params - expected["fixed"]) / expected["se"], 0, atol=tolerance)
    assert_allclose(fit.bse, expected["se"], rtol=tolerance)
    assert_allclose(fit.sigma, expected["sigma"], rtol=tolerance)
    wanted = covariances_by_group(expected["random"])
    assert len(wanted) == len(fit.cov_re)
    for group, found in fit.cov_re.items():
        want = wanted[frozenset(group.split(":"))]
        assert fit.singular[group] == (not want.any())
        ours, theirs = np.diag(found) ** 0.5, np.diag(want) ** 0.5
        assert_allclose(ours, theirs, rtol=tolerance)
        if want.any():
            correlations = found / np.outer(ours, ours), want / np.outer(theirs, theirs)
            assert_allclose(*correlations, atol=tolerance)
    if "df" in expected:
        assert_allclose(fit.df, expected["df"], rtol=1e-3)
    if "fitted" in expected:
        assert_allclose(fit.fittedvalues, expected["fitted"], atol=tolerance * fit.sigma, rtol=0)
        assert_allclose(fit.observation_weights, expected["observation_weights"], atol=tolerance)


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        (1, (0.81769824, 1.05193004, 0.75696504)),
        (2, (0.92329667, 1.02822596, 0.97095070)),
        (3, (0.89833789, 1.03705897, 0.97289368)),
    ],
)
def test_constants(size, expected):
    bounds = Tuning().bounds("g", size)
    assert_allclose((bounds.slope, bounds.variance, bounds.kappas[-1]), expected, atol=1e-7)


@pytest.mark.parametrize("size", range(2, 11))
def test_blocks_of_any_size_are_95_percent_efficient(size):
    psi = Tuning().bounds("g", size).psi
    assert scale_efficiency(psi, size) == pytest.approx(0.95, abs=2e-4)


def test_dasvar_with_levels_of_one_row():
    data = table("sleepstudy").query("Subject not in (308, 330, 333, 350, 369) or Days == 4")
    fit = fit_mixed("Reaction ~ Days + (Days | Subject)", data, method="DASvar")
    robustlmm = [17.34825, 903.2055, 17.75763, 17.75763, 31.31113]  # version 3.5.0-1
    assert_allclose([fit.sigma, *fit.cov_re["Subject"].to_numpy().flat], robustlmm, rtol=1e-4)
