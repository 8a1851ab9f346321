"""Runs every method on the data sets of every scenario."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrob.checks import require_choice, require_count, require_probability
from jaxrob.results.generation import Generator
from jaxrob.simulation.runner import Job, monte_carlos
from jaxrob.studies.applying import Application, Trials
from jaxrob.studies.contamination import draw_contaminated
from jaxrob.studies.methods import Custom, FitFunction, Interval, Question, elements, value_of
from jaxrob.studies.results import Study


@dataclass(frozen=True)
class Scenario:
    """A design and a truth to draw data from.

    Attributes:
        data: What the methods' functions fit. It gives the sizes and the covariates. Its responses
            only try the methods out, and give the truth where ``params`` is silent.
        params: True values, as in the fit's ``simulate``.
        contamination: From `shift`, `scale` or `heavy_tails`; a function of a key and the response
            that returns another; or a list of these.
        null: Values of the targets to test too, for power.
    """

    data: Any
    params: Mapping[str, Any] | None = None
    contamination: Any = None
    null: Mapping[str, float] | None = None


def run(
    scenarios: Mapping[Any, Scenario],
    methods: Mapping[str, Interval | Custom | FitFunction],
    count: int,
    *,
    targets: str | Sequence[str] | Mapping[str, Any] | None = None,
    levels: Sequence[float] = (0.9, 0.95, 0.99),
    intervals: float | None = 0.95,
    model: FitFunction | None = None,
    seed: int = 0,
    checkpoint: str | os.PathLike | None = None,
) -> Study:
    """Apply each method to the same ``count`` data sets from each scenario.

    Args:
        scenarios: By name.
        methods: By name: `Interval`, `Test` or `Custom`. A bare function stands for an `Interval`.
        count: The number of replicates.
        targets: Parameters' names, or a dict of functions of the parameters. By default, all.
        levels: At which to report coverage, size and power. They come from p-values.
        intervals: The level of the intervals whose length is reported. None is faster.
        model: The function whose fit draws the data; by default the first method that
            returns a jaxrob fit of the scenario's own responses.
        seed: Scenarios share their random numbers, which sharpens comparisons.
        checkpoint: A file to keep finished replicates in, and to resume from.
    """
    require_count(count)
    levels = [require_probability("levels", level) for level in np.ravel(levels).tolist()]
    if not isinstance(scenarios, Mapping) or not all(
        isinstance(scenario, Scenario) for scenario in scenarios.values() or [None]
    ):
        raise ValueError(
            "scenarios must be a dict of them by name, like {'clean': Scenario(data)}."
        )
    if not isinstance(methods, Mapping) or not methods:
        raise ValueError("methods must be a dict of them by name, like {'robust': fit_function}.")
    chosen = {n: m if isinstance(m, Interval | Custom) else Interval(m) for n, m in methods.items()}
    fitters = [method.fit for method in chosen.values() if isinstance(method, Interval)]
    if not (model or fitters) or not all(map(callable, fitters)):
        raise ValueError(
            "A study needs a function that fits a scenario's data, like lambda data: "
            "models.regression('y ~ x', data), as a method or as model=."
        )
    applications = {}
    jobs = {}
    # Scenarios with the same data share their fits, and one compiled program.
    for data in {id(scenario.data): scenario.data for scenario in scenarios.values()}.values():
        trials = Trials(data, fitters, model)
        alike = {name: scenario for name, scenario in scenarios.items() if scenario.data is data}
        draws = []
        for name, scenario in alike.items():
            generator = trials.results[trials.model].generator(scenario.params)
            question = _ask(targets, generator, scenario.null or {}, intervals)
            applications[name] = Application(chosen, trials, question)
            draws.append(functools.partial(draw_contaminated, generator, scenario.contamination))
        for index, name in enumerate(alike):
            jobs[name] = _job(draws, index, applications[name])
    results = monte_carlos(jobs, count, seed, checkpoint)
    for name, application in applications.items():
        application.warn_of_errors(name)
    questions = {name: applications[name].question for name in scenarios}
    in_python = [name for name in chosen if any(name in a.blanks for a in applications.values())]
    return Study(results, questions, list(chosen), levels, in_python)


def _ask(
    targets: Any, generator: Generator, null: Mapping[str, float], level: float | None
) -> Question:
    every = generator.labels or list(elements(generator.truth))
    targets = [targets] if isinstance(targets, str) else targets or every
    targets = dict(targets) if isinstance(targets, Mapping) else {name: name for name in targets}
    truth = {label: float(value_of(target, generator.truth)) for label, target in targets.items()}
    for label in null:
        require_choice("A name in null", label, targets)
    return Question(targets, truth, null, level and require_probability("intervals", level))


def _as_program_argument(index: int) -> Array:
    """A plain number would be written into the program, and each scenario would compile its own."""
    return jnp.asarray(np.array([index]))[0]


def _job(draws: Sequence[Callable[[Array], Any]], index: int, application: Application) -> Job:
    def replicate(key: Array) -> Any:
        y = jax.lax.switch(_as_program_argument(index), draws, key)
        outcomes = application.analyse(y)
        return (outcomes, y) if application.needs_python else outcomes

    finish = application.finish if application.needs_python else None
    return Job(replicate, finish, application.is_revised)
