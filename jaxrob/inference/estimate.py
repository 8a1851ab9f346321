"""What ``fit.estimator`` returns: a pytree whose every part is a pure function of the data."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxrob.checks import require_probability
from jaxrob.inference.hypotheses.references import run_test
from jaxrob.inference.hypotheses.statistics import Null
from jaxrob.inference.kernels.kernel import Solved, settle
from jaxrob.inference.kernels.objective import Objective
from jaxrob.inference.kernels.uncertainties import Student
from jaxrob.inference.kernels.units import Function
from jaxrob.inference.profiles.interest import Interest
from jaxrob.inference.profiles.pivots import Pivot
from jaxrob.inference.setup.choices import (
    Hypothesis,
    Target,
    read_null,
    read_pivot,
    read_procedure,
    read_reference,
    with_kind,
)
from jaxrob.numerics.compiling import compiled
from jaxrob.results.answers import Answers
from jaxrob.results.tails import t_quantile, t_tail
from jaxrob.results.tests import TestResult


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Estimate(Answers):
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
        return self.objective.space.named(self.solved.reported(self.objective.space)[0])

    @property
    def bse(self) -> dict[str, Array]:
        """Their standard errors."""
        return self.objective.space.named(self.solved.reported(self.objective.space)[1], ones=0.0)

    def pvalue(
        self,
        target: Target,
        value: ArrayLike = 0.0,
        *,
        pivot: str = "root",
        scale: str | Function | None = None,
        nu: str | None = None,
        reference: str | None = None,
    ) -> Array:
        """The two-sided p-value for a parameter or a function of them, as in `Fit.confidence`."""
        chosen = read_pivot(self.objective, target, pivot, scale, nu)
        student = self._student(chosen, pivot, reference)
        root = chosen.value_at(self.objective, self.solved, value)
        return t_tail(student.t(root, pivot), student.df)

    def interval(
        self,
        target: Target,
        level: float = 0.95,
        *,
        pivot: str = "root",
        scale: str | Function | None = None,
        nu: str | None = None,
        reference: str | None = None,
    ) -> Array:
        """The two ends of the equal-tailed interval. They have no derivatives."""
        chosen = read_pivot(self.objective, target, pivot, scale, nu)
        student = jax.lax.stop_gradient(self._student(chosen, pivot, reference))
        size = t_quantile(1 - require_probability("level", level), student.df)
        roots = student.root(size * jnp.array([1.0, -1.0]), pivot)
        chosen, objective, solved = jax.lax.stop_gradient((chosen, self.objective, self.solved))
        return chosen.ends(objective, solved, roots)

    def test(self, null: Hypothesis, statistic: str | None = None, **options: Any) -> TestResult:
        """Test that some parameters have the values in ``null``, as in `Fit.test`."""
        estimate = self.with_information(options.pop("information", None))
        procedure = read_procedure(estimate.objective, statistic, **options)
        return run_test(estimate.null(null), procedure)[0]

    def null(self, values: Hypothesis) -> Null:
        """The hypothesis that some parameters, or functions of them, have these values."""
        return Null(self.objective, self.solved, *read_null(self.objective.space, values))

    def with_information(self, kind: str | None) -> Estimate:
        """The same estimate, with K and J of another kind."""
        may_follow = self.solved.contradiction is not None
        if kind is None or (kind == self.objective.information_kind and not may_follow):
            return self
        return Estimate(with_kind(self.objective, kind), self.solved).at(self.solved.eta)

    def at(self, eta: ArrayLike) -> Estimate:
        """The estimate that a minimum gives, in unconstrained parameters."""
        return Estimate(self.objective, _settle(self.objective, eta, self.solved.status))

    def _student(self, pivot: Pivot, kind: str, reference: str | None) -> Student:
        if not read_reference(reference):
            return Student(1.0, np.inf)
        found = _student(self.objective, self.solved, pivot.interest, kind=kind)
        return found or Student(1.0, np.inf)

    def __repr__(self) -> str:
        return f"Estimate(params={self.params}, converged={self.converged})"


_settle = compiled()(settle)


@compiled("kind")
def _student(objective: Objective, solved: Solved, interest: Interest, kind: str) -> Student | None:
    uncertainty = solved.uncertainty(objective, objective.units.independent_count)
    return None if uncertainty is None else uncertainty.student(interest.contrast(solved), kind)
