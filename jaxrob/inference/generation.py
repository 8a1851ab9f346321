"""How a fit makes data, in the parts that a study may contaminate."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array
from numpy.typing import NDArray

ROW = "row"


class Generator(NamedTuple):
    """A model at known parameters."""

    truth: dict[str, Any]  # as in an estimate's ``params``
    draw: Callable[[Array], Any]  # the outcome for a key
    # The same draw less its centre, by level: the errors at ROW, and each factor's effects.
    deviations: Callable[[Array], dict[str, Array]]
    groups: dict[str, NDArray]  # each row's code, by level
    is_discrete: bool = False
