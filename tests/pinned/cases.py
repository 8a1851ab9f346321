"""A spread of fits, and what each reports. Run this module to store the present results."""

import json

import jax
import jax.numpy as jnp
import numpy as np

import jaxrob
from jaxrob import composite, datasets, families, models
from tests.helpers import DATA, SLEEP, fit_line, grouped, table


def of_mixed(fit):
    return {
        "params": fit.params,
        "bse": fit.bse,
        "components": fit.components,
        "least weights": np.sort(fit.observation_weights)[:3],
    }


def of_minimum(fit):
    return {"params": fit.params, "bse": fit.bse, "loss": fit.loss}


def calibrated_slopes():
    fit = jaxrob.fit_mixed(SLEEP, datasets.sleepstudy())
    sandwich = fit.with_sandwich()
    new = {"Days": [5, 5], "Subject": [308, 999]}
    return of_mixed(fit) | {
        "df": fit.df,
        "intervals": fit.conf_int(),
        "test": list(fit.test({"Intercept": 250.0, "Days": 9.0})),
        "effects": fit.random_effects["Subject"][:3],
        "prediction": fit.predict_interval(new, new_levels=True, kind="prediction"),
        "sandwich": [sandwich.bse, sandwich.df],
    }


def calibrated_crossed():
    formula = "diameter ~ 1 + (1 | plate) + (1 | sample)"
    return of_mixed(jaxrob.fit_mixed(formula, table("penicillin_contaminated")))


def calibrated_nested():
    return of_mixed(jaxrob.fit_mixed("strength ~ 1 + (1 | batch/cask)", table("pastes")))


def calibrated_weak_component():
    return of_mixed(jaxrob.fit_mixed("y ~ x + (1 | g)", grouped(30, 4, 0.3)))


def regression():
    fit = models.regression("log.light ~ log.Te", datasets.stars_cyg())
    prediction = fit.predict_interval({"log.Te": [4.4]})
    return of_minimum(fit) | {
        "intervals": fit.conf_int(),
        "p": fit.pvalues[:2],
        "prediction": prediction[["estimate", "lower", "upper"]],
    }


def own_model():
    fit = fit_line()
    return of_minimum(fit) | {"test": list(fit.test({"b": 1.8})), "K": fit.sensitivity}


def batch():
    fit = fit_line()
    refits = fit.refit(fit.simulate(4))
    return {"params": refits.params, "bse": refits.bse}


def probit():
    fit = models.pairwise_probit("resp ~ age * smoke", datasets.ohio(), cluster="id")
    prediction = fit.predict_interval({"age": [0], "smoke": [1]})
    return of_minimum(fit) | {"prediction": prediction[["estimate", "lower", "upper"]]}


def simulated_composite():
    def pair(p, first, second):
        given = p["mu"] + p["rho"] * (first - p["mu"])
        spread = jnp.sqrt(1 - p["rho"] ** 2)
        return families.Normal(p["mu"], 1).log_prob(first) + families.Normal(
            given, spread
        ).log_prob(second)

    def sample(key, p, cluster):
        z = jax.random.normal(key, (5,))
        return p["mu"] + jnp.sqrt(p["rho"]) * z[0] + jnp.sqrt(1 - p["rho"]) * z[1:]

    clusters = grouped(40, 4, 1.0)["y"].to_numpy().reshape(40, 4) / 2**0.5
    init = {"mu": 0.0, "rho": jaxrob.between(0, 1, 0.3)}
    fit = jaxrob.fit_composite(composite.pairwise(pair), clusters, init=init, sample=sample)
    return of_minimum(fit)


def equations():
    def moments(p, y):
        return [y - p["mean"], (y - p["mean"]) ** 2 - p["variance"]]

    init = {"mean": 0.0, "variance": jaxrob.positive(1.0)}
    return of_minimum(jaxrob.fit_equations(moments, datasets.newcomb()["y"], init=init))


CASES = {
    case.__name__: case
    for case in (
        calibrated_slopes,
        calibrated_crossed,
        calibrated_nested,
        calibrated_weak_component,
        regression,
        own_model,
        batch,
        probit,
        simulated_composite,
        equations,
    )
}


def results_of(name):
    return {label: np.asarray(values, float).tolist() for label, values in CASES[name]().items()}


if __name__ == "__main__":
    lines = [f"{json.dumps(name)}: {json.dumps(results_of(name))}" for name in CASES]
    (DATA / "pinned.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")
