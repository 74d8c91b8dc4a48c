"""A teacher that is a transformers model in this process."""

from collections.abc import Sequence
from threading import Event

import torch

from srt.models import Generation, context_length, generate, load_model, load_tokenizer
from srt.options import TeacherOptions
from srt.reflection.protocol import ANSWERED, FAILED, Question, Reply

_END = "[End]"
_CRITIQUE_SHARE = 16  # of the tokens; small models ramble, and the critique is not kept


class LocalBackend:
    """Small models rarely keep to a layout, so each tag is written for them and they only fill in what follows."""

    workers = 1
    seconds_to_stop = 60.0

    def __init__(self, options: TeacherOptions) -> None:
        self.name = options.teacher_model or ""
        self.batch_size, self.max_tokens = options.teacher_concurrency, options.teacher_max_tokens
        self.description = f"{self.name}, on this machine"
        self.tokenizer = load_tokenizer(self.name)
        if not self.tokenizer.chat_template:
            raise ValueError(f"The teacher {self.name} has no chat template. Name an instruction-tuned model.")
        with torch.random.fork_rng():
            self.model = load_model(self.name)

    def cache_key(self, question: Question) -> list:
        return ["local", self.name, self.max_tokens, question.text]

    def answer(self, questions: Sequence[Question], stop: Event) -> list[Reply]:
        prompts = [self._prompt(question.text) for question in questions]
        room = (context_length(self.model) or 1 << 30) - self.max_tokens
        replies = [
            Reply(status=ANSWERED if len(prompt) < room else "cut_off", tokens=len(prompt)) for prompt in prompts
        ]

        def extend(places: list[int], tokens: int, ends: list[str]) -> list[Generation]:
            written = self.tokenizer([replies[place].text for place in places], add_special_tokens=False)["input_ids"]
            inputs = [prompts[place] + ids for place, ids in zip(places, written, strict=True)]
            generations = generate(self.model, self.tokenizer, inputs, max(1, tokens), stop, stop_strings=ends)
            for place, generation in zip(places, generations, strict=True):
                text = min((generation.text.partition(end)[0] for end in ends), key=len)
                replies[place].text += text.rstrip()
                replies[place].tokens += generation.tokens
            return generations

        fitting = [place for place, reply in enumerate(replies) if reply.status == ANSWERED]
        if fitting:
            for place in fitting:
                replies[place].text = "Review:"
            extend(fitting, self.max_tokens // _CRITIQUE_SHARE, ["[", "\n\n"])
        # Tags are counted from the last, so that the long answers of all questions share a batch.
        for from_end in range(max(len(question.tags) for question in questions), 0, -1):
            places = [place for place in fitting if len(questions[place].tags) >= from_end]
            for place in places:
                replies[place].text += f"\n\n{questions[place].tags[-from_end]}"
            tokens = self.max_tokens * 3 // 4 if from_end == 1 else self.max_tokens // 8
            ends = [_END] if from_end == 1 else [_END, "[New", "\n\n"]
            for place, generation in zip(places, extend(places, tokens, ends) if places else [], strict=True):
                replies[place].text += f" {_END}"
                if not (generation.finished or any(end in generation.text for end in ends)):
                    replies[place].status = "cut_off"
        return [Reply("The run ended first.", FAILED) if stop.is_set() else reply for reply in replies]

    def _prompt(self, text: str) -> list[int]:
        return self.tokenizer.apply_chat_template(
            [{"role": "user", "content": text}],
            add_generation_prompt=True,
            return_dict=False,
            enable_thinking=False,
            sanitize_control_tokens=True,
        )
