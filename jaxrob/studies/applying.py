"""How each method meets a scenario's data sets: in the compiled batch, or one by one in Python."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxrob.checks import ConvergenceWarning, warn
from jaxrob.numerics.arrays import PyTree
from jaxrob.numerics.tracing import trace
from jaxrob.results.answers import Answers
from jaxrob.results.base import Replicable
from jaxrob.results.generation import Replication
from jaxrob.studies.methods import Custom, FitFunction, Interval, Outcomes, Question
from jaxrob.studies.placing import NotFound, Placing
from jaxrob.studies.reading import outcomes_of
from jaxrob.tables.columns import TableLike
from jaxrob.tables.sealing import plain_fit


class Trials:
    """What each function makes of one scenario's own data, and the model that draws from them."""

    def __init__(
        self, data: TableLike, functions: Sequence[FitFunction], model: FitFunction | None
    ) -> None:
        self.data = data
        self.results: dict[FitFunction, Any] = {}
        self.plain: set[FitFunction] = set()  # those that only hand their data to a fit
        for function in dict.fromkeys([*functions, model] if model else functions):
            fit = plain_fit(function, data)
            if fit is not None:
                self.plain.add(function)
            self.results[function] = function(Placing.copy_of(data)) if fit is None else fit
        self.model = self._choose_model([model] if model else functions)

    def is_batched(self, function: FitFunction) -> bool:
        """Whether refitting its fit is the same as calling it on each data set."""
        if function not in self.plain:
            return False
        own = self.replication(function)
        model = self.replication(self.model)
        if not own.is_repeatable or own.is_weighted_by_response or not own.has_scale_of(model):
            return False
        if self.model in self.plain:
            return own.has_outcomes_of(model)
        # The model may have changed a few of its responses, so compare where they came from.
        try:
            ours = self._placing_of(function).places
            theirs = self.placing.places
        except NotFound:
            return False
        return len(ours) == len(theirs) and all(map(np.array_equal, ours, theirs, strict=True))

    def replication(self, function: FitFunction) -> Replication:
        """What a study needs to know of a function's fit."""
        return self.results[function].replication()

    @functools.cached_property
    def placing(self) -> Placing:
        """Makes the data set for some drawn outcomes."""
        try:
            return self._placing_of(self.model)
        except NotFound:
            raise ValueError(
                "A method that runs in Python needs each simulated data set, but the model's "
                "responses cannot be found in the scenario's data. Give model= a function that "
                "fits those data as they are."
            ) from None

    def _placing_of(self, model: FitFunction) -> Placing:
        return Placing.find(self.data, self.replication(model), lambda d: model(d).replication())

    def _choose_model(self, candidates: Sequence[FitFunction]) -> FitFunction:
        """The first fit whose responses are the data's own, so that drawn ones can replace them."""
        for function in candidates:
            if not isinstance(self.results[function], Replicable):
                continue
            if self.replication(function).is_drawable:
                try:
                    if function not in self.plain:
                        self._placing_of(function)
                    return function
                except NotFound:
                    pass
        raise ValueError(
            "A study needs a jaxrob fit of the scenario's data as they are, to draw the responses. "
            "Its left side may be arithmetic, but cannot summarise or clip them. Give one like "
            "model=lambda data: models.regression('y ~ x', data)."
        )


