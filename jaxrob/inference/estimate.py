"""What ``fit.estimator`` returns: a pytree whose every part is a pure function of the data."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxrob.inference import profile
from jaxrob.inference.checks import require_choice
from jaxrob.inference.hypotheses import STATISTICS, TestResult, hypothesis_test
from jaxrob.inference.interest import Interest
from jaxrob.inference.kernel import Solved
from jaxrob.inference.objective import Objective
from jaxrob.inference.parameters import Space
from jaxrob.inference.user_functions import trace_scalar

Target = str | Callable[[dict[str, Array]], Array]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Estimate:
    """One fit's results as JAX arrays. Where the fit failed they are NaN."""

    objective: Objective
    solved: Solved

    @property
    def converged(self) -> Array:
        """Whether the fit succeeded."""
        return self.solved.converged

    @property
    def params(self) -> dict[str, Array]:
        """The estimates, shaped as in ``init``."""
        return self.objective.space.named(estimates_and_errors(self.solved)[0])

    @property
    def bse(self) -> dict[str, Array]:
        """Their standard errors."""
        return self.objective.space.named(estimates_and_errors(self.solved)[1])

    def pvalue(self, target: Target, value: ArrayLike = 0.0, *, nu: str | None = None) -> Array:
        """The two-sided p-value from the adjusted root, for a parameter or a function of them."""
        interest = read_interest(self.objective.space, target)
        at_estimate = holds_nu(self.objective, nu)
        return profile.pvalue(self.objective, self.solved, interest, value, at_estimate)

    def test(self, null: Mapping[str, Any], statistic: str = "invariant") -> TestResult:
        """Test that some parameters have the values in ``null``."""
        require_choice("statistic", statistic, STATISTICS)
        return hypothesis_test(
            self.objective, self.solved, *self.objective.space.select(null), statistic
        )

    def __repr__(self) -> str:
        return f"Estimate(params={self.params}, converged={self.converged})"


def estimates_and_errors(solved: Solved) -> tuple[Array, Array]:
    """θ and its standard errors, or NaN for a fit that failed."""
    errors = jnp.sqrt(jnp.diagonal(solved.covariance, axis1=-2, axis2=-1))
    converged = solved.converged[..., None]
    return jnp.where(converged, solved.theta, jnp.nan), jnp.where(converged, errors, jnp.nan)


def read_interest(space: Space, target: Target) -> Interest:
    """A parameter's name, or a function of the parameters."""
    if not callable(target):
        return Interest(positions=np.array([space.position(target)]))
    example = jax.ShapeDtypeStruct((len(space.lows),), float)
    return Interest(
        function=trace_scalar("The function of interest", lambda t: target(space.named(t)), example)
    )


def holds_nu(objective: Objective, nu: str | None) -> bool:
    """Whether ν stays at the estimate. An observed Hessian turns indefinite away from it."""
    if nu is None:
        return objective.information == "empirical"
    return require_choice("nu", nu, ("constrained", "estimate")) == "estimate"
