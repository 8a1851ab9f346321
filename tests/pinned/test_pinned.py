"""Results stay as they were, unless a change means to move them."""

import json
import os
import subprocess
import sys

import pytest
from numpy.testing import assert_allclose

from tests.helpers import DATA, reference, slow_except
from tests.pinned.cases import CASES, results_of

OPTIMISED = """
import json
import sys
from tests.pinned.cases import results_of

print(json.dumps(results_of(sys.argv[1])))
"""


def assert_pinned(name, found):
    stored = reference("pinned")[name]
    assert found.keys() == stored.keys()
    for label, values in stored.items():
        # The mixed solver stops within 1e-7 of its root, at a place that rounding can move.
        assert_allclose(found[label], values, rtol=2e-6, atol=1e-9, err_msg=f"{name}: {label}")


@pytest.mark.parametrize("name", CASES)
def test_a_fit_gives_its_stored_results(name):
    assert_pinned(name, results_of(name))


@pytest.mark.parametrize("name", slow_except(["calibrated_slopes", "regression", "batch"], 0))
def test_so_do_the_optimised_programs_that_users_get(name):
    """The other quick tests switch XLA's optimiser off, for their whole process."""
    environment = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    command = [sys.executable, "-c", OPTIMISED, name]
    printed = subprocess.check_output(command, cwd=DATA.parent.parent, env=environment)
    assert_pinned(name, json.loads(printed))
