"""Results stay as they were, unless a change means to move them."""

import pytest
from numpy.testing import assert_allclose

from tests.helpers import reference
from tests.pinned.cases import CASES, results_of


@pytest.mark.parametrize("name", CASES)
def test_a_fit_gives_its_stored_results(name):
    found, stored = results_of(name), reference("pinned")[name]
    assert found.keys() == stored.keys()
    for label, values in stored.items():
        # The mixed solver stops within 1e-7 of its root, at a place that rounding can move.
        assert_allclose(found[label], values, rtol=2e-6, atol=1e-9, err_msg=label)
