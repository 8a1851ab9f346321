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
from jaxrob.numerics.compiling import compiled
from jaxrob.numerics.padding import pad
from jaxrob.numerics.programs.program import CORES

ItemFunction = Callable[[Any, Any], Any]  # of what the items share, and of one item

_MOST_ON_CPU = 1024
_MOST_ON_ACCELERATOR = 8192  # items in a device's chunk
_BYTES_ON_CPU = 2**20  # of their inputs and results
_ARRAYS_PER_ITEM = 200  # about how many copies of its data a fit has in memory on an accelerator


@dataclass(frozen=True)
class Devices:
    """Runs ``function(shared, item)`` for up to `capacity` items in a call."""

    function: ItemFunction
    shared: PyTree
    each: int  # the most items for one device
    mesh: Mesh

    @classmethod
    def prepare(cls, function: ItemFunction, shared: PyTree, item_bytes: int) -> Devices:
        """Size the chunks to the devices' memory."""
        devices = jax.local_devices()
        each = min(_MOST_ON_CPU, _BYTES_ON_CPU // item_bytes)
        if devices[0].platform != "cpu":
            footprint = item_bytes + sum(8 * np.size(leaf) for leaf in jax.tree.leaves(shared))
            room = devices[0].memory_stats()["bytes_limit"] // (_ARRAYS_PER_ITEM * footprint)
            each = min(_MOST_ON_ACCELERATOR, 1 << max(room.bit_length() - 1, 0))
        mesh = Mesh(np.array(devices), "items")
        everywhere = jax.NamedSharding(mesh, PartitionSpec()) if len(devices) > 1 else None
        return cls(function, jax.device_put(shared, everywhere), max(each, 1), mesh)

    @property
    def capacity(self) -> int:
        """The most items in a call."""
        return self.each * self.mesh.size

    @property
    def on_cpu(self) -> bool:
        """Whether a call costs only as much as the items that it has."""
        return self.mesh.devices[0].platform == "cpu"

    @property
    def threads(self) -> int:
        """How many calls to make at once. A CPU device runs a call on one core."""
        return max(CORES // self.mesh.size, 1) if self.on_cpu else 1

    def __call__(self, items: PyTree) -> Any:
        """The items are dealt to the devices in turn."""
        count = len(jax.tree.leaves(items)[0])
        size = self.mesh.size
        chunk = jax.tree.map(
            lambda leaf: pad(leaf, self.capacity, leaf[0]).reshape(-1, size, *leaf.shape[1:]), items
        )
        counts = (count - np.arange(size) + size - 1) // size
        results = _run(self.function, self.mesh, self.on_cpu, self.shared, chunk, counts)
        return jax.tree.map(
            lambda a: np.asarray(a).reshape(self.capacity, *a.shape[2:])[:count], results
        )


@compiled("function", "mesh", "on_cpu", at_once=True)
def _run(
    function: ItemFunction, mesh: Mesh, on_cpu: bool, shared: PyTree, chunk: PyTree, counts: Any
) -> Any:
    def on_device(shared: PyTree, chunk: PyTree, counts: Array) -> Any:
        items = jax.tree.map(lambda leaf: leaf[:, 0], chunk)
        one = functools.partial(function, shared)
        results = _in_turn(one, items, counts[0]) if on_cpu else jax.vmap(one)(items)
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
