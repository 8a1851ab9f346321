"""The manual's examples run."""

import re
from pathlib import Path

import matplotlib
import pytest

ROOT = Path(__file__).parent.parent
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text("utf-8")
]


def case(page):
    """The longest pages only repeat what other quick tests call."""
    is_long = page.name in ("mixed.md", "simulation.md")
    return pytest.param(page, id=page.name, marks=[pytest.mark.slow] * is_long)


@pytest.mark.parametrize("page", list(map(case, PAGES)))
def test_examples_run_and_converge(page):
    matplotlib.use("agg")
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)), names)
    assert names["fit"].converged
