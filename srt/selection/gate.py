"""The gate: how likely each row is to be junk, judged against recent rows and decoys."""

import math
from collections import deque
from collections.abc import Sequence
from typing import Any

from srt.scoring.screen import Decoys, Evidence
from srt.selection.mixture import Mixture

MISALIGNED_ABOVE = 0.95
_ROWS_REMEMBERED = 256
_DECOYS_REMEMBERED = 96
_REWRITE_MARGIN = 2.0  # decoy spreads


class _Test:
    """One statistic, on which junk is low."""

    def __init__(self) -> None:
        self.values: deque[float] = deque(maxlen=_ROWS_REMEMBERED)
        self.decoys: deque[float] = deque(maxlen=_DECOYS_REMEMBERED)
        self.mixture: Mixture | None = None
        self.is_active = False

    def update(self, values: Sequence[float], decoys: Sequence[float]) -> None:
        self.values.extend(values)
        self.decoys.extend(decoys)
        self.mixture = Mixture.fit(self.values, self.decoys)
        self.is_active = self.mixture is not None and self.mixture.can_tell(self.is_active)

    def junk_probability(self, value: float | None) -> float:
        return self.mixture.junk_probability(value) if self.mixture and self.is_active and value is not None else 0.0


class Gate:
    def __init__(self) -> None:
        self.relevance, self.fluency = _Test(), _Test()
        self.echoes: deque[bool] = deque(maxlen=_ROWS_REMEMBERED)
        self.loops: deque[bool] = deque(maxlen=_ROWS_REMEMBERED)

    def update(self, rows: Sequence[Evidence], decoys: Decoys) -> None:
        self.echoes.extend(row.echo for row in rows)
        self.loops.extend(row.loop for row in rows)
        rows = [row for row in rows if not self._is_degenerate(row)]
        self.relevance.update([row.relevance for row in rows], decoys.relevance)
        self.fluency.update(
            [_fluency(row.surprise) for row in rows if row.surprise is not None], list(map(_fluency, decoys.surprise))
        )

    @property
    def is_active(self) -> bool:
        """Whether the student can tell this pool's rows from decoys."""
        return self.relevance.is_active

    def junk_probability(self, row: Evidence) -> float:
        if self._is_degenerate(row):
            return 1.0
        if not self.is_active:
            return 0.0
        jumbled = self.fluency.junk_probability(None if row.surprise is None else _fluency(row.surprise))
        return 1 - (1 - self.relevance.junk_probability(row.relevance)) * (1 - jumbled)

    def admits_rewrite(self, row: Evidence) -> bool:
        """A rewrite must clearly beat the decoys. That the pool is clean says nothing about the teacher."""
        mixture = self.relevance.mixture
        beats_decoys = mixture is not None and row.relevance > mixture.centre + _REWRITE_MARGIN * mixture.spread
        return beats_decoys and self.junk_probability(row) <= MISALIGNED_ABOVE

    def reading(self) -> dict[str, float | None]:
        mixture = self.relevance.mixture
        if mixture is None:
            return {"active": 0.0, "power": None, "junk_share": None, "threshold": None}
        degenerate = min(1.0, sum(_share(flags) for flags in (self.echoes, self.loops) if _share(flags) <= 0.5))
        jumbled = self.fluency.mixture.junk_share if self.fluency.mixture and self.fluency.is_active else 0.0
        return {
            "active": float(self.is_active),
            "power": mixture.separation,
            "junk_share": 1 - (1 - degenerate) * (1 - max(mixture.junk_share, jumbled)) if self.is_active else None,
            "threshold": mixture.threshold(MISALIGNED_ABOVE) if self.is_active else None,
        }

    def state_dict(self) -> dict[str, Any]:
        return {name: list(history) for name, history in self._histories().items()} | {
            "active": [self.relevance.is_active, self.fluency.is_active]
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, history in self._histories().items():
            history.clear()
            history.extend(state[name])
        self.relevance.is_active, self.fluency.is_active = state["active"]

    def _histories(self) -> dict[str, deque]:
        return {
            "relevance": self.relevance.values,
            "relevance_decoys": self.relevance.decoys,
            "fluency": self.fluency.values,
            "fluency_decoys": self.fluency.decoys,
            "echoes": self.echoes,
            "loops": self.loops,
        }

    def _is_degenerate(self, row: Evidence) -> bool:
        """Where most of a pool copies or repeats, that is its task."""
        return (row.echo and _share(self.echoes) <= 0.5) or (row.loop and _share(self.loops) <= 0.5)


def _fluency(surprise: float) -> float:
    return -math.log(surprise + 1e-3)


def _share(flags: Sequence[bool]) -> float:
    return sum(flags) / max(1, len(flags))
