import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.spatial import distance_matrix

from jaxrob import composite, models
from jaxrob.inference.expectation import simulated
from jaxrob.inference.information import observed

RNG = np.random.default_rng(0)
PLACES = RNG.random((150, 2))
GAPS = distance_matrix(PLACES, PLACES)
FIELD = pd.DataFrame(PLACES, columns=["east", "north"])
FIELD["y"] = RNG.multivariate_normal(FIELD["east"], np.exp(-GAPS / 0.1) + 0.3 * np.eye(150))
OPTIONS = {"coordinates": ["east", "north"], "distance": 0.15}


def test_the_likelihood_and_its_exact_information_agree_with_direct_computation():
    fit = models.gaussian_field("y ~ east", FIELD, nugget=True, **OPTIONS)
    covariance = fit.params["sigma2"] * np.exp(-GAPS / fit.params["range"])
    covariance += fit.params["nugget"] * np.eye(150)
    residuals = fit.resid.to_numpy()
    loglik = sum(
        stats.multivariate_normal.logpdf(residuals[pair], cov=covariance[np.ix_(pair, pair)])
        for pair in composite.within_distance(PLACES, 0.15)
    )
    assert_allclose(-fit.loss, loglik)

    objective = fit._objective
    drawn = jax.jit(simulated, static_argnums=2)(objective, fit.params.to_numpy(), observed)
    for exact, mean in zip((fit.sensitivity, fit.variability), drawn, strict=True):
        units = np.sqrt(np.outer(np.diag(exact), np.diag(exact)))
        assert_allclose(exact / units, mean / units, atol=0.06)


def test_bad_input():
    with pytest.raises(ValueError, match="Rows 0 and 0 are at the same place"):
        models.gaussian_field("y ~ 1", pd.concat([FIELD, FIELD[:1]]), **OPTIONS)
    with pytest.raises(ValueError, match="may have 4,000 places"):
        models.gaussian_field("y ~ 1", pd.concat([FIELD] * 30), **OPTIONS)
    with pytest.raises(ValueError, match="Did you mean 'east'"):
        models.gaussian_field("y ~ 1", FIELD, coordinates="eats")
