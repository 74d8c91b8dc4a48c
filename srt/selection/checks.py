"""The checks that every trained answer must pass. To add one, give it a `Cause`, a class and a place in `CHECKS`."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from functools import cached_property
from itertools import islice
from statistics import median
from typing import ClassVar, NamedTuple

import numpy as np
from scipy.special import expit, logit, logsumexp

from srt.data.sample import Tokens
from srt.kernels.tree import Query
from srt.scoring.degenerate import is_echo, repeated_phrase
from srt.scoring.neighbours import MIXED
from srt.scoring.reference import BRIEF, WORD_BY_WORD, Reference
from srt.scoring.student import Losses
from srt.scoring.turns import Turn
from srt.selection.mixture import Mixture

_MOST_HARM = 1.5  # nats: one token that the context makes unlikely must not outweigh the rest
# The share of sound answers that look like decoys: of brief ones, and by how finely the tokenizer cuts their language.
_BRIEF_LOOKALIKES = 0.1
_LOOKALIKES_BY_TOKENS_PER_BYTE = ((WORD_BY_WORD, 0.5, 0.65, 0.8), (0.0, 0.15, 0.15, 1.0))
_STRICTER_IN_A_TASK = 0.5  # in log odds. A task can spare a right row, since it has many like it
_LEAST_JUNK = 0.04
_LEAST_PEERS = 8
_LAST_LINE_TOKENS = 16
_SECOND_LOOK = 4  # times as many tokens as the first, which are read only where those look bad
_PAUSES = (",", ":", "，", "：")  # whatever might follow these, something must
_UNSPACED_STOPS = ("。", "！", "？")
_WORD = re.compile(r"[^\W\d_]+")


class Cause(StrEnum):
    ECHO = auto()
    LOOP = auto()
    UNRELATED = auto()
    JUMBLED = auto()
    CUT_OFF = auto()
    RUNS_ON = auto()


class Finding(NamedTuple):
    cause: Cause
    evidence: float  # the check's statistic
    probability: float  # that the answer has this fault


@dataclass(frozen=True)
class Check:
    """A check as it is calibrated for one step."""

    cause: ClassVar[Cause]
    meaning: ClassVar[str]  # the fault, in plain words
    unit: ClassVar[str]  # what its evidence counts
    needs_sight: ClassVar[bool] = True  # it is skipped while the student can't tell the pool's rows from decoys

    reference: Reference
    recent: Sequence[tuple[int, float]]  # the kind of each recent turn, and this check's evidence on it
    relevance: Mixture | None

    def questions(self, turn: Turn, losses: Losses) -> list[Query]:
        """Texts that the student must read before `examine`. It is asked again until `losses` has them all."""
        return []

    def examine(self, turn: Turn, losses: Losses) -> Finding | None:
        """None where the check has nothing to go on."""
        raise NotImplementedError

    def usual(self, turn: Turn) -> float | None:
        """The median evidence on recent turns of this one's kind, or of any kind if those are few."""
        for peers in ([value for kind, value in self.recent if kind == turn.kind], [value for _, value in self.recent]):
            if len(peers) >= _LEAST_PEERS:
                return median(peers[-64:])
        return None

    def strictness(self, plain_cases: int) -> float:
        """From 0 to 1. Where plain cases of a fault are common, a doubtful case is likely to be one too."""
        return float(np.clip((plain_cases / (len(self.recent) + 20) - 0.01) / 0.025, 0, 1))

    def after_blank(self, tokens: Tokens) -> Query:
        return Query.of(self.reference.blank, tokens)


