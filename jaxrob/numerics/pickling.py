"""Pickles of jaxprs, so that a fit takes its functions along just as they were traced."""

import functools
import gc
import io
import pickle
import types
from typing import Any

import cloudpickle
import jax
import numpy as np
from jax.extend import core, source_info_util


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, core.Primitive):  # JAX finds its rules by its identity
            return _primitive, (value.name,)
        if isinstance(value, source_info_util.SourceInfo):  # which holds a stack of frames
            return source_info_util.new_source_info, ()
        if isinstance(value, np.ndarray) and hasattr(value, "aval"):  # its own pickle loses that
            return type(value), (np.asarray(value), value.aval)
        # A derivative rule's closure holds the trace that met it, and asks it this one thing.
        if isinstance(value, jax.core.Trace):
            return types.SimpleNamespace, (), {"requires_low": getattr(value, "requires_low", True)}
        return super().reducer_override(value)


def dumps(value: Any) -> bytes:
    """A pickle of something that holds jaxprs. It opens under the same version of JAX."""
    file = io.BytesIO()
    _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()


def _primitive(name: str) -> Any:
    if name not in _primitives():
        _primitives.cache_clear()  # its module may have been imported since
    return _primitives()[name]


@functools.cache
def _primitives() -> dict[str, Any]:
    """JAX keeps no list of them."""
    return {
        value.name: value for value in gc.get_objects() if issubclass(type(value), core.Primitive)
    }
