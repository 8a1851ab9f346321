"""Runs a pure function over many inputs, a chunk at a time, on every core, device and host."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray
lazy from jax.experimental.multihost_utils import process_allgather

from jaxrob.checks import require_count
from jaxrob.numerics.arrays import PyTree
from jaxrob.numerics.padding import pad
from jaxrob.numerics.precision import require_float64
from jaxrob.numerics.tracing import Traced, trace
from jaxrob.progress import progress_bar
from jaxrob.simulation.checkpoint import Checkpoint
from jaxrob.simulation.devices import Devices, ItemFunction

Replicate = Callable[[Array], Any]
_SECONDS = 0.1  # that a chunk should take on a CPU


class Job(NamedTuple):
    """A replicate, and what Python then does with a chunk of its results."""

    replicate: Replicate
    finish: Callable[[Any], Any] | None = None
    is_revised: bool = False  # whether an earlier release may have given some other results


def monte_carlo(
    replicate: Replicate, count: int, *, seed: int = 0, checkpoint: str | os.PathLike | None = None
) -> Any:
    """Run ``replicate(key)`` ``count`` times, compiled, and stack what it returns.

    Replicate i gets the key ``jax.random.fold_in(jax.random.key(seed), i)``, so its result does not
    depend on ``count``. The result has the structure of one replicate's, with NumPy arrays that
    have a row for each. With the path of a ``checkpoint``, an interrupted run resumes.

    >>> draws = monte_carlo(lambda key: {"z": jax.random.normal(key, (3,))}, 1000, seed=0)
    >>> draws["z"].shape
    (1000, 3)
    """
    return monte_carlos({"": Job(replicate)}, count, seed, checkpoint)[""]


def monte_carlos(
    jobs: Mapping[Any, Job], count: int, seed: int, path: str | os.PathLike | None
) -> dict[Any, Any]:
    """Several, with the same keys and one checkpoint."""
    require_float64()
    require_count(count)
    key = jax.random.key(seed)
    programs = []
    batches = []
    for name, job in jobs.items():
        program, shape = trace(job.replicate, key)
        programs.append(program)
        batches.append(
            _Batch(_replicate, (program, key), np.arange(count), shape, str(name), job.finish)
        )
    if path is None:
        return {name: batch.run() for name, batch in zip(jobs, batches, strict=True)}

    firsts = {name: batch.first for name, batch in zip(jobs, batches, strict=True)}
    checkpoint = Checkpoint(path, seed, count, firsts, programs)
    # Check every section before any is written again, so that a file that is refused stays whole.
    for section, (job, program) in enumerate(zip(jobs.values(), programs, strict=True)):
        runs_python = job.finish is not None or bool(program.program.fingerprint.hidden)
        checkpoint.verify(section, batches[section].recompute, runs_python, job.is_revised)
    return {name: batches[section].run(checkpoint, section) for section, name in enumerate(jobs)}


def run_batch(function: ItemFunction, shared: PyTree, items: PyTree, result: PyTree = None) -> Any:
    """``function(shared, item)`` for each item along the first axis of ``items``.

    ``function`` is the key of the compiled program, so it must not be a closure. ``result`` gives
    the shapes of one item's result, if they are large enough to count.
    """
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((shared, items))):
        return jax.lax.map(functools.partial(function, shared), items)
    return _Batch(function, shared, items, result).run()


def _replicate(shared: tuple[Traced, Array], index: Array) -> Any:
    replicate, key = shared
    return replicate(jax.random.fold_in(key, index))


@contextlib.contextmanager
def _configured(settings: dict[str, Any]) -> Iterator[None]:
    """Take up another thread's settings. One like ``with jax.enable_x64()`` holds in that alone."""
    with contextlib.ExitStack() as stack:
        for name, value in jax.config.values.items():
            manager = getattr(jax, name.removeprefix("jax_"), None)
            if manager is not None and settings.get(name, value) != value:
                stack.enter_context(manager(settings[name]))
        yield


