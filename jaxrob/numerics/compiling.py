"""``jax.jit``, set to compile quickly and to keep only the programs that were used last."""

import contextlib
import functools
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.core import get_opaque_trace_state

from jaxrob.numerics.precision import require_float64

# Not every platform tells which cores a process may use.
CORES = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
_OPTIONS: dict[str, Any] = {"xla_cpu_parallel_codegen_split_count": CORES}
# Each takes about 10 MB, and hundreds of the 65,530 memory maps that Linux allows a process.
_PROGRAMS_KEPT = 48
_UNTRACED = get_opaque_trace_state()
_GENERATION = jax.make_user_context(None)  # a part of the key of every trace that JAX remembers
_GENERATIONS = itertools.count(1)


@contextlib.contextmanager
def tracing_afresh() -> Iterator[None]:
    """Keep JAX from reusing an earlier trace of a branch, a loop's body or a jitted function.

    It knows those by their identity alone, so they would keep the old values of outer variables.
    """
    # Traces within one are of the same moment, and may share their parts.
    with _GENERATION(_GENERATION.value or next(_GENERATIONS)):
        yield


def tracing_once() -> contextlib.AbstractContextManager:
    """Let JAX reuse its traces again, for code that reads nothing but its arguments."""
    return _GENERATION(None)


def compiled[Returned](
    *static: str,
) -> Callable[[Callable[..., Returned]], Callable[..., Returned]]:
    """A decorator, for a function whose ``static`` arguments are part of its program."""

    def decorate(function: Callable[..., Returned]) -> Callable[..., Returned]:
        inner = jax.jit(function, static_argnames=static)

        @functools.wraps(function)
        def call(*arguments: Any, **named: Any) -> Any:
            if get_opaque_trace_state() != _UNTRACED:  # only the outermost jit may have options
                with tracing_once():
                    return inner(*arguments, **named)
            require_float64()
            leaves, tree = jax.tree.flatten((arguments, named))
            shapes = tuple(leaf.shape if hasattr(leaf, "ndim") else () for leaf in leaves)
            return _program(function, static, tree, shapes)(*arguments, **named)

        return call

    return decorate


@functools.lru_cache(maxsize=_PROGRAMS_KEPT)
def _program(function: Callable[..., Any], static: tuple[str, ...], *signature: Any) -> Any:
    """JAX keeps a program for as long as its function lives, so each signature gets a copy."""
    copy = functools.wraps(function)(lambda *arguments, **named: function(*arguments, **named))
    options = _OPTIONS if jax.default_backend() == "cpu" else None
    return jax.jit(copy, static_argnames=static, compiler_options=options)
