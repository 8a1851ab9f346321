"""The finished replicates of a study, in a file that it can resume from.

The file is a NumPy ``.npz`` with no pickle. In format 1, "header" is JSON with the "format", the
"software" that wrote it, the "design" (seed, count and shapes) and a hash of the "program". Array
"s.k" has the first rows of leaf k of the results of section s.
"""

import hashlib
import json
import os
import time
import zipfile
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from jaxrob.numerics.arrays import PyTree
from jaxrob.numerics.tracing import Traced

FORMAT = 1
_RECOMPUTED = 64  # replicates, which must agree where the program's hash cannot tell
# Marks a leaf that a result has gained since. Rows that were stored without it get NaN there.
ADDED_LATER = jax.tree_util.GetAttrKey("added_later")


class _Leaf(NamedTuple):
    shape: tuple[int, ...]  # of one row
    dtype: str
    is_added: bool

    @classmethod
    def all_of(cls, results: PyTree) -> list[_Leaf]:
        leaves = jax.tree.leaves_with_path(results)
        return [cls(leaf.shape[1:], leaf.dtype.name, ADDED_LATER in path) for path, leaf in leaves]


class Checkpoint:
    """Refuses a file from any other study."""

    def __init__(
        self,
        path: str | os.PathLike,
        seed: int,
        count: int,
        sections: dict[Any, PyTree],
        programs: list[Traced],
    ) -> None:
        """``sections`` has a row of the results of each, by name."""
        self._study = int(seed), int(count), list(map(str, sections))
        self._leaves = [_Leaf.all_of(results) for results in sections.values()]
        self._path = Path(path)
        if jax.process_count() > 1:
            self._path = Path(f"{path}.{jax.process_index()}of{jax.process_count()}")
        self._header = {
            "format": FORMAT,
            "software": f"jaxrob {version('jaxrob')}, jax {jax.__version__}",
            "design": self._design(with_added=True),
            "program": _hash(programs),
        }
        self._arrays: dict[str, NDArray] = {}
        self._stored_header = self._header
        self._due = 0.0
        if self._path.exists():
            self._read()
        elif not self._path.parent.is_dir():
            raise ValueError(f"checkpoint is in {str(self._path.parent)!r}, which is no folder.")

    def stored(self, section: int) -> list[NDArray]:
        """The leaves of a section's results so far."""
        return [array for name, array in self._arrays.items() if name.startswith(f"{section}.")]

    def verify(
        self,
        section: int,
        recompute: Callable[[int], Iterator[tuple[int, list[NDArray]]]],
        runs_python: bool,
        is_revised: bool,
    ) -> None:
        """Refuse stored results that would not come again. No hash covers code that Python runs."""
        stored = self.stored(section)
        software = str(self._stored_header["software"])
        is_same_software = software == self._header["software"]
        if not stored or (is_same_software and not runs_python):
            return
        # A revision may show in a few replicates only, so those are all checked.
        is_old = is_revised and not software.startswith(f"jaxrob {version('jaxrob')},")
        count = len(stored[0]) if is_old else min(len(stored[0]), _RECOMPUTED)
        for start, leaves in recompute(count):
            for old, new, leaf in zip(stored, leaves, self._leaves[section], strict=True):
                same_rows = old[start : start + len(new)]
                if leaf.is_added or np.allclose(same_rows, new, 1e-5, 1e-12, equal_nan=True):
                    continue
                raise self._refusal(
                    "its results differ, so a function or its data have changed"
                    if is_same_software
                    else f"its results differ from those now. It was written by {software}, and "
                    "the changelog says which methods have changed since. The file is as it was, "
                    "and numpy.load reads it"
                )

    def keep(self, section: int, leaves: list[NDArray], now: bool = False) -> None:
        """Write about every second, or as seldom as keeps writing to 5% of the time."""
        self._arrays |= {f"{section}.{k}": leaf for k, leaf in enumerate(leaves)}
        if (start := time.monotonic()) < self._due and not now:
            return
        draft = Path(f"{self._path}.partial")
        with draft.open("wb") as file:
            np.savez(file, header=json.dumps(self._header), allow_pickle=False, **self._arrays)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self._path)
        self._due = start + max(1.0, 20 * (time.monotonic() - start))

    def _read(self) -> None:
        try:
            with self._path.open("rb") as file:
                arrays = dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
            header = json.loads(str(arrays.pop("header")))
            stored_format = header["format"]
        except ValueError, KeyError, TypeError, zipfile.BadZipFile:
            raise self._refusal("it is not a checkpoint") from None
        if stored_format != FORMAT:
            raise self._refusal(f"it has format {stored_format}, from a later jaxrob")
        self._arrays = arrays
        self._stored_header = header
        is_same_software = header["software"] == self._header["software"]
        if header["design"] == self._design(with_added=False):
            self._add_later_leaves()
        elif header["design"] != self._header["design"]:
            reason = "its seed, count, names or shapes differ"
            if not is_same_software:
                reason += (
                    f", or its results had other parts in {header['software']}. The file is as it "
                    "was, and numpy.load reads it"
                )
            raise self._refusal(reason)
        if is_same_software and header["program"] != self._header["program"]:
            raise self._refusal("its functions, data or settings differ")

    def _design(self, with_added: bool) -> str:
        leaves = (leaf for section in self._leaves for leaf in section)
        layout = [(leaf.shape, leaf.dtype) for leaf in leaves if with_added or not leaf.is_added]
        return repr((*self._study, layout))

    def _add_later_leaves(self) -> None:
        arrays = {}
        for section, leaves in enumerate(self._leaves):
            stored = self.stored(section)
            for k, leaf in enumerate(leaves if stored else []):
                if leaf.is_added:
                    stored.insert(k, np.full((len(stored[0]), *leaf.shape), np.nan))
                arrays[f"{section}.{k}"] = stored[k]
        self._arrays = arrays

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(
            f"This study cannot resume from {str(self._path)!r}: {reason}. Give another path."
        )


def _hash(programs: list[Traced]) -> str:
    digest = hashlib.sha256()
    for program in programs:
        digest.update(program.content())
    return digest.hexdigest()
