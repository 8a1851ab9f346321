"""The accelerator's path, as far as a CPU can try it."""

import re
from functools import partial
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from benchmarks.batches import BATCHES, COUNT, line, sleep, table, traced_for
from jaxrob import models, monte_carlo
from jaxrob.mixed.kernels import effects
from jaxrob.numerics import newton
from jaxrob.numerics.select import only_if
from jaxrob.simulation import devices, runner
from jaxrob.simulation.lanes import side_by_side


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


@pytest.mark.parametrize("is_in_lanes", [False, True])
def test_a_branch_that_no_item_needs_does_not_run(is_in_lanes):
    def dear():
        jax.debug.callback(lambda: calls.append(1))
        return -5.0

    def run(values):
        if is_in_lanes:
            return side_by_side(lambda x: jax.lax.cond(x > 0, dear, lambda: x), values)
        return jax.vmap(lambda x: only_if(x > 0, dear, x))(values)

    calls = []
    assert list(jax.jit(run)(np.array([-1.0, -2.0]))) == [-1, -2] and not calls
    assert list(jax.jit(run)(np.array([-1.0, 2.0]))) == [-1, -5] and calls


def counted(value, sizes):
    """Notes how many items, wanted or not, pass this place together."""

    def note(values):
        sizes.append(values.size)
        return values

    return jax.pure_callback(note, jax.typeof(value), value, vmap_method="expand_dims")


def test_lanes_give_each_item_its_own_result_and_spend_little_on_finished_ones():
    def halvings(size):
        def halve(state):
            return counted(state[0] / 2, sizes), state[1] + 1

        return jax.lax.while_loop(lambda state: state[0] > 1, halve, (size, 0))[1]

    def total(item):
        def another(state):
            return state[0] - 1, state[1] + jax.jit(halvings)(item["size"])

        return jax.lax.while_loop(lambda state: state[0] > 0, another, (item["rounds"], 0))[1]

    sizes = []
    rng = np.random.default_rng(0)
    steps = rng.geometric(0.2, 512)
    rounds = np.where(rng.random(512) < 0.05, 12, rng.integers(3, size=512))
    found = jax.jit(lambda items: side_by_side(total, items))(
        {"size": 2.0**steps, "rounds": rounds}
    )
    assert list(found) == list(steps * rounds)
    assert sum(sizes) < 2.5 * found.sum() < 0.1 * 512 * steps.max() * rounds.max()


def contaminated_regressions():
    fit = line()
    responses = fit.simulate(COUNT)
    return fit, responses + 8 * (np.random.default_rng(0).random(responses.shape) < 0.1)


def doubtful_regressions():
    """With so few rows, many searches go on to their random subsets."""
    fit = models.regression("y ~ x", table(20))
    responses = fit.simulate(COUNT)
    return fit, responses + 6 * (np.random.default_rng(0).random(responses.shape) < 0.1)


def dastau_refits():
    fit = sleep("DAStau")
    return fit, fit.simulate(COUNT)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("batch", "module", "step"),
    [
        (contaminated_regressions, newton, "_newton_step"),
        (doubtful_regressions, newton, "_newton_step"),
        (dastau_refits, effects, "_step"),
    ],
)
def test_most_newton_steps_in_a_chunk_are_useful(batch, module, step, monkeypatch):
    def watched(*arguments):
        found = original(*arguments)
        field = "gain" if module is newton else "error"
        return found._replace(**{field: counted(getattr(found, field), sizes)})

    def run(together):
        def in_one_chunk(batch):
            one = partial(batch.devices.function, batch.devices.shared)
            return jax.device_get(jax.jit(partial(together, one))(batch.items))

        monkeypatch.setattr(runner._Batch, "run", in_one_chunk)
        jax.clear_caches()
        sizes.clear()
        return fit.refit(responses).params, sum(sizes)

    sizes = []
    fit, responses = batch()
    original = getattr(module, step)
    monkeypatch.setattr(module, step, watched)
    expected, useful = run(jax.lax.map)
    found, taken = run(side_by_side)
    assert_allclose(found, expected, rtol=1e-6, atol=1e-9)
    assert useful > taken / 2


def test_the_default_device_is_the_only_one_used(monkeypatch):
    (device,) = jax.devices()
    monkeypatch.setattr(jax, "local_devices", lambda backend: [device, SimpleNamespace()])
    assert len(devices._chosen_devices()) == 2
    with jax.default_device(device):
        assert devices._chosen_devices() == [device]
