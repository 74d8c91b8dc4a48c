"""How the rows that pass the gate are ranked and weighted."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from srt.selection.decision import Candidate

# In units of the random draw's noise. An IFD tilt any stronger would mostly select for length.
_IFD_TILT = 0.5
_DOUBT_PENALTY = 15.0
_SEEN_PENALTY = 3.0
MOST_LEAN = _IFD_TILT / 2  # by which one row's scores can lift it above another


class Lottery(NamedTuple):
    """One step's random draw. A row's lot doesn't depend on the other rows, so it is known before any is read."""

    seed: int
    step: int

    def lot(self, index: int, times_trained: int) -> float:
        return np.random.default_rng([*self, index]).gumbel() - _SEEN_PENALTY * times_trained


def calibrated_priorities(candidates: Sequence[Candidate], difficulty: np.ndarray, lottery: Lottery) -> list[float]:
    """A random draw that leans to harder rows, and away from doubtful ones and those already trained on."""
    doubt = np.array([candidate.junk_probability for candidate in candidates])
    lots = np.array([lottery.lot(candidate.sample.index, candidate.times_trained) for candidate in candidates])
    harder = np.maximum(difficulty, 0.5)  # no row is held back for being easy, or short tasks and refusals would starve
    return (lots + _IFD_TILT * harder - _DOUBT_PENALTY * doubt).tolist()


def weights(candidates: Sequence[Candidate], difficulty: np.ndarray) -> list[float]:
    """Their mean is 1, and none is more than 5 times another."""
    trust = np.array([max(1 - candidate.junk_probability, 1 / 3) for candidate in candidates])
    raw = trust * (0.75 + difficulty / 2)
    return (raw / raw.mean()).tolist()
