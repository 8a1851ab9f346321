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
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jaxrob.numerics.tracing import Traced

FORMAT = 1
_RECOMPUTED = 64  # replicates, which must agree where the program's hash cannot tell
_FIRST_RELEASE = "jaxrob 0.1.0,"


class Checkpoint:
    """Refuses a file from any other study."""

    def __init__(self, path: str | os.PathLike, design: Any, programs: list[Traced]) -> None:
        self._path = Path(path)
        if jax.process_count() > 1:
            self._path = Path(f"{path}.{jax.process_index()}of{jax.process_count()}")
        self._header = {
            "format": FORMAT,
            "software": f"jaxrob {version('jaxrob')}, jax {jax.__version__}",
            "design": repr(design),
            "program": _hash(programs),
        }
        self._arrays: dict[str, NDArray] = {}
        self._stored_header, self._due = self._header, 0.0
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
        stored, software = self.stored(section), str(self._stored_header["software"])
        is_same_software = software == self._header["software"]
        if not stored or (is_same_software and not runs_python):
            return
        # A revision may show in a few replicates only, so those are all checked.
        is_old = is_revised and software.startswith(_FIRST_RELEASE)
        count = len(stored[0]) if is_old else min(len(stored[0]), _RECOMPUTED)
        for start, leaves in recompute(count):
            for old, new in zip(stored, leaves, strict=True):
                if np.allclose(old[start : start + len(new)], new, 1e-5, 1e-12, equal_nan=True):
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
        except (ValueError, KeyError, TypeError, zipfile.BadZipFile):
            raise self._refusal("it is not a checkpoint") from None
        if stored_format != FORMAT:
            raise self._refusal(f"it has format {stored_format}, from a later jaxrob")
        if header["design"] != self._header["design"]:
            raise self._refusal("its seed, count, names or shapes differ")
        self._arrays, self._stored_header = arrays, header
        is_same_software = header["software"] == self._header["software"]
        if is_same_software and header["program"] != self._header["program"]:
            raise self._refusal("its functions, data or settings differ")

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(
            f"This study cannot resume from {str(self._path)!r}: {reason}. Give another path."
        )


def _hash(programs: list[Traced]) -> str:
    digest = hashlib.sha256()
    for program in programs:
        digest.update(program.content())
    return digest.hexdigest()
