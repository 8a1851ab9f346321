"""Runs a pure function over many inputs, a chunk at a time, on every core."""

import functools
import numbers
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrob.numerics.padding import pad
from jaxrob.numerics.precision import require_float64
from jaxrob.numerics.tracing import Traced, trace

# The most items in a chunk, and the most bytes of their inputs and results.
_CPU_CHUNK = (256, 2**23)
_ACCELERATOR_CHUNK = (8192, 2**25)


def monte_carlo(replicate: Callable[[Array], Any], count: int, *, seed: int = 0) -> Any:
    """Run ``replicate(key)`` ``count`` times, compiled, and stack what it returns.

    Replicate i gets the key ``jax.random.fold_in(jax.random.key(seed), i)``, so its result does not
    depend on ``count``. The result has the structure of one replicate's, with NumPy arrays that
    have a row for each.

    >>> draws = monte_carlo(lambda key: {"z": jax.random.normal(key, (3,))}, 1000, seed=0)
    >>> draws["z"].shape
    (1000, 3)
    """
    require_float64()
    require_count(count)
    key = jax.random.key(seed)
    traced, shape = trace(replicate, key)
    return run_batch(_replicate, (traced, key), np.arange(count), result=shape)


def require_count(count: int) -> None:
    """Check a number of replicates."""
    if not isinstance(count, numbers.Integral) or count < 1:
        raise ValueError(f"count is {count!r}. Give a whole number of replicates, at least 1.")


def run_batch(
    function: Callable[[Any, Any], Any], shared: Any, items: Any, result: Any = None
) -> Any:
    """``function(shared, item)`` for each item along the first axis of ``items``.

    ``function`` is the key of the compiled program, so it must not be a closure. ``result`` gives
    the shapes of one item's result, if they are large enough to count.
    """
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((shared, items))):
        return jax.lax.map(functools.partial(function, shared), items)
    from tqdm.auto import tqdm

    count, on_cpu = len(jax.tree.leaves(items)[0]), jax.default_backend() == "cpu"
    item_bytes = sum(leaf[0].nbytes for leaf in jax.tree.leaves(items))
    item_bytes += sum(8 * leaf.size for leaf in jax.tree.leaves(result))
    most_items, most_bytes = _CPU_CHUNK if on_cpu else _ACCELERATOR_CHUNK
    capacity = max(1, min(most_items, most_bytes // item_bytes))
    workers = (os.cpu_count() or 1) if on_cpu else 1
    step = min(capacity, -(-count // (4 * workers))) if on_cpu else capacity
    shared = jax.device_put(shared)

    def run(span: range) -> Any:
        chunk = jax.tree.map(
            lambda leaf: pad(leaf[span.start : span.stop], capacity, leaf[0]), items
        )
        results = (_in_turn if on_cpu else _together)(function, shared, chunk, len(span))
        return jax.tree.map(lambda leaf: np.asarray(leaf)[: len(span)], results)

    # One item first, so that a single thread compiles.
    spans = [range(start, min(start + step, count)) for start in range(1, count, step)]
    chunks, pool = [run(range(1))], ThreadPoolExecutor(workers)
    try:
        with tqdm(total=count, initial=1, delay=2, leave=False, disable=None) as progress:
            for span, chunk in zip(spans, pool.map(run, spans), strict=True):
                chunks.append(chunk)
                progress.update(len(span))
    finally:
        pool.shutdown(cancel_futures=True)
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *chunks)


def _replicate(shared: tuple[Traced, Array], index: Array) -> Any:
    replicate, key = shared
    return replicate(jax.random.fold_in(key, index))


@functools.partial(jax.jit, static_argnums=0)
def _in_turn(function: Callable[[Any, Any], Any], shared: Any, chunk: Any, count: Array) -> Any:
    """On a CPU one item at a time is fastest: it stays in the cache and waits for no other."""
    one = jax.jit(function)

    def item(index: Array | int) -> Any:
        return jax.tree.map(lambda leaf: leaf[index], chunk)

    def store(index: Array, results: Any) -> Any:
        return jax.tree.map(
            lambda all_, new: all_.at[index].set(new), results, one(shared, item(index))
        )

    capacity = len(jax.tree.leaves(chunk)[0])
    empty = jax.tree.map(
        lambda leaf: jnp.zeros((capacity, *leaf.shape), leaf.dtype), one.eval_shape(shared, item(0))
    )
    return jax.lax.fori_loop(0, count, store, empty)


@functools.partial(jax.jit, static_argnums=0)
def _together(function: Callable[[Any, Any], Any], shared: Any, chunk: Any, count: Array) -> Any:
    return jax.vmap(function, in_axes=(None, 0))(shared, chunk)
