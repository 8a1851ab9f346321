"""Which of several minima is the estimate, and which others are its rivals.

The lowest is not the most resistant: it may bend to fit bad leverage points. So the choice is an
MM-estimator's, by the scale of the residuals that half of the rows could not inflate.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrob.inference.kernels.locations import Standing
from jaxrob.inference.kernels.sum_of_losses import SumOfLosses
from jaxrob.inference.kernels.units import Rows
from jaxrob.numerics.arrays import TINY
from jaxrob.numerics.newton import Minimum
from jaxrob.numerics.select import choose, code_of
from jaxrob.status import Status

KEPT = 4  # minima; a search seldom finds more that differ
_BISQUARE = 1.5476  # at which a normal residual's ρ has the mean ½
_SCALE_STEPS = 12  # of Newton's method in the log scale, from the fit's own spread
_LONGEST_SCALE_STEP = 1.0
_TRIMMED = 4.0  # the deviance, of two spreads, from which a count adds no more to the misfit
# Misfits are logarithms of a spread, so none comes near this. A minimum that fits only half of the
# rows comes after all that fit more, and an end that is no minimum after those.
_LAST = 1e4
_SAME_VALUE = 1e-9  # two minima whose values differ by this share are the same...
_SAME_ROWS = 1e-5  # ...unless they fit other rows, as two can where a level has just two
_PER_EXCLUDED = 4.0  # so that excluding a tenth of the rows must shrink the scale by a third
_TIE_BREAK = 1e-4
_NEARLY_AS_RESISTANT = 0.02  # in the logarithm of the scale


class Candidate(NamedTuple):
    """Where a descent of the rule ended, and how well that suits the rows. Also a stack of such."""

    end: Minimum
    misfit: Array  # infinite if it fits too few
    central: Array  # the number of rows in the central 99% of their distributions
    typical_misfit: Array  # of the rows whose responses are most typical

    @classmethod
    def none(cls, start: Array) -> Candidate:
        """One that any other beats."""
        zero = jnp.zeros(())
        return cls(Minimum(start, zero, code_of(Status.OUT_OF_STEPS)), zero + jnp.inf, zero, zero)

    @classmethod
    def judged(cls, objective: SumOfLosses, end: Minimum, typicality: Array) -> Candidate:
        """Without a model of each row's centre, its misfit is only its loss."""
        rows = objective.units
        assert isinstance(rows, Rows) and objective.density is not None
        theta = objective.space.constrain(end.point)
        samples = rows.memberships * rows.frequencies
        counts = jnp.sum(samples, axis=1)
        central = samples @ objective.density.is_central(rows, theta)
        coefficients = max(int((~objective.space.bounded).sum()), 1) / len(samples)

        misfit = jnp.arcsinh(end.value)
        typical = jnp.zeros(())
        if objective.locations is not None:
            standings = objective.locations.standings(rows, theta)
            measure = _trimmed_loss if objective.locations.is_discrete else _log_scale
            misfits = jax.vmap(measure, (None, 0, None))(standings, samples, coefficients)
            capped = jnp.minimum(standings.deviance, _TRIMMED)
            typical = (rows.frequencies * typicality) @ capped / jnp.sum(counts)
            misfit = counts @ misfits / jnp.sum(counts) + _TIE_BREAK * typical

        if objective.density.may_exclude:
            # A support that ends inside the data makes small minima, whose rows all look close.
            is_excluded = ~jnp.isfinite(rows.each(objective.density.log_density, theta))
            misfit += _PER_EXCLUDED * jnp.sum(samples @ is_excluded) / jnp.sum(counts)
        fits_most = jnp.all(2 * central >= counts + coefficients + 1)
        fits_half = jnp.all(2 * central >= counts)
        is_candidate = (fits_most | (fits_half & end.converged)) & jnp.isfinite(misfit + end.value)
        status = jnp.where(fits_half, end.status, int(Status.FITS_TOO_FEW))
        misfit = jnp.where(is_candidate, misfit + _LAST * ~fits_most, jnp.inf)
        return cls(end._replace(status=status), misfit, jnp.sum(central), typical)

    @property
    def is_minimum(self) -> Array:
        """Whether it could be the estimate."""
        return self.end.converged & jnp.isfinite(self.misfit)

    def is_same(self, other: Candidate) -> Array:
        """Whether two descents ended in one place."""
        is_level = jnp.abs(self.end.value - other.end.value) <= _SAME_VALUE * jnp.abs(
            self.end.value
        )
        is_alike = jnp.abs(self.typical_misfit - other.typical_misfit) <= _SAME_ROWS
        return is_level & is_alike & (self.end.converged == other.end.converged)

    def as_mended(self, old: Candidate) -> Candidate:
        """A few rows hardly show in the scale, and tight outliers lower it. The loss decides."""
        is_lower = self.end.value < old.end.value - _SAME_VALUE * jnp.abs(old.end.value)
        is_better = is_lower & (self.misfit < old.misfit + _NEARLY_AS_RESISTANT)
        ahead = jnp.minimum(self.misfit, old.misfit - _TIE_BREAK)
        return self._replace(misfit=jnp.where(is_better, ahead, self.misfit))


