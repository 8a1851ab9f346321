"""A fit's tests, and the intervals and regions that come from inverting them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import pandas as pd
from jax import Array
from numpy.typing import NDArray
lazy from matplotlib.axes import Axes

from jaxrob.checks import ConvergenceWarning, FitError, require_probability, warn
from jaxrob.inference.analysis.inversion import Inversion
from jaxrob.inference.fitted import Fitted
from jaxrob.inference.hypotheses.references import Procedure, run_test
from jaxrob.inference.hypotheses.statistics import Null, is_testable
from jaxrob.inference.kernels.sum_of_losses import SumOfLosses
from jaxrob.inference.profiles.interest import Interest
from jaxrob.inference.setup.choices import Hypothesis, Target, read_procedure, statistics_of
from jaxrob.numerics.compiling import compiled
from jaxrob.report import plots
from jaxrob.results.answers import Answers
from jaxrob.results.tests import TestResult

_DIRECTIONS = 48  # around a region, which look like a smooth curve
# Two fits of one model have the same loss, to within these shares of its rise and of its size.
_OF_RISE = 1e-6
_OF_SIZE = 1e-9


class Tested(Fitted):
    """Estimates that can be tested."""

    def test(
        self,
        null: Hypothesis,
        statistic: str | None = None,
        *,
        information: str | None = None,
        at: str | None = None,
        reference: str | None = None,
        count: int = 999,
        seed: int = 0,
    ) -> TestResult:
        """Test that some parameters have the values in ``null``.

        Args:
            null: Values by name, or by function, like ``{lambda p: p["a"] / p["b"]: 1.0}``. A
                function alone is tested for zero, and may return a vector.
            statistic: "invariant", the default; "score", "wald", "ratio", "first_moment",
                "satterthwaite" or "chandler_bate"; or by empirical likelihood "empirical",
                "empirical_first_moment" or "empirical_invariant".
            information: Another kind of K and J than the fit's.
            at: Where they are taken: at the "estimate" or the "null".
            reference: "F", which allows for a small sample and is the default where the fit has
                it; "chi2" or "normal", as in print; "resampled", the default for the "empirical"
                statistic; or "bootstrap".
            count: The draws of those last two.
            seed: Of those draws.
        """
        estimate = self._estimate().with_information(information)
        procedure = read_procedure(estimate.objective, statistic, at, reference, count, seed)
        hypothesis = estimate.null(null)
        result = _run(hypothesis, procedure)
        if math.isnan(result.pvalue):
            _require_enough_clusters(hypothesis, procedure)
            raise FitError(
                "The loss has no minimum under that null, or K is not positive there. Try "
                "statistic='wald', with at='estimate'."
            )
        return result

    def tests(
        self, null: Hypothesis, statistics: Sequence[str] | None = None, **options: Any
    ) -> pd.DataFrame:
        """Every statistic side by side, with the options of `test`. One that fails is NaN."""
        estimate = self._estimate().with_information(options.pop("information", None))
        hypothesis = estimate.null(null)
        rows = {}
        for name in statistics or statistics_of(estimate.objective):
            procedure = read_procedure(estimate.objective, name, **options)
            where = "" if name == "empirical" else procedure.at
            rows[name] = (*_run(hypothesis, procedure), where, procedure.reference)
        columns = ["statistic", "df", "pvalue", "at", "reference"]
        return pd.DataFrame.from_dict(rows, orient="index", columns=columns)

    def compare_lr_test(
        self,
        restricted: Fitted,
        statistic: str | None = None,
        *,
        null: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> TestResult:
        """Test a model nested in this one. The parameters it lacks are 0, or as in ``null``."""
        lacking = self._labels.difference(restricted._labels, sort=False)
        if lacking.empty or not restricted._labels.isin(self._labels).all():
            raise ValueError(
                "restricted must have some of this fit's parameters, and no others. Call this on "
                "the larger fit, or compare claic."
            )
        named = {i for name in null or () for i in self._objective.space.positions(name)}
        values = dict.fromkeys(lacking.difference(self._labels[list(named)]), 0.0)
        values |= null or {}
        if not self._has_nested(restricted, values):
            raise ValueError(
                f"restricted is not this model with {values}: the losses differ. Fit both to the "
                "same rows with the same components or rule, and give other values with null=."
            )
        return self.test(values, statistic, **options)

    def test_interval(
        self, name: str, statistic: str | None = None, *, level: float = 0.95, **options: Any
    ) -> tuple[float, float]:
        """The values of a parameter that `test` does not reject, out to the first that it does."""
        ends = self._boundary([name], np.array([[-1.0], [1.0]]), statistic, level, options)
        return float(ends[0, 0]), float(ends[1, 0])

    def region(
        self,
        names: Sequence[str],
        statistic: str | None = None,
        *,
        level: float = 0.95,
        **options: Any,
    ) -> pd.DataFrame:
        """Points around the confidence region of two parameters, where `test` first rejects."""
        if isinstance(names, str) or len(set(names)) != 2 or len(names) != 2:
            raise ValueError(f"names is {names!r}. Give two parameters' names.")
        angles = np.linspace(0, 2 * np.pi, _DIRECTIONS, endpoint=False)
        directions = np.column_stack([np.cos(angles), np.sin(angles)])
        points = self._boundary(names, directions, statistic, level, options)
        return pd.DataFrame(points, columns=list(names))

    def plot_region(
        self,
        names: Sequence[str],
        statistic: str | None = None,
        *,
        level: float = 0.95,
        ax: Axes | None = None,
        label: str | None = None,
        **options: Any,
    ) -> Axes:
        """Draw `region`, and the estimate. Pass ``ax`` to overlay."""
        points = self.region(names, statistic, level=level, **options)
        label = label or statistic or statistics_of(self._objective)[0]
        return plots.region(points, self.params[list(names)].to_numpy(), label, ax)

    def answers(self) -> Answers:
        """This fit, as a study reads it."""
        return _Answers(self, self._objective.space.for_users(np.asarray(self._solved.theta)))

    def _has_nested(self, smaller: Fitted, values: dict[str, Any]) -> bool:
        """Whether this loss, with some parameters at ``values``, is that of the smaller fit."""
        own = self._estimate()
        solved = smaller._estimate().solved
        rise = float(solved.value - own.solved.value)
        if isinstance(own.objective, SumOfLosses) and own.objective.is_restricted:
            # Each fit has its own leverages, so their plain losses are what must agree.
            estimates = smaller.params.reindex(smaller._labels).dropna().to_dict()
            theta = own.objective.space.replaced(own.solved.theta, estimates | values)
            gap = _plain_loss(own.objective, theta) - solved.value - (solved.restriction or 0.0)
        else:
            gap = own.null(values).constrained("ratio", "estimate").last_value - solved.value
        return bool(abs(gap) <= _OF_RISE * abs(rise) + _OF_SIZE * abs(own.solved.value))

    def _boundary(
        self,
        names: Sequence[str],
        directions: NDArray,
        statistic: str | None,
        level: float,
        options: dict[str, Any],
    ) -> NDArray:
        estimate = self._estimate().with_information(options.pop("information", None))
        procedure = read_procedure(estimate.objective, statistic, **options)
        tail = 1 - require_probability("level", level)

        def pvalue_at(positions: NDArray, values: NDArray) -> float:
            null = Null(estimate.objective, estimate.solved, Interest.of(space, positions), values)
            return float(_run(null, procedure).pvalue)

        space = self._objective.space
        inversion = Inversion(space, self._solved, names, procedure.statistic, pvalue_at, tail)
        return inversion.boundary(directions)


@dataclass(frozen=True)
class _Answers(Answers):
    """A parameter that the data leave without an interval has NaN, and spares the others."""

    fit: Tested
    estimates: dict[str, NDArray]

    @property
    def params(self) -> dict[str, NDArray]:
        return jax.tree.map(np.asarray, self.estimates)

    def pvalue(self, target: Target, value: float, **options: Any) -> NDArray | float:
        try:
            return self.fit.confidence(target, **options).pvalue(value)
        except FitError:
            return np.nan

    def interval(self, target: Target, level: float, **options: Any) -> tuple[float, float]:
        try:
            return self.fit.confidence(target, **options).interval(level)
        except FitError:
            return np.nan, np.nan

    def test(self, null: Mapping[str, Any], **options: Any) -> TestResult:
        return self.fit.test(null, **options)


@compiled()
def _plain_loss(objective: SumOfLosses, theta: Array) -> Array:
    return objective.unrestricted().losses(theta).sum()


def _require_enough_clusters(null: Null, procedure: Procedure) -> None:
    if not is_testable(null.solved, null.interest):
        raise FitError(
            "The clusters are too few to test that null: they must outnumber its parameters, and "
            "none may decide one of those alone. Test fewer."
        )
    if procedure.statistic.startswith("empirical") and not null.solved.scores_span:
        raise FitError(
            "An empirical likelihood needs more clusters than parameters, and no row or cluster "
            "that decides one alone. Use the default statistic."
        )


def _run(null: Null, procedure: Procedure) -> TestResult:
    result, failures = run_test(null, procedure)
    if failures and not math.isnan(result.statistic):
        message = f"{failures} of {procedure.draws} bootstrap refits failed, and are left out."
        warn(message, ConvergenceWarning)
    return jax.tree.map(float, result)
