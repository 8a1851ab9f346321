"""Times every public call of each kind of fit, on a small and a large table.

The baseline is the fit itself. The calls of one fit share a process, and so what they compile.
"""

import warnings

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import pandas as pd
from timing import each_in_a_process, first_and_later, is_chosen, peak_memory, shown

import jaxrob
from jaxrob import composite, families, models, scores, studies

SIZES = (350, 35_000)
INIT = {"Intercept": 0.0, "x": 0.0}
NULL = {"Intercept": 0.0, "x": 1.0}


def residual(p, row):
    return row["y"] - p["Intercept"] - p["x"] * row["x"]


def as_matrices(data):
    return {name: data[name].to_numpy().reshape(-1, 7) for name in ("x", "y")}


def pair(p, row, other):
    return -(residual(p, row) ** 2) - residual(p, other) ** 2


def line(p, row):
    return families.Normal(p["Intercept"] + p["x"] * row["x"], p["sigma"])


# Each is an attribute of the fit, unless it starts with "!".
SHARED = """summary() conf_int() pvalues cov_params() test(NULL) simulate(20)
refit(fit.simulate(20)) bootstrap(20).conf_int() estimator().params"""
FORMULA = """predict(data) predict_interval(data) anova() contrast({"x":1}) resid
marginal_means("f").pairwise() marginal_means("f").plot() plot.residuals() plot.qq()
!jaxrob.monte_carlo(fit.generator().draw,20)
!studies.run({"":studies.Scenario(data)},{"":fitter},20,targets="x").summary()"""
MIXED = """leverage influence() influence("g") with_sandwich().summary()
bootstrap(20,kind="wild") test_variance("g","x",count=19) random_effects_se down_weighted()
bootstrap(20).components_conf_int() plot.effects("g") !jaxrob.compare(fit,fit)"""
SCORING = """influence() observation_weights efficiency() rivals information_at({"x":0.9})
confidence("x").plot() confidence("x").tail_influence(1.0) confidence("x").tail_influence_bound(1.0)
confidence("x",pivot="simulated",count=100).interval() gamma_path("x",[1.1,1.3,1.5])
!scores.check(scores.brier,families.Poisson,rate=3.0)"""
COMPOSITE = """tests(NULL) test_interval("x") region(["Intercept","x"]) claic
adjusted_loglik().conf_int() empirical_loglik().conf_int()
test(NULL,reference="bootstrap",count=19)"""
OWN = """summary() predict(data) predict_interval(data)
!jaxrob.combine([fit.confidence("x")]*2).interval()"""
FITS = {
    "fit_mixed": (
        lambda d: jaxrob.fit_mixed("y ~ x + f + (x | g)", d),
        f"{SHARED} {FORMULA} {MIXED}",
    ),
    "regression": (lambda d: models.regression("y ~ x + f", d), f"{SHARED} {FORMULA} {SCORING}"),
    "logistic regression": (
        lambda d: models.regression("b ~ x", d, family="logistic"),
        "summary()",
    ),
    "fit": (
        lambda d: jaxrob.fit(
            line, d, response="y", score=scores.crps, init=INIT | {"sigma": jaxrob.positive(1.0)}
        ),
        OWN,
    ),
    "quantile_regression": (
        lambda d: models.quantile_regression("y ~ x + f", d),
        "summary() anova()",
    ),
    "two_sample": (lambda d: models.two_sample(d["y"], d["x"]), "summary()"),
    "auc": (lambda d: models.auc(d["y"], d["x"]), "summary()"),
    "fit_loss": (
        lambda d: jaxrob.fit_loss(lambda p, row: jnp.hypot(1, residual(p, row)), d, init=INIT),
        SHARED,
    ),
    "fit_equations": (
        lambda d: jaxrob.fit_equations(
            lambda p, row: residual(p, row) * jnp.array([1, row["x"]]), d, init=INIT
        ),
        SHARED,
    ),
    "fit_composite": (
        lambda d: jaxrob.fit_composite(composite.pairwise(pair), as_matrices(d), init=INIT),
        "summary()",
    ),
    "fit_pairwise": (lambda d: jaxrob.fit_pairwise(pair, d, init=INIT, cluster="g"), "summary()"),
    "pairwise_probit": (
        lambda d: models.pairwise_probit("b ~ x", d, cluster="g"),
        f"{SHARED} {COMPOSITE}",
    ),
    "equicorrelated": (lambda d: models.equicorrelated(as_matrices(d)["y"]), "summary()"),
    "gaussian_field": (
        lambda d: models.gaussian_field("y ~ x", d, coordinates="t", cluster="g", nugget=True),
        "summary()",
    ),
}


def table(rows):
    rng, g = np.random.default_rng(1), np.arange(rows) // 7
    x, effects = rng.normal(size=rows), rng.normal(size=(2, rows // 7))[:, g]
    drift = rng.normal(size=(rows // 7, 7)).cumsum(axis=1).ravel()
    y = x + (effects[0] + 0.5 * effects[1] * x + drift / 2 + rng.normal(size=rows)) / 2
    columns = {"g": g, "t": np.arange(rows) % 7, "f": rng.choice(list("abc"), rows)}
    return pd.DataFrame(columns | {"x": x, "y": y, "b": y > 0})


def measure(job):
    matplotlib.use("agg")
    warnings.simplefilter("ignore")
    (name, rows), lines = job, []
    (fitter, calls), data = FITS[name], table(rows)
    first, baseline, fit = first_and_later(lambda: fitter(data), 1)
    names = {"fit": fit, "data": data, "NULL": NULL, "jaxrob": jaxrob, "studies": studies}
    names |= {"fitter": fitter, "scores": scores, "families": families}
    lines.append([f"**{name}**, {rows:,} rows", shown(first), shown(baseline), "1", peak_memory()])
    for text in (word[1:] if word[0] == "!" else f"fit.{word}" for word in calls.split()):
        code = compile(text, text, "eval")

        def call(code=code):
            return jax.block_until_ready(eval(code, names))

        first, later, _ = first_and_later(call, 0.3)
        lines.append([text, shown(first), shown(later), f"{later / baseline:.2g}", peak_memory()])
    return lines


def main():
    jobs = [(name, rows) for name in FITS for rows in SIZES if is_chosen(f"{name}, {rows:,} rows")]
    each_in_a_process(["Call", "First call", "Later", "Over the fit", "Peak"], measure, jobs)


if __name__ == "__main__":
    main()
