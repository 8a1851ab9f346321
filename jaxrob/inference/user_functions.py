"""Traces the functions that users write, and explains what went wrong when that fails."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxrob.numerics.tracing import Traced, trace

_UNTRACEABLE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)


@contextlib.contextmanager
def explained(what: str) -> Iterator[None]:
    """Turn the usual failures of a user's function into an error with a remedy."""
    try:
        yield
    except _UNTRACEABLE as error:
        raise ValueError(
            f"{what} cannot be traced by JAX: it uses a parameter or a data value as a plain Python or "
            "NumPy number. Write it with jax.numpy, and with jnp.where in place of 'if' or a mask."
        ) from error
    except KeyError as error:
        raise ValueError(
            f"{what} reads {error}, which is not a parameter. Add it to init, or correct the name."
        ) from error


def trace_scalar(what: str, function: Callable[..., Any], *examples: Any) -> Traced:
    """Trace a function that has to return one number."""

    def checked(*arguments: Any) -> Any:
        value = function(*arguments)
        if value is None or jnp.size(value) != 1:
            returned = "nothing" if value is None else f"an array of shape {jnp.shape(value)}"
            raise ValueError(
                f"{what} returns {returned}. Return one number, with jnp.sum if need be."
            )
        return jnp.asarray(value, dtype=float).reshape(())

    with explained(what):
        return trace(checked, *examples)[0]
