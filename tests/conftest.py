import gc
import os

import pytest


def pytest_configure(config):
    """Most of a quick test's time is spent compiling, so compile it plainly."""
    if config.option.markexpr == "not slow":
        os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
    gc.set_threshold(100_000)  # tracing makes many objects, and few cycles
    os.environ["MPLBACKEND"] = "agg"


@pytest.fixture(scope="session", autouse=True)
def shared_compilations(tmp_path_factory, worker_id):
    """Let the workers of one run reuse each other's programs."""
    run = tmp_path_factory.getbasetemp()
    run = run if worker_id == "master" else run.parent
    os.environ["JAXROB_CACHE"] = str(run / "programs")
