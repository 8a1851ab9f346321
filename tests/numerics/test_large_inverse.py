import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxrob.numerics.matrices import inverse

SIZE = 515


@pytest.mark.parametrize("needs_pivoting", [False, True])
def test_a_large_inverse_and_its_derivative(needs_pivoting):
    matrix, change = np.random.default_rng(0).normal(size=(2, SIZE, SIZE))
    matrix += 50 * np.eye(SIZE)
    if needs_pivoting:
        matrix = matrix[::-1].copy()
        matrix[:10, :400] = 0  # so that the leading blocks are singular
    found, slope = jax.jit(lambda *both: jax.jvp(inverse, both[:1], both[1:]))(matrix, change)
    assert_allclose(found @ matrix, np.eye(SIZE), atol=1e-11)
    assert_allclose(matrix @ slope @ matrix, -change, atol=1e-9)
