import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxrob import families, scores


@pytest.mark.parametrize("rule", [scores.log, scores.tsallis(1.25), scores.tsallis(2)])
def test_rules_are_unbiased(rule):
    def risk(theta):
        return families.Normal(1.0, 2.0).expect(lambda y: rule(families.Normal(*theta), y))

    assert_allclose(jax.grad(risk)(np.array([1.0, 2.0])), 0, atol=1e-10)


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
