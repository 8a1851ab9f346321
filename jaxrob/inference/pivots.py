"""Pivots for a scalar interest: the Wald one, and what all of them share inside a kernel."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import betainc, logit
from jax.tree_util import Partial
from numpy.typing import NDArray

from jaxrob.inference import profile
from jaxrob.inference.checks import require_choice
from jaxrob.inference.interest import Interest
from jaxrob.inference.kernel import Solved
from jaxrob.inference.objective import Function, Objective
from jaxrob.inference.parameters import Space
from jaxrob.inference.profile import Along, Ending
from jaxrob.inference.user_functions import trace_scalar
from jaxrob.numerics.compiling import compiled

Target = str | Callable[[dict[str, Array]], Array]

_SCALES = {"identity": jnp.positive, "log": jnp.log, "logit": logit}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Pivot:
    """r(ψ), which falls through zero at the estimate, and is about standard normal at the truth."""

    interest: Interest
    scale: Function | None  # of a Wald pivot
    along: Along | None  # of a pivot that needs the profile

    @classmethod
    def read(
        cls, objective: Objective, target: Target, kind: str, scale: Any, nu: str | None
    ) -> "Pivot":
        """Check a user's choices."""
        interest = read_interest(objective.space, target)
        if require_choice("pivot", kind, ("root", "wald", "score")) == "wald":
            if callable(scale):
                return cls(interest, trace_scalar("scale", scale, np.zeros(())), None)
            return cls(
                interest,
                Partial(_SCALES[require_choice("scale", scale or "identity", _SCALES)]),
                None,
            )
        if scale is not None:
            raise ValueError(
                "scale= is for pivot='wald'. The other pivots are the same on any scale."
            )
        # An observed Hessian turns indefinite away from the estimate.
        nu = nu or ("estimate" if objective.has_empirical_variability else "constrained")
        held = require_choice("nu", nu, ("constrained", "estimate")) == "estimate"
        return cls(interest, None, Along.of(kind, held))


def read_interest(space: Space, target: Target) -> Interest:
    """A parameter's name, or a function of the parameters."""
    if not callable(target):
        positions = np.array([space.position(target)])
        rows = None if space.basis is None else _rows_at(space.basis, positions)
        return Interest(positions, rows=rows)
    example = jax.ShapeDtypeStruct((len(space.lows),), float)
    return Interest(
        function=trace_scalar(
            "The function of interest", lambda t: target(space.for_users(t)), example
        )
    )


def _rows_at(basis: Any, positions: NDArray) -> Any:
    """With NumPy where it can be, since each eager JAX operation compiles."""
    return (basis if isinstance(basis, jax.core.Tracer) else np.asarray(basis))[positions]


@compiled()
def value_at(objective: Objective, solved: Solved, pivot: Pivot, value: Array) -> Array:
    """r at ψ = ``value``, with its derivatives; NaN where a fit failed."""
    if pivot.along is not None:
        root = profile.signed_root(objective, solved, pivot.interest, value, pivot.along)
        return jnp.where(_has_error(solved, pivot), root, jnp.nan)
    assert pivot.scale is not None
    estimate = pivot.interest.value(solved.theta)
    centre, slope = jax.value_and_grad(pivot.scale)(estimate)
    root = (centre - pivot.scale(jnp.asarray(value, float))) / (
        slope * pivot.interest.error(solved)
    )
    root = jnp.where(jnp.isnan(root), jnp.sign(estimate - value) * jnp.inf, root)
    return jnp.where(_has_error(solved, pivot) & jnp.isfinite(centre + slope), root, jnp.nan)


def _has_error(solved: Solved, pivot: Pivot) -> Array:
    return solved.converged & ~jnp.isnan(pivot.interest.error(solved))


@compiled()
def wald_end(objective: Objective, solved: Solved, pivot: Pivot, root: Array) -> Array:
    """The ψ at which a Wald pivot is ``root``, by Newton's method inside the scale's domain."""
    at = functools.partial(value_at, objective, solved, pivot)

    def improve(_: int, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        value, length = carry
        here, slope = jax.jvp(at, (value,), (jnp.ones(()),))
        trial = value + length * (root - here) / slope
        closer = jnp.abs(at(trial) - root) <= jnp.abs(here - root)
        return jnp.where(closer, trial, value), jnp.where(closer, 1.0, length / 2)

    return jax.lax.fori_loop(0, 100, improve, (pivot.interest.value(solved.theta), jnp.ones(())))[0]


@compiled()
def ends(objective: Objective, solved: Solved, pivot: Pivot, size: Array) -> Array:
    """The first values on either side at which |r| is ``size``, or else the edges of ψ's range."""
    sides = jnp.array([-1.0, 1.0])
    if pivot.along is None:
        found = jax.vmap(lambda side: wald_end(objective, solved, pivot, -side * size))(sides)
    else:
        found, _, walks = profile.follow(
            objective, solved, pivot.interest, sides * jnp.inf, 2, size, pivot.along
        )
        endless = (walks.ending == int(Ending.LEVELS_OFF)) | (walks.ending == int(Ending.LOST))
        found = pivot.interest.users(objective.space, jnp.where(endless, sides * jnp.inf, found))
    return jnp.where(_has_error(solved, pivot), found, jnp.nan)


def two_sided(objective: Objective, solved: Solved, pivot: Pivot, root: Array) -> Array:
    """The p-value of r. With J from G clusters, r·√((G − 1)/G) is taken as Student's t."""
    if not objective.has_empirical_variability:
        return jax.lax.erfc(jnp.abs(root) / 2**0.5)
    count = objective.independent_count
    df = jax.lax.stop_gradient(solved.df(pivot.interest.contrast(solved), count)[0])
    return betainc(df / 2, 0.5, df / (df + root**2 * (1 - 1 / count)))
