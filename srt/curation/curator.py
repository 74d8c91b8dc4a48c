"""One window at a time: score, select, reflect, record."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from srt.console import say
from srt.curation.health import Health
from srt.curation.reflector import ACCEPTED, Reflector, Trial
from srt.curation.tally import Tally
from srt.data.forms import as_text
from srt.data.sample import Sample
from srt.distributed import Ranks
from srt.options import CurationOptions
from srt.reflection.checks import is_improvement
from srt.reporting.records import StepRecord
from srt.scoring.degenerate import is_echo, is_loop
from srt.scoring.scores import Scores
from srt.scoring.screen import Decoys, Screen
from srt.selection.policies import Candidate, Policy
from srt.selection.selector import Selector

_ROWS_PER_DECOY = 3
_WARM_UP_ROWS = 64
_TRUE = ("true", "1", "1.0", "yes", "y", "t")


@dataclass
class Window:
    step: int  # the optimizer step that it feeds, from 1
    epoch: int
    samples: list[Sample]
    places: int  # in rows, or in tokens where `counts_tokens`
    counts_tokens: bool = False
    steps_left: int = 1
    dropped: list[Sample] = field(default_factory=list)  # rows that the trainer can't use at all


class Curator:
    """Every rank scores its share and follows the gate. The main rank decides, and deals with the teacher."""

    def __init__(
        self, options: CurationOptions, policy: Policy | None, seed: int, ranks: Ranks, has_teacher: bool
    ) -> None:
        self.options, self.seed, self.ranks, self.has_teacher = options, seed, ranks, has_teacher
        self.selector, self.health = Selector(options, policy), Health(options)
        self.reflector: Reflector | None = None
        self.totals: Counter[str] = Counter()
        self.times_drawn, self.times_trained = Tally(), Tally()
        bounds = (options.min_ifd, options.max_ifd, options.max_rifd)
        # A fixed bound means nothing for an estimate.
        self.is_exact = options.exact_scores or options.selection_policy == "top_ifd" or bounds != (None,) * 3
        self.uses_gate = options.selection_policy == "calibrated" or has_teacher

    def curate(self, window: Window, screen: Screen) -> tuple[list[tuple[Sample, float]], StepRecord]:
        """The samples to train on, with their weights. The record is complete on the main rank."""
        started, tokens_before = time.monotonic(), screen.scorer.student.tokens_forwarded
        stand_ins = self.ranks.from_main(lambda: self._begin(window)) if self.has_teacher else {}
        samples = [stand_ins.get(sample.index, sample) for sample in window.samples]
        candidates, decoys = self._measure(samples, window, screen)
        self.selector.reject_unfit(candidates)
        rewrites = self._judge_rewrites(candidates, window, screen) if self.has_teacher else []
        kept = self.ranks.from_main(lambda: self._decide(candidates, rewrites, window))

        everything = (
            candidates + rewrites + [Candidate(each, Scores.of(each), reason="unscorable") for each in window.dropped]
        )
        tokens = screen.scorer.student.tokens_forwarded - tokens_before
        record = StepRecord(
            window.step,
            window.epoch,
            everything,
            decoys.scores,
            self.selector.gate.reading(),
            tokens,
            time.monotonic() - started,
        )
        if self.ranks.is_main:
            self._account(record, window)
        return kept, record

    def state_dict(self) -> dict[str, Any]:
        return {
            "selector": self.selector.state_dict(),
            "health": self.health.state_dict(),
            "totals": dict(self.totals),
            "times_drawn": self.times_drawn.saved(),
            "times_trained": self.times_trained.saved(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.selector.load_state_dict(state["selector"])
        self.health.load_state_dict(state["health"])
        self.totals = Counter(state["totals"])
        self.times_drawn, self.times_trained = Tally(state["times_drawn"]), Tally(state["times_trained"])

    def teacher_reading(self) -> dict[str, float]:
        return self.reflector.reading() | {"trained_on": self.totals["rewrites_trained"]} if self.reflector else {}

    def _begin(self, window: Window) -> dict[int, Sample]:
        return self.reflector.begin(window.step, window.epoch, window.samples) if self.reflector else {}

    def _measure(self, samples: list[Sample], window: Window, screen: Screen) -> tuple[list[Candidate], Decoys]:
        if not self.uses_gate and self.is_exact:
            candidates = [
                self._candidate(*pair, window) for pair in zip(samples, screen.scorer.score(samples), strict=True)
            ]
            self.selector.learn(candidates, Decoys())
            return candidates, Decoys()
        # The first window is joined by other rows and extra decoys, so that the gate has a history from the start.
        measured = samples
        count = (len(samples) + window.step % _ROWS_PER_DECOY) // _ROWS_PER_DECOY if self.uses_gate else 0
        if self.uses_gate and not self.selector.gate.relevance.values:
            drawn = {sample.index for sample in samples}
            others = [sample for sample in screen.reference if sample.index not in drawn]
            measured = samples + others[: max(0, _WARM_UP_ROWS - len(samples))]
            count = max(count, _WARM_UP_ROWS * 3 // 4)
        scores, evidence, decoys = screen.measure(measured, count, f"{self.seed}/{window.step}")
        if self.is_exact:
            scores[: len(samples)] = screen.scorer.score(samples)
        candidates = [self._candidate(*pair, window) for pair in zip(measured, scores, strict=True)]
        for candidate, found in zip(candidates, evidence, strict=True):
            candidate.evidence, candidate.estimated = found, found is not None and not self.is_exact
        self.selector.learn(candidates, decoys)
        return candidates[: len(samples)], decoys

    def _candidate(self, sample: Sample, scores: Scores, window: Window) -> Candidate:
        options = self.options
        is_protected = as_text(sample.row.get(options.protect_column or "")).strip().casefold() in _TRUE
        return Candidate(
            sample,
            scores,
            times_trained=self.times_trained[sample.index],
            group=as_text(sample.row.get(options.select_within)) if options.select_within else None,
            cost=len(sample.ids) if window.counts_tokens else 1,
            reason="protected" if is_protected and sample.is_trainable else None,
        )

    def _judge_rewrites(self, candidates: Sequence[Candidate], window: Window, screen: Screen) -> list[Candidate]:
        trials = self.ranks.from_main(lambda: self._take_trials(candidates, window))
        new = [trial.new for trial in trials if trial.new]
        if not new:
            return []
        scores = screen.scorer.score(new + [trial.old for trial in trials])
        _, evidence, _ = screen.measure(new)
        rewrites = [self._candidate(sample, found, window) for sample, found in zip(new, scores, strict=False)]
        self.selector.reject_unfit(rewrites)
        for trial, rewrite, before, found in zip(trials, rewrites, scores[len(new) :], evidence, strict=True):
            rewrite.evidence = found
            verdict = rewrite.reason or ACCEPTED
            if not (found and self.selector.gate.admits_rewrite(found)):
                verdict = "misaligned"
            elif not is_improvement(
                trial.job.phase, _to_beat(trial, before), rewrite.scores, screen.scorer.student.rounding
            ):
                verdict = "not_improved"
            rewrite.reason = "selected" if verdict == ACCEPTED else "not_improved"
            if self.reflector:
                self.reflector.conclude(trial, verdict, before, rewrite.scores)
        return rewrites

    def _take_trials(self, candidates: Sequence[Candidate], window: Window) -> list[Trial]:
        assert self.reflector is not None
        room = window.places - sum(each.cost for each in candidates if each.is_kept)
        # Where every good row has a place, a rewrite waits a little for the place of a bad one.
        if self.options.share_kept == 1 and window.steps_left > 1 and not self.reflector.is_overdue():
            room -= sum(each.cost for each in candidates if each.reason is None)
        return self.reflector.take_trials(room, window.counts_tokens)

    def _decide(
        self, candidates: list[Candidate], rewrites: list[Candidate], window: Window
    ) -> list[tuple[Sample, float]]:
        self.selector.choose(candidates + rewrites, window.places, np.random.default_rng([self.seed, window.step]))
        if self.reflector and window.steps_left:
            self.reflector.ask_about(candidates)
        return [(each.sample, each.weight) for each in candidates + rewrites if each.is_kept]

    def _account(self, record: StepRecord, window: Window) -> None:
        self.totals.update(each.reason or "" for each in record.candidates)
        self.totals["drawn"] += len(record.candidates)
        for candidate in record.candidates:
            sample = candidate.sample
            if not (sample.is_rewrite or self.times_drawn[sample.index]):
                record.first_seen.append(sample)
            self.times_drawn.add(sample.index)
            if candidate.is_kept:
                self.totals.update(kept=1, rewrites_trained=int(sample.is_rewrite))
                self.times_trained.add(sample.index)
        if self.reflector:
            record.teacher, record.rewrites = self.teacher_reading(), self.reflector.take_outcomes()
        record.alerts = self.health.check(record, window.places)
        for _, text in record.alerts:
            say(text)


def _to_beat(trial: Trial, old: Scores) -> Scores:
    """A junk answer that copies its instruction has an r-IFD that no real answer can beat. It counts as no answer."""
    is_degenerate = is_echo(trial.request.instruction, trial.request.response) or is_loop(trial.old.response_ids)
    return replace(old, rifd=1.0) if trial.job.reason == "misaligned" and is_degenerate else old
