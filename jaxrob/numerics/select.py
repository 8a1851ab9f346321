"""Choices inside a compiled program."""

from collections.abc import Callable, Mapping
from enum import IntEnum

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap


def choose[Tree](condition: Array, if_true: Tree, if_false: Tree) -> Tree:
    """``jnp.where`` for pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def code_of(member: IntEnum) -> Array:
    """A member of an enumeration, as an array that a loop can carry."""
    return jnp.array(int(member), dtype=int)


def is_code(code: Array, member: IntEnum) -> Array:
    """Whether ``code`` stands for that member. JAX does not compare with an enumeration itself."""
    return code == int(member)


def first_that_holds[Code: IntEnum](conditions: Mapping[Code, Array], otherwise: Code) -> Array:
    """The code of the first true condition."""
    code = code_of(otherwise)
    for member, holds in reversed(list(conditions.items())):
        code = jnp.where(holds, int(member), code)
    return code


def only_if[Tree](condition: Array, compute: Callable[[], Tree], otherwise: Tree) -> Tree:
    """``compute()`` if the condition holds.

    Under ``vmap`` a `cond` always runs both branches, but this runs only if some item needs it.
    """
    return jax.lax.cond(
        _for_any_item(condition), lambda: choose(condition, compute(), otherwise), lambda: otherwise
    )


@custom_vmap
def _for_any_item(flag: Array) -> Array:
    return flag


@_for_any_item.def_vmap
def _for_any_of(count: int, is_batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return _for_any_item(jnp.any(flags)), False  # again, for any vmap around this one
