"""A progress bar that a compiled loop can move."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxrob.numerics.arrays import AnyArray
from jaxrob.simulation.progress import progress_bar

_BARS: dict[int, Any] = {}


class Watcher(NamedTuple):
    """Names a bar by a number, so that one compiled program serves every bar."""

    token: AnyArray

    def report(self, share: Array) -> None:
        """Count one step, after which ``share`` of the work is done."""
        jax.debug.callback(_move, self.token, share)


@contextlib.contextmanager
def watching(title: str) -> Iterator[Watcher]:
    """Show a bar while a program reports to it."""
    layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}"
    with progress_bar(title, 1.0, bar_format=layout, miniters=0) as bar:
        _BARS[id(bar)] = bar
        try:
            yield Watcher(np.int64(id(bar)))
        finally:
            del _BARS[id(bar)]


def _move(token: AnyArray, share: AnyArray) -> None:
    # After an interrupt, the program may outlive its bar.
    if (bar := _BARS.get(int(token))) is not None:
        bar.update(float(np.fmax(np.minimum(np.asarray(share), 1.0) - bar.n, 0.0)))
