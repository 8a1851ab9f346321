"""What tells one traced program from another. Its text alone leaves some things out."""

import pickle
import re
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

# The primitives with a derivative rule of their own, and the parameter that holds it.
_RULES = {"custom_jvp_call": "jvp_jaxpr_fun", "custom_vjp_call": "bwd"}
_CALLBACKS = ("debug_callback", "debug_print", "io_callback", "pure_callback")
_ORDERS = 3  # of derivatives that a kernel takes: K is the second, and has a derivative itself
# The rules in these folders read no outer variable, and do not change while a process runs.
_FIXED_CODE = (str(Path(jax.__file__).parent), str(Path(__file__).parent.parent))
# Except that these of JAX's modules wrap their caller's functions, as defjvps and custom_root do.
_WRAPPERS = ("custom_derivatives.py", "solves.py")
_ONE_NUMBER = 8  # bytes
OWN_RULE = "jaxrob_rule"  # the name of a scope in which that caller is the package


class Fingerprint(NamedTuple):
    """Two programs with the same one give the same results and derivatives."""

    text: str
    constants: tuple[bytes, ...]  # which the text shows only in part
    hidden: tuple[Any, ...]  # Python functions that it calls, and the fingerprints of users' rules

    @classmethod
    def of(cls, jaxpr: Any, orders: int = _ORDERS) -> Fingerprint:
        """Of a jaxpr, and of that many orders of its own derivative rules."""
        constants = list[bytes]()
        hidden = list[Any]()
        for program in _programs(jaxpr):
            constants += map(as_bytes, _constants(program))
            for equation in program.eqns:
                hidden += _hidden(equation, orders)
        return cls(str(jaxpr), tuple(constants), tuple(hidden))

    def lasting_name(self) -> str:
        """The same in any process. A program that calls Python, or may hold data, has none."""
        rules = [rule for rule in self.hidden if isinstance(rule, Fingerprint)]
        has_arrays = any(len(constant) > _ONE_NUMBER for constant in self.constants)
        if has_arrays or len(rules) < len(self.hidden):
            raise pickle.PicklingError("It cannot be stored.")
        return str([self.plain_text, self.constants, *(rule.lasting_name() for rule in rules)])

    @property
    def plain_text(self) -> str:
        """Without the addresses of objects."""
        return re.sub(r"0x[0-9a-f]+", "", self.text)


def calls_python(jaxpr: Any) -> bool:
    """Whether any part of it is a callback."""
    return has_any_of(jaxpr, _CALLBACKS)


def has_any_of(jaxpr: Any, primitives: Container[str]) -> bool:
    """Whether any part of it is an operation of one of those names."""
    equations = (equation for program in _programs(jaxpr) for equation in program.eqns)
    return any(equation.primitive.name in primitives for equation in equations)


def as_bytes(value: Any) -> bytes:
    """Of a number, an array or a random key."""
    is_key = hasattr(value, "dtype") and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(value) if is_key else value).tobytes()


def _programs(jaxpr: Any) -> Iterator[Any]:
    """A jaxpr, and all those inside it."""
    yield jaxpr
    for equation in jaxpr.eqns:
        for parameter in _parameters(equation):
            if hasattr(parameter, "eqns"):
                yield from _programs(parameter)


def _parameters(equation: Any) -> list[Any]:
    return jax.tree.leaves(equation.params)


def _constants(jaxpr: Any) -> Iterator[Any]:
    yield from getattr(jaxpr, "consts", ())
    atoms = [atom for equation in jaxpr.eqns for atom in equation.invars] + list(jaxpr.outvars)
    yield from (atom.val for atom in atoms if isinstance(atom, core.Literal))
    for equation in jaxpr.eqns:
        yield from (value for value in _parameters(equation) if isinstance(value, np.ndarray))


def _hidden(equation: Any, orders: int) -> list[Any]:
    if equation.primitive.name not in _RULES:
        return [value for value in _parameters(equation) if _is_python_function(value)]
    rule = equation.params[_RULES[equation.primitive.name]]
    file = rule.debug_info.func_filename or ""
    is_fixed = file.startswith(_FIXED_CODE) and not file.endswith(_WRAPPERS)
    if not orders or is_fixed or OWN_RULE in str(equation.source_info.name_stack):
        return []
    try:
        return [Fingerprint.of(_derivative(equation), orders - 1)]
    except Exception:  # the rule may fail for arguments that are never differentiated
        return [rule]


def _is_python_function(value: Any) -> bool:
    return callable(value) and not isinstance(value, type)


def _derivative(equation: Any) -> Any:
    """A rule shows itself only when it is used, so use it on every argument that it may read."""
    fixed = equation.params["num_consts"]
    inputs = [core.Var(atom.aval) for atom in equation.invars]
    alone = core.Jaxpr(
        [],
        inputs,
        equation.outvars,
        [equation.replace(invars=inputs)],
        equation.effects,
        equation.params["call_jaxpr"].jaxpr.debug_info.with_unknown_names(),
    )

    def pulled_back(*arguments: Any) -> Any:
        def total(*varying: Any) -> Any:
            results = jax.core.eval_jaxpr(alone, [], *arguments[:fixed], *varying)
            return sum(jnp.sum(result * 1.0) for result in results)

        return jax.grad(total, range(len(inputs) - fixed), allow_int=True)(*arguments[fixed:])

    return jax.make_jaxpr(pulled_back)(*(variable.aval for variable in inputs))
