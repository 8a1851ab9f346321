"""Runs a traced program in NumPy, which on small data ends long before XLA could compile it.

A `Routine` is a flat list of operations on numbered slots. Calls are written out, what is constant
is worked out once, and what is repeated or never used is left out.
"""

import operator
import time
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval
from numpy.typing import NDArray

from jaxrob.numerics.programs.operations import Operation, operation_for

_LARGEST_ARRAY = 2**19  # elements; with more, the arithmetic outweighs the wait for the compiler
_UNCHANGED = ("copy", "optimization_barrier", "stop_gradient")
CALLS = {
    "checkpoint": "jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
    "eval_jaxpr": "call_jaxpr",
    "jit": "jaxpr",
}
_DEADLINE = ContextVar[float]("deadline")


class _Step(NamedTuple):
    operation: Operation
    inputs: tuple[int, ...]
    outputs: int | slice  # a slice where the operation returns a list


@dataclass(frozen=True)
class Routine:
    """A function of arrays, which returns a list of them."""

    slots: list[Any]  # with the constants in place; the arguments come first
    steps: list[tuple[Operation, Callable[[list[Any]], Any], int | slice]]
    results: list[int]
    size: int  # the number of operations, with those in its loops and branches

    @classmethod
    def of(cls, jaxpr: Any) -> Routine:
        """Raises `NotImplementedError` for a program that has to be compiled."""
        if jaxpr.effects:  # which must not happen twice if it runs out of time
            raise NotImplementedError("effects")
        with np.errstate(all="ignore"):
            return _routine(partial_eval.lower_jaxpr2(jaxpr) if jaxpr.is_high else jaxpr)

    def within(self, seconds: float, arguments: Sequence[NDArray]) -> list[NDArray]:
        """Raises `TimeoutError` once its loops have taken that long."""
        with _DEADLINE.set(time.perf_counter() + seconds), np.errstate(all="ignore"):
            return self(*arguments)

    def __call__(self, *arguments: NDArray) -> list[NDArray]:
        if time.perf_counter() > _DEADLINE.get():
            raise TimeoutError
        slots = self.slots.copy()
        slots[: len(arguments)] = arguments
        for operation, inputs_from, outputs in self.steps:
            slots[outputs] = operation(*inputs_from(slots))
        return [slots[place] for place in self.results]


def _routine(jaxpr: Any) -> Routine:
    writer = _Writer(len(jaxpr.invars))
    results = writer.call(jaxpr, range(len(jaxpr.invars)))
    needed = set(results)
    steps = []
    size = 0
    for operation, inputs, outputs in reversed(writer.steps):
        written = range(outputs.start, outputs.stop) if isinstance(outputs, slice) else [outputs]
        if not needed.isdisjoint(written):
            needed.update(inputs)
            steps.append((operation, _getter(inputs), outputs))
            size += 1 + sum(part.size for part in _inner_routines(operation))
    slots = [value if place in needed else None for place, value in enumerate(writer.slots)]
    return Routine(slots, steps[::-1], results, size)


def _getter(places: tuple[int, ...]) -> Callable[[list[Any]], Any]:
    """Of the values at those places, always as a sequence."""
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def _inner_routines(operation: Operation) -> list[Routine]:
    parts = operation.args if isinstance(operation, partial) else ()
    return [part for part in parts if isinstance(part, Routine)]


