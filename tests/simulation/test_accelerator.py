"""The accelerator's path, as far as a CPU can try it."""

import re
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from benchmarks.batches import BATCHES, traced_for
from jaxrob import monte_carlo
from jaxrob.numerics.select import only_if
from jaxrob.simulation import devices


@pytest.fixture
def chunks(monkeypatch):
    """Treats the CPU as an accelerator, and lists the size of each chunk's program."""
    sizes = []
    run = devices._run

    def watched(*arguments):
        sizes.append(len(arguments[4]))
        return run(*arguments)

    watched.prepare = run.prepare
    monkeypatch.setattr(devices, "is_accelerator", lambda device: True)
    monkeypatch.setattr(devices, "_run", watched)
    return sizes


def sorted_draws(key):
    return jax.numpy.sort(jax.random.normal(key, (1000,)))[500]


def expected(count):
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(0), np.arange(count))
    return jax.jit(jax.vmap(sorted_draws))(keys)


@pytest.mark.parametrize("name", BATCHES)
def test_a_batch_lowers_for_cuda_in_float64_with_no_callback(name):
    text = traced_for(name, jax.devices()[0]).lower(lowering_platforms=("cuda",)).as_text()
    assert "xf64>" in text and not re.search(r"\bb?f(16|32)\b|x(bf16|f16|f32)>", text)
    assert not re.search(r"custom_call @\w*(callback|lapack)", text)


def test_a_few_replicates_get_a_small_chunk(chunks):
    assert_allclose(monte_carlo(sorted_draws, 10), expected(10))
    assert set(chunks) == {16}


def test_chunks_fit_the_memory_by_the_programs_own_account(chunks, monkeypatch):
    stats = {"bytes_limit": 1_200_000, "bytes_in_use": 200_000}
    monkeypatch.setattr(type(jax.devices()[0]), "memory_stats", lambda _: stats)
    assert_allclose(monte_carlo(sorted_draws, 300), expected(300))
    # Each replicate has 8,000 bytes of draws, and the sort a few copies of them.
    assert len(set(chunks)) == 1 and 16 <= chunks[0] <= 64


def test_a_chunk_is_halved_when_memory_runs_out(chunks, monkeypatch):
    run = devices._run

    def cramped(*arguments):
        if len(arguments[4]) > 16:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return run(*arguments)

    monkeypatch.setattr(devices, "_run", cramped)
    assert_allclose(monte_carlo(sorted_draws, 50), expected(50))
    assert set(chunks) == {16}


def test_a_replicate_may_call_back(chunks):
    def replicate(key):
        draws = jax.random.normal(key, (1000,))
        return jax.pure_callback(lambda z: np.sort(z)[500], draws[0], draws)

    assert_allclose(monte_carlo(replicate, 5), expected(5))


def test_a_branch_that_no_lane_needs_does_not_run():
    def change(value):
        jax.debug.callback(lambda: calls.append(1))
        return -value

    calls = []
    lanes = jax.jit(jax.vmap(lambda value: only_if(value > 0, change, value)))
    assert list(lanes(np.array([-1.0, -2.0]))) == [-1, -2] and not calls
    assert list(lanes(np.array([-1.0, 2.0]))) == [-1, -2] and calls


def test_the_default_device_is_the_only_one_used(monkeypatch):
    (device,) = jax.devices()
    monkeypatch.setattr(jax, "local_devices", lambda backend: [device, SimpleNamespace()])
    assert len(devices._chosen_devices()) == 2
    with jax.default_device(device):
        assert devices._chosen_devices() == [device]
