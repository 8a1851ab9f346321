import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxrob import monte_carlo
from tests.helpers import compilations


def test_a_replicate_depends_on_the_seed_and_its_index_alone():
    def replicate(key):
        return {"z": jax.random.normal(key, (2,)), "flags": (jax.random.bernoulli(key),)}

    few, many = monte_carlo(replicate, 1, seed=4), monte_carlo(replicate, 3000, seed=4)
    assert many["flags"][0].dtype == bool and many["z"].shape == (3000, 2)
    assert (few["z"] == many["z"][:1]).all()
    assert_allclose(many["z"][2999], replicate(jax.random.fold_in(jax.random.key(4), 2999))["z"])


def test_outer_variables_are_fresh_and_compile_nothing():
    def replicate(key):
        return jax.random.uniform(key) + shift

    shift = 0.0
    first = monte_carlo(replicate, 10)
    shift = 5.0
    with compilations() as compiled:
        assert_allclose(monte_carlo(replicate, 20)[:10], first + 5)
    assert not compiled


def test_compilations_are_counted():
    with compilations() as compiled:
        jax.jit(lambda x: x + 1)(np.ones(3))
    assert compiled


@pytest.mark.parametrize("count", [0, 2.5])
def test_bad_count(count):
    with pytest.raises(ValueError, match="count is"):
        monte_carlo(jax.random.normal, count)
