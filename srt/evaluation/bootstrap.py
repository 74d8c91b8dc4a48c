"""The difference between two models on the same rows, and how far chance could move it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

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
    random = np.random.default_rng(0)
    resamples = (random.integers(len(gaps), size=len(gaps)) for _ in range(_RESAMPLES))
    low, high = np.quantile([gaps[rows].sum() / size[rows].sum() for rows in resamples], [0.025, 0.975]).tolist()
    mean_a, mean_b, difference = (float(np.sum(values) / size.sum()) for values in (a, b, gaps))
    is_measurable = bool(
        (low > 0 or high < 0) and np.count_nonzero(gaps) >= _FEWEST_DIFFERING_ROWS and abs(difference) >= _NEGLIGIBLE
    )
    return Difference(len(gaps), mean_a, mean_b, difference, low, high, is_measurable)
