"""What ``fit.estimator`` returns: a pytree whose every part is a pure function of the data."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrob.inference import pivots, references
from jaxrob.inference.checks import require_probability
from jaxrob.inference.hypotheses import Null
from jaxrob.inference.information import read_kind
from jaxrob.inference.kernel import Solved, settle
from jaxrob.inference.objective import Objective
from jaxrob.inference.parameters import Space
from jaxrob.inference.pivots import Pivot, Target
from jaxrob.inference.references import Method, TestResult
from jaxrob.numerics.compiling import compiled
from jaxrob.numerics.roots import bisect
from jaxrob.numerics.select import choose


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
        return self.objective.space.named(estimates_and_errors(self.objective, self.solved)[0])

    @property
    def bse(self) -> dict[str, Array]:
        """Their standard errors."""
        return self.objective.space.named(estimates_and_errors(self.objective, self.solved)[1])

    def pvalue(
        self,
        target: Target,
        value: ArrayLike = 0.0,
        *,
        pivot: str = "root",
        scale: Any = None,
        nu: str | None = None,
    ) -> Array:
        """The two-sided p-value for a parameter or a function of them, as in `Fit.confidence`."""
        chosen = Pivot.read(self.objective, target, pivot, scale, nu)
        root = pivots.value_at(self.objective, self.solved, chosen, value)
        return pivots.two_sided(self.objective, self.solved, chosen, root)

    def interval(
        self,
        target: Target,
        level: float = 0.95,
        *,
        pivot: str = "root",
        scale: Any = None,
        nu: str | None = None,
    ) -> Array:
        """The two ends of the equal-tailed interval. They have no derivatives."""
        chosen = Pivot.read(self.objective, target, pivot, scale, nu)
        tail = 1 - require_probability("level", level)
        fit = jax.lax.stop_gradient((self.objective, self.solved, chosen))
        size = bisect(lambda u: pivots.two_sided(*fit, jnp.sinh(u)) > tail, 0.0, 10.0, 45)
        return pivots.ends(*fit, jnp.sinh(size))

    def test(
        self, null: Mapping[str, Any], statistic: str | None = None, **options: Any
    ) -> TestResult:
        """Test that some parameters have the values in ``null``, as in `Fit.test`."""
        estimate = self.with_information(options.pop("information", None))
        method = Method.read(estimate.objective, statistic, **options)
        return references.test(estimate.null(null), method)[0]

    def null(self, values: Mapping[str, Any]) -> Null:
        """The hypothesis that some parameters have these values."""
        return Null(self.objective, self.solved, *self.objective.space.select(values))

    def with_information(self, kind: str | None) -> "Estimate":
        """The same estimate, with K and J of another kind."""
        if kind in (None, self.objective.information):
            return self
        objective = replace(self.objective, information=read_kind(kind, self.objective.functions))
        return Estimate(objective, _settle(objective, self.solved.eta, self.solved.outcome))

    def __repr__(self) -> str:
        return f"Estimate(params={self.params}, converged={self.converged})"


_settle = compiled()(settle)


def estimates_and_errors(objective: Objective, solved: Solved) -> tuple[Array, Array]:
    """The reported parameters and their standard errors, or NaN for a fit that failed."""

    def of_one(space: Space, solved: Solved) -> tuple[Array, Array]:
        found = space.reported(solved.theta), jnp.sqrt(solved.variances(space.contrasts))
        return choose(solved.converged, found, (jnp.array(jnp.nan),) * 2)

    for _ in range(solved.outcome.ndim):  # an estimate that came out of vmap has more axes
        of_one = jax.vmap(of_one)
    return of_one(objective.space, solved)
