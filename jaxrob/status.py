"""How a solver or a fit ended. Kernels cannot raise errors, so they return one of these codes."""

from enum import IntEnum
from typing import Self


class Status(IntEnum):
    """A code, with the ``message`` that explains it. Its braces take the names of what failed."""

    message: str

    def __new__(cls, code: int, message: str = "") -> Self:
        member = int.__new__(cls, code)
        member._value_ = code
        member.message = message
        return member

    CONVERGED = 0, "The fit converged."
    # This is also the status of a solver that is still going.
    OUT_OF_STEPS = 1, "The solver used up its steps."
    FAR_ENOUGH = 2, "The solver stopped early, as its caller asked."
    STUCK = 3, "No step downhill made the loss any smaller."
    NOT_FINITE = 4, "The solver met a value that is not finite."

    NOT_FINITE_AT_START = (
        5,
        "{what} is not finite at the starting values, in {where}. Check that those rows are "
        "possible under the model, and give another init, with positive() or between() for a "
        "bounded parameter. A power integral may also diverge there.",
    )
    FLAT = (
        6,
        "The loss has no curvature in {parameters}, so the data do not identify it there. Drop or "
        "fix a redundant parameter, or start nearer the data.",
    )
    RUNS_AWAY = (
        7,
        "There is no finite minimum: the loss keeps falling as a parameter grows, as it does for "
        "separated binary data, or where a robust rule rejects the few rows that overlap. Drop the "
        "term that separates them, use a smaller γ, or add a penalty.",
    )
    ON_BOUND = (
        8,
        "There is no interior minimum: the loss keeps falling as {parameters} goes to the edge of "
        "its range. A scale does so when many rows are fitted exactly or tied. Try a less robust "
        "rule (a smaller γ), or a model without that parameter.",
    )
    FITS_TOO_FEW = (
        9,
        "No minimum fits at least half of the rows. Check that the model suits the bulk of the "
        "data, or try a less robust rule (a smaller γ).",
    )
    IMPOSSIBLE = (
        10,
        "The response in row {row} is impossible under the model. Correct that value, or use "
        "another family.",
    )
    DIVERGES = (
        11,
        "The score has infinite variance at the estimate: a power integral diverges, as for a "
        "gamma or beta shape below 1 − 1/(2γ − 1). Use a smaller γ, or scores.log.",
    )
    NO_SOLUTION = (
        12,
        "The equations have no isolated solution near the starting values. Check that none repeats "
        "the others and that they are smooth, or give another init.",
    )
    NO_RESIDUAL_VARIANCE = (
        13,
        "The residual variance falls to zero: the model fits most values of {response} exactly, or "
        "to within 1e-7 of the random effects. Check the response.",
    )
    ON_EDGE = 14, "The sum is least at the edge of a bounded parameter's range."
    BAD_INTEGRAL = (
        15,
        "Check its support, and pass normalised=False if it lacks a constant. Write one with "
        "atoms, steps, or narrow or many modes with families.Mixture, ZeroInflated or Censored.",
    )
