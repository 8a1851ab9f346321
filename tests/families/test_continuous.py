import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from jaxrob import families


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (families.Normal(3.0, 0.2), stats.norm(3, 0.2)),
        (families.Exponential(4.0), stats.expon(0, 0.25)),
    ],
)
def test_against_scipy(ours, theirs):
    y = theirs.ppf([1e-9, 0.3, 0.99])
    assert_allclose(ours.log_prob(y), theirs.logpdf(y))
    assert_allclose(ours.cdf(y), theirs.cdf(y))
    assert ours.support == theirs.support()
    assert_allclose(
        ours.expect(lambda y: jnp.array([y, y**2])), [theirs.moment(1), theirs.moment(2)]
    )
    assert_allclose(ours.power_integral(1.7), families.Distribution.power_integral(ours, 1.7))
    assert (
        stats.kstest(np.asarray(ours.sample(jax.random.key(0), (5000,))), theirs.cdf).pvalue > 0.01
    )
