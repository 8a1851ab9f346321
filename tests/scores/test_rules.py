import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxrob import families, scores


@pytest.mark.parametrize(
    ("rule", "bounded", "efficiency"),
    [
        (scores.log, False, 1.0),
        (scores.hyvarinen, False, 1.0),
        (scores.crps, True, 3 / np.pi),
        (scores.tsallis(1.3521597394), True, 0.9),
        (scores.pseudo_spherical(1.3521597394), True, 0.9),
    ],
)
def test_rules_under_the_normal(rule, bounded, efficiency):
    found = scores.check(rule)
    assert found.unbiased and found.proper and found.bounded == bounded
    assert found.table.loc["loc", "efficiency"] == pytest.approx(efficiency)


def test_the_check_catches_bad_rules():
    linear = scores.check(lambda dist, y: -jnp.exp(dist.log_prob(y)))
    assert not linear.unbiased and "Unbiased: NO" in repr(linear)
    upside_down = scores.check(lambda dist, y: dist.log_prob(y))
    assert upside_down.unbiased and not upside_down.proper


def test_a_gamma_shape_must_exceed_one_for_bounded_influence():
    assert scores.check(scores.tsallis(1.5), families.Gamma, shape=2.0, rate=3.0).bounded
    assert scores.check(scores.brier, families.Poisson, rate=3.0).bounded
    assert not scores.check(scores.tsallis(1.5), families.Gamma, shape=0.9, rate=3.0).bounded


@pytest.mark.parametrize("gamma", [1, 0.25, np.nan])
def test_gamma_must_exceed_one(gamma):
    with pytest.raises(ValueError, match="above 1"):
        scores.tsallis(gamma)


def test_the_smoothed_huber_function_is_odd_bounded_and_smooth():
    psi, x = scores.SmoothedHuber(1.345), np.linspace(-5, 5, 100_001)
    slopes = np.gradient(psi(x), x)
    assert_allclose(psi(x), -psi(-x))
    assert_allclose([psi(np.array(1e300)), psi.weight(np.array(0.0)), slopes.max()], [1.345, 1, 1])
    assert np.abs(np.diff(slopes)).max() < 1e-3
