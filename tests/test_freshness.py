"""What a user's function computes now is what runs."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrob
from jaxrob import families, monte_carlo, scores
from jaxrob.numerics.tracing import trace
from tests.helpers import compilations, fit_line, line_data, slow_except

Y = line_data().y.to_numpy()


def calling(summary):
    def function(x):
        return summary(x)

    def replicate(key):
        return jax.pure_callback(
            function, jax.ShapeDtypeStruct((), float), jax.random.normal(key, (9,))
        )

    return replicate


def test_another_callback(tmp_path):
    draws, path = monte_carlo(lambda key: jax.random.normal(key, (9,)), 20), tmp_path / "study.npz"
    for _ in range(2):
        assert_allclose(monte_carlo(calling(np.mean), 20, checkpoint=path), draws.mean(axis=1))
    assert_allclose(monte_carlo(calling(np.max), 20), draws.max(axis=1))
    with pytest.raises(ValueError, match="its results differ"):
        monte_carlo(calling(np.max), 20, checkpoint=path)


def test_a_corrected_derivative_rule():
    def error(bend):
        @jax.custom_jvp
        def slope(r):
            return 2 * r

        @jax.custom_jvp
        def square(r):
            return r**2

        slope.defjvps(lambda change, _, r: bend * change)
        square.defjvps(lambda change, _, r: slope(r) * change)
        return jaxrob.fit_loss(lambda p, y: square(y - p["m"]), Y, init={"m": 0.0}).bse["m"]

    assert error(2.2) == pytest.approx(Y.std() / 50**0.5 / 1.1)
    assert error(2.0) == pytest.approx(Y.std() / 50**0.5)
    with compilations() as seen:
        error(2.0)
    assert not seen


def test_a_corrected_reverse_rule():
    def slopes(factor):
        function = jax.custom_vjp(jnp.sin)
        function.defvjp(lambda x: (jnp.sin(x), x), lambda x, change: (factor * change,))

        def replicate(key):
            return function(jax.random.normal(key))

        return trace(replicate, jax.random.key(0))[0].program

    assert slopes(1.0) == slopes(1.0) != slopes(2.0)


@pytest.mark.parametrize("wrapper", slow_except(["cond", "scan", "jit", "checkpoint"], 0))
def test_an_inner_function_reads_outer_variables_afresh(wrapper):
    def shifted(y):
        return y + shift

    def step(carry, y):
        return carry, y + shift

    inner = {
        "cond": lambda y: jax.lax.cond(y > -99, shifted, shifted, y),
        "scan": lambda y: jax.lax.scan(step, 0, y[None])[1][0],
        "jit": jax.jit(shifted),
        "checkpoint": jax.checkpoint(shifted),
    }[wrapper]
    for shift in (0.0, 5.0):
        fit = jaxrob.fit_loss(lambda p, y: (inner(y) - p["m"]) ** 2, Y, init={"m": 0.0})
        assert fit.params["m"] == pytest.approx(Y.mean() + shift)
        assert monte_carlo(lambda key: inner(jax.random.uniform(key)), 1)[0] // 1 == shift


def test_a_distribution_of_the_users_own_that_reads_an_outer_variable():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass(frozen=True)
    class Shifted(families.Normal):
        def log_prob(self, y):
            return super().log_prob(y - shift)

    def model(p, row):
        return Shifted(p["m"], 1.0)

    fits = []
    for shift in (0.0, 0.5):
        options = {"response": "y", "init": {"m": 0.0}, "information": "empirical"}
        fits.append(jaxrob.fit(model, {"y": Y}, **options))
        assert fits[-1].params["m"] == pytest.approx(Y.mean() - shift)
    with pytest.raises(ValueError, match="has changed since"):
        fits[0].estimator(score=scores.brier)


def test_worker_threads_have_the_callers_settings():
    jax.config.update("jax_enable_x64", False)
    try:
        with jax.enable_x64(True):
            fit = fit_line()
            assert fit.refit(fit.simulate(20)).converged.all()
        with pytest.raises(ValueError, match="needs float64"):
            fit.conf_int()
    finally:
        jax.config.update("jax_enable_x64", True)
    with jax.threefry_partitionable(False):
        expected = jax.random.normal(jax.random.fold_in(jax.random.key(0), 19), (3,))
        assert_allclose(monte_carlo(lambda key: jax.random.normal(key, (3,)), 20)[19], expected)
