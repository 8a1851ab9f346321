"""Weights that bound the influence of rows with outlying covariates."""

import numpy as np
from numpy.typing import NDArray

from jaxrob.formulas.variables import Numeric
from jaxrob.mixed.setup.frame import Frame
from jaxrob.numerics.distances import OUTLYING, robust_squared_distances


def leverage_weights(frame: Frame) -> NDArray:
    """min(1, c/d²), for a row's robust distance d and the 97.5% point c of χ².

    Factors do not count, nor do covariates with two values or one value in most rows.
    """
    from scipy.special import chdtri

    matrices = [frame.fixed.matrix, *(term.matrix for term in frame.terms)]
    variables = {v.label: v for matrix in matrices for v in matrix.variables.values()}
    numeric = [v for _, v in sorted(variables.items()) if isinstance(v, Numeric)]
    columns = [
        column
        for variable in numeric
        for column in variable.values.T
        if np.median(np.abs(column - np.median(column))) > 0 and len(np.unique(column)) > 2
    ]
    if not columns:
        return np.ones(len(frame.table))
    limit = chdtri(len(columns), OUTLYING)
    return limit / np.maximum(robust_squared_distances(np.column_stack(columns)), limit)
