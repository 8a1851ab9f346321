"""Cheap derivatives of costly functions of a few numbers."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero


def jacobian_and_value(function: Callable[[Array], Array], point: Array) -> tuple[Array, Array]:
    """Both, from one trace of the function."""

    def twice(at: Array) -> tuple[Array, Array]:
        value = function(at)
        return value, value

    return jax.jacfwd(twice, has_aux=True)(point)


def through_scalars(function: Callable[..., Array], *arguments: Any) -> Array:
    """``function(*arguments)``, differentiated in its own inputs before the chain rule applies.

    A Hessian in p parameters otherwise repeats every node of a quadrature p times. That is done
    only where the arguments are pytrees of single numbers.
    """
    leaves, tree = jax.tree.flatten(arguments)
    if not all(isinstance(leaf, Array | float | int) and jnp.ndim(leaf) == 0 for leaf in leaves):
        return function(*arguments)
    return _narrow(
        lambda *flat: function(*jax.tree.unflatten(tree, flat)), *map(jnp.asarray, leaves)
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _narrow(function: Callable[..., Array], *numbers: Array) -> Array:
    return function(*numbers)


def _narrow_jvp(function: Callable[..., Array], numbers: Any, changes: Any) -> tuple[Array, Array]:
    moving = [i for i, change in enumerate(changes) if not isinstance(change, SymbolicZero)]
    slopes = _narrow(lambda *at: jnp.stack(jax.jacfwd(function, moving)(*at)), *numbers)
    change = sum(slope * changes[i] for slope, i in zip(slopes, moving, strict=True))
    return _narrow(function, *numbers), jnp.asarray(change)


_narrow.defjvp(_narrow_jvp, symbolic_zeros=True)


def frozen(function: Callable[[Array], Array], example: Array) -> Callable[[Array], Array]:
    """``function``, with no derivative in what it reads from outside. It is traced only once."""
    return _with_outer_values(function, example, jax.lax.stop_gradient)


def frozen_where(condition: Array, function: Callable[[Array], Array], point: Array) -> Array:
    """``function(point)``, with no derivative if the condition holds, even where that is NaN."""

    def gated(value: Array) -> Array:
        return jnp.where(condition, jax.lax.stop_gradient(value), value)

    return _with_outer_values(function, point, gated)(gated(point))


def _with_outer_values(
    function: Callable[[Array], Array], example: Array, change: Callable[[Array], Array]
) -> Callable[[Array], Array]:
    closed = jax.make_jaxpr(lambda at: function(at))(example)
    outer = [change(v) if isinstance(v, jax.core.Tracer) else v for v in closed.consts]
    return lambda at: jax.core.eval_jaxpr(closed.jaxpr, outer, at)[0]
