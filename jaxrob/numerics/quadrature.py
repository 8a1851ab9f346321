"""Nodes and masses for expectations under standard distributions."""

import functools
import math

import numpy as np
from numpy.typing import NDArray
lazy from scipy.special import ndtri
lazy from scipy.stats import qmc


@functools.cache
def chi_square_rule(df: int) -> tuple[NDArray, NDArray]:
    """A rule for χ²_df, fine enough for functions with corners: midpoints in the square root."""
    length = (np.arange(20_000) + 0.5) * (np.sqrt(df) + 9) / 20_000
    log_density = (df - 1) * np.log(length) - length**2 / 2
    density = np.exp(log_density - log_density.max())
    return length**2, density / density.sum()


@functools.cache
def normal_rule(count: int, limit: float) -> tuple[NDArray, NDArray]:
    """The trapezoid rule for a standard normal on ±limit. It beats Gauss's on corners and peaks."""
    nodes = np.linspace(-limit, limit, count)
    density = np.exp(-(nodes**2) / 2)
    return nodes, density / density.sum()


@functools.cache
def exponential_rule() -> tuple[NDArray, NDArray]:
    """A double-exponential rule for the standard exponential distribution."""
    steps = np.linspace(-3.2, 3.6, 40)
    nodes = np.exp(steps - np.exp(-steps))
    density = nodes * (1 + np.exp(-steps)) * np.exp(-nodes)
    return nodes, density / density.sum()


def sobol(dimension: int, count: int) -> NDArray:
    """The same scrambled Sobol points in the unit cube every time, one coordinate to a row."""
    return qmc.Sobol(dimension, seed=0).random(count).T


def normal_points(dimension: int, count: int) -> tuple[NDArray, NDArray]:
    """Points with exact second moments, for even functions of a standard normal vector."""
    uniform = sobol(dimension, count)
    widening = 1.2  # more points in the tails, with less mass
    uniform[0] = (1 + uniform[0]) / 2
    points = widening * ndtri(uniform)
    mass = np.exp(-np.sum(points**2, axis=0) * (1 - widening**-2) / 2)
    mass /= mass.sum()
    values, vectors = np.linalg.eigh((points * mass) @ points.T)
    return (vectors / np.sqrt(values)) @ vectors.T @ points, mass


@functools.cache
def half_line_rule() -> tuple[NDArray, NDArray]:
    """Nodes and widths on (0, ∞) for a function of scale 1, with a normal tail or a heavy one."""
    steps = np.arange(-15, 57) * 0.2
    inner = np.exp(-steps)
    outer = np.exp(0.7 * (steps - 7))
    nodes = np.exp(0.35 * steps - inner + outer)
    return nodes, 0.2 * nodes * (0.35 + inner + 0.7 * outer)


@functools.cache
def count_ramp() -> tuple[NDArray, NDArray]:
    """For 128 nodes, a smooth function that is 0 for the first few and then j − 16; its slope."""
    z = (np.arange(128) - 16) / 2.0
    slope = np.array([math.erfc(-value / 2**0.5) / 2 for value in z])
    return 2.0 * (z * slope + np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi)), slope
