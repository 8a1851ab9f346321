"""The intervals and p-values of all of a fit's parameters, with the work shared between them."""

from dataclasses import dataclass

import jax
import numpy as np
from numpy.typing import NDArray

from jaxrob.inference.confidence import OfPivot
from jaxrob.inference.kernels.expectation import Exact, Factored
from jaxrob.inference.kernels.kernel import Solved
from jaxrob.inference.kernels.objective import Objective
from jaxrob.inference.kernels.sum_of_losses import SumOfLosses
from jaxrob.inference.profiles.together import Lanes, Reached, reach
from jaxrob.numerics.arrays import for_kernel
from jaxrob.numerics.padding import pad
from jaxrob.numerics.ranges import Range
from jaxrob.report.summary import SMALLEST_P

# How nearly a root is found: to all the digits that a profile has, or to those that are printed.
_EXACT = 1e-10
_OF_PRINTED_END = 2e-7  # times its distance from zero, in standard errors
_OF_PRINTED_P = 1e-6
_OF_SIMULATED = 1e-6  # which is far inside the noise of the draws
_ROUGH = 1e-2  # where a root need only be known to be large
_MARGIN = 1.25  # the way to a distant null stops at so many times the distance that should do
_WIDEST = 32  # lanes at a time; more make the products of matrices no quicker


@dataclass(frozen=True)
class Tabulation:
    """Of the default confidence distributions of some parameters, by name."""

    objective: Objective
    solved: Solved
    distributions: dict[str, OfPivot]
    is_printed: bool = False

    def intervals(self, level: float) -> dict[str, tuple[float, float]]:
        """Equal-tailed ones."""
        tail = (1 - level) / 2
        asked = [(name, share) for name in self.distributions for share in (tail, 1 - tail)]
        names = [name for name, _ in asked]
        roots = np.array([self.distributions[name].root_of(share) for name, share in asked])
        from_zero = np.array([self.distributions[name].wald_root(0.0) for name in names]) - roots
        tolerances = np.clip(self.is_printed * _OF_PRINTED_END * np.abs(from_zero), _EXACT, _ROUGH)
        places = self._reached(names, roots, roots * np.nan, tolerances).place
        with np.errstate(over="ignore"):
            ends = self._ranges(names).from_line(np.array(places))
        for i in np.flatnonzero(np.isnan(ends)):
            name, share = asked[i]
            ends[i] = self.distributions[name].quantile(share)
        return dict(zip(self.distributions, ends.reshape(-1, 2).tolist(), strict=True))

    def pvalues(self, names: list[str]) -> dict[str, float]:
        """Of each being zero. One that is to be printed may be only a bound, if it is tiny."""
        cds = [self.distributions[name] for name in names]
        enough = np.array([cd.root_beyond(self.is_printed * SMALLEST_P) for cd in cds])
        ranges = self._ranges(names)
        with np.errstate(divide="ignore"):
            targets = ranges.to_line(np.clip(0.0, *ranges))
        is_far = np.array([abs(cd.wald_root(0.0)) for cd in cds]) > _MARGIN * enough
        tolerances = np.where(is_far, _ROUGH, _OF_PRINTED_P if self.is_printed else _EXACT)
        limits = np.where(is_far, _MARGIN * enough, np.inf)
        roots = np.array(self._reached(names, limits, targets, tolerances).root)
        roots[is_far & (np.abs(roots) < enough + _ROUGH)] = np.nan
        roots[np.isinf(targets)] = np.inf  # zero is on a bound, or beyond it
        return {
            name: cd.pvalue_up_to(0.0, limit) if np.isnan(root) else cd.pvalue_of(root)
            for name, cd, root, limit in zip(
                names, cds, roots, enough + self.is_printed * _ROUGH, strict=True
            )
        }

    def _ranges(self, names: list[str]) -> Range:
        return self.objective.space.ranges_at(self._positions(names))

    def _positions(self, names: list[str]) -> NDArray:
        return np.array(list(map(self.objective.space.position, names)), int)

    def _reached(
        self, names: list[str], levels: NDArray, targets: NDArray, tolerances: NDArray
    ) -> Reached:
        objective = self.objective
        coordinates = objective.space.coordinates[self._positions(names)]
        has_lane = coordinates >= 0
        reached = np.full((2, len(names)), np.nan)
        if not isinstance(objective, SumOfLosses) or objective.has_kinks or not has_lane.any():
            return Reached(*reached)
        ratio = "matrices"
        if objective.has_empirical_variability:
            ratio = "estimate"
        elif isinstance(objective.known, Factored) and not self.solved.is_contradicted:
            ratio = "products"
        elif isinstance(objective.known, Exact) and objective.known.ratio is not None:
            ratio = "formula"
        size = objective.space.size
        # Lanes together would each wait for the others' K and J.
        width = 1 if ratio in ("matrices", "formula") else min(size, _WIDEST)
        rows = np.eye(size) if objective.space.basis is None else np.asarray(objective.space.basis)
        rows = rows[coordinates[has_lane]]
        length = -(-2 * size // width) * width
        if objective.is_simulated:
            tolerances = np.maximum(tolerances, _OF_SIMULATED)
        parts = map(for_kernel, (rows, levels[has_lane], targets[has_lane], tolerances[has_lane]))
        lanes = jax.tree.map(lambda part: pad(part, length, part[-1]), Lanes(*parts))
        found = reach(objective.unnamed, self.solved, lanes, len(rows), width, ratio)
        reached[:, has_lane] = np.array(jax.device_get(found))[:, : len(rows)]
        return Reached(*reached)
