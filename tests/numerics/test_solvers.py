import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxrob.numerics import matrices
from jaxrob.numerics.elimination import solve_made_positive
from jaxrob.numerics.fixed_point import Move, fixed_point
from jaxrob.numerics.krylov import least_residual
from jaxrob.numerics.newton import minimise
from jaxrob.numerics.padding import bucket
from jaxrob.numerics.ranges import Range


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
    assert found.converged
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


def test_lbfgs_brings_hundreds_of_parameters_within_a_few_newton_steps():
    centres = np.linspace(-6, 6, 210)

    def terms(x):
        return jnp.cosh(x - centres)

    def after_three_steps(start):
        return minimise(terms, start, bounded=np.zeros(210, bool), max_steps=3)

    # Down an exponential, Newton's method alone gains about one unit a step.
    found = jax.jit(after_three_steps)(np.zeros(210))
    assert found.converged
    assert_allclose(found.point, centres, atol=1e-9)


def test_the_krylov_solver_says_how_well_it_did():
    rng = np.random.default_rng(0)
    matrix, right = np.eye(40) + 0.1 * rng.normal(size=(40, 40)), rng.normal(size=40)
    exact, left = least_residual(lambda x: matrix @ x, right, 1e-12, 40)
    assert_allclose(exact, np.linalg.solve(matrix, right), atol=1e-10)
    rough, left = least_residual(lambda x: matrix @ x, right, 1e-12, 3)
    assert left == pytest.approx(np.linalg.norm(matrix @ rough - right) / np.linalg.norm(right))
    assert 1e-3 < left < 0.5


def test_elimination_solves_a_positive_matrix_and_goes_downhill_on_another():
    right = np.array([1.0, -2.0, 0.5])
    for corner, is_positive in ((0.3, True), (-0.9, False)):
        matrix = np.array([[1, 0.8, corner], [0.8, 1, 0.5], [corner, 0.5, 1]])
        solution, least = solve_made_positive(matrix, right)
        assert solution @ right > 0 and (least > 0) == is_positive
        assert np.allclose(matrix @ solution, right) == is_positive


def test_ranges_map_onto_the_line_and_back():
    ranges = Range(np.array([-np.inf, 1, -np.inf, -1]), np.array([np.inf, np.inf, 2, 3]))
    values = np.array([-5.0, 3.0, 1.0, 2.0])
    for kind in (np.asarray, jnp.asarray):
        assert_allclose(ranges.to_line(kind(values)), [-5, np.log(2), 0, np.log(3)])
        assert_allclose(ranges.from_line(ranges.to_line(kind(values))), values)
