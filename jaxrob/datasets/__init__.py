"""Small published tables, for examples. Each call returns a fresh pandas DataFrame."""

from importlib.resources import files

import pandas as pd

__all__ = ["newcomb", "ohio", "ozone", "penicillin", "sleepstudy", "stackloss", "stars_cyg"]


def _read(name: str) -> pd.DataFrame:
    with (files(__name__) / f"{name}.csv").open(encoding="utf-8") as file:
        return pd.read_csv(file)


def sleepstudy() -> pd.DataFrame:
    """Mean ``Reaction`` time in ms, for each ``Subject`` of 18, over 10 ``Days`` of a sleep study.

    Belenky et al. (2003), Patterns of performance degradation and restoration during sleep
    restriction and subsequent recovery, Journal of Sleep Research 12, 1-12. As tabled in R's lme4.
    """
    return _read("sleepstudy")


def penicillin() -> pd.DataFrame:
    """The ``diameter`` in mm of inhibited growth, for each ``sample`` of 6 on each ``plate`` of 24.

    Davies and Goldsmith, editors (1972), Statistical Methods in Research and Production, 4th
    edition, section 6.6. As tabled in R's lme4.
    """
    return _read("penicillin")


def newcomb() -> pd.DataFrame:
    """Newcomb's 66 passage times of light, ``y``, in nanoseconds beyond 24,800. Two are far out.

    Stigler (1973), Simon Newcomb, Percy Daniell, and the history of robust estimation 1885-1920,
    Journal of the American Statistical Association 68, 872-879. As tabled in R's MASS.
    """
    return _read("newcomb")


def stackloss() -> pd.DataFrame:
    """A plant's ``stack.loss`` on 21 days, with ``Air.Flow``, ``Water.Temp`` and ``Acid.Conc.``.

    Brownlee (1965), Statistical Theory and Methodology in Science and Engineering, 2nd edition,
    491-500. As tabled in R's datasets.
    """
    return _read("stackloss")


def stars_cyg() -> pd.DataFrame:
    """Log temperature, ``log.Te``, and ``log.light`` of 47 stars of CYG OB1. Four are giants.

    Rousseeuw and Leroy (1987), Robust Regression and Outlier Detection, page 27, table 3. As
    tabled in R's robustbase.
    """
    return _read("stars_cyg")


def ohio() -> pd.DataFrame:
    """Wheeze, ``resp``, of 537 children (``id``) at four ``age``s from 9, and if mothers ``smoke``.

    Fitzmaurice and Laird (1993), A likelihood-based method for analyzing longitudinal binary
    responses, Biometrika 80, 141-151. As tabled in R's geepack.
    """
    return _read("ohio")


def ozone() -> pd.DataFrame:
    """Daily ``Ozone`` in ppb in New York, in the ``Month``s of May (5) and August (8) of 1973.

    From the New York State Department of Conservation, in Chambers, Cleveland, Kleiner and Tukey
    (1983), Graphical Methods for Data Analysis. As tabled in R's airquality.
    """
    return _read("ozone")
