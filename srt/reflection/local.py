"""A teacher that is a transformers model in this process."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from threading import Event
from typing import cast

import torch
from accelerate.utils.deepspeed import HfDeepSpeedConfig
from transformers.integrations import deepspeed

from srt.data.sample import Message, Tokens
from srt.models import Generation, context_length, load_model, load_tokenizer
from srt.options import TeacherOptions
from srt.reflection.chat import ChatBackend
from srt.reflection.generation import generate_shrinking
from srt.reflection.protocol import Part, Question, Reply, Verdict
from srt.reflection.replies import first_section
from srt.scoring.degenerate import is_loop

# Shares of `teacher_max_tokens`. Small models ramble, and the critique is not kept.
_CRITIQUE_SHARE, _EARLY_PART_SHARE, _LAST_PART_SHARE = 1 / 16, 3 / 16, 3 / 4
_TOKENS_FOR_A_WORD = 3


@dataclass
class _Interview:
    """One question, on its way through its turns."""

    question: Question
    chat: list[Message]
    status: Verdict = Verdict.ANSWERED
    text: str = ""
    last_said: str = ""
    input_tokens: int = 0
    output_tokens: int = 0

    def ask(self, part: Part) -> None:
        self.chat = [*self.chat, _turn("user", part.request)] if part.request else [_turn("user", self.last_said)]

    def hear(self, part: Part, generation: Generation, is_last: bool) -> None:
        self.last_said, ran_on = (generation.text.strip(), "") if is_last else first_section(generation.text)
        self.text += part.tagged(self.last_said)
        if not (generation.finished or ran_on or part.choices):
            self.status = Verdict.CUT_OFF

    def reply(self) -> Reply:
        tokens = self.input_tokens + self.output_tokens
        return Reply(self.text, self.status, tokens, self.input_tokens, self.output_tokens)


class LocalBackend(ChatBackend):
    """Small models rarely keep to a layout, so each part of a reply is asked for in a turn of its own."""

    seconds_to_stop = 60.0

    def __init__(self, options: TeacherOptions) -> None:
        name, quantization = options.teacher_model or "", options.teacher_quantization
        self.tokenizer = load_tokenizer(name)
        if not self.tokenizer.chat_template:
            raise ValueError(f"The teacher {name} has no chat template. Name an instruction-tuned model.")
        special = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(map(re.escape, {*special, *self.tokenizer.all_special_tokens})))
        with torch.random.fork_rng(), self._outside_zero3():
            self.model = load_model(name, device=options.teacher_device, load_in_4bit=quantization == "4bit")
        super().__init__(
            f"{name}, on this machine's {self.model.device}",
            ["local", name, options.teacher_max_tokens, *([quantization] if quantization else [])],
            options.teacher_max_tokens,
            batch_size=options.teacher_concurrency,
        )

    def token_estimate(self, question: Question) -> tuple[int, int]:
        turns_with_the_prompt = 1 + sum(part.request is not None for part in question.parts)
        return len(self._ids([_turn("user", question.text)])) * turns_with_the_prompt, self.max_tokens

    def answer(self, questions: Sequence[Question], stop: Event) -> list[Reply]:
        interviews = [_Interview(question, [_turn("user", question.text)]) for question in questions]
        room = (context_length(self.model) or 1 << 30) - self.max_tokens
        for each in interviews:
            if len(self._ids(each.chat)) * 2 >= room:
                each.status = Verdict.CUT_OFF

        fitting = [each for each in interviews if each.status == Verdict.ANSWERED]
        self._respond([(each, each.question.lead_in, self._share(_CRITIQUE_SHARE)) for each in fitting], stop)
        # Parts are counted from the last, so that the long answers of all questions share a batch.
        for from_end in range(max(len(question.parts) for question in questions), 0, -1):
            asked = [(each, each.question.parts[-from_end]) for each in fitting if len(each.question.parts) >= from_end]
            for each, part in asked:
                each.ask(part)
            limit = self._share(_LAST_PART_SHARE if from_end == 1 else _EARLY_PART_SHARE)
            turns = [(each, part.lead_in, _TOKENS_FOR_A_WORD if part.choices else limit) for each, part in asked]
            for (each, part), generation in zip(asked, self._respond(turns, stop), strict=True):
                each.hear(part, generation, is_last=from_end == 1)
        if stop.is_set():
            return [Reply("The run ended first.", Verdict.UNREACHABLE, is_charged=False)] * len(questions)
        return [each.reply() for each in interviews]

    def _respond(self, turns: Sequence[tuple[_Interview, str, int]], stop: Event) -> list[Generation]:
        """Add the model's turn to each chat, given its first words and a limit on the rest."""
        if not turns:
            return []

        def give_up(tokens: Tokens) -> bool:
            return stop.is_set() or (len(tokens) > 64 and is_loop(tokens))

        prompts = [self._ids(each.chat, lead_in) for each, lead_in, _ in turns]
        generations = generate_shrinking(self.model, self.tokenizer, prompts, [limit for *_, limit in turns], give_up)
        for (each, lead_in, _), prompt, generation in zip(turns, prompts, generations, strict=True):
            each.chat.append(_turn("assistant", (lead_in + generation.text).strip()))
            each.input_tokens += len(prompt)
            each.output_tokens += generation.tokens
        return generations

    def _share(self, share: float) -> int:
        return max(1, int(self.max_tokens * share))

    def _ids(self, chat: list[Message], lead_in: str = "") -> list[int]:
        # A space inside a special token's name makes it text, so that a row can't end its turn.
        defused = [{"role": turn["role"], "content": self._special.sub(_spaced, turn["content"])} for turn in chat]
        prompt = self.tokenizer.apply_chat_template(
            defused, add_generation_prompt=True, return_dict=False, enable_thinking=False
        )
        return cast(list[int], prompt) + self.tokenizer.encode(lead_in, add_special_tokens=False)

    @contextmanager
    def _outside_zero3(self) -> Iterator[None]:
        """Under ZeRO-3, transformers shards each model that it loads, and would wait for ranks that load none."""
        if not deepspeed.is_deepspeed_zero3_enabled():
            yield
            return
        # transformers gives out the settings but not their holder, and keeps only a weak reference to the next.
        self._zero3 = HfDeepSpeedConfig(deepspeed.deepspeed_config())
        self._zero3.config = deepspeed.deepspeed_config()  # not a copy, since the trainer has yet to fill in "auto"
        deepspeed.unset_hf_deepspeed_config()
        try:
            yield
        finally:
            deepspeed.set_hf_deepspeed_config(self._zero3)


def _spaced(token: re.Match[str]) -> str:
    return f"{token[0][:1]} {token[0][1:]}"


def _turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}
