"""Times regression beside lmrob and delicatessen, and a confidence curve beside a SciPy loop.

The last two get the published, unrestricted equations, derived by hand. They start at least
squares, and search for no other minimum.
"""

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from statsmodels.regression.quantile_regression import QuantReg
from timing import InR, Job, main

from jaxrob import models, scores

GAMMA = 1.25
ALPHA, RULE = GAMMA - 1, scores.tsallis(GAMMA)


def table(rows, columns):
    """With an intercept among the columns, and 5% of the responses shifted."""
    rng = np.random.default_rng(0)
    data = pd.DataFrame({f"x{j}": rng.normal(size=rows) for j in range(1, columns)})
    formula = "y ~ " + " + ".join(data)
    data["y"] = data.sum(axis=1) + rng.normal(size=rows) + 8 * (rng.random(rows) < 0.05)
    return formula, data


def matrices(data):
    return np.column_stack([np.ones(len(data)), data.iloc[:, :-1]]), data.y.to_numpy()


def by_hand(theta, x, y):
    """Each row's loss, and its slopes in the mean and in log σ."""
    sigma = np.exp(theta[-1])
    z, height = (y - x @ theta[:-1]) / sigma, (2 * np.pi * sigma**2) ** (-ALPHA / 2)
    power, integral = height * np.exp(-ALPHA * z**2 / 2), height / np.sqrt(GAMMA)
    in_scale = -(ALPHA**2) * integral - GAMMA * ALPHA * power * (z**2 - 1)
    return ALPHA * integral - GAMMA * power, -GAMMA * ALPHA * power * z / sigma, in_scale


def least_squares(x, y):
    beta = np.linalg.solve(x.T @ x, x.T @ y)
    return np.append(beta, np.log(1.4826 * np.median(np.abs(y - x @ beta))))


def with_delicatessen(x, y):
    from delicatessen import MEstimator

    def equations(theta):
        _, in_mean, in_scale = by_hand(np.asarray(theta), x, y)
        return np.vstack([x.T * in_mean, in_scale])

    estimator = MEstimator(equations, init=least_squares(x, y))
    estimator.estimate()
    return estimator.theta[1]


def regression(rows, columns):
    formula, data = table(rows, columns)
    x, y = matrices(data)

    def ours():
        return models.regression(formula, data, score=RULE, restricted=False).params.iloc[1]

    return ours, lambda: with_delicatessen(x, y)


def with_summary(rows, columns):
    """Each default fit, with its printed summary."""
    formula, data = table(rows, columns)

    def ours():
        fit = models.regression(formula, data)
        return str(fit) and fit.params.iloc[1]

    theirs = f"{{fit <- lmrob({formula}, data); capture.output(summary(fit)); fit}}"
    return ours, InR("robustbase", theirs, "coef(result)[2]", data)


def quantiles(rows, columns):
    formula, data = table(rows, columns)
    x, y = matrices(data)

    def ours():
        fit = models.quantile_regression(formula, data, level=0.75)
        return str(fit) and fit.params.iloc[1]

    return ours, lambda: QuantReg(y, x).fit(0.75).params[1]


def batch(search):
    formula, data = table(100, 3)
    fit, x = models.regression(formula, data, score=RULE, restricted=False), matrices(data)[0]
    responses = fit.simulate(10_000)
    responses[:, :5] += 8
    return (
        lambda: fit.refit(responses, search=search).params.iloc[0, 1],
        lambda: np.array([with_delicatessen(x, y) for y in responses[:100]])[0],
    )


def curve():
    formula, data = table(100, 3)
    fit, (x, y) = models.regression(formula, data, score=RULE, restricted=False), matrices(data)
    grid = fit.params["x1"] + fit.bse["x1"] * np.linspace(-4, 4, 200)

    def total(free, held):
        loss, in_mean, in_scale = by_hand(np.insert(free, 1, held), x, y)
        return loss.sum(), np.delete(np.append(in_mean @ x, in_scale.sum()), 1)

    def loop():
        free, roots = np.delete(least_squares(x, y), 1), []
        for held in grid:
            found = minimize(total, free, args=held, jac=True, method="BFGS")
            free, height = found.x, (2 * np.pi * np.exp(2 * found.x[-1])) ** (-ALPHA / 2)
            nu = GAMMA * ALPHA * height * (GAMMA / (1 + 2 * ALPHA)) ** 1.5
            roots.append(np.sqrt(2 * (found.fun - fit.loss) / nu))
        return roots[0]

    expected = models.regression(
        formula, data, score=RULE, information="expected", restricted=False
    )
    return lambda: expected.confidence("x1", reference="normal").root(grid)[0], loop


JOBS = [
    *(
        Job(f"Regression and summary, {n:,}×{p}", "lmrob", with_summary, (n, p), tolerance=0.01)
        for n, p in [(10_000, 10), (5000, 50), (200_000, 10)]
    ),
    Job("Tsallis regression, 10,000×10", "delicatessen", regression, (10_000, 10)),
    Job("Tsallis regression, 1,000,000×10", "delicatessen", regression, (1_000_000, 10)),
    Job(
        "Quantile regression and summary, 100,000×10",
        "statsmodels",
        quantiles,
        (100_000, 10),
        1,
        1e-3,
    ),
    Job("10,000 refits at 100×3", "delicatessen", batch, (True,), peer_share=0.01),
    Job("The same with search=False", "delicatessen", batch, (False,), peer_share=0.01),
    Job("A confidence curve of 200 points", "SciPy loop", curve),
]

if __name__ == "__main__":
    main(JOBS)
