"""Programs that are kept for later processes."""

import os
import stat
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrob
from jaxrob.numerics import compiling
from jaxrob.numerics.programs import program, store

Y = np.array([1.25, 2.5, 4.75, 9.125])
MEAN = """
import sys, jax, jaxrob
from jaxrob.numerics.programs import program
program.PATIENCE = 0
events = []
jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
fit = jaxrob.fit_loss(lambda p, y: (y - p["m"]) ** 2, [1.0, 2.0, 6.0], init={"m": 0.0})
print(round(fit.params["m"], 6), any("backend_compile" in name for name in events))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(store.VARIABLE, str(tmp_path / "programs"))
    return tmp_path / "programs"


def centre(power=2, extra=lambda y: 0.0):
    """As a new process would find it."""
    compiling._program.cache_clear()
    fit = jaxrob.fit_loss(
        lambda p, row: (
            (row["secret_name"] - p["secret_level"]) ** power + extra(row["secret_name"])
        ),
        {"secret_name": Y},
        init={"secret_level": 0.0},
    )
    return fit.params.item()


def test_a_later_process_compiles_nothing(folder):
    def start():
        return subprocess.Popen([sys.executable, "-c", MEAN], stdout=subprocess.PIPE, text=True)

    together = [start(), start()]
    assert [process.communicate()[0].split()[0] for process in together] == ["3.0", "3.0"]
    assert start().communicate()[0] == "3.0 False\n"
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700


def test_it_works_beside_the_cache_of_jax_itself(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "jax"))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    for place in (tmp_path / "first", folder, folder):
        monkeypatch.setenv(store.VARIABLE, str(place))
        assert subprocess.check_output([sys.executable, "-c", MEAN]).startswith(b"3.0 ")


@pytest.mark.parametrize("patience", [0, 1], ids=["compiled", "interpreted"])
def test_a_program_is_reused_and_holds_no_data(folder, monkeypatch, patience):
    monkeypatch.setattr(program, "PATIENCE", patience)
    centre()
    stored = {path: path.read_bytes() for path in folder.iterdir()}
    assert stored and not any(b"secret" in one or Y.tobytes() in one for one in stored.values())
    monkeypatch.setattr(program.Program, "_flat", None)  # so that it cannot be traced
    assert centre() == pytest.approx(Y.mean())


def test_a_function_with_data_inside_it_is_not_stored(folder):
    inside = np.array([3.5, 4.5])
    centre(extra=jax.jit(lambda y: jnp.sum(jnp.sin(y * inside))))
    assert not any(inside.tobytes() in path.read_bytes() for path in folder.glob("*"))


def test_a_changed_function_or_package_gets_no_old_program(folder, monkeypatch):
    assert centre() == pytest.approx(Y.mean()) and centre(4) > Y.mean() + 0.1
    before = len(list(folder.iterdir()))
    monkeypatch.setattr(store, "_software", lambda: "another version")
    centre()
    assert len(list(folder.iterdir())) > before


@pytest.mark.parametrize("damage", [lambda old: b"", lambda old: old[:-9], lambda old: old[::-1]])
def test_a_damaged_file_costs_only_time(folder, damage):
    centre()
    for path in folder.iterdir():
        path.write_bytes(damage(path.read_bytes()))
    assert centre() == pytest.approx(Y.mean())


def test_no_folder_is_used_that_is_off_or_shared_or_impossible(folder, monkeypatch):
    store.save("name", 1)
    folder.chmod(0o777)
    assert store.load("name") is None
    monkeypatch.chdir(folder)
    for setting in ("off", str(folder), str(folder / "name.program" / "inside")):
        monkeypatch.setenv(store.VARIABLE, setting)
        assert centre() == pytest.approx(Y.mean())
    assert os.listdir() == ["name.program"]


def test_the_least_recently_used_make_room(folder, monkeypatch):
    monkeypatch.setattr(store, "MOST_BYTES", 2500)
    for age, name in enumerate("ab"):
        store.save(name, bytes(1000))
        os.utime(folder / f"{name}.program", (age, age))
    store.load("a")
    store.save("c", bytes(1000))
    assert sorted(path.stem for path in folder.iterdir()) == ["a", "c"]
