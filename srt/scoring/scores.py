"""Exact IFD and r-IFD."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields

from srt.data.encoding import Encoder
from srt.data.sample import OK, Sample, Status, Tokens
from srt.kernels.tree import Query
from srt.models import context_length
from srt.options import Reason
from srt.scoring.student import Losses, Student

# It follows the answer, so the pass that scores the answer alone is also the start of the reverse pass.
REVERSE_REQUEST = "\n\nGuess the question behind this answer:\n"


@dataclass
class Scores:
    index: int
    status: str = OK
    ifd: float | None = None
    rifd: float | None = None
    loss_response: float | None = None
    loss_response_alone: float | None = None
    loss_instruction: float | None = None
    loss_instruction_alone: float | None = None
    response_tokens: int | None = None
    instruction_tokens: int | None = None
    bits_per_byte: float | None = None
    truncated: bool = False

    @classmethod
    def of(cls, sample: Sample, losses: Sequence[float] = ()) -> "Scores":
        """From the mean losses, in the order of the fields. The last two may be missing."""
        if sample.status != OK or not all(loss < 700 for loss in losses):  # false for NaN, and past it exp overflows
            status = Status.NON_FINITE_LOSS if sample.status == OK else sample.status
            return cls(sample.index, status, truncated=sample.truncated)
        response, response_alone, *reverse = losses
        scores = cls(sample.index, OK, math.exp(response - response_alone), truncated=sample.truncated)
        scores.loss_response, scores.loss_response_alone = response, response_alone
        scores.response_tokens, scores.instruction_tokens = len(sample.response_ids), len(sample.instruction_ids)
        scores.bits_per_byte = bits_per_byte(response * scores.response_tokens, sample.response_bytes)
        if reverse:
            scores.loss_instruction, scores.loss_instruction_alone = reverse
            scores.rifd = math.exp(reverse[0] - reverse[1])
        return scores

    @property
    def published_fault(self) -> Reason | None:
        """The paper drops a row unless each side makes the other easier to predict."""
        if (self.ifd or 0) >= 1:
            return Reason.MISALIGNED
        return Reason.INFEASIBLE if (self.rifd or 0) >= 1 else None


SCORE_COLUMNS = tuple(field.name for field in fields(Scores))


def bits_per_byte(nats: float, size: int) -> float:
    return nats / math.log(2) / size


def start_token(tokenizer: object) -> Tokens:
    """The context of a text that is scored alone."""
    bos, eos = (getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id"))
    return (eos if bos is None else bos,)


class Scorer:
    def __init__(self, student: Student, encoder: Encoder) -> None:
        self.student, self.encoder = student, encoder
        self.start = start_token(encoder.tokenizer)
        (self.request,) = encoder.text_ids([REVERSE_REQUEST])
        self.context = context_length(student.language_model) or 1 << 30

    def score(self, samples: Sequence[Sample], reverse: bool = True) -> list[Scores]:
        asked = [self.queries(sample)[: 4 if reverse else 2] if sample.status == OK else [] for sample in samples]
        losses = self.student.losses([query for queries in asked for query in queries])
        return [self.exact(sample, queries, losses) for sample, queries in zip(samples, asked, strict=True)]

    def exact(self, sample: Sample, queries: Sequence[Query], losses: Losses) -> Scores:
        if self.student.too_long.intersection(queries):
            return Scores(sample.index, Status.OUT_OF_MEMORY, truncated=sample.truncated)
        return Scores.of(sample, [float(losses[query].mean()) for query in queries])

    def queries(self, sample: Sample) -> list[Query]:
        answer, instruction = sample.response_ids, sample.instruction_ids
        return [
            self.forward(sample),
            self.alone(answer),
            self.reverse(answer, instruction),
            self.alone(instruction[: self.context // 2]),
        ]

    def forward(self, sample: Sample) -> Query:
        return Query(sample.ids[: sample.response_spans[-1][1]], sample.response_spans)

    def alone(self, target: Tokens) -> Query:
        return Query.of(self.start, target)

    def reverse(self, answer: Tokens, instruction: Tokens) -> Query:
        """Where both can't fit in the model's context, the instruction has half of it and the answer the rest."""
        instruction = instruction[: self.context // 2]
        room = max(0, self.context - len(instruction) - len(self.request))
        return Query.of(self.start + answer[:room] + self.request, instruction)
