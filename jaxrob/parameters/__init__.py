"""Named, constrained and array parameters, as one vector θ and as one unconstrained vector η."""

from jaxrob.parameters.space import Space, flattened_names
from jaxrob.parameters.starts import (
    BoundedStart,
    between,
    correlation,
    covariance,
    ordered,
    positive,
    read_init,
    simplex,
)

__all__ = [
    "BoundedStart",
    "Space",
    "between",
    "correlation",
    "covariance",
    "flattened_names",
    "ordered",
    "positive",
    "read_init",
    "simplex",
]
