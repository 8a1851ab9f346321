import json
import shutil

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxrob import models, monte_carlo
from jaxrob.simulation import devices
from tests.helpers import DATA, compilations, fit_line, line_data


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


def test_a_checkpoint_is_used_and_is_refused_by_another_study(tmp_path):
    def study(count=500, seed=0, shift=1.0):
        return monte_carlo(
            lambda key: jax.random.normal(key) + shift, count, seed=seed, checkpoint=path
        )

    def rewrite(**changes):
        with np.load(path) as stored:
            header, values = json.loads(str(stored["header"])), stored["0.0"][:300]
        values[200] = 99.0
        np.savez(path, header=json.dumps(header | changes), **{"0.0": values})

    path = tmp_path / "study.npz"
    first = study()
    rewrite()
    assert (study() == np.where(np.arange(500) == 200, 99, first)).all()
    for other in ({"count": 400}, {"seed": 1}, {"shift": 1.0 + 1e-9}):
        with pytest.raises(ValueError, match="cannot resume"):
            study(**other)

    rewrite(software="an earlier release", program="another")
    with pytest.raises(ValueError, match="its results differ"):
        study(shift=1.1)
    assert study()[200] == 99
    rewrite(format=2)
    with pytest.raises(ValueError, match="a later jaxrob"):
        study()
    path.write_text("y,x", "utf-8")
    with pytest.raises(ValueError, match="not a checkpoint"):
        study()
    assert path.read_text("utf-8") == "y,x"


def test_a_checkpoint_of_format_1_opens(tmp_path):
    path = shutil.copy(DATA / "checkpoint_format_1.npz", tmp_path)
    draws = monte_carlo(jax.random.normal, 200, checkpoint=path)
    assert draws[100] == 99
    assert_allclose(draws[101:], monte_carlo(jax.random.normal, 200)[101:], rtol=1e-12)


def test_the_batching_of_an_accelerator_gives_the_same(monkeypatch):
    fit = fit_line(line_data(rows=20))
    responses = fit.simulate(30)
    responses[3, 0] = np.nan
    in_turn = fit.refit(responses)
    monkeypatch.setattr(devices, "is_accelerator", lambda device: True)
    monkeypatch.setattr(devices, "_MOST_ON_ACCELERATOR", 16)
    together = fit.refit(responses)
    assert together.converged.tolist() == [row != 3 for row in range(30)]
    assert_allclose(together.params, in_turn.params, rtol=1e-8)


def test_a_checkpoint_of_tests_from_before_they_had_df_denom_resumes(tmp_path):
    path = shutil.copy(DATA / "checkpoint_of_tests.npz", tmp_path)
    rows = np.sin(np.arange(60.0) ** 2).reshape(15, 4) + np.cos(np.arange(15.0) ** 2)[:, None]
    fit = models.equicorrelated(rows, information="empirical")
    draw = fit.generator().draw

    def replicate(key):
        test = fit.estimator(draw(key)).test({"mu": 0.0}, "wald")
        return {"test": test, "z": jax.random.normal(key)}

    fresh = monte_carlo(replicate, 12)
    for _ in range(2):  # the second time from the file that the first has rewritten
        resumed = monte_carlo(replicate, 12, checkpoint=path)
        assert_allclose([*resumed["test"], resumed["z"]], [*fresh["test"], fresh["z"]])
        assert_allclose(resumed["test"].df_denom, [np.nan] * 8 + [14] * 4)
