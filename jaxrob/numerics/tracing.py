"""Users' functions as data, so that compiled programs are shared but never stale.

A function is traced each time that it is handed over. The trace is the key of the compiled program,
and the numbers that the function read from outside become that program's arguments.
"""

import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend import core
from numpy.typing import NDArray

from jaxrob.numerics.compiling import tracing_afresh
from jaxrob.numerics.fingerprints import Fingerprint, as_bytes
lazy from jaxrob.numerics.pickling import dumps


@dataclass(frozen=True)
class _Program:
    fingerprint: Fingerprint
    output: Any  # the tree structure of the result
    jaxpr: Any = field(compare=False)

    def lasting_name(self) -> str:
        """For the store of programs."""
        return f"{self.fingerprint.lasting_name()} {self.output}"

    def __deepcopy__(self, memo: Any) -> _Program:
        return self  # which never changes

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (dumps((self.output, self.jaxpr)),)


def _unpickled(stored: bytes) -> _Program:
    output, jaxpr = pickle.loads(stored)
    return _Program(Fingerprint.of(jaxpr), output, jaxpr)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Traced:
    """A function of arguments with fixed shapes. It is a pytree, whose leaves are its constants."""

    arrays: list[NDArray | Array]
    numbers: NDArray
    program: _Program = field(metadata={"static": True})

    def __call__(self, *arguments: Any) -> Any:
        inputs = [*self.arrays, *self.numbers, *jax.tree.leaves(arguments)]
        results = jax.core.eval_jaxpr(self.program.jaxpr, [], *inputs)
        return jax.tree.unflatten(self.program.output, results)

    def content(self) -> bytes:
        """All that can be seen of what it computes, the same in any process."""
        fingerprint = self.program.fingerprint
        parts = [*fingerprint.constants, *map(as_bytes, jax.tree.leaves(self))]
        return fingerprint.plain_text.encode() + b"".join(parts)


@tracing_afresh()
def trace(function: Callable[..., Any], *examples: Any) -> tuple[Traced, Any]:
    """``function`` as it is now, for arguments shaped like ``examples``; and its result's shape."""
    closed, shape = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*examples)
    jaxpr = closed.jaxpr
    numbers = []
    slots = []

    def lift(value: Any) -> Any:
        if not (hasattr(value, "val") and value.aval.shape == () and value.aval.dtype == float):
            return value
        numbers.append(float(value.val))
        slots.append(core.Var(value.aval))
        return slots[-1]

    # XLA turns a power with a known exponent into much cheaper arithmetic.
    equations = [
        e if e.primitive.name == "pow" else e.replace(invars=list(map(lift, e.invars)))
        for e in jaxpr.eqns
    ]
    inputs = [*jaxpr.constvars, *slots, *jaxpr.invars]
    lifted = core.Jaxpr(
        [], inputs, jaxpr.outvars, equations, jaxpr.effects, jaxpr.debug_info.with_unknown_names()
    )
    fingerprint = Fingerprint.of(lifted)
    # A copy, as the user may change an array in place later.
    arrays = [
        np.array(c) if isinstance(c, np.ndarray) else jax.numpy.asarray(c) for c in closed.consts
    ]
    return Traced(
        arrays, np.array(numbers), _Program(fingerprint, jax.tree.structure(shape), lifted)
    ), shape


@jax.jit
def evaluate(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function that is a pytree, as one operation whose trace JAX can reuse."""
    return function(*arguments)
