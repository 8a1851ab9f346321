"""The degrees of freedom of a sandwich whose J comes from the data."""

from dataclasses import dataclass

from jax import Array

from jaxrob.inference.kernels.leverage import Leverage
from jaxrob.numerics.arrays import Values, namespace
from jaxrob.results.uncertainty import Reference, Uncertainty


@dataclass(frozen=True)
class FromClusters(Uncertainty):
    """J is a sum over G clusters, whose scores add up to zero, so it is (G − 1)/G too small."""

    count: Array | float
    sensitivity: Array
    leverage: Leverage | None

    @property
    def t_factor(self) -> Array | float:
        return (1 - 1 / self.count) ** 0.5

    def shows(self, contrasts: Values) -> Values:
        if self.leverage is None:
            return super().shows(contrasts)
        return self.leverage.shows(contrasts)

    def df(self, contrasts: Values) -> Values:
        if self.leverage is None:
            return self.count - 1 + namespace(contrasts).zeros(len(contrasts))
        return self.leverage.df(contrasts)

    def joint(self, contrasts: Values, axes: Values) -> Reference:
        """Hotelling's T² for q contrasts, as if from G − q + 1 clusters.

        From G, which is exact for normal scores, it rejects too often for skewed ones.
        """
        xp = namespace(axes)
        size = len(axes)
        # Uncorrelated contrasts, so that the few clusters behind one do not count against them all.
        scales = xp.abs(xp.diag(self.sensitivity)) ** -0.5
        scaled = axes * scales
        naive = scaled @ xp.linalg.solve(scales * self.sensitivity * scales[:, None], scaled.T)
        uncorrelated = xp.linalg.solve(xp.linalg.cholesky(naive), axes)
        df = 1 / xp.mean(1 / self.df(uncorrelated))
        df_denom = xp.maximum(df - 2 * (size - 1), 1.0)
        is_testable = self.shows(contrasts).all() & (self.leverage is None or self.count > size)
        return Reference(is_testable * self.t_factor**2 * df_denom / df, df_denom)