class Echo(Check):
    cause = Cause.ECHO
    meaning = "the answer repeats the instruction"
    unit = "share of similar rows that copy theirs too"
    needs_sight = False

    def examine(self, turn: Turn, losses: Losses) -> Finding | None:
        own = turn.said.removeprefix(self.reference.encoder.text_of(turn.answer[: turn.opening]))
        if not is_echo(turn.asked, turn.said) or _share_copied(own, turn.asked) < 0.8:
            return None
        # A task that copies its input leaves out the words that set the task, and the rows like it do the same.
        copied = _share_copied(turn.asked, turn.said)
        if copied < 1 and own.strip() not in turn.asked:  # it has changed what it copied, if only the capitals
            return None
        copying, total = 0.0, 1e-9
        for place, similarity in self.reference.neighbours.nearest(turn.instruction, 10):
            other, weight = self.reference.first_turns[place], similarity**2 + 1e-6
            if other.context != turn.context:
                copy, source = (other.asked, other.said) if copied == 1 else (other.said, other.asked)
                copying += weight * (_share_copied(copy, source) > (0.95 if copied == 1 else 0.7))
                total += weight
        share = copying / total
        return Finding(self.cause, share, float(copied >= 0.4 and share < (0.8 if copied == 1 else 0.5)))


class Loop(Check):
    cause = Cause.LOOP
    meaning = "the answer repeats one phrase over and over"
    unit = "repeats"
    needs_sight = False

    def examine(self, turn: Turn, losses: Losses) -> Finding | None:
        times = self._repeats(turn)
        if not times:
            return None
        nearest = self.reference.neighbours.nearest(turn.instruction, 10)
        is_the_task = sum(bool(self._repeats(self.reference.first_turns[place])) for place, _ in nearest) >= 7
        return Finding(self.cause, times, float(not is_the_task))

    def _repeats(self, turn: Turn) -> float:
        """Digits, rules and cells repeat in good answers. So do labels for the input's words, and choruses."""
        phrase, times = repeated_phrase(turn.answer) or ((), 0.0)
        text = self.reference.encoder.text_of(phrase) if phrase else ""
        words = _WORD.findall(text)
        is_prose = len("".join(words)) > len(text) / 2
        is_labelling = len(set(words)) <= 2 and len(words) * times <= len(turn.asked.split())
        is_refrain = times < 5.5 and ("\n" in text or len(phrase) * times < 0.8 * len(turn.answer))
        return times if is_prose and not (is_labelling or is_refrain) else 0.0


class Unrelated(Check):
    cause = Cause.UNRELATED
    meaning = "the answer fits its instruction no better than another row's would"
    unit = "nats that the instruction saves on the answer's first tokens"

    def questions(self, turn: Turn, losses: Losses) -> list[Query]:
        if len(turn.losses) < len(turn.head):
            return []
        first, longer = self.after_blank(turn.head), self._second_look(turn, losses)
        if not longer:
            return [first]
        return [first, self.after_blank(longer), *([] if turn.is_whole else [Query.of(turn.context, longer)])]

    def examine(self, turn: Turn, losses: Losses) -> Finding | None:
        if len(turn.losses) < len(turn.head):
            return None
        longer = self._second_look(turn, losses)
        in_context = losses[Query.of(turn.context, longer)] if longer and not turn.is_whole else turn.losses
        saved = _saved(losses[self.after_blank(longer or turn.head)], in_context)
        head, rest = float(saved[: len(turn.head)].sum()), saved[len(turn.head) :]
        # Sound answers to open-ended requests may gain nothing later either, so that counts for only so much.
        shift = min((4 - rest.sum()) / 1.5, 2) if len(rest) else _STRICTER_IN_A_TASK * (turn.kind > MIXED)
        looks_like_junk = expit(logit(self._probability(turn, head)) + shift)
        return Finding(self.cause, head, float(looks_like_junk * self._junk_among_lookalikes(turn)))

    def long_look(self, turn: Turn) -> Query:
        return self.after_blank(self._longer(turn))

    def saved_in_long_look(self, turn: Turn, losses: Losses) -> float:
        """For a turn that has been read whole."""
        return float(_saved(losses[self.long_look(turn)], turn.losses).sum())

    def _longer(self, turn: Turn) -> Tokens:
        return turn.answer[: turn.opening + _SECOND_LOOK * self.reference.head_tokens]

    def _second_look(self, turn: Turn, losses: Losses) -> Tokens:
        """A story or a program may open in a way that would suit any instruction, and only then come to the point."""
        first = self.after_blank(turn.head)
        looks_bad = first in losses and self._probability(turn, _saved(losses[first], turn.losses).sum()) > 0.08
        return self._longer(turn) if looks_bad and self._has_more(turn) else ()

    def _has_more(self, turn: Turn) -> bool:
        return len(self._longer(turn)) >= len(turn.head) + 16

    def _junk_among_lookalikes(self, turn: Turn) -> float:
        """A right answer also looks like junk, if it is a fact that the student lacks or in a language that it does."""
        split = self.relevance and self.relevance.splits.get(turn.kind)
        foreign = float(np.interp(turn.tokens_per_byte, *_LOOKALIKES_BY_TOKENS_PER_BYTE))
        return max(0.0, 1 - max(foreign, _BRIEF_LOOKALIKES * (turn.kind == BRIEF)) / split.junk_share) if split else 0.0

    def _probability(self, turn: Turn, saved: float) -> float:
        """A few percent of junk is easily fitted as none. Where a second look can settle it, that much is assumed."""
        split = self.relevance and self.relevance.splits.get(turn.kind)
        if not split:
            return 0.0
        return min(split.junk_probability(saved, max(split.prior, _LEAST_JUNK * self._has_more(turn))), 0.99)


