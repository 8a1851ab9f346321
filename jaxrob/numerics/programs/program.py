"""One function for one signature, run in whichever way makes the user wait least.

Compiling takes seconds, and then each call takes milliseconds. NumPy needs no wait, but is tens of
times slower. So a program is interpreted until that has cost a good part of what compiling would,
and is then compiled. Either form is stored for later processes.
"""

import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import serialize_executable

from jaxrob.numerics.arrays import PyTree
from jaxrob.numerics.programs import store
from jaxrob.numerics.programs.interpreter import Routine

# Not every platform tells which cores a process may use.
CORES = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
_ON_CPU = {
    "xla_cpu_parallel_codegen_split_count": CORES,
    # So that products of tall matrices go to Eigen, which takes half the time.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE",
}
# About what compiling takes. A single call may be interpreted for that long...
_COMPILING_SECONDS = 0.1
_COMPILING_SECONDS_PER_OPERATION = 2e-3
PATIENCE = 0.25  # ...but none is begun once the calls have taken this share of it


class _Stored(NamedTuple):
    """One of the two forms."""

    structure: Any  # of the result; None if that has labels, which may come from the data
    routine: Routine | None = None
    executable: Any = None


class Program:
    """``function(*leaves)``, for leaves of fixed ``types``. The ``signature`` identifies it."""

    def __init__(
        self, function: Callable[..., PyTree], types: Sequence[Any], signature: Any, at_once: bool
    ) -> None:
        self._function = function
        self._types = types
        self._name = store.name_for(signature) if store.is_on() else None
        self._structure: Any = None
        self._routine: Routine | None = None
        self._executable: Any = None
        self._spent = 0.0  # seconds of interpreting
        if not self._load() and not at_once:
            with contextlib.suppress(NotImplementedError):
                self._routine = Routine.of(self._traced.jaxpr)
                self._save(routine=self._routine)

    def __call__(self, leaves: Sequence[Any]) -> PyTree:
        results = self._interpreted(leaves)
        if results is None:
            self._routine = None
            self._executable = self._executable or self._compiled()
            results = self._executable(*leaves)
        return jax.tree.unflatten(self._structure, results)

    def compiled_for(self, leaves: Sequence[Any]) -> Any:
        """For the devices that the ``leaves`` are on. A call with such leaves then reuses it."""
        return self._jitted.lower(*leaves).compile()

    def _interpreted(self, leaves: Sequence[Any]) -> list[Any] | None:
        routine = self._routine
        if routine is None:
            return None
        cost = _COMPILING_SECONDS + _COMPILING_SECONDS_PER_OPERATION * routine.size
        if self._spent >= PATIENCE * cost:
            return None
        begun = time.perf_counter()
        pairs = zip(leaves, self._types, strict=True)
        try:
            results = routine.within(
                cost, [np.asarray(leaf, kind.dtype)[()] for leaf, kind in pairs]
            )
        except TimeoutError:
            return None
        self._spent += time.perf_counter() - begun
        return jax.device_put([np.array(result) for result in results])

    def _flat(self, *leaves: Any) -> list[Any]:
        """With lists alone, no name from the user's table gets into a program."""
        results, self._structure = jax.tree.flatten(self._function(*leaves))
        return results

    @functools.cached_property
    def _jitted(self) -> Any:
        def flat(*leaves: Any) -> list[Any]:
            return self._flat(*leaves)

        flat.__name__ = self._function.__name__
        return jax.jit(flat, compiler_options=_ON_CPU if jax.default_backend() == "cpu" else None)

    @functools.cached_property
    def _traced(self) -> Any:
        return self._jitted.trace(*self._types)

    def _compiled(self) -> Any:
        traced = self._traced
        if not _has_one_cpu():  # only jit itself follows its arguments from device to device
            return self._jitted
        executable = traced.lower().compile()
        # One that came from JAX's own cache would be stored without its machine code.
        is_whole = not jax.config.values["jax_compilation_cache_dir"]
        if self._name is not None and is_whole and not traced.jaxpr.effects:
            self._save(executable=serialize_executable.serialize(executable))
        return executable

    def _save(self, **form: Any) -> None:
        if self._name is not None:
            structure = None if _has_labels(self._structure) else self._structure
            store.save(self._name, _Stored(structure, **form))

    def _load(self) -> bool:
        stored = None if self._name is None else store.load(self._name)
        if stored is None:
            return False
        self._routine = stored.routine
        if stored.executable is not None:
            self._executable = serialize_executable.deserialize_and_load(*stored.executable)
        self._structure = stored.structure
        if stored.structure is None:
            self._jitted.eval_shape(*self._types)
        return True


def _has_one_cpu() -> bool:
    return jax.default_backend() == "cpu" and jax.device_count() == 1


def _has_labels(structure: Any) -> bool:
    """Whether any of its nodes has more than a type."""
    kind, labels = structure.node_data() or (tuple, None)
    return bool(labels and labels is not kind) or any(map(_has_labels, structure.children()))
