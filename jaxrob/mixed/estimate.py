"""What a mixed fit's ``estimator`` returns: a pytree of pure functions of the response."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import betainc
from jax.typing import ArrayLike

from jaxrob.inference.checks import require_probability
from jaxrob.inference.references import TestResult
from jaxrob.mixed.components import Names
from jaxrob.mixed.contrasts import Coefficients
from jaxrob.mixed.kernel import Model, Parameters
from jaxrob.mixed.sandwich import Sandwich
from jaxrob.mixed.satterthwaite import Uncertainty, uncertainty
from jaxrob.numerics.arrays import AnyArray
from jaxrob.numerics.compiling import compiled
from jaxrob.numerics.roots import bisect


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class MixedEstimate:
    """One fit's results as JAX arrays. Where the fit failed they are NaN."""

    model: Model
    y: AnyArray
    fitted: Parameters
    sandwich: Sandwich | None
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

    @property
    def components(self) -> dict[str, Array]:
        """The standard deviations and correlations, named as in `MixedFit.components`."""
        fitted = self.fitted.masked()
        return self.names.named_components(fitted.sigma, fitted.covariances)

    def interval(self, name: str, level: float = 0.95) -> Array:
        """The two ends of a coefficient's t interval."""
        df, tail = self.test({name: 0.0}).df, 1 - require_probability("level", level)

        def is_inside(log_t: Array) -> Array:
            return betainc(df / 2, 0.5, df / (df + jnp.exp(2 * log_t))) > tail

        size = jnp.exp(bisect(is_inside, -20.0, 30.0, 45))
        return self.params[name] + size * self.bse[name] * jnp.array([-1.0, 1.0])

    def pvalue(self, name: str, value: ArrayLike = 0.0) -> Array:
        """The two-sided p-value of a coefficient, on Satterthwaite's degrees of freedom."""
        return jnp.asarray(self.test({name: value}).pvalue)

    def test(self, null: Mapping[str, Any]) -> TestResult:
        """The F test of the coefficients' values in ``null``. Its df is the denominator's."""
        # JAX has no derivative of the F distribution in its degrees of freedom.
        model, y, fitted, sandwich = jax.lax.stop_gradient(
            (self.model, self.y, self.fitted, self.sandwich)
        )
        spread = uncertainty(model, y, fitted) if sandwich is None else sandwich
        return _f_test(self.fitted, spread, *self.names.space.select(null))

    def __repr__(self) -> str:
        return f"MixedEstimate(params={self.params}, converged={self.converged})"


@compiled()
def _f_test(
    fitted: Parameters, spread: Uncertainty | Sandwich, positions: Array, values: Array
) -> TestResult:
    fitted, count = fitted.masked(), len(values)
    transform = jax.lax.stop_gradient(fitted.transform)
    coefficients = Coefficients(fitted.beta, transform, fitted.whitened_covariance, spread)
    statistic, df = coefficients.f_statistic(jnp.eye(len(fitted.beta))[positions], values)
    df = jax.lax.stop_gradient(df)
    return TestResult(statistic, df, betainc(df / 2, count / 2, df / (df + count * statistic)))