class Jumbled(Check):
    cause = Cause.JUMBLED
    meaning = "the answer's words are in no order"
    unit = "nats a token that shuffling its words adds"

    def questions(self, turn: Turn, losses: Losses) -> list[Query]:
        own = turn.losses[turn.opening : len(turn.answer)]
        if len(own) < 5 or own.mean() < 4.2:  # text that the student finds this easy has an order
            return []
        encoder = self.reference.encoder
        words = encoder.text_of(turn.answer[turn.opening :][:32]).split()
        if sum(word.isalpha() and len(word) > 1 for word in words) < max(5, 0.6 * len(words)):  # lists have no order
            return []
        rng = random.Random(0)
        orders = [words, rng.sample(words, len(words)), rng.sample(words, len(words))]
        return [self.after_blank(ids) for ids in encoder.text_ids([" ".join(order) for order in orders])]

    def examine(self, turn: Turn, losses: Losses) -> Finding | None:
        if not (queries := self.questions(turn, losses)):
            return None
        as_written, *shuffled = (float(losses[query].mean()) for query in queries)
        added = float(np.mean(shuffled)) - as_written
        return Finding(self.cause, added, float(expit((0.7 - added) / 0.2)))


class CutOff(Check):
    cause = Cause.CUT_OFF
    meaning = "the answer stops in the middle"
    unit = "nats of surprise at the end"

    def questions(self, turn: Turn, losses: Losses) -> list[Query]:
        """A whole sentence that lacks its full stop also ends oddly, but there the student would take a full stop."""
        if self._excess(turn) <= 0 or turn.said.rstrip().endswith(_PAUSES):
            return []
        text = (turn.context + turn.answer)[-48:]
        return [Query.of(text, closer) for closer in self.reference.closers]

    def examine(self, turn: Turn, losses: Losses) -> Finding | None:
        if len(turn.losses) <= len(turn.answer):
            return None
        closing = [-losses[query].sum() for query in self.questions(turn, losses)]
        excess = self._excess(turn)
        unclosable = -logsumexp(closing) - 2.8 + 0.7 * self._strictness if closing else 3.0
        margin = min(excess, unclosable, excess + unclosable - 4.5 + 2.5 * self._strictness)
        return Finding(self.cause, float(turn.losses[-1]), float(expit(2 * margin)))

    @cached_property
    def _strictness(self) -> float:
        values = np.array([value for _, value in self.recent] or [0.0])
        return self.strictness(int((values > np.median(values) + 9).sum()))

    def _excess(self, turn: Turn) -> float:
        usual = self.usual(turn)
        is_one_word = turn.said.isascii() and " " not in turn.said.strip()
        is_closed = turn.answer[-1:] in self.reference.full_stops
        if usual is None or len(turn.losses) <= len(turn.answer) or len(turn.answer) < 3 or is_one_word or is_closed:
            return -np.inf
        return float(turn.losses[-1]) - usual - 3.0


