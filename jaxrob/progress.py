"""Progress bars, which Python or a compiled loop can move."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
lazy from tqdm import tqdm

from jaxrob.numerics.arrays import for_kernel

_BARS: dict[int, Any] = {}  # those that are open, by their watchers' tokens


def progress_bar(title: str, total: float, **options: Any) -> Any:
    """A bar that appears after two seconds, in a terminal or a notebook, on the first host."""
    return tqdm(desc=title, total=total, delay=2, leave=False, disable=not is_seen(), **options)


def is_seen() -> bool:
    """Whether a bar would show."""
    has_screen = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return has_screen and jax.process_index() == 0


class Watcher(NamedTuple):
    """Names a bar by a number, so that one compiled program serves every bar."""

    token: Array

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
            yield Watcher(for_kernel(np.array(id(bar))))
        finally:
            del _BARS[id(bar)]


def _move(token: Array, share: Array) -> None:
    # After an interrupt, the program may outlive its bar.
    if (bar := _BARS.get(int(token))) is not None:
        bar.update(float(np.fmax(np.minimum(np.asarray(share), 1.0) - bar.n, 0.0)))
