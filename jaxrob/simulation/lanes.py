"""``jax.vmap`` for an accelerator, in which items that have finished a loop do no more of it.

Under ``vmap`` every item takes as many steps as the slowest, and runs both branches of a `cond`.
Here a branch runs only if some item takes it. Once few items are left in a loop, they go through
a few *lanes*, and each that finishes gives its lane to one that is waiting.

Each function below is written for one item, and is told whether that item ``is_wanted``.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap
from jax.extend import core

from jaxrob.numerics.arrays import PyTree
from jaxrob.numerics.fingerprints import has_any_of
from jaxrob.numerics.programs.interpreter import CALLS
from jaxrob.numerics.select import choose, only_if

# Each width is another copy of a loop's body to compile, so there are only two.
_NARROWING = 32
_FEWEST_LANES = 8
_LEAST_BUSY = 0.5  # the share of all the items that must go on, for a step to take them all

type Values = list[Any]


def side_by_side(function: Callable[[PyTree], PyTree], items: PyTree) -> PyTree:
    """``function`` of each item along the first axis. The result has no derivatives."""
    one = jax.tree.map(lambda leaf: leaf[0], items)
    program, shape = jax.make_jaxpr(function, return_shape=True)(one)
    evaluate = functools.partial(_evaluate, program, jnp.array(True))
    results = jax.vmap(evaluate)(jax.tree.leaves(items))
    return jax.tree.unflatten(jax.tree.structure(shape), results)


def _evaluate(program: Any, is_wanted: Array, arguments: Values) -> Values:
    known = dict(zip(program.all_invars, [*program.consts, *arguments], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else known[atom]

    for equation in program.eqns:
        results = _apply(equation, is_wanted, list(map(read, equation.invars)))
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, program.outvars))


def _apply(equation: Any, is_wanted: Array, inputs: Values) -> Values:
    primitive = equation.primitive
    options = equation.params
    if primitive.name == "while":
        return _loop(equation, is_wanted, inputs)
    if primitive.name == "cond" and "branches_platforms" not in options:
        return _branch(equation, is_wanted, inputs)
    if primitive.name in CALLS and has_any_of(options[CALLS[primitive.name]], {"while", "cond"}):
        return _evaluate(options[CALLS[primitive.name]], is_wanted, inputs)
    with equation.ctx.manager:
        results = primitive.bind(*inputs, **primitive.get_bind_params(options))
    return results if primitive.multiple_results else [results]


def _branch(equation: Any, is_wanted: Array, inputs: Values) -> Values:
    index, *arguments = inputs
    results = [jnp.zeros(atom.aval.shape, atom.aval.dtype) for atom in equation.outvars]
    for place, branch in enumerate(equation.params["branches"]):
        is_taken = is_wanted & (index == place)
        results = only_if(
            is_taken, functools.partial(_evaluate, branch, is_taken, arguments), results
        )
    return results


def _loop(equation: Any, is_wanted: Array, inputs: Values) -> Values:
    options = equation.params
    for_test = options["cond_nconsts"]
    constants = for_test + options["body_nconsts"]

    def test(fixed: Values, state: Values) -> Array:
        return _evaluate(options["cond_jaxpr"], jnp.array(True), fixed[:for_test] + state)[0]

    def body(goes_on: Array, fixed: Values, state: Values) -> Values:
        return _evaluate(options["body_jaxpr"], goes_on, fixed[for_test:] + state)

    @custom_vmap
    def loop(is_wanted: Array, fixed: Values, state: Values) -> Values:
        return equation.primitive.bind(*fixed, *state, **options)

    loop.def_vmap(functools.partial(_loop_in_lanes, test, body))
    return loop(is_wanted, inputs[:constants], inputs[constants:])


def _loop_in_lanes(
    test: Callable[..., Array],
    body: Callable[..., Values],
    count: int,
    is_batched: Any,
    *inputs: Any,
) -> tuple[Values, list[bool]]:
    """The loop for all ``count`` items at once."""
    is_wanted, fixed, state = inputs
    _, is_own, has_own_start = is_batched
    axes = [0 if own else None for own in is_own]
    test = jax.vmap(test, (axes, 0))
    body = jax.vmap(body, (0, axes, 0))
    state = [
        part if own else jnp.broadcast_to(part, (count, *jnp.shape(part)))
        for part, own in zip(state, has_own_start, strict=True)
    ]
    width = count // _NARROWING

    def step_all(carry: tuple[Array, Values]) -> tuple[Array, Values]:
        goes_on, state = carry
        state = jax.vmap(choose)(goes_on, body(goes_on, fixed, state), state)
        return goes_on & test(fixed, state), state

    def step_some(carry: tuple[Array, Values]) -> tuple[Array, Values]:
        # A lane with no item reads the last one, and its results are dropped.
        (items,) = jnp.nonzero(carry[0], size=width, fill_value=count)

        def take(part: Array) -> Array:
            return part.at[items].get(mode="clip")

        own = [take(part) if own else part for part, own in zip(fixed, is_own, strict=True)]
        some = body(items < count, own, list(map(take, carry[1])))
        new = test(own, some), some
        return jax.tree.map(lambda old, part: old.at[items].set(part, mode="drop"), carry, new)

    carry = is_wanted & test(fixed, state), state
    if width < _FEWEST_LANES:
        carry = jax.lax.while_loop(lambda c: c[0].any(), step_all, carry)
    else:
        carry = jax.lax.while_loop(lambda c: c[0].sum() >= _LEAST_BUSY * count, step_all, carry)
        carry = jax.lax.while_loop(lambda c: c[0].any(), step_some, carry)
    return carry[1], [True] * len(state)
