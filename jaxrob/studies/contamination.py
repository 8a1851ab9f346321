"""Ways to spoil simulated responses, a row or a group at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrob.checks import require_choice
from jaxrob.results.generation import ROW, Generator


@dataclass(frozen=True)
class Contamination:
    """Changes some units of a level: each with probability ``share``, or those ``at`` positions."""

    change: Callable[[Callable[[Any], Array], Array], Array]  # of a χ² sampler and the deviations
    share: float | None
    at: Any
    level: str

    def __post_init__(self) -> None:
        if (self.share is None) == (self.at is None):
            raise ValueError("Give either share=, like 0.05, or at=, the positions to contaminate.")
        if self.share is not None and not 0 <= self.share <= 1:
            raise ValueError(f"share is {self.share}. Give a number from 0 to 1.")

    def added(self, key: Array, generator: Generator, deviations: dict[str, Array]) -> Array:
        """What to add to the responses."""
        part = deviations[require_choice("level", self.level, deviations)]
        codes = np.arange(part.size).reshape(part.shape)
        if self.level != ROW:
            codes = generator.groups[self.level].reshape(-1, *[1] * (part.ndim - 1))
        count = int(codes.max()) + 1
        choosing, stretching = jax.random.split(key)
        chosen: Any = np.zeros(count, bool)
        if self.share is not None:
            chosen = jax.random.bernoulli(choosing, float(self.share), (count,))
        elif np.max(self.at) >= count or np.min(self.at) < -count:
            raise ValueError(f"at is {self.at}, but the level {self.level!r} has {count} units.")
        else:
            chosen[np.asarray(self.at)] = True
        change = self.change(lambda df: jax.random.chisquare(stretching, df, (count,))[codes], part)
        return jnp.where(chosen[codes], change, 0.0)


def shift(
    size: float, *, share: float | None = None, at: Any = None, level: str = ROW
) -> Contamination:
    """Add ``size`` to some responses, in their own units.

    Args:
        size: What to add.
        share: The chance that a unit is contaminated.
        at: In place of that, the positions of the units that always are.
        level: What a unit is: a "row", which is one response; a grouping factor of a mixed model,
            by its name; or a "cluster" of any other fit.
    """
    return Contamination(lambda _, part: jnp.full_like(part, size), share, at, level)


def scale(
    factor: float, *, share: float | None = None, at: Any = None, level: str = ROW
) -> Contamination:
    """Multiply some errors or random effects, or else some responses if they are all positive."""
    return Contamination(lambda _, part: (factor - 1) * part, share, at, level)


def heavy_tails(df: float, *, share: float = 1.0, level: str = ROW) -> Contamination:
    """Scale each unit by √(df/χ²), which turns normal errors or effects into Student's t."""
    if not df > 0:
        raise ValueError(f"df is {df}. Give a positive number.")
    return Contamination(
        lambda chi2, part: (jnp.sqrt(df / chi2(df)) - 1) * part, share, None, level
    )


def draw_contaminated(generator: Generator, contaminations: Any, key: Array) -> Any:
    """One outcome. Its clean part is the same with any contamination, or none."""
    drawing, spoiling = jax.random.split(key)
    y = generator.draw(drawing)
    if not isinstance(contaminations, list | tuple):
        contaminations = [] if contaminations is None else [contaminations]
    for index, one in enumerate(contaminations):
        own = jax.random.fold_in(spoiling, index)
        if not isinstance(one, Contamination):
            y = one(own, y)
        elif isinstance(y, dict):
            raise ValueError(
                "This fit has no response column to contaminate. Give a function of a key and the "
                "dict of columns as the contamination."
            )
        else:
            change = one.added(own, generator, generator.deviations(drawing))
            y = y + (change.round() if generator.is_discrete else change)
    return y
