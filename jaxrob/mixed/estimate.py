"""What a mixed fit's ``estimator`` returns: a pytree of pure functions of the response."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import betainc
from jax.typing import ArrayLike

from jaxrob.inference.references import TestResult
from jaxrob.mixed.components import Names
from jaxrob.mixed.kernel import Model, Parameters
from jaxrob.mixed.satterthwaite import uncertainty
from jaxrob.numerics.arrays import AnyArray
from jaxrob.numerics.matrices import inverse


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class MixedEstimate:
    """One fit's results as JAX arrays. Where the fit failed they are NaN."""

    model: Model
    y: AnyArray
    fitted: Parameters
    names: Names = field(metadata={"static": True})

    @property
    def converged(self) -> Array:
        """Whether the equations hold."""
        return self.fitted.converged

    @property
    def params(self) -> dict[str, Array]:
        """The coefficients."""
        return self.names.space.named(self.fitted.masked().beta)

    @property
    def bse(self) -> dict[str, Array]:
        """Their standard errors."""
        return self.names.space.named(self.fitted.masked().errors)

    @property
    def sigma(self) -> Array:
        """The residual standard deviation."""
        return self.fitted.masked().sigma

    @property
    def cov_re(self) -> dict[str, Array]:
        """The covariance of the random effects, by grouping factor."""
        return self.names.by_group(self.fitted.masked().covariances)

    def pvalue(self, name: str, value: ArrayLike = 0.0) -> Array:
        """The two-sided p-value of a coefficient, on Satterthwaite's degrees of freedom."""
        return jnp.asarray(self.test({name: value}).pvalue)

    def test(self, null: Mapping[str, Any]) -> TestResult:
        """The F test of the coefficients' values in ``null``. Its df is the denominator's."""
        positions, values = self.names.space.select(null)
        return _f_test(self, jnp.eye(len(self.names.space.lows))[positions], values)

    def __repr__(self) -> str:
        return f"MixedEstimate(params={self.params}, converged={self.converged})"


@jax.jit
def _f_test(estimate: MixedEstimate, contrasts: Array, values: Array) -> TestResult:
    fitted, count = estimate.fitted.masked(), len(values)
    gap = contrasts @ fitted.beta - values
    statistic = gap @ inverse(contrasts @ fitted.cov_beta @ contrasts.T) @ gap / count
    # JAX has no derivative of the F distribution in its degrees of freedom.
    df = uncertainty(*jax.lax.stop_gradient((estimate.model, estimate.y, fitted))).joint_df(
        contrasts
    )
    return TestResult(statistic, df, betainc(df / 2, count / 2, df / (df + count * statistic)))
