"""``jax.jit``, set to compile quickly: that is most of what a first call waits for."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.extend.core import get_opaque_trace_state

Result = TypeVar("Result")

_OPTIONS: dict[str, Any] = {"xla_llvm_disable_expensive_passes": True}
if jax.__version_info__ < (0, 11):
    _OPTIONS["xla_cpu_use_fusion_emitters"] = False
_UNTRACED = get_opaque_trace_state()


def compiled(*static: str) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """A decorator, for a function whose ``static`` arguments are part of its program."""

    def decorate(function: Callable[..., Result]) -> Callable[..., Result]:
        # Only the outermost jit may have options.
        inner = jax.jit(function, static_argnames=static)
        outer = jax.jit(function, static_argnames=static, compiler_options=_OPTIONS)

        @functools.wraps(function)
        def call(*arguments: Any, **named: Any) -> Any:
            is_outermost = get_opaque_trace_state() == _UNTRACED and jax.default_backend() == "cpu"
            return (outer if is_outermost else inner)(*arguments, **named)

        return call

    return decorate
