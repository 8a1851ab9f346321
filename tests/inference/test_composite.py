"""The pairwise likelihood of equicorrelated normals, whose estimate and information are known."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import signal

import jaxrob
from jaxrob import composite, families, models
from tests.helpers import PUBLISHED_NAMES, reference, table

CLUSTERS, SIZE = 30, 4
INIT = {"mu": 0.0, "sigma2": jaxrob.positive(1.0), "rho": jaxrob.between(0, 1, 0.3)}
RNG = np.random.default_rng(0)
DATA = 2 + RNG.normal(size=(CLUSTERS, 1)) + RNG.normal(size=(CLUSTERS, SIZE))
WIDE, NULL = table("equicorrelated").to_numpy(), {"mu": 0.0, "sigma2": 1.0, "rho": 0.5}


def density(p, first, second):
    deviation = jnp.sqrt(p["sigma2"])
    given = families.Normal(
        p["mu"] + p["rho"] * (first - p["mu"]), deviation * jnp.sqrt(1 - p["rho"] ** 2)
    )
    return families.Normal(p["mu"], deviation).log_prob(first) + given.log_prob(second)


def of_rows(p, row, other):
    return density(p, row["y"], other["y"])


def pairs(p, cluster):
    first, second = (cluster[index] - p["mu"] for index in np.triu_indices(len(cluster), 1))
    rest = 1 - p["rho"] ** 2
    form = (first**2 + second**2 - 2 * p["rho"] * first * second) / (p["sigma2"] * rest)
    return -jnp.log(p["sigma2"]) - jnp.log(rest) / 2 - form / 2


def sample(key, p, cluster):
    z = jax.random.normal(key, (SIZE + 1,))
    return p["mu"] + jnp.sqrt(p["sigma2"]) * (
        jnp.sqrt(p["rho"]) * z[0] + jnp.sqrt(1 - p["rho"]) * z[1:]
    )


@pytest.mark.slow
def test_with_a_sampler_the_information_is_fishers():
    fit = jaxrob.fit_composite(pairs, DATA, init=INIT, sample=sample)
    sigma2 = DATA.var()
    rho = (SIZE * DATA.mean(axis=1).var() / sigma2 - 1) / (SIZE - 1)
    assert_allclose(fit.params, [DATA.mean(), sigma2, rho], rtol=1e-9)
    inflation = 1 + (SIZE - 1) * rho
    variances = [
        sigma2 * inflation / SIZE,
        2 * sigma2**2 * (1 + (SIZE - 1) * rho**2) / SIZE,
        2 * (1 - rho) ** 2 * inflation**2 / (SIZE * (SIZE - 1)),
    ]
    assert fit.information == "expected"
    assert_allclose(fit.bse, np.sqrt(np.divide(variances, CLUSTERS)), rtol=0.03)

    draws = fit.simulate(20, params={"mu": 7.0})
    assert draws.shape == (20, CLUSTERS, SIZE) and draws.mean() == pytest.approx(7, abs=0.2)
    assert_allclose(fit.refit(draws).params["mu"], draws.mean(axis=(1, 2)))


def test_without_one_clusters_are_resampled():
    fit = jaxrob.fit_composite(pairs, DATA, init=INIT)
    assert fit.bse["mu"] == pytest.approx(DATA.mean(axis=1).std() / CLUSTERS**0.5, rel=1e-8)
    assert fit.bootstrap(1000).params["mu"].std() == pytest.approx(fit.bse["mu"], rel=0.1)
    assert fit.estimator(DATA + 1).params["mu"] == pytest.approx(DATA.mean() + 1)
    with pytest.raises(ValueError, match="needs a sampler"):
        fit.simulate(2, params={"mu": 0.0})
    with pytest.raises(ValueError, match=r"from 1 independent units.*sample="):
        jaxrob.fit_composite(pairs, DATA[:1], init=INIT)


@pytest.fixture(scope="module")
def plain():
    return jaxrob.fit_composite(composite.pairwise(density), WIDE, init=INIT)


def test_a_plain_bivariate_density_gives_the_ready_made_answers(plain):
    ready = models.equicorrelated(WIDE, information="empirical")
    assert_allclose([*plain.params, plain.claic], [*ready.params, ready.claic], rtol=1e-9)
    expected = reference("composite")["equicorrelated"]["conventions"]["empirical_at_estimate"]
    names = list(expected["statistics"])[:6]
    found = plain.tests(NULL, [PUBLISHED_NAMES[name] for name in names], reference="chi2")
    assert_allclose(found["statistic"], [expected["statistics"][n] for n in names], rtol=1e-6)
    assert_allclose(found["pvalue"], [expected["p_values"][n] for n in names], rtol=1e-6)


def test_the_empirical_m_is_the_outer_product_of_the_pairs_scores():
    def scores(mu, sigma2, rho):
        """Derived by hand, with axes for the clusters, their pairs and the parameters."""
        a, b = (DATA[:, index] - mu for index in np.triu_indices(SIZE, 1))
        rest = sigma2 * (1 - rho**2)
        form = (a**2 + b**2 - 2 * rho * a * b) / rest
        in_rho = rho * (1 - form) / (1 - rho**2) + a * b / rest
        return np.stack([(a + b) * (1 - rho) / rest, (form / 2 - 1) / sigma2, in_rho], axis=-1)

    fit = jaxrob.fit_composite(pairs, DATA, init=INIT)
    null = {"mu": 2.1, "sigma2": 2.0, "rho": 0.45}
    at_null = scores(**null).reshape(-1, 3)
    ratio, total = jaxrob.empirical_likelihood_ratio(at_null), at_null.sum(axis=0)
    g = scores(**fit.params)
    m, j = np.einsum("cpi,cpj->ij", g, g), g.sum(axis=1).T @ g.sum(axis=1)
    expected = [
        ratio * 3 / np.trace(np.linalg.solve(m, j)),
        ratio * (total @ np.linalg.solve(j, total)) / (total @ np.linalg.solve(m, total)),
    ]
    names = ["empirical_first_moment", "empirical_invariant"]
    assert_allclose(fit.tests(null, names)["statistic"], expected, rtol=1e-6)


@pytest.mark.slow
def test_and_the_same_profile_empirical_likelihood(plain):
    ready = models.equicorrelated(WIDE, information="empirical")
    both = [fit.test({"rho": 0.4}, "empirical_invariant") for fit in (plain, ready)]
    assert_allclose(*both, rtol=1e-6)


@pytest.mark.slow
def test_a_long_table_gives_the_same_in_any_order_and_keeps_incomplete_clusters(plain):
    long = pd.DataFrame({"id": np.repeat(list("abcdefghijklmno"), 30), "y": WIDE.ravel()})
    fit = jaxrob.fit_pairwise(of_rows, long.sample(frac=1, random_state=0), cluster="id", init=INIT)
    assert_allclose([fit.params, fit.bse], [plain.params, plain.bse], rtol=1e-8)

    long.loc[[0, 1, *range(31, 60)], "y"] = np.nan
    gappy = jaxrob.fit_pairwise(of_rows, long, cluster="id", init=INIT)
    assert f"{13 * 435 + 378:,} (which leave out 1 of the rows)" in str(gappy.summary())
    assert gappy.independent_count == 14

    counts = np.where(long["id"] == "c", 2.0, 1.0)
    doubled = pd.concat([long, long[long["id"] == "c"].assign(id="z")])
    twice = jaxrob.fit_pairwise(of_rows, doubled, cluster="id", init=INIT)
    weighted = jaxrob.fit_pairwise(of_rows, long, cluster="id", init=INIT, weights=counts)
    assert_allclose([weighted.params, weighted.bse], [twice.params, twice.bse], rtol=1e-8)
    assert_allclose(gappy.estimator(weights=counts).bse["rho"], twice.bse["rho"], rtol=1e-8)


def test_a_single_series_needs_a_sampler():
    def step(p, row, other):
        return families.Normal(p["phi"] * row["y"], 1.0).log_prob(other["y"])

    def draw(key, p, table):
        shocks = jax.random.normal(key, table["t"].shape)
        return {"y": jax.lax.scan(lambda y, e: (p["phi"] * y + e,) * 2, 0.0, shocks)[1]}

    y = signal.lfilter([1], [1, -0.6], np.random.default_rng(0).normal(size=300))
    series = {"t": np.arange(300), "y": y}
    options = {"init": {"phi": 0.0}, "coordinates": "t", "distance": 1}
    with pytest.raises(ValueError, match=r"variability J.*needs a sampler"):
        jaxrob.fit_pairwise(step, series, **options)
    fit = jaxrob.fit_pairwise(step, series, sample=draw, **options)
    phi = y[1:] @ y[:-1] / (y[:-1] @ y[:-1])
    assert_allclose(fit.params["phi"], phi)
    assert_allclose(fit.bse["phi"], np.sqrt((1 - phi**2) / 299), rtol=0.05)
    assert_allclose(fit.clbic - fit.claic, (np.log(300) - 2) * fit.effective_params)
    with pytest.raises(ValueError, match="statistic is 'empirical'"):
        fit.test({"phi": 0.5}, "empirical")


@pytest.mark.slow
def test_weighted_components_have_their_own_scaling():
    """Weighing every component by 5 changes H and M by different factors, and no test."""
    tests = [
        jaxrob.fit_composite(
            composite.pairwise(density, weights=np.full(6, weight)), DATA, init=INIT, sample=sample
        ).test({"mu": 2.3, "sigma2": 2.0, "rho": 0.5}, "empirical_first_moment")
        for weight in (1.0, 5.0)
    ]
    assert_allclose(*tests, rtol=1e-8)
    exact = models.equicorrelated(DATA).test(
        NULL | {"mu": 2.3, "sigma2": 2.0}, "empirical_first_moment"
    )
    assert_allclose(tests[0].statistic, exact.statistic, rtol=0.04)


def test_choices_of_pairs():
    assert composite.within_lag(4, 2).tolist() == [[0, 1], [0, 2], [1, 2], [1, 3], [2, 3]]
    assert composite.within_distance([[0, 0], [3, 4], [9, 9]], 5).tolist() == [[0, 1]]
    assert composite.within_distance([0.4, 0.1], 0.3).tolist() == [[1, 0]]
    alone = composite.independence(lambda p, member: member["y"] * member["c"], [1, 2])
    assert alone({}, {"c": 3.0, "y": jnp.array([1.0, 2.0])}).tolist() == [3, 12]

    long = {"id": np.repeat(np.arange(30), 4), "y": DATA.ravel()}
    listed = (np.arange(30)[:, None, None] * 4 + composite.all_pairs(4)).reshape(-1, 2)
    options = {"cluster": "id", "init": INIT}
    fit = jaxrob.fit_pairwise(of_rows, long, pairs=listed, pair_weights="size", **options)
    assert_allclose(3 * fit.loss, models.equicorrelated(DATA).loss)
    for wrong, message in [
        ({"pairs": [(0, 4)]}, "joins two clusters"),
        ({"pairs": [(0, 120)]}, "below 120"),
        ({"distance": 1}, "needs coordinates="),
        ({"weights": np.arange(120)}, "differs from others in its cluster"),
    ]:
        with pytest.raises(ValueError, match=message):
            jaxrob.fit_pairwise(of_rows, long, **options, **wrong)
    with pytest.raises(ValueError, match="4,999,950,000 pairs"):
        jaxrob.fit_pairwise(of_rows, {"y": np.arange(1e5)}, init=INIT)
