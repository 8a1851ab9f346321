"""Times Φ₂, empirical likelihood and pairwise fits beside SciPy, statsmodels and mvord."""

import warnings

import numpy as np
import pandas as pd
from scipy.special import ndtr, owens_t
from timing import InR, Job, main

import jaxrob
from jaxrob import models

MVORD = """mvord(MMO(resp, id, age2) ~ smoke, data, link = mvprobit(),
    error.structure = cor_equi(~ 1), coef.constraints = c(1, 1, 1, 1),
    threshold.constraints = c(1, 1, 1, 1), control = mvord.control(solver = "BFGS"))"""


def by_owens_t(h, k, rho):
    root = np.sqrt(1 - rho**2)
    halves = (ndtr(h) + ndtr(k) - (h * k < 0)) / 2
    return halves - owens_t(h, (k - rho * h) / (h * root)) - owens_t(k, (h - rho * k) / (k * root))


def bivariate():
    rng = np.random.default_rng(0)
    points = *(1.5 * rng.normal(size=(2, 1_000_000))), rng.uniform(-0.99, 0.99, 1_000_000)
    return (
        lambda: np.asarray(jaxrob.bivariate_normal_cdf(*points)).mean(),
        lambda: by_owens_t(*points).mean(),
    )


def with_statsmodels(values):
    from statsmodels.emplike.descriptive import DescStatMV

    with warnings.catch_warnings(action="ignore"):
        return DescStatMV(values).mv_test_mean(np.zeros(3))[0]


def empirical():
    values = np.random.default_rng(0).normal(0.05, size=(6525, 3))
    return lambda: float(jaxrob.empirical_likelihood_ratio(values)), lambda: with_statsmodels(
        values
    )


def empirical_batch():
    values = np.random.default_rng(0).normal(size=(100_000, 15, 3))
    return (
        lambda: np.asarray(jaxrob.empirical_likelihood_ratio(values))[0],
        lambda: np.array([with_statsmodels(one) for one in values[:200]])[0],
    )


def ohio():
    """Without age, as mvord cannot fit a covariate that is constant at each visit."""
    data = jaxrob.datasets.ohio()
    return (
        lambda: models.pairwise_probit("resp ~ smoke", data, cluster="id").params["rho"],
        InR(
            "mvord",
            MVORD,
            "error_structure(result, 'corr')[[1]]",
            data.assign(age2=data["age"] + 3),
        ),
    )


def million_pairs():
    """100,000 clusters of five. The baseline is one pass over their pairs."""
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"id": np.repeat(np.arange(100_000), 5), "x": rng.normal(size=500_000)})
    data["y"] = data["x"] + rng.normal(size=100_000)[data["id"]] + rng.normal(size=500_000) > 0
    one_pass = bivariate()[1]
    return (
        lambda: models.pairwise_probit("y ~ x", data, cluster="id").bse,
        lambda: one_pass() and None,
    )


JOBS = [
    Job("Φ₂ at 1,000,000 points", "SciPy's Owen's T", bivariate),
    Job("Empirical likelihood, 6,525×3", "statsmodels", empirical),
    Job("100,000 empirical likelihoods, 15×3", "statsmodels", empirical_batch, (), 0.002),
    Job("Pairwise probit on ohio", "mvord", ohio, tolerance=1e-3),
    Job("Pairwise probit, 1,000,000 pairs", "one pass of Owen's T", million_pairs),
]

if __name__ == "__main__":
    main(JOBS)