@dataclass
class Application:
    """The methods of a study, in one scenario."""

    methods: Mapping[str, Interval | Custom]
    trials: Trials
    question: Question
    errors: dict[str, str] = field(default_factory=dict)  # the first that each method raised

    def __post_init__(self) -> None:
        self.batched = {name for name, method in self.methods.items() if self._is_batched(method)}
        # A fit of separated data gives a part of its results, where its refit gives none.
        self.retried = {
            name
            for name in self.batched
            if isinstance(method := self.methods[name], Interval)
            and method.search
            and self.trials.replication(method.fit).may_separate
        }
        self.blanks = {n: self._blank(n) for n in self.methods if n not in self.batched}

    @property
    def needs_python(self) -> bool:
        """Whether `finish` has anything to do."""
        return bool(self.blanks or self.retried)

    @property
    def is_revised(self) -> bool:
        """Whether an earlier release gave other results in a few replicates of some method."""
        if self.blanks:
            return True
        fits = [method.fit for method in self.methods.values() if isinstance(method, Interval)]
        return any(self.trials.replication(fit).is_revised for fit in fits)

    def analyse(self, y: PyTree) -> list[Outcomes]:
        """The compiled part of one replicate. A method that runs in Python is left blank."""

        @functools.cache
        def refit(function: FitFunction, search: bool) -> Answers:
            return self.trials.replication(function).refit(y, search)

        def outcomes(name: str, method: Interval | Custom) -> Outcomes:
            if name not in self.batched:
                return self.blanks[name]
            given = y if isinstance(method, Custom) else refit(method.fit, method.search)
            return method.analyse(given, self.question)

        return [outcomes(name, method) for name, method in self.methods.items()]

    def finish(self, chunk: tuple[list[Outcomes], Any]) -> list[Outcomes]:
        """Fill in the blanks of some replicates, from their drawn outcomes."""
        results, drawn = jax.tree.map(np.array, chunk)
        # What runs in Python has NaN so far, like what failed.
        missing: dict[str, Any] = {
            name: np.isnan(jax.tree.leaves(columns)).any(axis=0)
            for name, columns in zip(self.methods, results, strict=True)
            if name in self.blanks or name in self.retried
        }
        by_name = dict(zip(self.methods, results, strict=True))
        for row in np.flatnonzero(np.any(list(missing.values()), axis=0)):
            y = jax.tree.map(lambda leaf, row=row: leaf[row], drawn)
            # Methods with the same function share its result.
            fit = functools.cache(lambda function, y=y: function(self.trials.placing(y)))
            for name in (name for name, rows in missing.items() if rows[row]):
                for label, outputs in self._attempt(name, y, fit).items():
                    for output, column in by_name[name].get(label, {}).items():
                        column[row] = outputs.get(output, np.nan)
        return results

    def _attempt(self, name: str, y: PyTree, fit: Callable[[FitFunction], Any]) -> Outcomes:
        """A method that raises an error has failed in that replicate."""
        try:
            with warnings.catch_warnings(action="ignore"):
                return self._in_python(self.methods[name], y, fit)
        except Exception as error:
            if name in self.blanks:
                self.errors.setdefault(name, f"{type(error).__name__}: {error}")
            return {}

    def warn_of_errors(self, scenario: Any) -> None:
        """The table counts them, and this says what they were."""
        for name, error in self.errors.items():
            message = f"In {scenario!r}, {name!r} raised errors, which count as failures. {error}"
            warn(message, ConvergenceWarning)

    def _in_python(
        self, method: Interval | Custom, y: PyTree, fit: Callable[[FitFunction], Any]
    ) -> Outcomes:
        if isinstance(method, Custom):
            return method.analyse(jax.tree.map(np.array, y), self.question, np)
        return outcomes_of(fit(method.fit), method, self.question)

    def _blank(self, name: str) -> Outcomes:
        """NaN for each output that the method gives on the scenario's own data."""
        method = self.methods[name]
        trials = self.trials
        own = trials.replication(trials.model).outcomes
        try:
            with warnings.catch_warnings(action="ignore"):
                found = self._in_python(method, own, trials.results.__getitem__)
        except ValueError as error:
            raise ValueError(
                f"The method {name!r} fails on its scenario's data. {error}"
            ) from error
        if isinstance(method, Interval):
            trials.placing(own)  # to fail now, and not in each replicate
        nan: Any = np.float64("nan")
        return {label: dict.fromkeys(outputs, nan) for label, outputs in found.items()}

    def _is_batched(self, method: Interval | Custom) -> bool:
        if isinstance(method, Interval):
            return self.trials.is_batched(method.fit)
        try:
            own = self.trials.replication(self.trials.model).outcomes
            trace(lambda y: method.analyse(y, self.question), own)
        except Exception:  # as when it calls NumPy or SciPy; a real fault shows in Python too
            return False
        return True
