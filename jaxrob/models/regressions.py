"""Robust regression from a formula."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from jax import Array
from jax.tree_util import Partial

from jaxrob import families, scores
from jaxrob.checks import ConvergenceWarning, require_choice, warn
from jaxrob.inference.kernels.units import Function, frequencies_of
from jaxrob.inference.setup.assembly import examples_of, with_information
from jaxrob.inference.setup.modelled import Modelled
from jaxrob.inference.setup.solving import FitParts, solve, solve_model
from jaxrob.linear.design import Design
from jaxrob.linear.left_sides import LeftSide
from jaxrob.linear.responses import Response
from jaxrob.linear.whitened import WhitenedDesign, linear_predictor
from jaxrob.models.dispersion import Dispersion
from jaxrob.models.predicting import Attempt, PredictingFit, allowing_separation
from jaxrob.models.regression_families import FAMILIES, Family
from jaxrob.numerics.arrays import TINY, PyTree
from jaxrob.numerics.precision import require_float64
from jaxrob.parameters import Space, positive
from jaxrob.scores.rules import Rule, TsallisToChoose
from jaxrob.tables.columns import ColumnLike, TableLike
from jaxrob.tables.sealing import entry_point

USUAL_EFFICIENCY = 0.9
# A normal mean has efficiency (1 + α²/(1 + 2α))^(−3/2), which spares a pilot fit.
_EXCESS = USUAL_EFFICIENCY ** (-2 / 3) - 1
NORMAL_RULE = scores.tsallis(1 + _EXCESS + np.sqrt(_EXCESS * (1 + _EXCESS)))
# A held shape is divided by this power of n/(n − p): for the variance that the coefficients take
# from the residuals, for a robust rule's closer fit, and since the fit takes that shape for known.
_SHAPE_POWER = 3
# A shape of so many times the largest count adds no variance. Rounding can stop its rise there.
_ENDLESS = 1e4
# Where the rarer outcome is scarce, a robust rule can reject a few rows and separate the others.
# So γ − 1 grows with the events for each coefficient, and may be 1 from this many on.
_EVENTS_FOR_BRIER = 15
_LEAST_POWER = 0.1


@entry_point
def regression(
    formula: str,
    data: TableLike,
    *,
    family: str = "normal",
    score: Rule | None = None,
    weights: ColumnLike = None,
    cluster: ColumnLike = None,
    information: str | None = None,
    restricted: bool = True,
) -> PredictingFit:
    """Regression by a scoring rule; by default Tsallis's, at 90% efficiency for the coefficients.

    ``family`` is "normal", which adds the parameter "sigma"; "logistic" or "binomial", for a left
    side of 0 and 1, of two labels or like ``cbind(yes, no)``; "beta_binomial"; or with a log link
    "poisson", "negative_binomial" or "gamma". Those with two parameters add "shape". By default,
    Poisson and binomial fits allow for any overdispersion that the counts show.

    ``restricted`` applies to the normal and gamma families. A formula is code, so it must not come
    from untrusted hands. The other arguments are those of `jaxrob.fit`.

    >>> from jaxrob import datasets
    >>> regression("log.light ~ log.Te", datasets.stars_cyg()).params.round(1).to_dict()
    {'Intercept': -6.7, 'log.Te': 2.7, 'sigma': 0.4}
    """
    require_float64()
    chosen = FAMILIES[require_choice("family", family, FAMILIES)]
    design = WhitenedDesign.read(
        formula, data, weights, cluster, chosen.further, takes=chosen.takes
    )
    if family == "beta_binomial" and np.max(design.trials) <= 1:
        raise ValueError(
            "family='beta_binomial' needs rows of several trials, with a left side like "
            "cbind(yes, no). Use family='logistic'."
        )
    if chosen.takes == LeftSide.SUCCESSES and not chosen.further:  # the left side says which
        chosen = FAMILIES["logistic" if design.counts is None else "binomial"]
        if np.max(design.trials) <= 1:  # which cannot vary more than their chances say
            chosen = chosen._replace(wider=None)
    rows = design.observations.data
    if np.ptp(rows["y"]) == 0 and not rows["offset"].any() and design.counts is None:
        raise ValueError(
            f"The response {design.parts.response.label!r} is constant, so there is nothing to fit."
        )

    def fit(design: WhitenedDesign) -> PredictingFit:
        return _Regression(design, chosen, score, information, restricted).fit()

    return allowing_separation(fit, design, chosen.sides(rows) if chosen.sides else None)


@dataclass(frozen=True)
class _Regression:
    """What the user asked for."""

    design: WhitenedDesign
    family: Family
    score: Rule | None
    information: str | None
    restricted: bool

    def fit(self) -> PredictingFit:
        """In the family, or else at the dispersion that counts show."""
        attempt = Attempt.of(self._solve)
        if not attempt.succeeded and self._is_separated:  # which no other family would mend
            return self._result(attempt.result())
        if self.family.narrower and not self._has_finite_shape(attempt):
            return self._at_infinite_shape() or self._result(attempt.result())
        if not self.family.wider:
            return self._result(attempt.result())
        if attempt.succeeded and not self._is_overdispersed(attempt.found):
            return self._result(attempt.result())
        is_default = self.score is None and self.information is None
        if is_default and (held := self._at_held_shape()):
            return held
        solution = attempt.result()
        follows = solution.solved.is_contradicted or solution.objective.has_empirical_variability
        # By default the wider family has had its say, and found no excess.
        if not solution.converged or (is_default and not follows):
            return self._result(solution)
        what = "The intervals allow for that" if follows else "The intervals ignore that"
        ratio = Dispersion.of(solution, self.design).ratio
        return self._result(solution, self._overdispersed(ratio, what))

    @property
    def _is_separated(self) -> bool:
        design = self.design
        if self.family.sides is None or design.separation is not None:
            return False
        return design.without_separated(self.family.sides(design.observations.data)) is not None

    def _has_finite_shape(self, attempt: Attempt[FitParts]) -> bool:
        largest = max(self.design.observations.data["y"].max(), np.max(self.design.trials))
        return attempt.succeeded and bool(attempt.found.solved.theta[-1] < _ENDLESS * largest)

    def _is_overdispersed(self, solution: FitParts) -> bool:
        contradiction = solution.solved.contradiction
        if contradiction is not None and contradiction.is_wider:
            return True
        return Dispersion.of(solution, self.design).is_significant

    def _overdispersed(self, ratio: float, what: str) -> str:
        return (
            f"The counts are overdispersed: they vary {ratio:.3g} times as much as "
            f"{self.family.name} ones. {what}. The better family is {self.family.wider!r}."
        )

    def _at_held_shape(self) -> PredictingFit | None:
        """A rule that took such counts for Poisson would reject good rows, or fit too few.

        So it scores the wider family. Its shape is held, and the parameters stay as they were.
        """
        assert self.family.wider
        wider = replace(self, family=FAMILIES[self.family.wider])
        attempt = Attempt.of(wider._solve)
        if not self._has_finite_shape(attempt):
            return None
        free = attempt.found
        theta = np.asarray(free.solved.theta)
        dispersion = Dispersion.of(free, self.design)
        shape = theta[-1] / dispersion.understatement**_SHAPE_POWER

        space, start = self.design.parameters(theta[:-1], {})
        observations = self.design.observations
        examples = examples_of(space, observations)
        model = Partial(_model, Partial(wider.family.distribution), held=(shape,))
        modelled = Modelled.of(model, "y", examples)
        rule = free.source.rule
        scored = modelled.objective(space, free.objective.units, rule)
        source = replace(
            free.source,
            title=f"{self._title}: {rule!r}",
            modelled=modelled,
            loss=scored.function,
            named=Modelled.of(self._model, "y", examples),
        )
        objective = with_information(replace(scored, has_init=False), None)
        solution = solve(objective, start, source, search=False)
        what = f"The fit allows for that, by a {wider.family.name} shape held at {shape:.3g}"
        return wider._result(solution, self._overdispersed(dispersion.ratio, what), shape)

    def _at_infinite_shape(self) -> PredictingFit | None:
        """The fit of counts that have no excess variance, if these have none."""
        assert self.family.narrower
        narrower = replace(self, family=FAMILIES[self.family.narrower])
        attempt = Attempt.of(narrower._solve)
        if not attempt.succeeded or Dispersion.of(attempt.found, self.design).is_gross:
            return None
        note = (
            f"The counts vary no more than {narrower.family.name} ones, so this is their fit, with "
            "an infinite shape."
        )
        warn(note, ConvergenceWarning)
        return narrower._result(attempt.found, note, np.inf)

    def _result(
        self, solution: FitParts, note: str | None = None, shape: float | None = None
    ) -> PredictingFit:
        """A ``shape`` is one that the solution lacks."""
        if note is not None:
            solution = solution._replace(source=replace(solution.source, notes=(note,)))
        family = self.family

        def response_of(params: pd.Series, design: Design) -> Response:
            return family.response_of(
                params if shape is None else pd.Series({"shape": shape}), design
            )

        infinite = ["shape"] if shape == np.inf else []
        return PredictingFit(solution, self.design, response_of, infinite)

    @property
    def _title(self) -> str:
        name = self.family.name
        return f"{name[0].upper()}{name[1:]} regression of {self.design.parts.response.label}"

    @property
    def _model(self) -> Function:
        return Partial(_model, Partial(self.family.distribution))

    def _default_rule(self, space: Space) -> Rule:
        if self.family is FAMILIES["normal"]:
            return NORMAL_RULE
        design = self.design
        determined = [name for name in design.names if name not in space.undetermined]
        rule = TsallisToChoose(USUAL_EFFICIENCY, determined or None)
        if self.family.takes != LeftSide.SUCCESSES:
            return rule
        observations = design.observations
        counts = frequencies_of(observations.weights) * observations.data["x"].any(axis=1)
        successes = observations.data["y"]
        events = min(counts @ successes, counts @ (design.trials - successes))
        power = np.clip(events / len(design.names) / _EVENTS_FOR_BRIER, _LEAST_POWER, 1.0)
        return replace(rule, largest=1 + float(power))

    def _solve(self) -> FitParts:
        design = self.design
        rows = design.observations.data
        linearised = self.family.linearised(rows)
        beta = design.least_squares(linearised)
        # Even an exact fit needs a start that is inside the range of a scale or a shape.
        least = max(1e-3 * np.std(linearised), TINY)
        spread = max(np.std(linearised - linear_predictor(beta, rows)), least)
        starts = {"sigma": spread, "shape": 1 + min(spread**-2, 1e6)}
        space, start = design.parameters(
            beta, {n: positive(starts[n]) for n in self.family.further}
        )

        leverages = None
        if self.restricted and self.family.is_restrictable:
            leverages = design.leverages_at(frequencies_of(design.observations.weights))
        return solve_model(
            self._title,
            self._model,
            space,
            start,
            design.observations,
            "y",
            self.score or self._default_rule(space),
            self.information,
            leverages=leverages,
            is_linear=True,
        )


def _model(
    distribution: Function, theta: Array, row: PyTree, held: tuple[Array, ...] = ()
) -> families.Distribution:
    trials = [row["trials"]] if "trials" in row else []
    return distribution(linear_predictor(theta, row), *trials, *theta[len(row["x"]) :], *held)
