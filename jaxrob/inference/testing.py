"""A fit's tests, and the intervals and regions that come from inverting them."""

import warnings
from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxrob.inference import references
from jaxrob.inference.checks import ConvergenceWarning, FitError, require_probability
from jaxrob.inference.confidence import ProfileWarning
from jaxrob.inference.fitted import Fitted
from jaxrob.inference.hypotheses import Null, is_testable
from jaxrob.inference.references import Method, TestResult
from jaxrob.report import plots

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DIRECTIONS = 48
_LONGEST_BOUNDED = 25.0  # on a log or logit scale
_REACHES = 0.7 * 1.45 ** np.arange(20)  # in units of the Wald region's radius


class Tested(Fitted):
    """Estimates that can be tested."""

    def test(
        self,
        null: Mapping[str, Any],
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
            null: Values by name.
            statistic: "invariant", the default; "score", "wald", "ratio", "first_moment",
                "satterthwaite" or "chandler_bate"; or by empirical likelihood "empirical",
                "empirical_first_moment" or "empirical_invariant".
            information: Another kind of K and J than the fit's.
            at: Where they are taken: at the "estimate" or the "null".
            reference: "chi2"; "F", the default with an empirical J; "resampled", the default for
                the "empirical" statistic; or "bootstrap".
            count: The draws of those last two.
            seed: Of those draws.
        """
        estimate = self._estimate().with_information(information)
        method = Method.read(estimate.objective, statistic, at, reference, count, seed)
        hypothesis = estimate.null(null)
        result = _run(hypothesis, method)
        if np.isnan(result.pvalue):
            _require_enough_clusters(hypothesis, method)
            raise FitError(
                "The loss has no minimum under that null, or K is not positive there. Try "
                "statistic='wald', with at='estimate'."
            )
        return result

    def tests(
        self, null: Mapping[str, Any], statistics: Sequence[str] | None = None, **options: Any
    ) -> pd.DataFrame:
        """Every statistic side by side, with the options of `test`. One that fails is NaN."""
        estimate = self._estimate().with_information(options.pop("information", None))
        hypothesis, rows = estimate.null(null), {}
        for name in statistics or references.offered(estimate.objective):
            method = Method.read(estimate.objective, name, **options)
            where = "" if name == "empirical" else method.at
            rows[name] = (*_run(hypothesis, method), where, method.reference)
        columns = [*TestResult._fields, "at", "reference"]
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
        values = dict.fromkeys(lacking.difference(self._labels[list(named)]), 0.0) | {
            **(null or {})
        }
        lowest = self._estimate().null(values).constrained("ratio", "estimate").last_value
        ratio = 2 * float(lowest - self._solved.value)
        rise = float(restricted._estimate().solved.value - self._solved.value)
        if not abs(ratio / 2 - rise) <= 1e-6 * abs(rise) + 1e-9 * abs(self._solved.value):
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
        ax: "Axes | None" = None,
        label: str | None = None,
        **options: Any,
    ) -> "Axes":
        """Draw `region`, and the estimate. Pass ``ax`` to overlay."""
        points = self.region(names, statistic, level=level, **options)
        label = label or statistic or references.offered(self._objective)[0]
        return plots.region(points, self.params[list(names)].to_numpy(), label, ax)

    def _boundary(
        self,
        names: Sequence[str],
        directions: NDArray,
        statistic: str | None,
        level: float,
        options: dict[str, Any],
    ) -> NDArray:
        """Go out along each direction, which is in standard errors on the unconstrained scale."""
        from scipy.optimize import brentq
        from scipy.special import chdtri

        estimate = self._estimate().with_information(options.pop("information", None))
        method, space = Method.read(estimate.objective, statistic, **options), self._objective.space
        tail, eta = 1 - require_probability("level", level), space.reported(self._solved.eta)
        positions = np.array([space.position(name) for name in names])
        slopes = (space.constrain(eta + 1e-6 * space.bounded) - space.constrain(eta)) / 1e-6
        slopes = np.where(space.bounded, slopes, 1.0)[positions]
        contrasts = np.asarray(space.contrasts)[positions] / slopes[:, None]
        spread = contrasts @ self._solved.covariance @ contrasts.T
        steps = directions @ np.linalg.cholesky(spread).T * np.sqrt(chdtri(len(names), tail))

        def point(step: NDArray) -> NDArray:
            moved = eta.copy()
            moved[positions] += step
            with np.errstate(over="ignore"):
                return space.constrain(moved)[positions]

        def excess(reach: float, step: NDArray) -> float:
            """On the normal scale, where it is nearly linear."""
            null = Null(estimate.objective, estimate.solved, positions, point(reach * step))
            pvalue = _run(null, method).pvalue if reach else 1.0
            if np.isnan(pvalue):
                raise FitError(f"The test fails at {point(reach * step)}. Try another statistic.")
            quantile = NormalDist().inv_cdf
            return quantile(tail / 2) - quantile(max(float(pvalue), 1e-15) / 2)

        def crossing(step: NDArray) -> NDArray:
            inner = 0.0
            for reach in _REACHES:
                if np.abs(reach * step * space.bounded[positions]).max() > _LONGEST_BOUNDED:
                    break
                if excess(reach, step) > 0:
                    return point(brentq(excess, inner, reach, args=(step,), xtol=1e-7) * step)
                inner = reach
            message = (
                f"The {method.statistic} test never rejects on one side of {', '.join(names)}."
            )
            warnings.warn(message, ProfileWarning, stacklevel=4)
            return point(np.where(step == 0, 0.0, np.copysign(np.inf, step)))

        return np.array([crossing(step) for step in steps])


def _require_enough_clusters(null: Null, method: Method) -> None:
    if not is_testable(null.solved, null.interest):
        raise FitError(
            "The clusters are too few to test that null: they must outnumber its parameters, and "
            "none may decide one of those alone. Test fewer."
        )
    if method.statistic.startswith("empirical") and not null.solved.scores_span:
        raise FitError(
            "An empirical likelihood needs more clusters than parameters, and no row or cluster "
            "that decides one alone. Use the default statistic."
        )


def _run(null: Null, method: Method) -> TestResult:
    result, failures = references.test(null, method)
    if failures and not np.isnan(result.statistic):
        message = f"{failures} of {method.draws} bootstrap refits failed, and are left out."
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    return TestResult(*map(float, result))
