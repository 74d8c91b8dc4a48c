"""Curation in Weights & Biases, on the trainer's step axis."""

import time
from collections import deque

import numpy as np
import wandb
from numpy.typing import ArrayLike

from srt.reporting.display import SCORE_BINS, WEIGHT_BINS, histogram, shortened
from srt.reporting.metrics import Interval
from srt.reporting.records import StepRecord

_TABLE_ROWS = 100
_SCATTER_POINTS = 1000
_SECONDS_BETWEEN_TABLES = 120  # each table is a file and an artifact, which cost far more than a histogram


class WandbReporter:
    def __init__(self, run: wandb.Run, log_samples: bool) -> None:
        self.run, self.log_samples = run, log_samples
        self._rejected: deque[list] = deque(maxlen=_TABLE_ROWS)
        self._rewrites: deque[list] = deque(maxlen=_TABLE_ROWS)
        self._scatter: dict[str, deque[list]] = {name: deque(maxlen=_SCATTER_POINTS) for name in ("kept", "rejected")}
        self._tables_due = time.monotonic() + _SECONDS_BETWEEN_TABLES

    def add(self, record: StepRecord) -> None:
        for title, text in record.alerts:
            self.run.alert(title=title, text=text, level="WARN")
        for each in record.decisions:
            scores, decision = each.candidate.scores, "kept" if each.is_kept else "rejected"
            if scores.ifd is not None:
                self._scatter[decision].append([scores.ifd, scores.rifd, decision, str(each.reason)])
            if not each.is_kept:
                texts = self._texts(each.sample.instruction, each.sample.response)
                why = [str(each.reason), str(each.cause), each.evidence, str(scores.status)]
                self._rejected.append([record.step, scores.index, *why, scores.ifd, scores.rifd, *texts])
        for rewrite in record.rewrites:
            sides = [rewrite[side] or {} for side in ("before", "after")]
            scored = [(side.get("scores") or {}).get(name) for side in sides for name in ("ifd", "rifd")]
            texts = self._texts(*(side.get(name) or "" for side in sides for name in ("instruction", "response")))
            self._rewrites.append(
                [record.step, rewrite["index"], str(rewrite["phase"]), str(rewrite["verdict"]), *scored, *texts]
            )

    def log(self, step: int, scalars: dict[str, float], interval: Interval, is_last: bool = False) -> None:
        charts = {
            f"scores/{score}_{name}": _histogram([getattr(each, score) for each in population], SCORE_BINS)
            for name, population in interval.populations().items()
            for score in ("ifd", "rifd")
            if population
        }
        if len(weights := interval.weights()):
            charts["curation/weights"] = _histogram(weights, WEIGHT_BINS)
        if is_last or time.monotonic() > self._tables_due:
            self._tables_due = time.monotonic() + _SECONDS_BETWEEN_TABLES
            charts |= self._tables()
        self.run.log({**scalars, **charts, "train/global_step": step})

    def _texts(self, *texts: str) -> list[str]:
        return shortened(*texts) if self.log_samples else []

    def _tables(self) -> dict[str, object]:
        tables = {}
        if self._rejected:
            columns = [
                "step",
                "index",
                "reason",
                "cause",
                "evidence",
                "status",
                "ifd",
                "rifd",
                *self._texts("instruction", "response"),
            ]
            tables["samples/rejected"] = wandb.Table(columns, list(self._rejected))
        if self._rewrites:
            columns = ["step", "index", "phase", "verdict", "ifd_before", "rifd_before", "ifd_after", "rifd_after"]
            columns += self._texts("instruction_before", "response_before", "instruction_after", "response_after")
            tables["samples/rewrites"] = wandb.Table(columns, list(self._rewrites))
        for decision, points in self._scatter.items():
            if points:
                table = wandb.Table(["ifd", "rifd", "decision", "reason"], list(points))
                tables[f"scores/scatter_{decision}"] = wandb.plot.scatter(
                    table, "ifd", "rifd", f"IFD and r-IFD, {decision}"
                )
        return tables


def _histogram(values: ArrayLike, bins: np.ndarray) -> wandb.Histogram:
    return wandb.Histogram(np_histogram=(histogram(values, bins), bins))
