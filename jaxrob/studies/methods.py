"""What a study does with each data set."""

from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxrob.checks import require_choice
from jaxrob.numerics.arrays import PyTree
from jaxrob.parameters import Space, flattened_names
from jaxrob.parameters.space import Block
from jaxrob.results.answers import Answers

# From a data set to a fit, or to another result that names targets.
FitFunction = Callable[[Any], Any]
Outcome = dict[str, Array]  # some of OUTPUTS
Outcomes = dict[str, Outcome]  # by target
OUTPUTS = ("estimate", "pvalue", "null_pvalue", "lower", "upper")


class Question(NamedTuple):
    """What is asked of every method in a scenario."""

    targets: dict[str, Any]  # by label: a parameter's name, or a function of the parameters
    truth: dict[str, Any]  # of each target
    null: Mapping[str, Any]
    level: float | None  # of the intervals, if they are wanted


class Interval:
    """Estimates each target, and tests it alone.

    Args:
        fit: Any function of a data set, like ``lambda data: jaxrob.fit_mixed(formula, data)``.
            Methods with the same function share each of its results.
        search: False takes the minimum that the scenario's estimate leads to, as in `Fit.refit`.
            It has no effect on a method that runs in Python.
        options: ``pivot``, ``scale``, ``nu`` and ``reference``, as in `Fit.confidence`.
    """

    def __init__(self, fit: FitFunction, *, search: bool = True, **options: Any) -> None:
        self.fit = fit
        self.search = search
        self.options = options

    def analyse(self, estimate: Answers, question: Question) -> Outcomes:
        """An outcome for each target. A variance component has only its estimate."""
        components = estimate.components
        outcomes = {}
        for label, target in question.targets.items():
            outcome = outcomes[label] = {"estimate": value_of(target, estimate.params | components)}
            if target in components or (components and callable(target)):
                continue
            outcome["pvalue"] = estimate.pvalue(target, question.truth[label], **self.options)
            if label in question.null:
                outcome["null_pvalue"] = estimate.pvalue(
                    target, question.null[label], **self.options
                )
            if question.level is not None:
                ends = estimate.interval(target, question.level, **self.options)
                outcome |= {"lower": ends[0], "upper": ends[1]}
        return outcomes


class Test(Interval):
    """Tests all the targets together, with the ``statistic`` and options of `Fit.test`."""

    __test__ = False  # for pytest

    def __init__(
        self, fit: FitFunction, statistic: str | None = None, *, search: bool = True, **options: Any
    ) -> None:
        chosen = {} if statistic is None else {"statistic": statistic}
        super().__init__(fit, search=search, **chosen, **options)

    def analyse(self, estimate: Answers, question: Question) -> Outcomes:
        """One outcome, named by all the targets."""
        if any(map(callable, question.targets.values())):
            raise ValueError(
                "A Test takes parameters as its targets. For a function, use Interval."
            )

        def pvalue(values: Mapping[str, Any]) -> Any:
            named = {question.targets[label]: value for label, value in values.items()}
            return estimate.test(named, **self.options).pvalue

        outcome = {"pvalue": pvalue(question.truth)}
        if question.null:
            outcome["null_pvalue"] = pvalue({**question.truth, **question.null})
        return {", ".join(question.targets): outcome}


class Custom:
    """Your own function of the simulated response, and of the targets' true values.

    ``function(y, truth)`` returns, for each target, a dict with some of "estimate", "pvalue" (at
    the truth), "null_pvalue", "lower" and "upper". A NaN counts as a failure. It is compiled if JAX
    can trace it, and must then be pure. Otherwise it is called with NumPy arrays.
    """

    def __init__(self, function: Callable[[Any, dict[str, Any]], Mapping[str, Outcome]]) -> None:
        self.function = function

    def analyse(self, y: PyTree, question: Question, xp: ModuleType = jnp) -> Outcomes:
        """The function's outcomes, checked."""
        return checked(self.function(y, question.truth), question, xp)


def checked(
    outcomes: Mapping[str, Mapping[str, Any]], question: Question, xp: ModuleType
) -> Outcomes:
    """A user's outcomes, as single numbers of NumPy or JAX."""
    return {
        require_choice("A target of a method", label, question.targets): {
            require_choice("Its output", name, OUTPUTS): xp.asarray(value, float).reshape(())
            for name, value in outcome.items()
        }
        for label, outcome in outcomes.items()
    }


def value_of(target: Any, params: dict[str, Any]) -> Any:
    """A function of the parameters, or the one with a name like "a" or "b[0]"."""
    if callable(target):
        return target(params)
    values = elements(params)
    return values[require_choice("A target", target, values)]


def elements(params: dict[str, Any]) -> dict[str, Any]:
    """Each number among the parameters, by its label."""
    params = flattened_names(params)
    blocks = tuple(Block((name,), jnp.shape(value)) for name, value in params.items())
    numbers = (number for value in params.values() for number in value.ravel())
    return dict(zip(Space(blocks, (), ()).labels, numbers, strict=True))
