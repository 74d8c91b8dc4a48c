"""Samples in, candidates out: what the student reads of each row, and what the scores and checks make of that."""

import random
import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from enum import IntEnum
from itertools import chain
from typing import Any

import numpy as np

from srt.data.sample import OK, Sample
from srt.distributed import Ranks
from srt.kernels.tree import Query
from srt.reporting.records import StepRecord
from srt.scoring.estimates import Estimator, Glance, Line, is_current, paired, sketch
from srt.scoring.neighbours import MIXED
from srt.scoring.reference import Reference
from srt.scoring.scores import Scorer, Scores
from srt.scoring.student import Losses, Student
from srt.scoring.turns import Turn, is_read_by_training
from srt.selection.decision import Candidate
from srt.selection.gate import Gate, GateHistory, relevance_of

_WARM_UP_ROWS = 32  # or more, if they are short
_WARM_UP_TOKENS = 3000
_WARM_UP_EXACT = 12
_ROWS_PER_EXACT = 48
_PAIRS_REMEMBERED = 96
_LITTLE_JUNK = 0.05
_MOST_EXACT, _MOST_DECOYS = 4, 32  # in a step
# A task's rows share most of their tokens, so its decoys are cheap, and it needs its own to be judged at all.
_DECOYS_PER_MIXED_ROW, _DECOYS_PER_ROW_OF_A_KIND = 1 / 8, 1 / 2


class Depth(IntEnum):
    """How much of a row's answers is read, in their context, before it is decided on."""

    NONE = 0  # the training pass will read them
    HEAD = 1
    WHOLE = 2


