"""Each way in which a result can be partial says so, at the user's own line."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrob
from jaxrob import ConvergenceWarning, FitError, ProfileWarning
from jaxrob.status import Status

Y = np.linspace(-1, 1, 12)


def squared_error(p, y):
    return (y - p["m"]) ** 2 / 2


def fragile_normal(key, p, y):
    """One draw in a hundred is NaN."""
    z = jax.random.normal(key)
    return jnp.where(z > 2.33, jnp.nan, p["m"] + z)


@pytest.fixture(scope="module")
def fit():
    def information(p):
        return len(Y), len(Y)

    return jaxrob.fit_loss(
        squared_error, Y, init={"m": 0.1}, sample=fragile_normal, information=information
    )


@pytest.fixture(scope="module")
def bounded():
    return jaxrob.fit_loss(
        lambda p, y: -jnp.exp(-((y - p["m"]) ** 2) / 2), [-0.9, 0.0, 0.9], init={"m": 0.1}
    )


def test_a_bootstrap_test_counts_its_failed_refits(fit):
    with pytest.warns(ConvergenceWarning, match=r"\d+ of 199 bootstrap refits failed") as caught:
        assert 0.1 < fit.test({"m": 0.3}, "wald", reference="bootstrap", count=199).pvalue < 0.5
    assert caught[0].filename == __file__


def test_a_simulated_root_counts_its_failed_refits(fit):
    with pytest.warns(ConvergenceWarning, match=r"\d+ of 500 simulated refits failed"):
        assert abs(fit.confidence("m", pivot="simulated", count=100).median) < 0.2


def test_a_test_that_never_rejects_has_an_endless_interval(bounded):
    with pytest.warns(ProfileWarning, match="invariant test never rejects"):
        assert bounded.test_interval("m", level=0.9999) == (-np.inf, np.inf)


def test_a_profile_that_is_lost_keeps_its_last_value():
    def loss(p, y):
        # In b there is a minimum only while m is below 0.5.
        return (y - p["m"]) ** 2 + (0.5 - p["m"]) * p["b"] ** 2

    def information(p):
        return np.eye(2) * len(Y), np.eye(2) * len(Y)

    fit = jaxrob.fit_loss(loss, Y, init={"m": 0.1, "b": 0.1}, information=information)
    distribution = fit.confidence("m")
    with pytest.warns(ProfileWarning, match="cannot be followed that far") as caught:
        assert distribution.pvalue(3.0) == pytest.approx(distribution.pvalue(0.49999), rel=1e-3)
    assert caught[0].filename == __file__


def test_a_fit_that_fails_for_no_known_reason_warns_and_gives_no_intervals():
    def loss(p, y):
        """Its derivative is not that of its values."""
        return (y - p["m"]) ** 2 + 10 * (p["m"] - jax.lax.stop_gradient(p["m"]))

    with pytest.warns(ConvergenceWarning, match="did not converge") as caught:
        fit = jaxrob.fit_loss(loss, Y, init={"m": 1.0})
    assert caught[0].filename == __file__
    assert not fit.converged and "NO" in repr(fit)
    with pytest.raises(FitError, match="did not converge"):
        fit.conf_int()


def test_each_status_has_a_message_of_its_own():
    assert len({status.message for status in Status if status.message}) == len(Status)
