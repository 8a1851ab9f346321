"""Whether the rows spread as the model says, and the K and J that follow them if they do not.

Each row's deviance has an excess over what the model expects. Two tests ask whether that is zero
on average, and whether it is unrelated to the covariates, as White's does. An outlier counts in
neither, since the rule already deals with it.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrob.inference.kernels.leverage import ALONE, Leverage, leverage_of_rows
from jaxrob.inference.kernels.locations import Expected, Hat, plausibility
from jaxrob.inference.kernels.loss import Loss
from jaxrob.inference.kernels.units import Units
from jaxrob.numerics.arrays import TINY

# How many standard errors of evidence it takes. Too wide a spread is common and harmful in counts,
# so it needs less. With any lower bars, clean small samples would often lose the model's J.
_WIDER = 2.0
_NARROWER = -3.5
# That happens less, and costs less, with more rows for each coefficient.
_UNEVEN_BY_ROWS = np.array([[10.0, 50.0], [3.5, 2.5]])
# A large sample shows any flaw, so the flaw must also change a variance by this share.
_MATTERS = 0.1
_MATTERS_IF_NARROWER = 0.3  # outliers widen a fitted σ a little, which does no harm
_ROWS_PER_COEFFICIENT = 3.0  # with fewer, the rows' own Hessian is often almost singular
_ROUNDING = 1e-9


class Contradiction(NamedTuple):
    """How the data differ from the model."""

    is_wider: Array
    is_narrower: Array
    is_uneven: Array
    leverage: Leverage  # which gives the degrees of freedom of the data's own J

    @property
    def is_found(self) -> Array:
        """Whether K and J come from the data."""
        return self.is_wider | self.is_narrower | self.is_uneven


def contradiction(
    weights: Array, deviances: Array, expected: Expected, hat: Hat, has_spread: Array
) -> Contradiction:
    """``weights`` count each row, as far as it is retained."""
    # A residual shows only 1 − h of its variance.
    shown = 1 - hat.leverages * jnp.minimum(weights, 1.0)
    counts = jnp.where(shown > ALONE, weights, 0.0)
    deviances = deviances / jnp.maximum(shown, ALONE)
    excesses = counts * plausibility(deviances) * (deviances - expected.deviance)
    variances = counts * expected.variance
    total = jnp.sum(variances) + TINY
    # A variance that is larger by some share adds about that share of this to each excess.
    unit = total / (2 * jnp.sum(counts))

    evidence = jnp.sum(excesses) / jnp.sqrt(total)
    change = jnp.sum(excesses) / (total / 2)
    relative = excesses - variances * jnp.sum(excesses) / total
    unevenness, size = _unevenness(relative, variances, hat)
    rows_each = jnp.sum(counts) / (counts @ hat.leverages + TINY)
    is_uneven = unevenness > jnp.interp(rows_each, *_UNEVEN_BY_ROWS)
    return Contradiction(
        is_wider=(evidence > jnp.where(has_spread, -_NARROWER, _WIDER)) & (change > _MATTERS),
        is_narrower=(evidence < _NARROWER) & (change < -_MATTERS_IF_NARROWER),
        is_uneven=is_uneven & (size > _MATTERS * unit) & (rows_each >= _ROWS_PER_COEFFICIENT),
        leverage=leverage_of_rows(hat, weights),
    )


def _unevenness(excesses: Array, variances: Array, hat: Hat) -> tuple[Array, Array]:
    """The evidence that M = Σ excess·aaᵀ is not zero, for the rows' axes a; and its size.

    Its squared size is a weighted sum of χ² variables, whatever the covariates' units, origins and
    order. Their mean weight is read along M itself, as all of them would cost p² times as much.
    """
    total = jnp.sum(variances) + TINY
    matrix = hat.sum_of_squares(excesses)
    square = jnp.sum(matrix**2)
    whole = variances @ hat.leverages**2
    mean = whole - jnp.sum(hat.sum_of_squares(variances) ** 2) / total
    along = hat.forms(matrix)
    weight = variances @ (along - variances @ along / total) ** 2 / (square + TINY)

    # By Wilson and Hilferty, the cube root of a χ² is normal.
    variance = 2 / 9 * weight / mean
    evidence = (jnp.cbrt(square / mean) - 1 + variance) / jnp.sqrt(variance)
    has_covariates = mean > _ROUNDING * whole
    return jnp.where(has_covariates, evidence, 0.0), jnp.sqrt(square)


def shown_by_rows(loss: Loss, units: Units, theta: Array, retained: Array, hat: Hat) -> Array:
    """J: the scores' products, with each scaled up for its leverage, as in HC2."""
    shown = 1 - hat.leverages * jnp.minimum(units.weights, 1.0) * retained
    is_lone = shown < ALONE
    growth = jnp.where(is_lone, 1.0, 1 / jnp.maximum(shown, ALONE))
    variability = units.slopes(loss.function, theta).products(units.weights * growth)

    # A row that decides a direction alone shows no variance, so it gets the others' mean.
    counts = units.weights * retained
    lone = hat.sum_of_squares(counts * is_lone)
    others = hat.sum_of_squares(counts * ~is_lone)
    whitened = hat.whitening @ variability @ hat.whitening.T
    pooled = jnp.sum(whitened * others) / (jnp.trace(others) + TINY)
    to_scores = hat.whitening @ hat.products
    return variability + pooled * to_scores.T @ lone @ to_scores
