"""Both halves of jaxrob on real data: a scoring rule of one's own, and a robust mixed model."""

import time

import jax.numpy as jnp

import jaxrob
from jaxrob import datasets, families


def model(p, row):
    return families.Normal(p["a"] + p["b"] * row["log.Te"], p["sigma"])


def spherical(dist, y):
    return -jnp.exp(dist.log_prob(y)) / jnp.sqrt(dist.power_integral(2.0))


init = {"a": 0.0, "b": 0.0, "sigma": jaxrob.positive(1.0)}
stars = jaxrob.fit(model, datasets.stars_cyg(), response="log.light", score=spherical, init=init)
print(stars.summary(), end="\n\n\n")

sleep = jaxrob.fit_mixed("Reaction ~ Days + (Days | Subject)", datasets.sleepstudy())
print(sleep.summary(), end="\n\n\n")

start = time.perf_counter()
print(sleep.bootstrap(1000, seed=0).summary())
print(f"\nThe refits took {time.perf_counter() - start:.1f} s, with their compilation.")
