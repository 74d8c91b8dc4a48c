"""What is decided about each row, and how the rows that pass the gate are ranked."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from srt.data.sample import Sample
from srt.scoring.scores import Scores
from srt.scoring.screen import Evidence

KEPT_REASONS = ("selected", "protected")
REJECTED_REASONS = ("misaligned", "outranked", "too_easy", "too_hard", "infeasible", "not_improved", "unscorable")

# In units of the random draw's noise. An IFD tilt any stronger would mostly select for length.
_IFD_TILT = 0.5
_DOUBT_PENALTY = 15.0
_SEEN_PENALTY = 3.0


@dataclass
class Candidate:
    """A row in a window. A policy reads `sample`, `scores`, `junk_probability` and `times_trained`."""

    sample: Sample
    scores: Scores
    evidence: Evidence | None = None
    estimated: bool = False
    junk_probability: float = 0.0
    times_trained: int = 0
    group: str | None = None
    cost: int = 1  # the places that it takes: one, or its tokens under packing
    reason: str | None = None  # set once it is decided
    weight: float = 0.0

    @property
    def is_kept(self) -> bool:
        return self.reason in KEPT_REASONS


class Policy(Protocol):
    def __call__(self, candidates: Sequence[Candidate]) -> Sequence[float | None]:
        """A priority for each row that passed the gate. The highest are trained on, and None never is."""


def calibrated_priorities(
    candidates: Sequence[Candidate], difficulty: np.ndarray, rng: np.random.Generator
) -> list[float]:
    """A random draw that leans to harder rows, and away from doubtful ones and those already trained on."""
    doubt = np.array([candidate.junk_probability for candidate in candidates])
    seen = np.array([candidate.times_trained for candidate in candidates])
    harder = np.maximum(difficulty, 0.5)  # no row is held back for being easy, or short tasks and refusals would starve
    lean = _IFD_TILT * harder - _DOUBT_PENALTY * doubt - _SEEN_PENALTY * seen
    return (lean + rng.gumbel(size=len(candidates))).tolist()


def weights(candidates: Sequence[Candidate], difficulty: np.ndarray) -> list[float]:
    """Their mean is 1, and none is more than 5 times another."""
    trust = np.array([max(1 - candidate.junk_probability, 1 / 3) for candidate in candidates])
    raw = trust * (0.75 + difficulty / 2)
    return (raw / raw.mean()).tolist()
