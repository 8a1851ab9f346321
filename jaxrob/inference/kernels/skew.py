"""How skewed each parameter's scores are, which makes an empirical J noisier than t allows for.

A variance's score is like a χ². Few clusters often miss its long tail, and then both the estimate
and J are too small. Their own skewness cannot show that, but the loss can: the curvature of such a
cluster rises in step with its score, and that of a location's does not.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxrob.inference.kernels.sum_of_losses import SumOfLosses
from jaxrob.numerics.arrays import TINIEST

MOST_CLUSTERS = 1024  # with more, even a quarter of the degrees of freedom make t almost normal
# The squared correlation of curvature and score counts from the first of these, and fully from the
# second. Less may be chance.
_IN_STEP = np.array([0.3, 0.6])
# The curvature hides all the skew of a correlation, whose score is a difference of two χ². A
# composite likelihood's many components steady it too. Both figures come from simulations.
_IF_HIDDEN = 1.0
_UNDERSTATED = 3.0


def skews(objective: SumOfLosses, eta: Array, naive: Array) -> Array:
    """For each parameter, the curvatures' relative variance as far as it follows the scores.

    That is 2/ν for a score like χ² on ν degrees of freedom. ``naive`` is K⁻¹.
    """
    units = objective.units
    count = jnp.sum(units.counts)

    def losses(at: Array) -> Array:
        return units.each(objective.function, objective.space.constrain(at))

    def along(direction: Array) -> Array:
        def slopes(at: Array) -> Array:
            return jax.jvp(losses, (at,), (direction,))[1]

        both, counts = units.by_cluster(jnp.stack(jax.jvp(slopes, (eta,), (direction,)), axis=1))
        means = counts @ both / count
        (of_score, shared), (_, of_curvature) = (both - means).T * counts @ (both - means) / count
        followed = shared**2 / (of_score + TINIEST)
        weight = jnp.interp(followed / (of_curvature + TINIEST), _IN_STEP, np.array([0.0, 1.0]))
        return jnp.nan_to_num(weight * followed / means[1] ** 2)

    # Each parameter's profile, on the scale where it has no bounds.
    errors = jnp.sqrt(jnp.abs(jnp.diag(naive)))
    found = jax.lax.map(along, naive / errors[:, None] / objective.space.stretch(eta))
    if objective.is_composite:
        found = jnp.clip(_UNDERSTATED * found, max=jnp.maximum(found, _IF_HIDDEN))
    return jnp.maximum(found, _IF_HIDDEN * _is_correlation(objective))


def _is_correlation(objective: SumOfLosses) -> NDArray:
    """For each parameter: whether it has two bounds, and can be negative or joins components."""
    lows = np.array(objective.space.lows)
    has_two_bounds = np.isfinite(lows) & np.isfinite(objective.space.highs)
    return has_two_bounds & ((lows < 0) | objective.is_composite)
