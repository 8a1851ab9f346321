"""Traces the functions that users write, and explains what went wrong when that fails."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrob.numerics.arrays import PyTree
from jaxrob.numerics.tracing import Traced, trace

Parameters = dict[str, Array]
Model = Callable[[Parameters, Any], Any]
ExactFunction = Callable[[Parameters], Any]  # returns K, J and perhaps M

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
            f"{what} cannot be traced by JAX: it uses a parameter or a data value as a plain "
            "Python or NumPy number. Write it with jax.numpy, and with jnp.where in place of "
            "'if' or a mask."
        ) from error
    except KeyError as error:
        raise ValueError(
            f"{what} reads {error}, which is not a parameter. Add it to init, or correct the name."
        ) from error


def as_scalar(what: str, value: Any) -> Array:
    """What a function returned, if it is one number."""
    if value is None or jnp.size(value) != 1:
        returned = "nothing" if value is None else f"an array of shape {jnp.shape(value)}"
        raise ValueError(f"{what} returns {returned}. Return one number, with jnp.sum if need be.")
    return jnp.asarray(value, dtype=float).reshape(())


def flattened(what: str, value: Any) -> Array:
    """All the numbers that a function returned, as one vector."""
    if not (leaves := jax.tree.leaves(value)):
        raise ValueError(f"{what} returns nothing. Return an array.")
    return jnp.concatenate([jnp.ravel(jnp.asarray(leaf, float)) for leaf in leaves])


def trace_scalar(what: str, function: Callable[..., Any], *examples: PyTree) -> Traced:
    """Trace a function that has to return one number."""
    with explained(what):
        return trace(lambda *arguments: as_scalar(what, function(*arguments)), *examples)[0]


def conformed(new: Any, old: PyTree) -> PyTree:
    """A sampler's draw, with the structure, shapes and types of what it replaces."""
    if isinstance(old, dict):
        if not isinstance(new, Mapping):
            raise ValueError("The sampler must return a dict of columns, like {'y': draw}.")
        return {name: conformed(new.get(name, column), column) for name, column in old.items()}
    if jnp.size(new) != np.prod(old.shape):
        raise ValueError(
            f"The sampler returns shape {jnp.shape(new)} where the data have {old.shape}."
        )
    if jnp.result_type(new).kind == "f" and old.dtype.kind != "f":
        raise ValueError(
            "The sampler returns floats for whole-number data. Give the data as floats."
        )
    return jnp.asarray(new, dtype=old.dtype).reshape(old.shape)


def trace_sampler(draw: Callable[..., Any], examples: tuple[PyTree, PyTree]) -> Traced:
    """Trace ``draw(key, θ, old)``, so that it returns exactly what it replaces."""
    with explained("The sampler"):
        key = jax.eval_shape(jax.random.key, 0)
        traced, _ = trace(
            lambda key, theta, old: conformed(draw(key, theta, old), old), key, *examples
        )
    return traced
