"""How unsure a covariance is, which turns normal and χ² references into t and F."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxrob.numerics.arrays import AnyArray, Values, namespace


class Reference(NamedTuple):
    """Wald's statistic for q contrasts, times ``factor``/q, is F on q and ``df_denom``."""

    factor: AnyArray  # 0 where there is no such test
    df_denom: AnyArray


@dataclass(frozen=True)
class Uncertainty:
    """A covariance that is taken as known. Each way of estimating one has a subclass.

    Its methods work in NumPy and in JAX, on contrasts of the kernels' own parameters.
    """

    @property
    def t_factor(self) -> Array | float:
        """An estimate over its standard error, times this, is t."""
        return 1.0

    def shows(self, contrasts: Values) -> Values:
        """Whether the data give each row of ``contrasts`` a variance."""
        return namespace(contrasts).ones(len(contrasts), bool)

    def df(self, contrasts: Values) -> Values | float:
        """The degrees of freedom of each row, or one number for all."""
        return np.inf

    def joint(self, contrasts: Values, axes: Values) -> Reference:
        """The reference for all the rows at once. ``axes`` span the same, and are orthonormal."""
        return Reference(1.0, np.inf)
