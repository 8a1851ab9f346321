"""Rules beside the values of scoringrules 0.12.0.

Where it has no closed form it was given 6,000 even quantiles, or 4,096 Sobol points of a vector.
"""

import jax
import numpy as np
import pytest

from jaxrob import families, scores

NORMAL = families.Normal(0.5, 1.5)
VECTOR = families.MultivariateNormal(np.zeros(2), np.array([[2, 0.6], [0.6, 1]]))
POINT = np.array([1.0, -2.0])
CASES = [
    (scores.quantile(0.3), 1.7, 0.5959802307186184, 1e-10),
    (scores.interval(0.5), 1.7, 2.7765307494117546, 1e-10),
    (scores.energy, 1.7, 0.7143373263626618, 1e-9),
    (scores.dawid_sebastiani, 1.7, 1.45085, 1e-3),
    (scores.gaussian_kernel(), 1.7, 0.268728, 1e-5),
    (scores.threshold_crps(1.0), 1.7, 0.378242, 1e-5),
    (scores.threshold_crps(1.0), 0.0, 0.080329, 1e-5),
    (scores.censored_likelihood(1.0), 1.7, 1.64448, 1e-3),
    (scores.censored_likelihood(1.0), 0.0, 0.461189, 1e-3),
]


@pytest.mark.parametrize(
    "is_written", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["family", "log density"]
)
def test_rules_of_one_number(is_written):
    dist = families.from_log_density(NORMAL.log_prob).with_modes(1) if is_written else NORMAL
    values = jax.jit(lambda: [rule(dist, y) for rule, y, _, _ in CASES])()
    for value, (rule, _, wanted, tolerance) in zip(values, CASES, strict=True):
        assert value == pytest.approx(wanted, rel=tolerance), rule


def test_rules_of_a_vector():
    rules = scores.energy, scores.gaussian_kernel(), scores.dawid_sebastiani
    values = jax.jit(lambda: [rule(VECTOR, POINT) for rule in rules])()
    np.testing.assert_allclose(values, [1.61845, 0.537434, 7.44008], rtol=1e-3)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: scores.quantile(50), "level is 50"),
        (lambda: scores.gaussian_kernel(0), "bandwidth is 0"),
        (lambda: scores.threshold_crps(2, 1), "two in order"),
        (scores.censored_likelihood, "one threshold"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
