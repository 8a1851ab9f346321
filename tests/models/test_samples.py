"""Two samples, and the AUC."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from jaxrob import models, scores
from tests.helpers import reference, table


@pytest.mark.slow
@pytest.mark.parametrize(
    ("score", "cleaned", "published"),
    [
        (scores.log, False, (0.627, 0.948)),
        (None, False, (0.596, 0.944)),
        (scores.log, True, (0.54, 0.93)),
        (None, True, (0.531, 0.929)),
    ],
)
def test_the_published_lymphoma_intervals(score, cleaned, published):
    data = table("alcl").query("hsp70 != 5.2" if cleaned else "hsp70 > 0")
    controls, cases = (data.hsp70[data.case == value] for value in (0, 1))
    fit = models.auc(controls, cases, family="exponential", score=score, information="expected")
    printed = 0.005 if cleaned and score else 0.001
    assert_allclose(fit.confidence("auc", nu="estimate").interval(), published, atol=printed)
    if score is None:
        assert fit.score.gamma == pytest.approx(1.1971937418, rel=1e-7)


@pytest.mark.slow
def test_two_samples_agree_with_hand_derived_values():
    data, case = table("ozone_may_aug"), reference("scoring")["ozone_1.25"]
    august, may = (data.iloc[:, -1][data.Month == month] for month in (8, 5))
    published = {"score": scores.tsallis(1.25), "information": "expected", "restricted": False}
    fit = models.two_sample(august, may, **published)
    expected = case["inference"]["aug_minus_may"]["nu_constrained"]["ci"]
    assert_allclose(
        fit.confidence("difference", reference="normal").interval(), expected, rtol=1e-6
    )
    assert models.two_sample(august, may).efficiency("difference") == pytest.approx(0.9)


@pytest.mark.slow
def test_neither_sample_collapses_however_small_beside_the_other():
    rng = np.random.default_rng(0)
    fit = models.two_sample(rng.normal(size=10), rng.normal(size=200))
    draws = rng.normal(size=(200, 210))
    batch = fit.refit(draws)
    mean = (batch.params["mean_y"] + batch.params["difference"]).to_numpy()[:, None]
    is_fitted = np.abs(draws[:, :10] - mean) < 2.6 * batch.params[["sigma_x"]].to_numpy()
    assert batch.converged.all() and is_fitted.sum(axis=1).min() > 5
    assert batch.params["sigma_x"].quantile(0.05) > 0.5  # the sample SD's is 0.61


@pytest.mark.slow
def test_the_normal_auc_resists_outliers():
    rng = np.random.default_rng(0)
    controls, cases = rng.normal(size=400), 1 + 2 * rng.normal(size=400)
    controls[:30] += 20
    fit = models.auc(controls, [*cases, np.nan])
    assert fit.params["auc"] == pytest.approx(stats.norm.cdf(5**-0.5), abs=0.03)
    assert "1 dropped" in repr(fit)
    # γ is chosen at a pilot estimate, and this efficiency depends a little on the parameters.
    assert fit.efficiency("auc") == pytest.approx(0.9, abs=1e-3)
    assert fit.observation_weights["controls"][:30].max() < 1e-6


@pytest.mark.parametrize(
    ("first", "message"),
    [
        ([2.0, 2.0, 2.0], "not all the same"),
        ([1.0, -2.0, 3.0], "-2 in row .'controls', 1"),
        (["a", "b"], "holds text"),
    ],
)
def test_bad_samples(first, message):
    with pytest.raises(ValueError, match=message):
        models.auc(first, [1.0, 2.0, 4.0], family="exponential")
