"""A teacher that is a transformers model in this process."""

from collections.abc import Sequence
from threading import Event

import torch

from srt.data.sample import Message, Tokens
from srt.models import Generation, context_length, generate, load_model, load_tokenizer
from srt.options import TeacherOptions
from srt.reflection.prompts import first_section
from srt.reflection.protocol import ANSWERED, FAILED, Question, Reply, Verdict
from srt.scoring.degenerate import is_loop

_CRITIQUE_SHARE = 16  # of the tokens; small models ramble, and the critique is not kept


class LocalBackend:
    """Small models rarely keep to a layout, so each part of a reply is asked for in a turn of its own."""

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
        chats = [[_turn("user", question.text)] for question in questions]
        room = (context_length(self.model) or 1 << 30) - self.max_tokens
        replies = [Reply(status=ANSWERED if len(self._ids(chat)) * 2 < room else Verdict.CUT_OFF) for chat in chats]

        def give_up(tokens: Tokens) -> bool:  # a reply that is stuck in a loop would hold up its whole batch
            return stop.is_set() or (len(tokens) > 64 and is_loop(tokens))

        def respond(lead_ins: dict[int, str], tokens: int) -> list[Generation]:
            prompts = [self._ids(chats[place], lead_in) for place, lead_in in lead_ins.items()]
            generations = generate(self.model, self.tokenizer, prompts, max(1, tokens), give_up) if prompts else []
            for place, prompt, generation in zip(lead_ins, prompts, generations, strict=True):
                chats[place].append(_turn("assistant", (lead_ins[place] + generation.text).strip()))
                replies[place].tokens += len(prompt) + generation.tokens
            return generations

        fitting = [place for place, reply in enumerate(replies) if reply.status == ANSWERED]
        respond({place: questions[place].lead_in for place in fitting}, self.max_tokens // _CRITIQUE_SHARE)
        said: dict[int, str] = {}
        # Parts are counted from the last, so that the long answers of all questions share a batch.
        for from_end in range(max(len(question.parts) for question in questions), 0, -1):
            parts = {
                place: questions[place].parts[-from_end] for place in fitting if len(questions[place].parts) >= from_end
            }
            for place, part in parts.items():
                chats[place] = [*(chats[place] if part.request else []), _turn("user", part.request or said[place])]
            tokens = self.max_tokens * 3 // 4 if from_end == 1 else self.max_tokens * 3 // 16
            generations = respond({place: part.lead_in for place, part in parts.items()}, tokens)
            for (place, part), generation in zip(parts.items(), generations, strict=True):
                said[place], ran_on = first_section(generation.text) if from_end > 1 else (generation.text.strip(), "")
                replies[place].text += f"{part.tag} {said[place]} [End]\n"
                if not (generation.finished or ran_on):
                    replies[place].status = Verdict.CUT_OFF
        return [Reply("The run ended first.", FAILED) if stop.is_set() else reply for reply in replies]

    def _ids(self, chat: list[Message], lead_in: str = "") -> list[int]:
        prompt = self.tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_dict=False, enable_thinking=False, sanitize_control_tokens=True
        )
        return prompt + self.tokenizer.encode(lead_in, add_special_tokens=False)


def _turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}
