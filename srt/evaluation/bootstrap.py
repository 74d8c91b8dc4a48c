"""The difference between two models on the same rows, and how far chance could move it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

_RESAMPLES = 2000
# Fewer rows can't rule out chance at 95% even if all of them agree, yet their resamples would look certain.
_FEWEST_DIFFERING_ROWS = 6
# Half precision alone moves a loss by more than this.
_NEGLIGIBLE = 1e-3


@dataclass(frozen=True)
class Difference:
    """Two means, and the 95% interval of `a - b`."""

    rows: int
    a: float
    b: float
    difference: float
    low: float
    high: float
    is_measurable: bool

    def __str__(self) -> str:
        return f"{self.difference:+.4f} (95% interval {self.low:+.4f} to {self.high:+.4f})"


def paired_difference(a: Sequence[float], b: Sequence[float], sizes: Sequence[float] | None = None) -> Difference:
    """A percentile bootstrap over rows. With `sizes`, a row's value is a total over that many tokens or bytes."""
    gaps = np.subtract(a, b, dtype=float)
    size = np.ones(len(gaps)) if sizes is None else np.asarray(sizes, dtype=float)
    mean_a, mean_b, difference = (float(np.sum(values) / size.sum()) for values in (a, b, gaps))
    low, high = _interval(gaps, size) if len(gaps) > 1 else (difference, difference)
    is_measurable = bool(
        (low > 0 or high < 0) and np.count_nonzero(gaps) >= _FEWEST_DIFFERING_ROWS and abs(difference) >= _NEGLIGIBLE
    )
    return Difference(len(gaps), mean_a, mean_b, difference, low, high, is_measurable)


def _interval(gaps: np.ndarray, sizes: np.ndarray) -> tuple[float, float]:
    low, high = stats.bootstrap(
        (gaps, sizes),
        lambda gaps, sizes, axis: gaps.sum(axis) / sizes.sum(axis),
        paired=True,
        n_resamples=_RESAMPLES,
        batch=100,
        method="percentile",
        random_state=0,
    ).confidence_interval
    return float(low), float(high)
