"""``jax.jit``, but with little waiting, and keeping only the programs that were used last."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
from jax.extend.core import get_opaque_trace_state

from jaxrob.numerics.precision import require_float64
from jaxrob.numerics.programs.program import Program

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
    *static: str, at_once: bool = False
) -> Callable[[Callable[..., Returned]], Callable[..., Returned]]:
    """A decorator, for a function whose ``static`` arguments are part of its program.

    Its first calls on small data are interpreted, unless it is to be compiled ``at_once``.
    """

    def decorate(function: Callable[..., Returned]) -> Callable[..., Returned]:
        inner = jax.jit(function, static_argnames=static)
        names = list(inspect.signature(function).parameters)

        def prepare(*arguments: Any, **named: Any) -> tuple[Program, list[Any]]:
            require_float64()
            named |= zip(names, arguments, strict=False)
            fixed = tuple((name, named.pop(name)) for name in static)
            leaves, tree = jax.tree.flatten(named)
            types = tuple(map(jax.typeof, leaves))
            settings = tuple(jax.config.values.values())
            return _program(_Signature(function, fixed, tree, types, settings), at_once), leaves

        @functools.wraps(function)
        def call(*arguments: Any, **named: Any) -> Any:
            is_debugged = jax.config.jax_disable_jit or jax.config.jax_debug_nans  # type: ignore[attr-defined]
            if is_debugged or get_opaque_trace_state() != _UNTRACED:
                with tracing_once():
                    return inner(*arguments, **named)
            program, leaves = prepare(*arguments, **named)
            return program(leaves)

        call.prepare = prepare  # type: ignore[attr-defined]
        return call

    return decorate


def memory_needed(function: Any, *arguments: Any) -> int:
    """The bytes on each device that a `compiled` function needs for those arguments."""
    program, leaves = function.prepare(*arguments)
    usage = program.compiled_for(leaves).memory_analysis()
    return usage.argument_size_in_bytes + usage.output_size_in_bytes + usage.temp_size_in_bytes


class _Signature(NamedTuple):
    """All that decides a program."""

    function: Callable[..., Any]
    fixed: tuple[tuple[str, Any], ...]
    tree: Any  # of the other arguments
    types: tuple[Any, ...]  # of its leaves
    settings: tuple[Any, ...]  # JAX's


@functools.lru_cache(maxsize=_PROGRAMS_KEPT)
def _program(signature: _Signature, at_once: bool) -> Program:
    def of_leaves(*leaves: Any) -> Any:
        return signature.function(**dict(signature.fixed), **signature.tree.unflatten(leaves))

    of_leaves.__name__ = signature.function.__name__
    types = [jax.ShapeDtypeStruct(t.shape, t.dtype, weak_type=t.weak_type) for t in signature.types]
    return Program(of_leaves, types, signature._replace(types=tuple(map(repr, types))), at_once)
