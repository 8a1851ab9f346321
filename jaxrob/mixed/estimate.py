"""What a mixed fit's ``estimator`` returns: a pytree of pure functions of the response."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrob.checks import require_probability
from jaxrob.linear.coefficients import Coefficients
from jaxrob.mixed.analysis.components import Names
from jaxrob.mixed.analysis.sandwich import Sandwich
from jaxrob.mixed.analysis.satterthwaite import satterthwaite
from jaxrob.mixed.kernels.kernel import Prepared, Solved
from jaxrob.numerics.compiling import compiled
from jaxrob.results.answers import Answers
from jaxrob.results.tails import t_quantile
from jaxrob.results.tests import TestResult
from jaxrob.results.uncertainty import Uncertainty


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class MixedEstimate(Answers):
    """One fit's results as JAX arrays. Where the fit failed they are NaN."""

    prepared: Prepared
    y: Array
    solved: Solved
    sandwich: Sandwich | None
    names: Names = field(metadata={"static": True})

    @property
    def converged(self) -> Array:
        """Whether the equations hold."""
        return self.solved.converged

    @property
    def params(self) -> dict[str, Array]:
        """The coefficients."""
        return self.names.space.named(self.solved.masked().beta)

    @property
    def bse(self) -> dict[str, Array]:
        """Their standard errors."""
        return self.names.space.named(self.solved.masked().errors)

    @property
    def sigma(self) -> Array:
        """The residual standard deviation."""
        return self.solved.masked().sigma

    @property
    def cov_re(self) -> dict[str, Array]:
        """The covariance of the random effects, by grouping factor."""
        return self.names.by_group(self.solved.masked().covariances)

    @property
    def components(self) -> dict[str, Array]:
        """The standard deviations and correlations, named as in `MixedFit.components`."""
        solved = self.solved.masked()
        return self.names.named_components(solved.sigma, solved.covariances)

    def interval(self, name: str, level: float = 0.95) -> Array:
        """The two ends of a coefficient's t interval."""
        tail = 1 - require_probability("level", level)
        reach = t_quantile(tail, jnp.asarray(self.test({name: 0.0}).df_denom))
        return self.params[name] + reach * self.bse[name] * jnp.array([-1.0, 1.0])

    def pvalue(self, name: str, value: ArrayLike = 0.0) -> Array:
        """The two-sided p-value of a coefficient, on Satterthwaite's degrees of freedom."""
        return jnp.asarray(self.test({name: value}).pvalue)

    def test(self, null: Mapping[str, Any]) -> TestResult:
        """The F test of the coefficients' values in ``null``."""
        # Derivatives hold the degrees of freedom fixed.
        *fit, sandwich = jax.lax.stop_gradient((self.prepared, self.y, self.solved, self.sandwich))
        uncertainty = satterthwaite(*fit) if sandwich is None else sandwich
        return _f_test(self.solved, uncertainty, *self.names.space.select(null))

    def __repr__(self) -> str:
        return f"MixedEstimate(params={self.params}, converged={self.converged})"


@compiled()
def _f_test(
    solved: Solved, uncertainty: Uncertainty, positions: Array, values: Array
) -> TestResult:
    solved = solved.masked()
    transform = jax.lax.stop_gradient(solved.transform)
    coefficients = Coefficients(solved.beta, transform, solved.whitened_covariance, uncertainty)
    return coefficients.f_test(jnp.eye(len(solved.beta))[positions], values)
