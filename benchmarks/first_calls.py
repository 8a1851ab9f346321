"""Times the first fit and summary of users' own models, each in a process with nothing stored.

It calls only what every release has, so `PYTHONPATH` can point it at another one to compare.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from timing import each_in_a_process, is_chosen, once, shown

import jaxrob
from jaxrob import datasets, families, models, scores

RNG = np.random.default_rng(0)
X = RNG.normal(size=300)


def mixture():
    def model(p, row):
        def log_density(y):
            first = jnp.log(p["share"]) + families.Normal(p["low"], p["sigma"]).log_prob(y)
            second = jnp.log1p(-p["share"]) + families.Normal(p["high"], p["sigma"]).log_prob(y)
            return jnp.logaddexp(first, second)

        return families.from_log_density(log_density)

    data = {"y": X + 3 * (RNG.random(300) < 0.4)}
    init = {"low": -1.0, "high": 4.0, "sigma": jaxrob.positive(1.0)}
    init["share"] = jaxrob.between(0, 1, 0.5)
    return jaxrob.fit(model, data, response="y", init=init, score=scores.tsallis(1.2))


def zero_inflated():
    def loss(p, row):
        counted = families.Poisson(jnp.exp(p["a"] + p["b"] * row["x"])).log_prob(row["y"])
        return -jnp.log(p["zeros"] * (row["y"] == 0) + (1 - p["zeros"]) * jnp.exp(counted))

    data = {"x": X, "y": RNG.poisson(np.exp(1 + X / 2)) * (RNG.random(300) > 0.3)}
    return jaxrob.fit_loss(
        loss, data, init={"a": 0.0, "b": 0.0, "zeros": jaxrob.between(0, 1, 0.5)}
    )


def ordinal_probit():
    def loglik(p, row, other):
        cuts = jnp.array([-30.0, p["cut"], p["cut"] + p["gap"], 30.0])
        h, k = (jax.lax.dynamic_slice(cuts, [r["y"]], [2]) - p["b"] * r["x"] for r in (row, other))
        corners = jaxrob.bivariate_normal_cdf(h[:, None], k, p["rho"])
        return jnp.log(corners[1, 1] - corners[0, 1] - corners[1, 0] + corners[0, 0])

    data = pd.DataFrame({"x": X, "id": np.arange(300) // 4})
    latent = X / 2 + (RNG.normal(size=75)[data["id"]] + RNG.normal(size=300)) / 2**0.5
    data["y"] = np.digitize(latent, [-0.5, 0.5])
    init = {"b": 0.0, "cut": -0.3, "gap": jaxrob.positive(1.0), "rho": jaxrob.between(-1, 1, 0.2)}
    return jaxrob.fit_pairwise(loglik, data, init=init, cluster="id")


def probit_tests():
    fit = models.pairwise_probit("resp ~ age * smoke", datasets.ohio(), cluster="id")
    return fit.tests({"smoke": 0.0, "age:smoke": 0.0})


JOBS = {
    "A normal mixture, by the Tsallis score": mixture,
    "A zero-inflated Poisson": zero_inflated,
    "A pairwise ordinal probit": ordinal_probit,
    "A probit's `tests()`": probit_tests,
}


def measure(name):
    return [[name, shown(once(lambda: str(JOBS[name]()))[0])]]


def main():
    each_in_a_process(["First fit and summary", "Time"], measure, list(filter(is_chosen, JOBS)))


if __name__ == "__main__":
    main()
