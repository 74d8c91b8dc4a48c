"""Splitting one statistic into junk and the rest, where decoys show what junk looks like."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_LEAST_POINTS = 8
_LEAST_SEPARATION = 2.0  # standard deviations between the two groups
_MOST_JUNK = 0.55  # above this, the likelier cause is a student that can't read the data
_HYSTERESIS = 0.1  # so that a gate near its limit doesn't flicker


@dataclass(frozen=True)
class Mixture:
    """Two Gaussians, on a scale that is linear near the decoys and logarithmic far from them. Junk is the lower."""

    centre: float
    spread: float
    junk_deviation: float
    clean_mean: float
    clean_deviation: float
    junk_share: float

    @classmethod
    def fit(cls, values: Sequence[float], decoys: Sequence[float]) -> "Mixture | None":
        """Both lists are in order of age. Recent points count for more, since the student drifts."""
        if min(len(values), len(decoys)) < _LEAST_POINTS:
            return None
        null, null_weights = np.array(decoys), _recency(len(decoys))
        low, centre, high = np.quantile(null, [0.16, 0.5, 0.84], weights=null_weights, method="inverted_cdf")
        spread = max((high - low) / 2, 1e-3)
        junk_deviation = max(_moments(_compress((null - centre) / spread), null_weights)[1], 0.5)
        points, weights = _compress((np.array(values) - centre) / spread), _recency(len(values))

        mean, deviation = _moments(points, weights * (points >= np.median(points)))
        # Half of any junk lies below the decoys' centre. Rows that are merely weak lie above it, and aren't counted.
        most_junk = float(np.clip(2 * np.average(points < 0, weights=weights), 1e-3, 1 - 1e-3))
        share = 0.2
        for _ in range(30):
            mixture = cls(float(centre), float(spread), junk_deviation, mean, max(deviation, 0.5), share)
            junk = mixture._posterior(points)
            share = float(np.clip(np.average(junk, weights=weights), 1e-3, most_junk))
            mean, deviation = _moments(points, weights * (1 - junk) + 1e-9)
        return mixture

    @property
    def separation(self) -> float:
        return self.clean_mean / float(np.hypot(self.junk_deviation, self.clean_deviation) / np.sqrt(2))

    def can_tell(self, could_before: bool) -> bool:
        slack = 1 + (_HYSTERESIS if could_before else 0)
        return self.separation * slack >= _LEAST_SEPARATION and self.junk_share <= _MOST_JUNK * slack

    def junk_probability(self, value: float) -> float:
        return float(self._posterior(_compress((value - self.centre) / self.spread)))

    def threshold(self, probability: float) -> float | None:
        """The value below which junk is more likely than `probability`."""
        points = np.linspace(-2, max(self.clean_mean, 0), 200)
        below = points[self._posterior(points) > probability]
        return float(2 * np.sinh(below[-1] / 2) * self.spread + self.centre) if len(below) else None

    def _posterior(self, points: np.ndarray) -> np.ndarray:
        # Far out, the wider Gaussian would win on both sides. More evidence must never count against a row.
        points = np.clip(points, -1.0, max(self.clean_mean, 0))
        junk = self.junk_share * _density(points, 0, self.junk_deviation)
        clean = (1 - self.junk_share) * _density(points, self.clean_mean, self.clean_deviation)
        return junk / (junk + clean + 1e-300)


def _compress(distance: np.ndarray | float) -> np.ndarray:
    return 2 * np.arcsinh(np.divide(distance, 2))


def _recency(count: int) -> np.ndarray:
    return np.linspace(0.3, 1, count)


def _moments(points: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    mean = np.average(points, weights=weights)
    return float(mean), float(np.sqrt(np.average((points - mean) ** 2, weights=weights)))


def _density(points: np.ndarray, mean: float, deviation: float) -> np.ndarray:
    return np.exp(-(((points - mean) / deviation) ** 2) / 2) / deviation