class _Batch:
    """This process's share of the items. Processes meet only to pool their results."""

    def __init__(
        self,
        function: ItemFunction,
        shared: PyTree,
        items: PyTree,
        result: PyTree,
        title: str = "",
        finish: Callable[[Any], Any] | None = None,
    ) -> None:
        self.finish = finish or (lambda chunk: chunk)
        self.total = len(jax.tree.leaves(items)[0])
        self.title = title
        self.share = -(-self.total // jax.process_count())
        first = min(self.share * jax.process_index(), self.total - 1)
        self.items = jax.tree.map(lambda leaf: leaf[first : first + self.share], items)
        self.count = min(self.share, self.total - first)
        item_bytes = sum(leaf[0].nbytes for leaf in jax.tree.leaves(items))
        item_bytes += sum(8 * leaf.size for leaf in jax.tree.leaves(result))
        self.devices = Devices.prepare(function, shared, self.items, item_bytes)

    @functools.cached_property
    def first(self) -> Any:
        """One item's results, before any others so that a single thread compiles."""
        return self.finish(self._compute(0, 1))

    def run(self, checkpoint: Checkpoint | None = None, section: int = 0) -> Any:
        leaves, tree = jax.tree.flatten(self.first)
        if checkpoint is not None:
            leaves = checkpoint.stored(section) or leaves
        done = len(leaves[0]) if leaves else self.count
        results = [pad(leaf, self.count) for leaf in leaves]
        waiting = {}  # the ends of chunks that finished before an earlier one
        with progress_bar(self.title, self.count, initial=done) as progress:
            try:
                for start, stop, chunk in self._chunks(done, self.count):
                    for result, leaf in zip(results, jax.tree.leaves(chunk), strict=True):
                        result[start:stop] = leaf
                    waiting[start] = stop
                    while done in waiting:
                        done = waiting.pop(done)
                    progress.update(stop - start)
                    if checkpoint is not None:
                        checkpoint.keep(section, [result[:done] for result in results])
            finally:
                if checkpoint is not None:
                    checkpoint.keep(section, [result[:done] for result in results], now=True)
        return jax.tree.unflatten(tree, map(self._pooled, results))

    def _compute(self, start: int, stop: int) -> Any:
        return self.devices(jax.tree.map(lambda leaf: leaf[start:stop], self.items))

    def recompute(self, count: int) -> Iterator[tuple[int, list[NDArray]]]:
        """The first ``count`` items' results, a chunk at a time with its start."""
        for start, _, chunk in self._chunks(0, count):
            yield start, jax.tree.leaves(chunk)

    def _chunks(self, start: int, end: int) -> Iterator[tuple[int, int, Any]]:
        """Chunks as they finish. Those run in turn grow while quick, and shrink at the end."""
        devices = self.devices
        threads = self.devices.threads
        settings = dict(jax.config.values)
        step = 4 * devices.mesh.size
        running = set[Future]()

        def timed(start: int, stop: int) -> tuple[int, int, Any, float]:
            begun = time.perf_counter()
            with _configured(settings):
                return start, stop, self._compute(start, stop), time.perf_counter() - begun

        with ThreadPoolExecutor(threads) as pool:
            while running or start < end:
                while len(running) < 2 * threads and start < end:
                    fair = max((end - start) // (2 * threads), devices.mesh.size)
                    size = min(step, fair) if devices.in_turn else end
                    stop = min(start + min(size, devices.capacity), end)
                    running.add(pool.submit(timed, start, stop))
                    start = stop
                finished, running = wait(running, return_when=FIRST_COMPLETED)
                for first, last, chunk, seconds in (future.result() for future in finished):
                    begun = time.perf_counter()
                    chunk = self.finish(chunk)  # in this thread, as users' code expects
                    seconds += time.perf_counter() - begun
                    step = int((last - first) * _SECONDS / seconds) + devices.mesh.size
                    yield first, last, chunk

    def _pooled(self, result: NDArray) -> NDArray:
        if jax.process_count() == 1:
            return result
        return np.array(process_allgather(pad(result, self.share), tiled=True)[: self.total])
