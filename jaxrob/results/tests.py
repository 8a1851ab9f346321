"""The result of a test."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax import Array

from jaxrob.simulation.checkpoint import ADDED_LATER


class _Unpacked(NamedTuple):
    statistic: Array | float
    df: Array | float
    pvalue: Array | float


@jax.tree_util.register_pytree_with_keys_class
class TestResult(_Unpacked):
    """A test's ``statistic``, its degrees of freedom `df_num` and `df_denom`, and its ``pvalue``.

    It unpacks as ``statistic, df, pvalue``. That ``df`` is `df_denom` for a mixed model's F, and
    `df_num` for a statistic on the scale of χ².
    """

    __test__ = False  # for pytest

    # The degrees of freedom that ``df`` is not. Checkpoints store a result's arrays, so the first
    # stays out of those, and the second is there only where it has been estimated.
    _df_num: int | None = None
    _df_denom: Array | float | None = None

    @classmethod
    def of_f(
        cls, statistic: Array | float, df_num: int, df_denom: Array | float, pvalue: Array | float
    ) -> Self:
        """For a statistic that is F."""
        return cls.tree_unflatten(df_num, (statistic, df_denom, pvalue, None))

    @classmethod
    def of_chi_square(
        cls,
        statistic: Array | float,
        df: Array | float,
        pvalue: Array | float,
        df_denom: Array | float | None = None,
    ) -> Self:
        """For one on the scale of χ². It has a ``df_denom`` if its p-value is from an F."""
        return cls.tree_unflatten(None, (statistic, df, pvalue, df_denom))

    @property
    def df_num(self) -> Array | float:
        """How many values are tested; or Satterthwaite's number, for his statistic."""
        return self.df if self._df_num is None else self._df_num

    @property
    def df_denom(self) -> Array | float:
        """Those of the variance. They are infinite unless the p-value is from an F."""
        if self._df_num is not None:
            return self.df
        return np.inf if self._df_denom is None else self._df_denom

    def __repr__(self) -> str:
        names = ("statistic", "df_num", "df_denom", "pvalue")
        values = (self.statistic, self.df_num, self.df_denom, self.pvalue)
        shown = (f"{value:.6g}" if isinstance(value, float) else str(value) for value in values)
        return f"TestResult({', '.join(map('{}={}'.format, names, shown, strict=True))})"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], int | None]:
        keys = [*map(jax.tree_util.GetAttrKey, self._fields), ADDED_LATER]
        return list(zip(keys, (*self, self._df_denom), strict=True)), self._df_num

    @classmethod
    def tree_unflatten(cls, df_num: int | None, leaves: Sequence[Any]) -> Self:
        result = cls(*leaves[:3])
        result._df_num = df_num
        result._df_denom = leaves[3]
        return result