class Examiner:
    """Every rank makes the same calls and shares the work, except in `complete`.

    `begin` fixes the calibration for a step. Saved state changes only in `remember`, once the step is over.
    """

    def __init__(self, scorer: Scorer, reference: Reference, depth: Depth, is_exact: bool, checks: bool) -> None:
        self.scorer, self.reference, self.depth, self.is_exact, self.checks = scorer, reference, depth, is_exact, checks
        self.history = GateHistory()
        self.pairs: list[list[Line]] = []  # sketches of rows that were also scored in full
        self.answer_pairs: list[Line] = []  # their first line, for every row whose answers were read in full
        self.gate, self.estimator = Gate(reference, self.history, {}), Estimator.fit([], [])
        self.decoy_scores: list[Scores] = []
        self._history_so_far = self.history
        self._alone = scorer.student.alone()
        self._seconds_alone = 0.0

    def begin(self, samples: Sequence[Sample], step: int, seed: int, favoured: Collection[int] = ()) -> list[Candidate]:
        """Examine a step's window, beside fresh decoys and a few rows scored in full.

        `favoured` rows will be trained on unless they are faulty. Where few are, they are left to the training pass.
        """
        rng = random.Random(f"{seed}/{step}")
        self.scorer.student.tokens_forwarded = self._alone.tokens_forwarded = self._seconds_alone = 0
        if not self.pairs:
            self._warm_up(rng)
        usable = [place for place, sample in enumerate(samples) if sample.status == OK]
        exact = rng.sample(usable, min(len(usable), _MOST_EXACT, _quota(len(samples), _ROWS_PER_EXACT, step)))
        rows = self._rows(samples)
        decoys = self._decoys(rows, rng)[:_MOST_DECOYS]
        left = favoured if favoured and self._has_little_junk() else ()
        candidates, decoys, losses = self._read(rows, self.depth, exact, decoys, left)
        self._calibrate(decoys, losses)
        return self._judged(candidates, self.scorer.student)

    def examine(self, samples: Sequence[Sample], depth: Depth) -> list[Candidate]:
        """Examine more rows under this step's calibration."""
        candidates, _, losses = self._read(self._rows(samples), depth)
        self.gate.losses |= losses
        return self._judged(candidates, self.scorer.student)

    def compare(self, new: Sequence[Sample], old: Sequence[Sample]) -> tuple[list[Candidate], list[Scores]]:
        """Examine rewrites in full, and score the rows that they would replace, whose text is partly the same."""
        asked = [self.scorer.queries(sample) if sample.status == OK else [] for sample in old]
        unknown = [query for query in chain(*asked) if query not in self.gate.losses]
        rows = self._rows(new)
        long_looks = [self.gate.unrelated.long_look(row.turns[-1]) for row in rows if row.turns]
        candidates, _, losses = self._read(rows, Depth.WHOLE, exact=range(len(rows)), others=unknown + long_looks)
        self.gate.losses |= losses
        scores = [self.scorer.exact(*each, self.gate.losses) for each in zip(old, asked, strict=True)]
        return self._judged(candidates, self.scorer.student), scores

    def complete(self, candidates: Sequence[Candidate], predictions: Sequence[np.ndarray]) -> list[Candidate]:
        """Examine rows again on this rank alone, given the training pass's predictions for each of their tokens."""
        started = time.monotonic()
        whole = [
            replace(candidate, turns=tuple(turn.read_in_row(own) for turn in candidate.turns))
            for candidate, own in zip(candidates, predictions, strict=True)
        ]
        whole = self._judged(whole, self._alone)
        self._seconds_alone += time.monotonic() - started
        return whole

    def remember(self, candidates: Sequence[Candidate]) -> None:
        inspections = (each.inspection for each in candidates)
        self.history = self._history_so_far.with_rows(inspections, self.gate.is_active)
        whole = _pairs(each for each in candidates if each.is_whole)
        self.pairs = [*self.pairs, *(pair for row, pair in whole.items() if not row.estimated)][-_PAIRS_REMEMBERED:]
        self.answer_pairs = [*self.answer_pairs, *(pair[0] for pair in whole.values())][-_PAIRS_REMEMBERED:]

    def describe(self, record: StepRecord, ranks: Ranks) -> StepRecord:
        """The record, with the gate's state and what the step's scoring cost."""
        return replace(
            record,
            decoys=self.decoy_scores,
            gate=self.gate.reading(),
            estimates=self.estimator.errors,
            tokens_scored=self.scorer.student.tokens_forwarded + sum(ranks.gather(self._alone.tokens_forwarded)),
            seconds=record.seconds + self._seconds_alone,
        )

    def state_dict(self) -> dict[str, Any]:
        return {"gate": vars(self.history), "pairs": self.pairs, "answer_pairs": self.answer_pairs}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.history = GateHistory(**state["gate"])
        self.pairs, self.answer_pairs = list(filter(is_current, state["pairs"])), state["answer_pairs"]

    def _has_little_junk(self) -> bool:
        mixture = self.history.mixture(self.reference.is_prose)
        return mixture is not None and mixture.junk_share < _LITTLE_JUNK

    def _warm_up(self, rng: random.Random) -> None:
        """Rows from all over the pool give the gate and the estimates a history before the first step."""
        samples = self.reference.samples
        if not samples:
            return
        tokens = np.mean([len(turn.context + turn.head) for turn in self.reference.first_turns])
        count = max(_WARM_UP_ROWS, int(_WARM_UP_TOKENS / tokens)) if self.checks else _WARM_UP_EXACT
        rows = self._rows(rng.sample(samples, min(len(samples), count)))
        decoys = self._decoys(rows, rng, least=max(2 / 3, _WARM_UP_ROWS / len(rows) * 2 / 3))
        candidates, decoys, losses = self._read(rows, Depth.HEAD, range(_WARM_UP_EXACT), decoys)
        self._calibrate(decoys, losses)
        self.remember(self._judged(candidates, self.scorer.student))

    def _rows(self, samples: Sequence[Sample]) -> list[Candidate]:
        return [
            replace(unscored(sample), turns=turns)
            for sample, turns in zip(samples, self.reference.turns(samples), strict=True)
        ]

    def _decoys(self, rows: Sequence[Candidate], rng: random.Random, least: float = 0.0) -> list[Candidate]:
        """For a share of the rows, and at least one. `least` is the lowest number for each row."""
        at_hand = [(each.sample, each.turns[0]) for each in rows if each.turns and self.checks]
        owed: dict[int, float] = {}  # by kind, so that each gets its share
        decoys = []
        for sample, turn in rng.sample(at_hand, len(at_hand)):
            rate = max(least, _DECOYS_PER_ROW_OF_A_KIND if turn.kind > MIXED else _DECOYS_PER_MIXED_ROW)
            count, owed[turn.kind] = divmod(owed.get(turn.kind, rng.random() if owed else 1 - rate % 1) + rate, 1)
            made = (self.reference.decoy(sample, turn, at_hand, rng) for _ in range(int(count)))
            decoys += [replace(unscored(decoy[0]), turns=decoy[1:]) for decoy in made if decoy]
        return decoys

    def _read(
        self,
        rows: Sequence[Candidate],
        depth: Depth,
        exact: Collection[int] = (),
        decoys: Sequence[Candidate] = (),
        left_to_training: Collection[int] = (),
        others: Sequence[Query] = (),
    ) -> tuple[list[Candidate], list[Candidate], Losses]:
        """One round of passes, in which texts that start alike are read once."""
        exactly = {row for place, row in enumerate(rows) if row.turns and (self.is_exact or place in exact)}
        in_context: dict[Turn, Query] = {each.turns[0]: each.turns[0].head_query for each in decoys}
        for row in rows:
            if row in exactly or depth == Depth.WHOLE or not is_read_by_training(row.sample):
                in_context |= {turn: turn.whole_query for turn in row.turns}
            elif depth == Depth.HEAD and row.sample.index not in left_to_training:
                in_context |= {turn: turn.head_query for turn in row.turns[:1]}
        glances = {
            row: Glance.queries(row.sample, row.turns[0], self.scorer, self.reference.blank)
            for row in (*rows, *decoys)
            if row.turns
        }
        queries = [
            *in_context.values(),
            *others,
            *chain(*glances.values(), *(self.scorer.queries(row.sample) for row in exactly)),
        ]
        predictions = self.scorer.student.predictions(queries, with_entropy=self.checks and bool(in_context))
        losses = {query: each[0] for query, each in predictions.items()}

        def read(row: Candidate) -> Candidate:
            if not row.turns:
                return row
            return replace(
                row,
                turns=tuple(
                    turn.read(predictions[in_context[turn]]) if turn in in_context else turn for turn in row.turns
                ),
                glance=Glance(*(losses[query] for query in glances[row])),
                scores=self.scorer.exact(row.sample, self.scorer.queries(row.sample), losses)
                if row in exactly
                else row.scores,
                estimated=row not in exactly,
            )

        return list(map(read, rows)), list(map(read, decoys)), losses

    def _calibrate(self, decoys: Sequence[Candidate], losses: Losses) -> None:
        relevance = relevance_of([each.turns[0] for each in decoys], self.reference, losses)
        self._history_so_far = self.history.with_decoys(relevance)
        self.gate = Gate(self.reference, self._history_so_far, losses)
        self.estimator = Estimator.fit(self.pairs, self.answer_pairs)
        self.decoy_scores = [scores for each in decoys if (scores := self._scores(each)).ifd is not None]

    def _judged(self, candidates: Sequence[Candidate], student: Student) -> list[Candidate]:
        inspections = self.gate.inspect([each.turns if self.checks else () for each in candidates], student)
        return [
            replace(candidate, scores=self._scores(candidate), inspection=inspection)
            for candidate, inspection in zip(candidates, inspections, strict=True)
        ]

    def _scores(self, row: Candidate) -> Scores:
        if not (row.estimated and row.glance):
            return row.scores
        if row.is_unread:
            return row.scores if np.isfinite(np.concatenate(row.glance)).all() else Scores.of(row.sample, [np.nan])
        return self.estimator.scores(row.sample, sketch(row.sample, row.turns, row.glance))


def _pairs(candidates: Iterable[Candidate]) -> dict[Candidate, list[Line]]:
    """Each row is sketched as if only its head had been read, which is when estimates matter most."""
    return {
        each: paired(sketch(each.sample, [each.turns[0].only_head()], each.glance), each.scores)
        for each in candidates
        if each.glance and each.scores.status == OK
    }


def unscored(sample: Sample) -> Candidate:
    tokens = len(sample.response_ids) if sample.status == OK else None
    return Candidate(sample, Scores(sample.index, sample.status, response_tokens=tokens, truncated=sample.truncated))


def _quota(rows: int, rows_per_item: int, step: int) -> int:
    """A step's whole share, with remainders spread over the steps."""
    return rows * step // rows_per_item - rows * (step - 1) // rows_per_item
