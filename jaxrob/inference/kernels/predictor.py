"""The chain rule through a linear predictor.

Such a model reads its p coefficients only as "offset" + "x"·β. So each row is differentiated in
that one number and the few further parameters, and p enters only through products with "x".
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrob.inference.kernels.slopes import chained
from jaxrob.numerics.arrays import PyTree
from jaxrob.numerics.newton import Quadratic

type Function = Callable[..., PyTree]


@dataclass(frozen=True)
class Predictor:
    """The rows' data at one θ. A row's *own* parameters are its predictor and the further ones."""

    data: dict[str, Array]
    theta: Array

    @property
    def further(self) -> Array:
        """The parameters after the coefficients."""
        return self.theta[self.columns.shape[1] :]

    @property
    def values(self) -> Array:
        """Of the predictor."""
        return self.data["offset"] + self.columns @ self.theta[: self.columns.shape[1]]

    def rows_at(self, values: Array) -> dict[str, Array]:
        """Rows with that predictor and no columns, for which θ is just `further`."""
        return self.data | {"x": self.columns[:, :0], "offset": values}

    def slopes(self, function: Function) -> list[PyTree]:
        """Of ``function(data, θ)`` for every row, in each of its own parameters."""

        def at(values: Array, further: Array) -> PyTree:
            return function(self.rows_at(values), further)

        return self._slopes(at)

    def expansion(self, terms: Function) -> Quadratic:
        """The sum of ``terms(data, θ)``, which has one for each row, to second order in θ."""

        def total(values: Array, further: Array) -> tuple[Array, Array]:
            each = terms(self.rows_at(values), further)
            return jnp.sum(each), each

        (by_row, by_further), each = jax.grad(total, (0, 1), has_aux=True)(
            self.values, self.further
        )
        bends = self._slopes(lambda *at: jax.grad(total, (0, 1), has_aux=True)(*at)[0])
        corner = [bend[1] for bend in bends[1:]]
        return Quadratic(
            value=jnp.sum(each),
            magnitude=jnp.sum(jnp.abs(each)),
            gradient=jnp.concatenate([by_row @ self.columns, by_further]),
            hessian=chained(self.columns, [bend[0] for bend in bends], corner),
        )

    @property
    def columns(self) -> Array:
        """Of the design."""
        return self.data["x"]

    def _slopes(self, function: Callable[[Array, Array], PyTree]) -> list[PyTree]:
        """No row reads another's predictor, so one derivative moves them all."""
        values = self.values
        further = self.further
        first = jax.jvp(lambda at: function(at, further), (values,), (jnp.ones_like(values),))[1]
        others = (
            jax.jvp(lambda at: function(values, at), (further,), (axis,))[1]
            for axis in np.eye(len(further))
        )
        return [first, *others]
