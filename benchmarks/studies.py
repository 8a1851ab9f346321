"""Times the published AUC study beside a SciPy loop, and how a study scales.

The loop has hand-derived gradients, starts at the truth and searches for no other minimum.
"""

import os

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logit
from timing import Job, main

import jaxrob
from jaxrob import models, scores, studies

AUC, RATE, GAMMA, SIZES = 0.85, 2 / 3, 1.19719, (20, 40)
TRUTH = {"auc": AUC, "rate_cases": RATE}


def samples(rng):
    rates = RATE * AUC / (1 - AUC), RATE
    return [rng.exponential(1 / rate, size) for rate, size in zip(rates, SIZES, strict=True)]


def auc_study(search, count=100_000):
    def likelihood(data):
        return models.auc(*data, family="exponential", score=scores.log)

    def tsallis(data):
        return models.auc(
            *data, family="exponential", score=scores.tsallis(GAMMA), information="expected"
        )

    data = samples(np.random.default_rng(0))
    scenarios = {
        "clean": studies.Scenario(data, TRUTH),
        "contaminated": studies.Scenario(data, TRUTH, studies.shift(3.0, at=SIZES[0] - 1)),
    }
    methods = {
        "likelihood root": studies.Interval(likelihood, nu="estimate", reference="normal"),
        "Tsallis root": studies.Interval(tsallis, search=search, nu="estimate", reference="normal"),
        "Tsallis Wald": studies.Interval(
            tsallis, search=search, pivot="wald", scale="logit", reference="normal"
        ),
    }
    return studies.run(scenarios, methods, count, targets="auc", intervals=None)


def by_hand(logs, data, alpha):
    """The loss, and its slope in each log rate."""
    total, slopes = 0.0, []
    for log, y in zip(logs, data, strict=True):
        z = np.exp(log) * y
        if alpha:
            power, integral = np.exp(alpha * (log - z)), np.exp(alpha * log) / (1 + alpha)
            total += len(y) * alpha * integral - (1 + alpha) * power.sum()
            slopes.append(len(y) * alpha**2 * integral - (1 + alpha) * alpha * power @ (1 - z))
        else:
            total, slopes = total + z.sum() - len(y) * log, [*slopes, z.sum() - len(y)]
    return total, np.array(slopes)


def pivots_by_hand(data, alpha):
    """The root and the Wald pivot at the true AUC, whose logit is the gap between the log rates."""
    gap = logit(AUC)

    def held(log):
        total, slopes = by_hand([log[0] + gap, log[0]], data, alpha)
        return total, slopes.sum(keepdims=True)

    best = minimize(by_hand, np.log(RATE) + np.array([gap, 0]), (data, alpha), jac=True)
    null = minimize(held, best.x[1:], jac=True)
    height = np.exp(alpha * best.x) * (alpha * (1 + alpha) if alpha else 1)
    k = height * (1 + alpha**2) / (1 + alpha) ** 3
    j = height**2 * ((1 + 4 * alpha**2) / (1 + 2 * alpha) ** 3 - alpha**2 / (1 + alpha) ** 4)
    naive, sandwich = np.sum(1 / (k * SIZES)), np.sum(j / (k**2 * SIZES))
    root = np.sqrt(2 * max(null.fun - best.fun, 0) * naive / sandwich)
    return expit(-np.diff(best.x)[0]), root, (-np.diff(best.x)[0] - gap) / np.sqrt(sandwich)


def auc(search):
    """Both give the mean Tsallis estimate on clean data, though from draws of their own."""

    def loop():
        rng, results = np.random.default_rng(0), []
        for _ in range(200):
            clean = samples(rng)
            spoiled = [clean[0] + 3.0 * (np.arange(SIZES[0]) == SIZES[0] - 1), clean[1]]
            results += [pivots_by_hand(d, a) for d in (clean, spoiled) for a in (0, GAMMA - 1)]
        return np.mean([estimate for estimate, *_ in results[1::4]])

    def ours():
        table = auc_study(search).table
        chosen = "scenario == 'clean' and method == 'Tsallis root' and measure == 'bias'"
        return AUC + table.query(chosen)["value"].item()

    return ours, loop


def small_fits(count):
    fit = models.auc(*samples(np.random.default_rng(0)), family="exponential", score=scores.log)
    draw = fit.generator().draw

    def replicate(key):
        return fit.estimator(draw(key)).params

    return lambda: jaxrob.monte_carlo(replicate, count)["auc"][0]


def cores():
    run, everywhere = small_fits(200_000), os.sched_getaffinity(0)

    def on_one_core():
        for thread in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(thread), {min(everywhere)})
        return run()

    return run, on_one_core


def ten_million():
    return small_fits(10_000_000), small_fits(100_000)


JOBS = [
    Job("AUC study, 100,000 data sets", "SciPy loop", auc, (True,), 0.002, 0.01),
    Job("AUC study with search=False", "SciPy loop", auc, (False,), 0.002, 0.01),
    Job("200,000 small fits on every core", "one core", cores),
    Job("10,000,000 small fits", "100,000, scaled", ten_million, peer_share=0.01),
]

if __name__ == "__main__":
    main(JOBS)
