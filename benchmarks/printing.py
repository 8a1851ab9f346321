"""Times a fit's printed summary beside the fit itself."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist
from scoring import table
from timing import Job, main

import jaxrob
from jaxrob import composite, families, models


def wide():
    formula, data = table(5000, 200)
    return lambda: models.regression(formula, data)


def field():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(60 * rng.random((4000, 2)), columns=["east", "north"])
    data["y"] = np.linalg.cholesky(np.exp(-cdist(data, data) / 2)) @ rng.normal(size=4000)
    return lambda: models.gaussian_field("y ~ 1", data, coordinates=["east", "north"])


def sampled():
    def pair(p, first, second):
        deviation = jnp.sqrt(p["sigma2"])
        mean = p["mu"] + p["rho"] * (first - p["mu"])
        given = families.Normal(mean, deviation * jnp.sqrt(1 - p["rho"] ** 2))
        return families.Normal(p["mu"], deviation).log_prob(first) + given.log_prob(second)

    def sample(key, p, cluster):
        z = jax.random.normal(key, (31,)) * jnp.sqrt(p["sigma2"])
        return p["mu"] + jnp.sqrt(p["rho"]) * z[0] + jnp.sqrt(1 - p["rho"]) * z[1:]

    rng = np.random.default_rng(0)
    clusters = rng.normal(size=(30, 1)) + rng.normal(size=(30, 30))
    init = {"mu": 0.0, "sigma2": jaxrob.positive(1.0), "rho": jaxrob.between(0, 1, 0.3)}
    return lambda: jaxrob.fit_composite(
        composite.pairwise(pair), clusters, init=init, sample=sample
    )


def printed(prepare):
    fitting = prepare()
    fit = fitting()
    return lambda: str(fit), lambda: fitting() and None


JOBS = [
    Job("Printing a regression, 5,000×200", "the fit", printed, (wide,)),
    Job("Printing a field of 4,000 places", "the fit", printed, (field,)),
    Job("Printing 435 pairs a cluster, with a sampler", "the fit", printed, (sampled,)),
]

if __name__ == "__main__":
    main(JOBS)
