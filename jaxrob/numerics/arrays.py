"""A type for arrays that cross between the host and a kernel."""

from typing import Any, TypeAlias

# A NumPy array on the host, and a JAX array or tracer inside a kernel.
AnyArray: TypeAlias = Any
