"""Cheap evidence from the first tokens of each side of a row, where nearly all of the signal is."""

import math
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import median
from typing import NamedTuple

from srt.data.sample import OK, Sample, Tokens, answer_places, shared_length
from srt.kernels.tree import Query
from srt.scoring.degenerate import is_echo, is_loop
from srt.scoring.scores import Scorer, Scores
from srt.scoring.student import Losses

_HEAD_TOKENS = 12
_HEAD_BYTES = 44  # where a tokenizer cuts the pool's language finely, it takes more tokens to say as much
_FLUENCY_TOKENS = 5  # fewer say nothing about word order
_START_TOKENS = 3  # after these, it hardly matters how a text was introduced
_MOST_HARM = 1.5  # nats: one token that the other side makes unlikely must not outweigh the rest


class Evidence(NamedTuple):
    relevance: float  # the nats that each side saves on the other, against a blank in its place
    surprise: float | None  # the answer's mean loss, if it is long enough to have a word order
    echo: bool = False
    loop: bool = False


@dataclass
class Decoys:
    """What known junk looks like to the student."""

    relevance: list[float] = field(default_factory=list)  # of instructions paired with other rows' answers
    scores: list[Scores] = field(default_factory=list)  # of the same pairs
    surprise: list[float] = field(default_factory=list)  # of answers with their words shuffled


class _Pair(NamedTuple):
    context: Tokens
    instruction: Tokens
    answer: Tokens


class _Openings:
    """How far texts open alike. An opening that many rows share tells them apart no better than a template does."""

    def __init__(self, texts: Sequence[Tokens]) -> None:
        counts = Counter(text[:length] for text in texts for length in range(1, min(len(text), 512) + 1))
        self.common = {opening for opening, count in counts.items() if count >= 4}

    def length(self, text: Tokens) -> int:
        length = 0
        while length < len(text) and text[: length + 1] in self.common:
            length += 1
        # A text that many rows have from end to end is no opening, and a word or two is chance.
        return length if 3 < length < len(text) else 0

    def head(self, text: Tokens, tokens: int) -> Tokens:
        return text[: self.length(text) + tokens]


