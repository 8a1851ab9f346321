"""Restricted maximum likelihood, the method that is not robust."""

from dataclasses import dataclass
from typing import ClassVar

import jax

from jaxrob.mixed.kernels.method import Method


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Reml(Method):
    """With no bounds, the equations are those of restricted maximum likelihood."""

    is_classical: ClassVar[bool] = True
