"""What a pool's rows have in common, learned from a fixed sample of them."""

import random
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import median

from srt.data.encoding import Encoder
from srt.data.sample import OK, Sample, Tokens, shared_length
from srt.scoring.neighbours import MIXED, Neighbours
from srt.scoring.scores import start_token
from srt.scoring.turns import Turn, edges_of, texts_of_turns

BRIEF = -1  # the kind of mixed rows with an answer of a few tokens, which has little to show its relevance by
_BRIEF_TOKENS, _BRIEF_BYTES = 4, 12  # a number takes a token for each digit
WORD_BY_WORD, _BYTE_BY_BYTE = 0.38, 0.75  # tokens a byte. A tokenizer's own languages take about 0.25
_HEAD_TOKENS = 12
_HEAD_BYTES = 44  # where a tokenizer cuts the pool's language finely, it takes more tokens to say as much


class Openings:
    """How far texts open alike. An opening that many rows share tells them apart no better than a template does."""

    def __init__(self, texts: Sequence[Tokens]) -> None:
        ordered, many = sorted(texts), max(4, len(texts) // 32)
        runs = zip(ordered, ordered[many - 1 :], strict=False)
        self._common = sorted({first[: shared_length(first, last)] for first, last in runs})

    def length(self, text: Tokens) -> int:
        place = bisect_left(self._common, text)
        length = max((shared_length(text, each) for each in self._common[max(0, place - 1) : place + 1]), default=0)
        # A text that many rows have from end to end is no opening, and a word or two is chance.
        return length if 3 < length < len(text) else 0


class Reference:
    def __init__(self, samples: Sequence[Sample], encoder: Encoder) -> None:
        self.encoder = encoder
        self.samples = [sample for sample in samples if sample.status == OK]
        spans = [(sample.ids, *sample.response_spans[0]) for sample in self.samples]
        self.neighbours = Neighbours(self._instructions([next(texts_of_turns(each))[0] for each in self.samples]))
        self.openings = Openings([ids[start:stop] for ids, start, stop in spans])
        self.blank = _common_frame([ids[:start] for ids, start, _ in spans]) or start_token(encoder.tokenizer)
        fineness = [len(sample.response_ids) / sample.response_bytes for sample in self.samples]
        self.head_tokens = max(_HEAD_TOKENS, round(_HEAD_BYTES * median(fineness or [0])))
        last_tokens = Counter(ids[stop - 1 : stop] for ids, _, stop in spans)
        usual = [token for token, count in last_tokens.most_common(2) if count >= len(spans) / 10]
        self.full_stops = [*usual, *encoder.text_ids(["."])]
        self.closers = list(dict.fromkeys([*self.full_stops, *encoder.text_ids([",", "\n"])]))
        self.first_turns = [turns[0] for turns in self.turns(self.samples)]
        self.is_in_unknown_script = median([turn.tokens_per_byte for turn in self.first_turns] or [0]) > _BYTE_BY_BYTE
        prose = [turn for turn in self.first_turns if turn.kind == MIXED and turn.tokens_per_byte < WORD_BY_WORD]
        self.is_prose = len(prose) > len(self.first_turns) / 2  # varied requests and answers, in a language it knows
        self._by_kind = defaultdict(list)
        for sample, turn in zip(self.samples, self.first_turns, strict=True):
            self._by_kind[max(turn.kind, MIXED)].append((sample, turn))

    def turns(self, samples: Sequence[Sample]) -> list[tuple[Turn, ...]]:
        """Each sample's trained answers, unread. An unusable sample has none."""
        texts = [list(texts_of_turns(sample)) if sample.status == OK else [] for sample in samples]
        instructions = iter(self._instructions([asked for each in texts for asked, _ in each]))
        return [
            tuple(
                self._turn(sample, start, stop, asked, said, next(instructions))
                for (start, stop), (asked, said) in zip(sample.response_spans, each, strict=False)
            )
            for sample, each in zip(samples, texts, strict=True)
        ]

    def decoy(
        self, sample: Sample, turn: Turn, at_hand: Sequence[tuple[Sample, Turn]], rng: random.Random
    ) -> tuple[Sample, Turn] | None:
        """Known junk: a row's first answer, after the instruction of another row of its kind."""
        kind = max(turn.kind, MIXED)
        for rows in ([each for each in at_hand if max(each[1].kind, MIXED) == kind], self._by_kind[kind]):
            others = [each for each in rows if each[1].head != turn.head and each[1].asked != turn.asked]
            if others:
                lender, asker = min(rng.choices(others, k=2), key=lambda each: len(each[1].context))
                context = asker.context[min(0, len(turn.head) - (self.encoder.max_length or 1 << 30)) :]
                return (
                    replace(sample, instruction_ids=lender.instruction_ids),
                    replace(turn, context=context, asked=asker.asked, instruction=asker.instruction),
                )
        return None

    def _instructions(self, texts: Sequence[str]) -> list[Tokens]:
        return self.encoder.text_ids(list(map(edges_of, texts))) if texts else []

    def _turn(self, sample: Sample, start: int, stop: int, asked: str, said: str, instruction: Tokens) -> Turn:
        answer, kind = sample.ids[start:stop], self.neighbours.kind(instruction)
        opening = self.openings.length(answer)
        is_brief = len(answer) - opening <= _BRIEF_TOKENS or len(said.encode()) <= _BRIEF_BYTES
        return Turn(
            context=sample.ids[:start],
            answer=answer,
            ending=sample.ids[stop : min(stop + 1, self.encoder.max_length or stop + 1)],
            asked=asked,
            said=said,
            instruction=instruction,
            kind=BRIEF if kind == MIXED and is_brief else kind,
            opening=opening,
            head=answer[: opening + self.head_tokens],
        )


def _common_frame(contexts: Sequence[Tokens]) -> Tokens:
    """What all contexts start and end with: the template with nothing in it."""
    if not contexts:
        return ()
    start = shared_length(min(contexts), max(contexts))
    ends = [context[start:][::-1] for context in contexts]
    return contexts[0][:start] + ends[0][: shared_length(min(ends), max(ends))][::-1]