class RunsOn(Check):
    cause = Cause.RUNS_ON
    meaning = "the answer runs on into other text"
    unit = "nats that all before saves on the text after its most surprising break"

    def questions(self, turn: Turn, losses: Losses) -> list[Query]:
        return [query for place in self._breaks(turn) for query in self._looks(turn, place, losses)]

    def examine(self, turn: Turn, losses: Losses) -> Finding | None:
        findings = []
        for place in self._breaks(turn):
            looks = self._looks(turn, place, losses)
            margin = min(self._margin(turn, place, losses[query]) for query in looks)
            findings.append(Finding(self.cause, self._saved(turn, place, losses[looks[0]]), float(expit(margin))))
        return max(findings, key=lambda each: (each.probability, -each.evidence), default=None)

    def _looks(self, turn: Turn, place: int, losses: Losses) -> list[Query]:
        """The text after a break, as if it were a new answer. Sound text soon leans on what came before it again."""
        first, longer = (
            self.after_blank(turn.answer[place : place + times * self.reference.head_tokens])
            for times in (1, _SECOND_LOOK)
        )
        return [first, longer] if first in losses and self._margin(turn, place, losses[first]) > -1 else [first]

    def _saved(self, turn: Turn, place: int, afresh: np.ndarray) -> float:
        return float((afresh - turn.losses[place : place + len(afresh)]).sum())

    def _margin(self, turn: Turn, place: int, afresh: np.ndarray) -> float:
        least = np.clip(0.26 * (self.usual(turn) or np.inf), 3.5, 6.5) * (1 + 0.6 * self._strictness)  # of about 25
        return float(least + 0.1 * max(0, len(afresh) - self.reference.head_tokens) - self._saved(turn, place, afresh))

    @cached_property
    def _strictness(self) -> float:
        return self.strictness(sum(value < 0 for _, value in self.recent))

    def _breaks(self, turn: Turn) -> list[int]:
        """The most surprising places where a sentence may start."""
        if not turn.is_whole or not turn.said or len(turn.answer) < 7:
            return []
        surprise = np.correlate(turn.surprise, [1, 0.5, 0.5])[:-2]
        most = 3 + round(2 * self._strictness)
        ranked = (place for place in np.argsort(-surprise).tolist() if place > turn.opening and surprise[place] > 2)
        places = (place for place in ranked if self._may_start(turn.answer, place) and not self._is_form(turn, place))
        return list(islice(places, most))

    def _is_form(self, turn: Turn, place: int) -> bool:
        """Whether most rows like this one end with the same mark, such as a line that gives the result."""
        if place < len(turn.answer) - _LAST_LINE_TOKENS:
            return False
        marks = _triples(turn.answer[place - 1 : place + 3])
        nearest = self.reference.neighbours.nearest(turn.instruction, 10)
        endings = [self.reference.first_turns[other].answer[-_LAST_LINE_TOKENS:] for other, _ in nearest]
        return 2 * sum(bool(marks & _triples(ending)) for ending in endings) > len(endings)

    def _may_start(self, answer: Tokens, place: int) -> bool:
        text_of = self.reference.encoder.text_of
        before = text_of(answer[place - 1 : place])
        after = text_of(answer[place - 1 : place + 2]).removeprefix(before)
        is_apart = before[-1:].isspace() or after[:1].isspace() or before.endswith(_UNSPACED_STOPS)
        return is_apart and not (after.strip()[:1].islower() or before.endswith(","))


CHECKS: tuple[type[Check], ...] = (Echo, Loop, Unrelated, Jumbled, CutOff, RunsOn)  # the first to object is the cause


def _triples(tokens: Tokens) -> set[Tokens]:
    return {tokens[start : start + 3] for start in range(len(tokens) - 2)}


def _saved(without_context: np.ndarray, with_context: np.ndarray) -> np.ndarray:
    return (without_context - with_context[: len(without_context)]).clip(-_MOST_HARM)


def _share_copied(text: str, other: str) -> float:
    """How much of `text` is in `other`, by runs of four letters, which serve for any script."""
    own, theirs = ({each[start : start + 4] for start in range(len(each) - 3)} for each in map(_letters, (text, other)))
    return len(own & theirs) / len(own) if own else float(_letters(text) in _letters(other))


def _letters(text: str) -> str:
    return "".join(filter(str.isalnum, text[:4000].casefold()))
