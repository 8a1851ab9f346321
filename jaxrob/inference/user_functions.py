"""Traces the functions that users write, and explains what went wrong when that fails."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrob import scores
from jaxrob.inference.parameters import Space
from jaxrob.numerics.tracing import Traced, trace
from jaxrob.scores.rules import Rule

Parameters = dict[str, Array]
Model = Callable[[Parameters, Any], Any]

_UNTRACEABLE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)


@contextlib.contextmanager
def explained(what: str) -> Iterator[None]:
    """Turn the usual failures of a user's function into an error with a remedy."""
    try:
        yield
    except _UNTRACEABLE as error:
        raise ValueError(
            f"{what} cannot be traced by JAX: it uses a parameter or a data value as a plain "
            "Python or NumPy number. Write it with jax.numpy, and with jnp.where in place of "
            "'if' or a mask."
        ) from error
    except KeyError as error:
        raise ValueError(
            f"{what} reads {error}, which is not a parameter. Add it to init, or correct the name."
        ) from error


def trace_scalar(what: str, function: Callable[..., Any], *examples: Any) -> Traced:
    """Trace a function that has to return one number."""

    def checked(*arguments: Any) -> Any:
        value = function(*arguments)
        if value is None or jnp.size(value) != 1:
            returned = "nothing" if value is None else f"an array of shape {jnp.shape(value)}"
            raise ValueError(
                f"{what} returns {returned}. Return one number, with jnp.sum if need be."
            )
        return jnp.asarray(value, dtype=float).reshape(())

    with explained(what):
        return trace(checked, *examples)[0]


def trace_model(
    model: Model, response: str, space: Space, examples: tuple[Any, Any], score: Rule
) -> dict[str, Any]:
    """Trace the loss, and whatever else the model's distribution can give."""
    if not callable(score) or score is scores.tsallis:
        raise ValueError(
            f"score is {score!r}. Give a rule, such as scores.log or scores.tsallis(1.25)."
        )
    seen = []

    def distribution(theta: Array, row: Any) -> Any:
        seen.append(model(space.named(theta), row))
        if not hasattr(seen[-1], "log_prob"):
            raise ValueError(
                f"The model returns a {type(seen[-1]).__name__}. Return a distribution, such as "
                "families.Normal(mean, sigma), or use fit_loss for a bare loss."
            )
        return seen[-1]

    def scalar(function: Rule) -> Traced:
        return trace_scalar(
            "The rule", lambda t, row: function(distribution(t, row), row[response]), *examples
        )

    def tail(dist: Any, y: Array) -> Array:
        return 2 * jnp.min(jnp.minimum(dist.cdf(y), 1 - dist.cdf(y)))

    functions: dict[str, Any] = dict.fromkeys(["log_density", "tail"])
    functions["loss"] = scalar(score)
    if score is not scores.log:
        functions["log_density"] = scalar(lambda dist, y: jnp.sum(dist.log_prob(y)))
        functions["tail"] = scalar(tail) if hasattr(seen[0], "cdf") else None
    outcome = examples[1][response]
    # One rule of nodes cannot stand in for several independent responses in a row.
    if hasattr(seen[0], "quadrature") and not outcome.shape:
        functions["quadrature"] = trace(
            lambda t, row: distribution(t, row).quadrature(), *examples
        )[0]
    if hasattr(seen[0], "sample"):

        def draw(key: Array, theta: Array, row: Any) -> Array:
            dist = distribution(theta, row)
            own = len(jax.eval_shape(dist.sample, key).shape) if outcome.shape else 0
            extra = outcome.shape[: len(outcome.shape) - own]
            return dist.sample(key, extra) if extra else dist.sample(key)

        functions["sampler"] = trace_sampler(draw, outcome, examples)
    return functions


def trace_sampler(draw: Callable[..., Any], outcome: Any, examples: tuple[Any, Any]) -> Traced:
    """Trace a sampler, so that it returns exactly what it replaces."""

    def conform(new: Any, old: Any) -> Array:
        if jnp.size(new) != np.prod(old.shape):
            raise ValueError(
                f"The sampler returns shape {jnp.shape(new)} where the data have {old.shape}."
            )
        if jnp.result_type(new).kind == "f" and old.dtype.kind != "f":
            raise ValueError(
                "The sampler returns floats for whole-number data. Give the data as floats."
            )
        return jnp.asarray(new, dtype=old.dtype).reshape(old.shape)

    def conformed(key: Array, theta: Array, row: Any) -> Any:
        new = draw(key, theta, row)
        if isinstance(outcome, dict):
            if not isinstance(new, Mapping):
                raise ValueError("The sampler must return a dict of columns, like {'y': draw}.")
            new = {name: new.get(name, row[name]) for name in outcome}
        return jax.tree.map(conform, new, outcome)

    with explained("The sampler"):
        return trace(conformed, jax.eval_shape(jax.random.key, 0), *examples)[0]
