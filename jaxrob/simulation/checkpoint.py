"""The finished replicates of a study, in a file that it can resume from.

The file is a NumPy ``.npz`` with no pickle. In format 1, "header" is JSON with the "format", the
"software" that wrote it, the "design" (seed, count and shapes) and a hash of the "program". Array
"s.k" has the first rows of leaf k of the results of section s.
"""

import hashlib
import json
import os
import re
import time
import zipfile
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jaxrob.numerics.tracing import Traced

FORMAT = 1
_RECOMPUTED = 64  # replicates, which must agree where the program's hash cannot tell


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
        self._is_proven, self._due = True, 0.0
        if self._path.exists():
            self._read()
        elif not self._path.parent.is_dir():
            raise ValueError(f"checkpoint is in {str(self._path.parent)!r}, which is no folder.")

    def restore(self, section: int, recompute: Callable[[int], list[NDArray]]) -> list[NDArray]:
        """The leaves of a section's results so far. ``recompute(n)`` gives their first n rows."""
        stored = [a for name, a in self._arrays.items() if name.startswith(f"{section}.")]
        if stored and not self._is_proven:
            for old, new in zip(stored, recompute(min(len(stored[0]), _RECOMPUTED)), strict=True):
                if not np.allclose(old[: len(new)], new, rtol=1e-5, atol=1e-12, equal_nan=True):
                    raise self._refusal("its results differ")
        return stored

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
        self._arrays, self._is_proven = arrays, header["program"] == self._header["program"]
        if not self._is_proven and header["software"] == self._header["software"]:
            raise self._refusal("its functions, data or settings differ")

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(
            f"This study cannot resume from {str(self._path)!r}: {reason}. Give another path."
        )


def _hash(programs: list[Traced]) -> str:
    digest = hashlib.sha256()
    for program in programs:
        text, *embedded = program.program.fingerprint
        digest.update(re.sub(r"0x[0-9a-f]+", "", text).encode() + b"".join(embedded))
        for leaf in jax.tree.leaves(program):
            is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
            digest.update(np.asarray(jax.random.key_data(leaf) if is_key else leaf).tobytes())
    return digest.hexdigest()
