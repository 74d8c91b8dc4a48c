"""Splitting one statistic into junk and the rest, where decoys show what junk looks like."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_LEAST_POINTS = 8
_LEAST_DECOYS_OF_A_KIND = 2
_LEAST_SEPARATION = 2.0  # standard deviations between the two groups
_LEAST_SEPARATION_OF_A_KIND = 0.5
_MOSTLY_JUNK = 0.55
_MOSTLY_JUNK_SEPARATION = 3.0  # a student that can barely read the data also finds most of it junk
_HYSTERESIS = 0.1  # so that a gate near its limit doesn't flicker
_POOL_WEIGHT = 2.0  # in rows: how much the whole pool says about one kind
_POOL_WEIGHT_ON_SHARE = 30.0
_POOL_WEIGHT_ON_VARIANCE = 30.0
_LEAST_VARIANCE = 0.25
_VARIANCE_OF_KINDS = 0.7  # how far a kind with no rows yet may lie from the pool
_CLEAR_SEPARATION = 4.0
_READABLE_SEPARATION, _UNREADABLE_SHARE = 3.0, 0.25  # the share is for each standard deviation short of that
_WEAK_SHARE = 0.002  # of clean rows, which lie anywhere between the decoys and their kind
_LEAST_SPREAD = 1.0  # nats. A student that sees nothing gives every pair about the same value
_JUNK_DEVIATION = 0.95  # of a unit Gaussian, once compressed

Numbers = np.ndarray | float


@dataclass(frozen=True)
class Split:
    """Two Gaussians, on a scale that is linear near the decoys and logarithmic far from them. Junk is the lower."""

    centre: float
    spread: float
    clean_mean: float
    clean_deviation: float
    junk_share: float

    @property
    def separation(self) -> float:
        return float(_separation(self.clean_mean, self.clean_deviation))

    @property
    def prior(self) -> float:
        """Even among mostly junk, a row is dropped only on its own evidence."""
        return min(self.junk_share, 0.5)

    def distance(self, value: float) -> float:
        """From the decoys, in their own spreads."""
        return (value - self.centre) / self.spread

    def junk_probability(self, value: float, prior: float | None = None) -> float:
        if self.separation < _LEAST_SEPARATION_OF_A_KIND:
            return 0.0
        prior = self.prior if prior is None else prior
        return float(_posterior(_compress(self.distance(value)), prior, self.clean_mean, self.clean_deviation))

    def is_clearly_clean(self, value: float) -> bool:
        is_likelier = self.separation >= _LEAST_SEPARATION and self.junk_probability(value, prior=0.5) < 0.3
        return is_likelier or self.distance(value) > _LEAST_SEPARATION

    def threshold(self, probability: float) -> float | None:
        """The value below which junk is more likely than `probability`."""
        values = self.centre + self.spread * np.linspace(6, -2, 81)
        return next((float(value) for value in values if self.junk_probability(value) > probability), None)


@dataclass(frozen=True)
class Mixture:
    """A split for each kind of row. A kind with few rows borrows from the whole pool."""

    splits: dict[int, Split]
    junk_share: float
    separation: float

    @classmethod
    def fit(
        cls,
        values: Sequence[float],
        decoys: Sequence[float],
        kinds: Sequence[int] | None = None,
        decoy_kinds: Sequence[int] | None = None,
        most_variance: float = np.inf,
    ) -> "Mixture | None":
        """Both lists are in order of age. Recent points count for more, since the student drifts."""
        nulls = _nulls(np.array(decoys), np.array(decoy_kinds or [0] * len(decoys)))
        rows = [(value, kind) for value, kind in zip(values, kinds or [0] * len(values), strict=True) if kind in nulls]
        if min(len(rows), len(decoys)) < _LEAST_POINTS:
            return None
        group = np.array([list(nulls).index(kind) for _, kind in rows])
        centre, spread = np.array(list(nulls.values())).T
        points = _compress((np.array([value for value, _ in rows]) - centre[group]) / spread[group])
        weights = _recency(len(points))

        def mean_by_kind(of: np.ndarray, weights: np.ndarray, pool_weight: float) -> np.ndarray:
            sums, totals = (np.bincount(group, each, len(nulls)) for each in (of * weights, weights))
            return (sums + pool_weight * np.average(of, weights=weights)) / (totals + pool_weight)

        junk = 0.5 * (points < min(1.5, np.quantile(points, 0.9)))
        for _ in range(20):
            clean = weights * (1 - junk) + 1e-9
            mean = mean_by_kind(points, clean, _POOL_WEIGHT)
            variance = mean_by_kind((points - mean[group]) ** 2, clean, _POOL_WEIGHT_ON_VARIANCE)
            uncertainty = _VARIANCE_OF_KINDS / (1 + np.bincount(group, clean, len(nulls)))
            deviation = np.sqrt(np.clip(variance, _LEAST_VARIANCE, most_variance) + uncertainty)
            # Only kinds that stand well clear of their decoys can show how much junk there is.
            telling = weights * (np.clip(_separation(mean, deviation) / _CLEAR_SEPARATION, 0.01, 1))[group]
            # About half of any junk lies below the decoys' centre. Rows that are merely weak lie above it.
            most_junk = 2.5 * mean_by_kind(points < 0, telling, _POOL_WEIGHT_ON_SHARE)
            share = np.clip(np.minimum(mean_by_kind(junk, telling, _POOL_WEIGHT_ON_SHARE), most_junk), 1e-3, 0.98)
            junk = _posterior(points, share[group], mean[group], deviation[group])
        separations = _separation(mean, deviation)[group]
        prior = _less_the_unreadable(share, separations)
        splits = [Split(*map(float, each)) for each in zip(centre, spread, mean, deviation, prior, strict=True)]
        # Tasks that the student can't do yet must not blind the gate to those that it can.
        separation = max(np.average(separations, weights=weights), np.quantile(separations, 0.75))
        junk_share = np.average(share[group], weights=weights)
        return cls(dict(zip(nulls, splits, strict=True)), float(junk_share), float(separation))

    @property
    def is_mostly_junk(self) -> bool:
        return self.junk_share > _MOSTLY_JUNK

    def can_tell(self, could_before: bool) -> bool:
        needed = _MOSTLY_JUNK_SEPARATION if self.is_mostly_junk else _LEAST_SEPARATION
        return self.separation * (1 + _HYSTERESIS * could_before) >= needed

    def telling_split(self, *kinds: int) -> Split | None:
        """That of the first kind whose rows stand clear of its decoys, or else of the first that has one."""
        splits = [self.splits[kind] for kind in kinds if kind in self.splits]
        return min(splits, key=lambda split: split.separation < _LEAST_SEPARATION, default=None)


def _less_the_unreadable(share: np.ndarray, separations: np.ndarray) -> np.ndarray:
    """A right answer that the student doesn't know looks like junk. If it reads no kind well, there are many such."""
    unreadable = _UNREADABLE_SHARE * max(0.0, _READABLE_SEPARATION - float(np.quantile(separations, 0.9)))
    return np.maximum(share - unreadable, np.minimum(share, 0.02))


