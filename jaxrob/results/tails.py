"""The tails of χ², t and F, by JAX for JAX's arrays and by SciPy for any others.

Infinite degrees of freedom give the normal or χ² limit. Derivatives hold F's numerator's fixed.
"""

from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import betainc, gammaincc
lazy from scipy.special import chdtrc, fdtrc, stdtr, stdtrit

from jaxrob.numerics.arrays import AnyArray, Numbers
from jaxrob.numerics.roots import bisect

# Bisection in log t, from a level of almost 0 to a far tail on one degree of freedom.
_LOG_T_SEARCH = (-20.0, 30.0, 45)
_MOST_DF = 1e7  # beyond which F is χ² to more digits than the incomplete beta function keeps
_STEP = 1e-5  # relative; it balances rounding against curvature


def chi_square_tail(statistic: Numbers, df: AnyArray) -> Numbers:
    """P(χ² > ``statistic``)."""
    if isinstance(statistic, Array):
        return gammaincc(df / 2, statistic / 2)
    return chdtrc(df, statistic)


def f_tail(statistic: Numbers, df_num: AnyArray, df_denom: AnyArray) -> Numbers:
    """P(F > ``statistic``), for one number of degrees of freedom in the denominator."""
    if _is_infinite(df_denom):
        return chi_square_tail(cast(Numbers, df_num * statistic), df_num)
    if isinstance(statistic, Array):
        df_num = jax.lax.stop_gradient(df_num)
        finite = jnp.minimum(df_denom, _MOST_DF)
        tail = _incomplete_beta(finite / 2, df_num / 2, finite / (finite + df_num * statistic))
        return jnp.where(df_denom < _MOST_DF, tail, gammaincc(df_num / 2, df_num * statistic / 2))
    return fdtrc(df_num, df_denom, statistic)


def t_tail(t: Numbers, df: AnyArray) -> Numbers:
    """P(|T| > |``t``|)."""
    if isinstance(t, Array):
        return jax.lax.erfc(jnp.abs(t) / 2**0.5) if _is_infinite(df) else f_tail(t**2, 1, df)
    return 2 * stdtr(df, -np.abs(t))


def t_quantile(tail: float, df: AnyArray) -> Any:
    """The |t| whose `t_tail` is ``tail``."""
    if isinstance(df, Array):
        return jnp.exp(bisect(lambda log_t: t_tail(jnp.exp(log_t), df) > tail, *_LOG_T_SEARCH))
    return -stdtrit(df, tail / 2)


@jax.custom_jvp
def _incomplete_beta(a: Array, b: Array, x: Array) -> Array:
    """JAX's has no derivative in its shapes. This has one in the first, by a central difference."""
    return betainc(a, b, x)


_incomplete_beta.defjvps(
    lambda change, _, a, b, x: (
        change * (betainc(a * (1 + _STEP), b, x) - betainc(a * (1 - _STEP), b, x)) / (2 * a * _STEP)
    ),
    None,
    lambda change, _, a, b, x: jax.jvp(lambda at: betainc(a, b, at), (x,), (change,))[1],
)


def _is_infinite(df: AnyArray) -> bool:
    return not isinstance(df, Array) and bool(np.all(np.isinf(df)))
