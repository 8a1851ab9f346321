"""Keeps programs on disk for later processes. Whatever goes wrong there costs only time."""

import contextlib
import functools
import hashlib
import io
import os
import pickle
import sys
import tempfile
import types
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np
import platformdirs
from jaxlib.xla_client import get_topology_for_devices

VARIABLE = "JAXROB_CACHE"  # of the environment, with a folder or "off"
MOST_BYTES = 2**29  # which hold some hundreds of programs

_SUFFIX = ".program"
_DIGEST = hashlib.sha256
_PACKAGE = Path(__file__).parents[2]
# The code in these packages is known by their versions. Any other could change unseen.
_VERSIONED = ("builtins", "functools", "jax", "jaxlib", "jaxrob", "numpy")


def name_for(signature: Any) -> str | None:
    """What a program is filed under; None if another process could not tell that it is the same."""
    file = io.BytesIO()
    describer = _Describer(file)
    describer.fast = True  # or the bytes would depend on which objects are identical
    try:
        describer.dump((signature, _software(), os.environ.get("XLA_FLAGS")))
    except pickle.PicklingError, TypeError:
        return None
    return _DIGEST(file.getvalue()).hexdigest()


def load(name: str) -> Any:
    """What was saved under that name, or None."""
    with contextlib.suppress(Exception):  # as a damaged pickle can raise anything
        path = _folder() / f"{name}{_SUFFIX}"
        stored = path.read_bytes()
        size = _DIGEST().digest_size
        if stored[:size] == _DIGEST(name.encode() + stored[size:]).digest():
            with contextlib.suppress(OSError):
                os.utime(path)  # so that it counts as recently used
            return pickle.loads(stored[size:])
    return None


def save(name: str, value: Any) -> None:
    """In one move, so that no other process can read a part. The least recently used make room."""
    with contextlib.suppress(OSError):
        folder = _folder()
        content = pickle.dumps(value)
        with tempfile.NamedTemporaryFile(dir=folder, suffix=_SUFFIX, delete=False) as file:
            file.write(_DIGEST(name.encode() + content).digest() + content)
        os.replace(file.name, folder / f"{name}{_SUFFIX}")

        files = {path: path.stat() for path in folder.glob(f"*{_SUFFIX}")}
        total = 0
        for path in sorted(files, key=lambda path: -files[path].st_mtime):
            total += files[path].st_size
            if total > MOST_BYTES:
                path.unlink()


def is_on() -> bool:
    """Whether the user allows it."""
    return os.environ.get(VARIABLE) != "off"


def _folder() -> Path:
    """A program is code, so none is read from a folder that somebody else could write to."""
    folder = Path(os.environ.get(VARIABLE) or platformdirs.user_cache_path("jaxrob"))
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    facts = folder.stat()
    if sys.platform != "win32" and (facts.st_uid != os.getuid() or facts.st_mode & 0o022):
        raise PermissionError(folder)
    return folder


@functools.cache
def _software() -> tuple[Any, ...]:
    """All else that a program depends on. The topology has the processor's features."""
    source = _DIGEST()
    for path in sorted(_PACKAGE.rglob("*.py")):
        source.update(path.read_bytes())
    versions = sys.version, jax.__version__, jaxlib.__version__, np.__version__
    return source.digest(), *versions, get_topology_for_devices(jax.devices()).fingerprint()


class _Describer(pickle.Pickler):
    """Writes what is the same in every process. Only the digest of that is ever kept."""

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, jax.Device):
            return str(value)
        if isinstance(value, type | types.FunctionType):
            name = f"{value.__module__}.{value.__qualname__}"
            # A closure or a lambda has no name of its own.
            if name.partition(".")[0] not in _VERSIONED or "<" in name:
                raise pickle.PicklingError(name)
            return name
        return value.lasting_name() if hasattr(type(value), "lasting_name") else None
