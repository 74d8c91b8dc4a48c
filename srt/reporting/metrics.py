"""The steps since the last log line, as numbers."""

import math
import time
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from srt.options import REJECTIONS, Reason
from srt.reporting.records import StepRecord
from srt.scoring.scores import Scores
from srt.selection.checks import Cause

_MOST_POINTS = 20_000
_MOST_NAMES = 20


class Point(NamedTuple):
    scores: Scores
    is_kept: bool
    weight: float
    group: str | None


class _ChartNames:
    """Names for the charts of a user's own words, which may be many, or be a sample's text such as a system prompt."""

    def __init__(self, kind: str, log_samples: bool, ours: Iterable[str] = ()) -> None:
        self.kind, self.log_samples = kind, log_samples
        self.given = {word: word for word in ours}
        self._most = len(self.given) + _MOST_NAMES

    def name(self, word: str) -> str | None:
        if word not in self.given and len(self.given) < self._most:
            is_label = self.log_samples or (len(word) <= 40 and len(word.split()) <= 3)
            name = "".join(letter if letter.isalnum() else "_" for letter in word[:40])
            self.given[word] = name if is_label else f"{self.kind}_{len(self.given)}"
        return self.given.get(word)


class Interval:
    def __init__(self, log_samples: bool) -> None:
        self._groups, self._causes = _ChartNames("group", log_samples), _ChartNames("rule", log_samples, Cause)
        self.reset()

    def reset(self) -> None:
        self.started = time.monotonic()
        self.counts: Counter[str] = Counter()
        self.seconds = 0.0
        self.points: deque[Point] = deque(maxlen=_MOST_POINTS)
        self.decoys: deque[Scores] = deque(maxlen=_MOST_POINTS)
        self.last: StepRecord | None = None

    def add(self, record: StepRecord) -> None:
        self.last = record
        self.seconds += record.seconds
        self.counts["tokens_scored"] += record.tokens_scored
        self.decoys += record.decoys
        for each in record.decisions:
            self.counts.update({"drawn": 1, "kept": int(each.is_kept), each.reason: 1})
            self.counts["tokens_trained" if each.is_kept else "tokens_skipped"] += len(each.sample.ids)
            if each.reason in (Reason.MISALIGNED, Reason.VETOED):
                self.counts[f"causes/{self._causes.name(str(each.cause))}"] += 1
            self.counts["repeats"] += each.duplicate_of is not None
            if each.candidate.scores.ifd is not None:
                self.points.append(Point(each.candidate.scores, each.is_kept, each.weight, each.group))

    @property
    def keep_rate(self) -> float:
        return self.counts["kept"] / max(1, self.counts["drawn"])

    def populations(self) -> dict[str, Sequence[Scores]]:
        kept = [point.scores for point in self.points if point.is_kept]
        return {
            "kept": kept,
            "rejected": [each.scores for each in self.points if not each.is_kept],
            "decoys": self.decoys,
        }

    def weights(self) -> np.ndarray:
        return np.array([point.weight for point in self.points if point.is_kept])

    def scalars(self) -> dict[str, float]:
        if self.last is None:
            return {}
        drawn = max(1, self.counts["drawn"])
        values: dict[str, float | None] = {"curation/keep_rate": self.keep_rate}
        values |= {f"curation/{reason}": self.counts[reason] / drawn for reason in REJECTIONS}
        values["curation/repeats"] = self.counts["repeats"] / drawn
        values |= {f"causes/{cause}": self.counts[f"causes/{cause}"] / drawn for cause in self._causes.given.values()}
        values |= {f"scores/{name}": value for name, value in self.last.estimates.items()}
        values |= {f"gate/{name}": value for name, value in self.last.gate.items()}
        values |= {f"teacher/{name}": value for name, value in self.last.teacher.items()}
        values |= {f"cost/{name}": self.counts[name] for name in ("tokens_scored", "tokens_trained", "tokens_skipped")}
        values["cost/scoring_share"] = self.seconds / (time.monotonic() - self.started)
        if self.points:
            values |= self._score_scalars() | self._group_scalars()
        return {name: float(value) for name, value in values.items() if value is not None and math.isfinite(value)}

    def _score_scalars(self) -> dict[str, float | None]:
        columns = ("loss_response", "response_tokens", "bits_per_byte")
        loss, tokens, bits = np.array([[getattr(point.scores, name) for name in columns] for point in self.points]).T
        kept, weights = np.array([point.is_kept for point in self.points]), self.weights()
        values: dict[str, float | None] = {
            "scores/response_perplexity": math.exp(np.average(loss, weights=tokens)),
            "scores/bits_per_byte": np.average(bits, weights=tokens),
            "curation/effective_sample_size": weights.sum() ** 2 / (weights**2).sum() if len(weights) else 0,
            "curation/length_correlation": np.corrcoef(kept, np.log(tokens))[0, 1]
            if kept.std() and np.ptp(tokens)
            else None,
        }
        for name, population in self.populations().items():
            if population:
                quantiles = np.quantile(
                    [(each.ifd or 0, each.rifd or 0) for each in population], [0.1, 0.5, 0.9], axis=0
                )
                for label, (ifd, rifd) in zip(("p10", "median", "p90"), quantiles, strict=True):
                    values |= {f"scores/ifd_{name}_{label}": ifd, f"scores/rifd_{name}_{label}": rifd}
        return values

    def _group_scalars(self) -> dict[str, float | None]:
        kept: dict[str, list[bool]] = {}
        for point in self.points:
            if point.group is not None and (name := self._groups.name(point.group)) is not None:
                kept.setdefault(name, []).append(point.is_kept)
        return {f"groups/keep_rate_{name}": sum(flags) / len(flags) for name, flags in kept.items()}
