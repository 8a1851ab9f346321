"""The notebooks run, at a reduced size."""

from pathlib import Path

import nbclient
import nbformat
import pytest
from traitlets.config import Config

FOLDER = Path(__file__).parent.parent / "notebooks"


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_and_draws_the_plots_that_it_has_saved(path, monkeypatch, tmp_path):
    def plots():
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
        return sum("image/png" in output.get("data", {}) for output in outputs)

    monkeypatch.setenv("QUICK", "1")
    monkeypatch.delenv("MPLBACKEND")
    notebook = nbformat.read(path, 4)
    saved = plots()
    config = Config(KernelManager={"transport": "ipc", "ip": str(tmp_path / "kernel")})
    nbclient.NotebookClient(
        notebook, config=config, resources={"metadata": {"path": FOLDER}}
    ).execute()
    assert plots() == saved > 0