def _nulls(decoys: np.ndarray, kinds: np.ndarray) -> dict[int, tuple[float, float]]:
    """The centre and spread of each kind's decoys. A few decoys fit by chance, so both ignore outliers."""
    weights = _recency(len(decoys))
    masks = {int(kind): kinds == kind for kind in np.unique(kinds) if (kinds == kind).sum() >= _LEAST_DECOYS_OF_A_KIND}
    centres = {kind: _median(decoys[mask], weights[mask]) for kind, mask in masks.items()}
    gaps = {kind: np.abs(decoys[mask] - centres[kind]) for kind, mask in masks.items()}
    if not gaps:
        return {}
    pooled = np.median(np.concatenate(list(gaps.values())))
    nulls = {}
    for kind, gap in gaps.items():
        own = len(gap) / (len(gap) + 8)
        spread = 1.483 * (own * np.median(gap) + (1 - own) * pooled) * np.sqrt(1 + 3 / len(gap))
        nulls[kind] = (centres[kind], max(float(spread), _LEAST_SPREAD))
    return nulls


def _median(values: np.ndarray, weights: np.ndarray) -> float:
    order = values.argsort()
    middles = weights[order].cumsum() - weights[order] / 2
    return float(np.interp(weights.sum() / 2, middles, values[order]))


def _posterior(points: Numbers, share: Numbers, mean: Numbers, deviation: Numbers) -> np.ndarray:
    # Far out, the wider Gaussian would win on both sides. More evidence must never count against a row.
    clipped = np.clip(points, -1.0, np.maximum(mean, 0))
    junk = share * _density(clipped, 0.0, _JUNK_DEVIATION)
    weak = _WEAK_SHARE * np.sqrt(2 * np.pi) / (2 + np.maximum(mean, 0))
    return junk / (junk + (1 - share) * (_density(clipped, mean, deviation) + weak))


def _separation(mean: Numbers, deviation: Numbers) -> np.ndarray:
    return mean / (np.hypot(_JUNK_DEVIATION, deviation) / np.sqrt(2))


def _compress(distance: Numbers) -> np.ndarray:
    return 2 * np.arcsinh(np.divide(distance, 2))


def _recency(count: int) -> np.ndarray:
    return np.linspace(0.3, 1, count)


def _density(points: np.ndarray, mean: Numbers, deviation: Numbers) -> np.ndarray:
    return np.exp(-(((points - mean) / deviation) ** 2) / 2) / deviation
