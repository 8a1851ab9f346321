"""Runs a pure function over many inputs, a chunk at a time, on every core, device and host."""

import functools
import numbers
import os
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxrob.numerics.padding import pad
from jaxrob.numerics.precision import require_float64
from jaxrob.numerics.tracing import Traced, trace
from jaxrob.simulation.checkpoint import Checkpoint
from jaxrob.simulation.devices import Devices, Function
from jaxrob.simulation.progress import progress_bar

Replicate = Callable[[Array], Any]
_SECONDS = 0.1  # that a chunk should take on a CPU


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
    return monte_carlos({"": replicate}, count, seed, checkpoint)[""]


def monte_carlos(
    replicates: Mapping[Any, Replicate], count: int, seed: int, path: str | os.PathLike | None
) -> dict[Any, Any]:
    """Several, with the same keys and one checkpoint."""
    require_float64()
    require_count(count)
    key = jax.random.key(seed)
    programs, shapes = zip(*(trace(one, key) for one in replicates.values()), strict=True)
    layout = [(leaf.shape, leaf.dtype.name) for leaf in jax.tree.leaves(shapes)]
    design = int(seed), int(count), list(map(str, replicates)), layout
    checkpoint = None if path is None else Checkpoint(path, design, list(programs))
    indices, results = np.arange(count), {}
    for section, (name, program, shape) in enumerate(
        zip(replicates, programs, shapes, strict=True)
    ):
        batch = _Batch(_replicate, (program, key), indices, shape, str(name))
        results[name] = batch.run(checkpoint, section)
    return results


def require_count(count: int) -> None:
    """Check a number of replicates."""
    if not isinstance(count, numbers.Integral) or count < 1:
        raise ValueError(f"count is {count!r}. Give a whole number of replicates, at least 1.")


def run_batch(function: Function, shared: Any, items: Any, result: Any = None) -> Any:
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


class _Batch:
    """This process's share of the items. Processes meet only to pool their results."""

    def __init__(
        self, function: Function, shared: Any, items: Any, result: Any, title: str = ""
    ) -> None:
        self.total, self.title = len(jax.tree.leaves(items)[0]), title
        self.share = -(-self.total // jax.process_count())
        first = min(self.share * jax.process_index(), self.total - 1)
        self.items = jax.tree.map(lambda leaf: leaf[first : first + self.share], items)
        self.count = min(self.share, self.total - first)
        item_bytes = sum(leaf[0].nbytes for leaf in jax.tree.leaves(items))
        item_bytes += sum(8 * leaf.size for leaf in jax.tree.leaves(result))
        self.devices = Devices.prepare(function, shared, item_bytes)

    def run(self, checkpoint: Checkpoint | None = None, section: int = 0) -> Any:
        # One item first, so that a single thread compiles.
        leaves, tree = jax.tree.flatten(self._compute(0, 1))
        if checkpoint is not None:
            leaves = checkpoint.restore(section, self._recompute) or leaves
        done = len(leaves[0]) if leaves else self.count
        results = [pad(leaf, self.count) for leaf in leaves]
        waiting = {}  # the ends of chunks that finished before an earlier one
        with progress_bar(self.title, self.count, initial=done) as progress:
            try:
                for start, stop, chunk in self._chunks(done):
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

    def _recompute(self, count: int) -> list[NDArray]:
        return jax.tree.leaves(self._compute(0, min(count, self.devices.capacity)))

    def _chunks(self, start: int) -> Iterator[tuple[int, int, Any]]:
        """Chunks as they finish. On a CPU they grow while they are quick, and shrink at the end."""
        devices, threads = self.devices, self.devices.threads
        step, running = 4 * devices.mesh.size, set[Future]()

        def timed(start: int, stop: int) -> tuple[int, int, Any, float]:
            begun = time.perf_counter()
            return start, stop, self._compute(start, stop), time.perf_counter() - begun

        with ThreadPoolExecutor(threads) as pool:
            while running or start < self.count:
                while len(running) < 2 * threads and start < self.count:
                    fair = max((self.count - start) // (2 * threads), devices.mesh.size)
                    size = min(step, fair) if devices.on_cpu else self.count
                    stop = min(start + min(size, devices.capacity), self.count)
                    running.add(pool.submit(timed, start, stop))
                    start = stop
                finished, running = wait(running, return_when=FIRST_COMPLETED)
                for first, last, chunk, seconds in (future.result() for future in finished):
                    step = int((last - first) * _SECONDS / seconds) + devices.mesh.size
                    yield first, last, chunk

    def _pooled(self, result: NDArray) -> NDArray:
        if jax.process_count() == 1:
            return result
        from jax.experimental.multihost_utils import process_allgather

        return np.array(process_allgather(pad(result, self.share), tiled=True)[: self.total])
