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


def lattice(side=24):
    """An Ising pseudo-likelihood, with 50 sweeps of a Gibbs sampler."""
    is_black = np.add.outer(np.arange(side), np.arange(side)) % 2 == 0

    def fields(p, spins):
        around = sum(jnp.roll(spins, shift, axis) for shift in (1, -1) for axis in (0, 1))
        return p["field"] + p["coupling"] * around

    def sample(key, p, spins):
        def half_sweep(step, spins):
            noise = jax.random.logistic(jax.random.fold_in(key, step), spins.shape)
            drawn = jnp.sign(2 * fields(p, spins) + noise)
            return jnp.where(is_black == (step % 2 == 0), drawn, spins)

        return jax.lax.fori_loop(0, 100, half_sweep, jnp.ones_like(spins))

    def components(p, spins):
        return jax.nn.log_sigmoid(2 * spins * fields(p, spins)).ravel()

    truth = {"field": 0.05, "coupling": 0.2}
    spins = sample(jax.random.key(0), truth, jnp.ones((side, side)))
    return jaxrob.fit_composite(components, np.array(spins)[None], init=truth, sample=sample)


def lattice_refits():
    fit = lattice()
    drawn = fit.simulate(4)
    return lambda: fit.refit(drawn).params, lambda: fit.simulate(300).any() and None


def printed(prepare):
    fitting = prepare()
    fit = fitting()
    return lambda: str(fit), lambda: fitting() and None


JOBS = [
    Job("Printing a regression, 5,000×200", "the fit", printed, (wide,)),
    Job("Printing a field of 4,000 places", "the fit", printed, (field,)),
    Job("Printing 435 pairs a cluster, with a sampler", "the fit", printed, (sampled,)),
    Job("Four refits of a 24×24 Ising lattice", "drawing 300", lattice_refits),
]

if __name__ == "__main__":
    main(JOBS)
