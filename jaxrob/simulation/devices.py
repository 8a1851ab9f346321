"""One chunk of items, as one compiled program over this process's devices."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from jaxrob.numerics.arrays import PyTree
from jaxrob.numerics.compiling import compiled, memory_needed
from jaxrob.numerics.fingerprints import calls_python
from jaxrob.numerics.padding import pad
from jaxrob.numerics.programs.program import CORES
from jaxrob.simulation.lanes import side_by_side

ItemFunction = Callable[[Any, Any], Any]  # of what the items share, and of one item

_MOST_ON_CPU = 1024
_BYTES_ON_CPU = 2**20  # of their inputs and results
_MOST_ON_ACCELERATOR = 2**15  # items in a device's chunk, which keep all its threads busy
_SHARE_OF_MEMORY = 0.8  # of what is free; the allocator cannot fill it all


def is_accelerator(device: Any) -> bool:
    """Whether it is quickest with many items side by side."""
    return device.platform != "cpu"


@dataclass
class Devices:
    """Runs ``function(shared, item)`` for up to `capacity` items in a call."""

    function: ItemFunction
    shared: PyTree
    each: int  # the most items for one device; it falls if the memory runs out
    mesh: Mesh
    in_turn: bool  # whether a device takes its items one at a time

    @classmethod
    def prepare(
        cls, function: ItemFunction, shared: PyTree, items: PyTree, item_bytes: int
    ) -> Devices:
        """Size the chunks to the items and to the devices' memory."""
        devices = _chosen_devices()
        mesh = Mesh(np.array(devices), "items")
        everywhere = jax.NamedSharding(mesh, PartitionSpec()) if len(devices) > 1 else None
        shared = jax.device_put(shared, everywhere)
        one = jax.tree.map(lambda leaf: leaf[0], items)
        # A function that calls back into Python expects one item at a time.
        if not is_accelerator(devices[0]) or calls_python(jax.make_jaxpr(function)(shared, one)):
            each = min(_MOST_ON_CPU, _BYTES_ON_CPU // item_bytes)
            return cls(function, shared, max(each, 1), mesh, in_turn=True)

        # A power of two, so that batches of a similar size share a program.
        count = -(-len(jax.tree.leaves(items)[0]) // len(devices))
        each = min(_MOST_ON_ACCELERATOR, 1 << (count - 1).bit_length())
        prepared = cls(function, shared, each, mesh, in_turn=False)
        prepared._fit_memory(jax.tree.map(lambda leaf: leaf[:1], items), item_bytes)
        return prepared

    @property
    def capacity(self) -> int:
        """The most items in a call."""
        return self.each * self.mesh.size

    @property
    def threads(self) -> int:
        """How many calls to make at once. A CPU device runs a call on one core."""
        return 1 if is_accelerator(self.mesh.devices[0]) else max(CORES // self.mesh.size, 1)

    def __call__(self, items: PyTree) -> Any:
        """The items are dealt to the devices in turn."""
        count = len(jax.tree.leaves(items)[0])
        if count > self.capacity:  # which has fallen since they were counted out
            first = self(jax.tree.map(lambda leaf: leaf[: count // 2], items))
            second = self(jax.tree.map(lambda leaf: leaf[count // 2 :], items))
            return jax.tree.map(lambda *parts: np.concatenate(parts), first, second)
        try:
            results = jax.device_get(_run(*self._arguments(items)))
        except jax.errors.JaxRuntimeError as error:
            self._halve(error)
            return self(items)
        return jax.tree.map(lambda a: a.reshape(self.capacity, *a.shape[2:])[:count], results)

    def _arguments(self, items: PyTree) -> tuple[Any, ...]:
        count = len(jax.tree.leaves(items)[0])
        size = self.mesh.size
        chunk = jax.tree.map(
            lambda leaf: pad(leaf, self.capacity, leaf[0]).reshape(-1, size, *leaf.shape[1:]), items
        )
        counts = (count - np.arange(size) + size - 1) // size
        return self.function, self.mesh, self.in_turn, self.shared, chunk, counts

    def _fit_memory(self, one: PyTree, item_bytes: int) -> None:
        """By the compiler's own account of what the program needs, if the device tells its room."""
        memory = self.mesh.devices[0].memory_stats() or {}
        if "bytes_limit" not in memory:
            return
        room = _SHARE_OF_MEMORY * (memory["bytes_limit"] - memory.get("bytes_in_use", 0))
        needed = self.each * item_bytes
        while self.each > 1:
            if needed > room:
                self.each = 1 << max(int(self.each * room / needed).bit_length() - 1, 0)
            try:
                needed = memory_needed(_run, *self._arguments(one))
            except jax.errors.JaxRuntimeError as error:  # the compiler tries some kernels out
                self._halve(error)
                needed = 0
                continue
            if needed <= room:
                return

    def _halve(self, error: Exception) -> None:
        if "RESOURCE_EXHAUSTED" not in str(error) or self.each == 1 or self.in_turn:
            raise error
        self.each //= 2


def _chosen_devices() -> list[Any]:
    """All of this process's, unless ``jax.default_device`` names one or a platform."""
    chosen = jax.config.values["jax_default_device"]
    return [chosen] if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)


@compiled("function", "mesh", "in_turn", at_once=True)
def _run(
    function: ItemFunction, mesh: Mesh, in_turn: bool, shared: PyTree, chunk: PyTree, counts: Any
) -> Any:
    def on_device(shared: PyTree, chunk: PyTree, counts: Array) -> Any:
        items = jax.tree.map(lambda leaf: leaf[:, 0], chunk)
        one = functools.partial(function, shared)
        results = _in_turn(one, items, counts[0]) if in_turn else side_by_side(one, items)
        return jax.tree.map(lambda leaf: jnp.asarray(leaf)[:, None], results)

    if mesh.size == 1:
        return on_device(shared, chunk, counts)
    dealt = PartitionSpec(None, "items")
    specs = PartitionSpec(), dealt, PartitionSpec("items")
    sharded = jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=dealt, check_vma=False)
    return sharded(shared, chunk, counts)


def _in_turn(function: Callable[[Any], Any], items: PyTree, count: Array) -> Any:
    """On a CPU one item at a time is fastest: it stays in the cache and waits for no other."""
    one = jax.jit(function)

    def item(index: Array | int) -> Any:
        return jax.tree.map(lambda leaf: leaf[index], items)

    def store(index: Array, results: Any) -> Any:
        return jax.tree.map(lambda all_, new: all_.at[index].set(new), results, one(item(index)))

    capacity = len(jax.tree.leaves(items)[0])
    empty = jax.tree.map(
        lambda leaf: jnp.zeros((capacity, *leaf.shape), leaf.dtype), one.eval_shape(item(0))
    )
    return jax.lax.fori_loop(0, count, store, empty)