class Minima(NamedTuple):
    """The few best candidates so far."""

    kept: Candidate

    @classmethod
    def none(cls, start: Array) -> Minima:
        """Before the first descent."""
        return cls(jax.tree.map(lambda part: jnp.stack([part] * KEPT), Candidate.none(start)))

    def at(self, place: Array) -> Candidate:
        """One of them."""
        return jax.tree.map(lambda part: part[place], self.kept)

    @property
    def leader(self) -> Candidate:
        """The one of least misfit, which may have stopped short of a minimum."""
        return self.at(jnp.argmin(self.kept.misfit))

    @property
    def best(self) -> Candidate:
        """The estimate, if it is a minimum."""
        return self.at(jnp.argmin(self._ranks))

    @property
    def rivals(self) -> Array:
        """The other minima, from the best on; NaN for any that is higher and fits fewer rows."""
        best = self.best
        kept = self.kept
        is_higher = kept.end.value > best.end.value + _SAME_VALUE * jnp.abs(best.end.value)
        is_rival = kept.is_minimum & ~(is_higher & (kept.central < best.central))
        return jnp.where(is_rival[:, None], kept.end.point, jnp.nan)[jnp.argsort(self._ranks)[1:]]

    def with_another(self, new: Candidate) -> Minima:
        """In place of the worst, if it is better than that and is new."""
        misfits = self.kept.misfit
        # The best true minimum stays, however many that stopped short are ahead of it.
        is_estimate = (jnp.arange(KEPT) == jnp.argmin(self._ranks)) & self.kept.is_minimum
        worst = jnp.argmax(jnp.where(is_estimate, -jnp.inf, misfits))
        is_wanted = (new.misfit < misfits[worst]) | (new.is_minimum & ~self.best.is_minimum)
        is_new = ~jnp.any(self.kept.is_same(new) & jnp.isfinite(misfits))
        is_replaced = (jnp.arange(KEPT) == worst) & is_wanted & is_new
        return Minima(jax.vmap(choose, (0, None, 0))(is_replaced, new, self.kept))

    @property
    def _ranks(self) -> Array:
        return self.kept.misfit + 3 * _LAST * ~self.kept.end.converged


def _log_scale(standings: Standing, counts: Array, coefficients: float) -> Array:
    """The logarithm of the s with Σρ(r/s) = (n − p)/2, for the bisquare ρ that rises to 1."""
    total = jnp.sum(counts)
    wanted = jnp.maximum(total - coefficients, 1.0) / 2

    def improve(_: int, log_scale: Array) -> Array:
        squares = jnp.minimum(standings.deviance * jnp.exp(-2 * log_scale) / _BISQUARE**2, 1.0)
        surplus = counts @ (1 - (1 - squares) ** 3) - wanted
        slope = counts @ (6 * squares * (1 - squares) ** 2) + TINY
        return log_scale + jnp.clip(surplus / slope, -_LONGEST_SCALE_STEP, _LONGEST_SCALE_STEP)

    in_spreads = jax.lax.fori_loop(0, _SCALE_STEPS, improve, jnp.zeros(()))
    return in_spreads - _fitted_peak(standings, counts)


def _trimmed_loss(standings: Standing, counts: Array, coefficients: float) -> Array:
    """Counts have no scale, as half of them may lie on their centres. This is −log f, bounded."""
    fall = counts @ jnp.minimum(standings.fall, _TRIMMED) / jnp.sum(counts)
    return fall / 2 - _fitted_peak(standings, counts)


def _fitted_peak(standings: Standing, counts: Array) -> Array:
    """Its mean over the rows that are fitted. A bad leverage point's could be anything."""
    counts = counts * jnp.exp(-standings.deviance / (4 * _TRIMMED))
    return counts @ jnp.where(counts > 0, standings.peak, 0.0) / jnp.sum(counts)