class Screen:
    """Reads each row's last exchange. `reference` rows show what the whole pool has in common."""

    def __init__(self, scorer: Scorer, reference: Sequence[Sample]) -> None:
        self.scorer = scorer
        self.reference = [sample for sample in reference if sample.status == OK]
        pairs = self._exchanges(self.reference)
        self.instructions = _Openings([pair.instruction for pair in pairs])
        self.answers = _Openings([pair.answer for pair in pairs])
        self.blank = _common_frame([pair.context for pair in pairs]) or scorer.start
        fineness = [len(sample.response_ids) / sample.response_bytes for sample in self.reference]
        self.depth = max(_HEAD_TOKENS, round(_HEAD_BYTES * median(fineness or [0])))

    def measure(
        self, samples: Sequence[Sample], decoys: int = 0, seed: str = ""
    ) -> tuple[list[Scores], list[Evidence | None], Decoys]:
        """Each sample's estimated scores and evidence, and those of decoys made from the samples."""
        usable = [sample for sample in samples if sample.status == OK]
        rng = random.Random(seed)
        # Rows of the same window lend their passes to decoys, and are of the same kind if the data is sorted.
        lenders = usable + rng.sample(self.reference, min(len(self.reference), max(0, 4 - len(usable))))
        pairs = self._heads(lenders)
        swapped = self._swapped(pairs, decoys, rng)
        shuffled = self._shuffled(pairs, (decoys + 1) // 2, rng)
        asked = pairs[: len(usable)] + [pair for _, _, pair in swapped]
        losses = self.scorer.student.losses([query for pair in asked for query in self._queries(pair)] + shuffled)

        scores: list[Scores] = []
        evidence: list[Evidence | None] = []
        remaining = iter(pairs)
        for sample in samples:
            pair = next(remaining) if sample.status == OK else None
            scores.append(self._estimate(sample, pair, losses) if pair else Scores.of(sample))
            evidence.append(self._evidence(sample, pair, losses) if pair and scores[-1].status == OK else None)
        found = Decoys(surprise=[loss for query in shuffled if (loss := float(losses[query].mean())) < 700])
        for asker, answerer, pair in swapped:
            decoy = replace(lenders[answerer], instruction_ids=lenders[asker].instruction_ids)
            if (estimate := self._estimate(decoy, pair, losses)).status == OK:
                found.scores.append(estimate)
                found.relevance.append(self._relevance(pair, losses))
        return scores, evidence, found

    def _exchanges(self, samples: Sequence[Sample]) -> list[_Pair]:
        if not samples:
            return []
        instructions = self.scorer.encoder.text_ids([_last_texts(sample)[0][:4000] for sample in samples])
        return [
            _Pair(sample.ids[:start], instruction or sample.instruction_ids, sample.ids[start:stop])
            for sample, instruction in zip(samples, instructions, strict=True)
            for start, stop in sample.response_spans[-1:]
        ]

    def _heads(self, samples: Sequence[Sample]) -> list[_Pair]:
        return [
            _Pair(
                pair.context,
                self.instructions.head(pair.instruction, self.depth),
                self.answers.head(pair.answer, self.depth),
            )
            for pair in self._exchanges(samples)
        ]

    def _swapped(self, pairs: list[_Pair], count: int, rng: random.Random) -> list[tuple[int, int, _Pair]]:
        places = [rng.sample(range(len(pairs)), 2) for _ in range(count if len(pairs) > 1 else 0)]
        return [(asker, other, pairs[asker]._replace(answer=pairs[other].answer)) for asker, other in places]

    def _shuffled(self, pairs: list[_Pair], count: int, rng: random.Random) -> list[Query]:
        encoder, queries = self.scorer.encoder, []
        long_enough = [pair for pair in pairs if len(pair.answer) - self.answers.length(pair.answer) >= _FLUENCY_TOKENS]
        for pair in rng.sample(long_enough, min(count, len(long_enough))):
            opening = self.answers.length(pair.answer)
            words = encoder.tokenizer.decode(pair.answer[opening:]).split()
            (jumble,) = encoder.text_ids([" ".join(rng.sample(words, len(words)))])
            if jumble:
                queries.append(self._forward(pair.context + pair.answer[:opening], jumble))
        return queries

    def _forward(self, context: Tokens, answer: Tokens) -> Query:
        return Query.of(context[min(0, len(answer) - self.scorer.context) :], answer)

    def _queries(self, pair: _Pair) -> list[Query]:
        return [
            self._forward(pair.context, pair.answer),
            self._forward(self.blank, pair.answer),
            self.scorer.reverse(pair.answer, pair.instruction),
            self.scorer.reverse((), pair.instruction),
            self.scorer.alone(pair.answer),
            self.scorer.alone(pair.instruction[:_START_TOKENS]),
        ]

    def _relevance(self, pair: _Pair, losses: Losses) -> float:
        forward, forward_blank, reverse, reverse_blank, *_ = (losses[query] for query in self._queries(pair))
        saved = (forward_blank - forward, reverse_blank - reverse)
        # A short answer has few tokens to save on, so what it does save counts for more.
        scale = math.log(2 + _HEAD_TOKENS) / math.log(2 + min(len(pair.answer), _HEAD_TOKENS))
        return scale * float(sum(nats.clip(-_MOST_HARM, None).sum() for nats in saved))

    def _evidence(self, sample: Sample, pair: _Pair, losses: Losses) -> Evidence:
        own = losses[self._forward(pair.context, pair.answer)][self.answers.length(pair.answer) :]
        start, stop = sample.response_spans[-1]
        return Evidence(
            self._relevance(pair, losses),
            float(own.mean()) if len(own) >= _FLUENCY_TOKENS else None,
            is_echo(*_last_texts(sample)),
            is_loop(sample.ids[start:stop]),
        )

    def _estimate(self, sample: Sample, pair: _Pair, losses: Losses) -> Scores:
        """Assumes that each side saves nothing on the other after the first tokens."""
        forward, _, reverse, reverse_blank, alone, start = (losses[query] for query in self._queries(pair))
        saved = alone.sum() - forward.sum()
        saved_in_reverse = start.sum() + reverse_blank[len(start) :].sum() - reverse.sum()
        means = (
            forward.mean(),
            forward.mean() + saved / len(sample.response_ids),
            reverse.mean(),
            reverse.mean() + saved_in_reverse / len(sample.instruction_ids),
        )
        return Scores.of(sample, [float(mean) for mean in means])


def _last_texts(sample: Sample) -> tuple[str, str]:
    """The last answer that truncation leaves, and the user's turn before it."""
    answers = answer_places(sample.messages)[: len(sample.response_spans)]
    if not answers:
        return sample.instruction, sample.response
    asked = [message["content"] for message in sample.messages[: answers[-1]] if message["role"] == "user"]
    return (asked[-1] if asked else sample.instruction).strip(), sample.messages[answers[-1]]["content"]


def _common_frame(contexts: Sequence[Tokens]) -> Tokens:
    """What all contexts start and end with: the template with nothing in it."""
    if not contexts:
        return ()
    start = shared_length(min(contexts), max(contexts))
    ends = [context[start:][::-1] for context in contexts]
    return contexts[0][:start] + ends[0][: shared_length(min(ends), max(ends))][::-1]
