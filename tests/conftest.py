import jax
import pytest


@pytest.fixture(scope="session", autouse=True)
def shared_compilations(tmp_path_factory, worker_id):
    """Let the workers of one run reuse each other's programs."""
    run = tmp_path_factory.getbasetemp()
    run = run if worker_id == "master" else run.parent
    jax.config.update("jax_compilation_cache_dir", str(run / "compiled"))
