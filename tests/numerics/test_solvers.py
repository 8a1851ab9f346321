import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxrob.numerics import matrices
from jaxrob.numerics.fixed_point import Move, fixed_point
from jaxrob.numerics.newton import Outcome, minimise
from jaxrob.numerics.padding import bucket


@pytest.mark.parametrize("size", [1, 2, 3])
def test_small_matrices(size):
    square = np.random.default_rng(0).normal(size=(20, size, size))
    symmetric = np.concatenate([square + square.mT, np.eye(size)[None]])
    values, vectors = matrices.eigh(symmetric)
    assert_allclose(values, np.linalg.eigvalsh(symmetric), atol=1e-13)
    assert_allclose(vectors * values[:, None] @ vectors.mT, symmetric, atol=1e-13)
    assert_allclose(matrices.inverse(square), np.linalg.inv(square), rtol=1e-10)
    assert np.isfinite(jax.grad(lambda m: matrices.eigh(m)[1].sum())(symmetric)).all()


def test_newton_crosses_rosenbrocks_valley_in_any_units():
    def terms(x):
        a, b = x * np.array([1e8, 1e-8])
        return jnp.array([(1 - a) ** 2, 100 * (b - a**2) ** 2])

    found = minimise(terms, np.array([-1.2e-8, 1e8]), bounded=np.zeros(2, bool))
    assert found.outcome == Outcome.CONVERGED
    assert_allclose(found.point, [1e-8, 1e8], rtol=1e-10)


def test_a_slow_iteration_is_accelerated_to_its_attracting_root():
    def sweep(x, carry, _):
        step = -0.01 * (x - 1) * (x - 2) * x  # 2 attracts, and 1 repels
        return Move(step, jnp.ones(1), jnp.abs(step[0]) < 1e-12), carry

    point, _, sweeps = fixed_point(sweep, jnp.array([1.1]), (), max_sweeps=100)
    assert point[0] == pytest.approx(2) and sweeps < 25


def test_buckets_are_few_and_tight():
    sizes = np.arange(16, 100_000)
    padded = np.array([bucket(int(size)) for size in sizes])
    most = sizes * np.select([sizes <= 256, sizes <= 8192], [1.5, 1.25], 1.0625)
    assert (padded >= sizes).all() and (padded <= most).all() and len(set(padded)) < 110
