"""Choices inside a compiled program."""

from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

Tree = TypeVar("Tree")


def choose(condition: Array, if_true: Tree, if_false: Tree) -> Tree:
    """``jnp.where`` for pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def first_that_holds(conditions: Mapping[Any, Array], otherwise: int) -> Array:
    """The code of the first true condition."""
    code = jnp.array(int(otherwise), dtype=int)
    for name, holds in reversed(list(conditions.items())):
        code = jnp.where(holds, int(name), code)
    return code