class _Writer:
    """Writes out a jaxpr. Its methods take and return the places of values."""

    def __init__(self, arguments: int) -> None:
        self.slots: list[Any] = [None] * arguments
        self.steps: list[_Step] = []
        self._known: dict[Any, Any] = {}  # the places of what has been written already

    def call(self, jaxpr: Any, arguments: Sequence[int]) -> list[int]:
        places = dict(zip(jaxpr.invars, arguments, strict=True))
        for variable, value in zip(jaxpr.constvars, jaxpr.consts, strict=True):
            places[variable] = self._constant(value, variable.aval)

        def place_of(atom: Any) -> int:
            is_literal = isinstance(atom, core.Literal)
            return self._constant(atom.val, atom.aval) if is_literal else places[atom]

        for equation in jaxpr.eqns:
            outputs = self._equation(equation, tuple(map(place_of, equation.invars)))
            places.update(zip(equation.outvars, outputs, strict=True))
        return list(map(place_of, jaxpr.outvars))

    def _constant(self, value: Any, aval: Any) -> int:
        _require_plain(aval)
        value = np.asarray(value, aval.dtype)[()]
        key = value.dtype, value.shape, value.tobytes()
        if key not in self._known:
            self._known[key] = len(self.slots)
            self.slots.append(value)
        return self._known[key]

    def _equation(self, equation: Any, inputs: tuple[int, ...]) -> Sequence[int]:
        name = equation.primitive.name
        options = equation.params
        for variable in equation.outvars:
            _require_plain(variable.aval)
        if name in _UNCHANGED or not equation.outvars:
            return inputs[: len(equation.outvars)]
        if name == "convert_element_type" and equation.invars[0].aval.dtype == options["new_dtype"]:
            return inputs
        if name in CALLS:
            return self.call(options[CALLS[name]], inputs)
        if name == "custom_linear_solve":
            counts = options["const_lengths"]
            own = inputs[counts.matvec + counts.vecmat :][: counts.solve]
            return self.call(options["jaxprs"].solve, own + inputs[sum(counts) :])
        if name == "platform_index" and None in options["platforms"]:  # the plainest branch
            return [self._constant(options["platforms"].index(None), equation.outvars[0].aval)]
        if name == "cond" and self.slots[inputs[0]] is not None:
            return self.call(options["branches"][self.slots[inputs[0]]], inputs[1:])
        if name in _CONTROL:
            return self._step(_CONTROL[name](equation), equation, inputs)

        key = name, inputs, *options.values()
        if key not in self._known:
            self._known[key] = self._operation(equation, inputs)
        return self._known[key]

    def _operation(self, equation: Any, inputs: tuple[int, ...]) -> Sequence[int]:
        operation = operation_for(equation)
        values = [self.slots[place] for place in inputs]
        if any(value is None for value in values):
            return self._step(operation, equation, inputs)
        results = operation(*values)
        first = len(self.slots)
        self.slots += results if equation.primitive.multiple_results else [results]
        return range(first, len(self.slots))

    def _step(self, operation: Operation, equation: Any, inputs: tuple[int, ...]) -> range:
        places = range(len(self.slots), len(self.slots) + len(equation.outvars))
        self.slots += [None] * len(places)
        is_list = equation.primitive.multiple_results
        self.steps.append(
            _Step(operation, inputs, slice(places.start, places.stop) if is_list else places.start)
        )
        return places


def _require_plain(aval: Any) -> None:
    """Random keys, complex numbers, and large arrays are left to XLA."""
    is_real = isinstance(aval.dtype, np.dtype) and aval.dtype.kind in "biuf"
    if not is_real or aval.size > _LARGEST_ARRAY:
        raise NotImplementedError(str(aval))


def _branch(*branches_and_inputs: Any, count: int) -> list[NDArray]:
    which, *inputs = branches_and_inputs[count:]
    return branches_and_inputs[min(max(which, 0), count - 1)](*inputs)


def _cond(equation: Any) -> Operation:
    branches = equation.params["branches"]
    return partial(_branch, *map(_routine, branches), count=len(branches))


def _while(equation: Any) -> Operation:
    options = equation.params
    parts = _routine(options["cond_jaxpr"]), _routine(options["body_jaxpr"])
    return partial(_repeat, *parts, options["cond_nconsts"], options["body_nconsts"])


def _repeat(goes_on: Routine, body: Routine, first: int, second: int, *inputs: NDArray) -> Any:
    for_test = inputs[:first]
    for_body = inputs[first : first + second]
    state: Sequence[NDArray] = inputs[first + second :]
    while (is_running := goes_on(*for_test, *state)[0]).any():
        new = body(*for_body, *state)
        if is_running.ndim:  # under vmap, each lane stops by itself
            pairs = zip(new, state, strict=True)
            new = [np.where(is_running.T, one.T, old.T).T for one, old in pairs]
        state = new
    return state


def _scan(equation: Any) -> Operation:
    options = equation.params
    fixed, carried, _ = options["ft_in"].update(equation.invars).unpack()
    stacks = [(one.aval.shape, one.aval.dtype) for one in equation.outvars[len(carried) :]]
    order = range(options["length"])[:: -1 if options["reverse"] else 1]
    return partial(_scanned, _routine(options["jaxpr"]), len(fixed), len(carried), order, stacks)


def _scanned(
    body: Routine, fixed: int, carried: int, order: range, stacks: list[Any], *inputs: NDArray
) -> list[NDArray]:
    state: Sequence[NDArray] = inputs[fixed : fixed + carried]
    results = [np.empty(shape, dtype) for shape, dtype in stacks]
    for i in order:
        outputs = body(*inputs[:fixed], *state, *(one[i] for one in inputs[fixed + carried :]))
        state = outputs[:carried]
        for result, output in zip(results, outputs[carried:], strict=True):
            result[i] = output
    return [*state, *results]


_CONTROL: dict[str, Callable[[Any], Operation]] = {"cond": _cond, "scan": _scan, "while": _while}
