"""The progress bar."""

import sys
from typing import Any

import jax


def progress_bar(title: str, total: float, **options: Any) -> Any:
    """A bar that appears after two seconds, in a terminal or a notebook, on the first host."""
    from tqdm import tqdm

    is_seen = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    quiet = not is_seen or jax.process_index() > 0
    return tqdm(desc=title, total=total, delay=2, leave=False, disable=quiet, **options)
