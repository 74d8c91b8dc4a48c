"""What W&B and the report show alike."""

from typing import Any

import numpy as np

SCORE_BINS = np.linspace(0, 1.5, 31)  # fixed, so that one step compares with another
WEIGHT_BINS = np.linspace(0, 2.5, 26)


def histogram(values: Any, bins: np.ndarray) -> np.ndarray:
    """The last bin takes all above it."""
    return np.histogram(np.clip(values, bins[0], bins[-1]), bins)[0]


def shortened(*texts: str) -> list[str]:
    return [text if len(text) <= 400 else text[:400] + "…" for text in texts]
