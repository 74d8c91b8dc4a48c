"""A model's answers, in the prompt format that it was trained with."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from tqdm import tqdm

from srt.data.sample import Message
from srt.data.template import plain_template
from srt.digest import digest
from srt.models import context_length, fold_adapter, generate, load_model, load_tokenizer
from srt.reflection.protocol import Reply
from srt.reflection.store import Store

Prompt = str | list[Message]  # a text is continued as it is


class Answerer:
    """Answers are stored batch by batch in `progress`, which is removed once the work has ended well."""

    def __init__(
        self,
        name: str,
        dtype: str,
        progress: Path,
        max_new_tokens: int,
        batch_size: int,
        *,
        template: str | None = None,
        load_in_4bit: bool = False,
    ) -> None:
        if template is not None and "{instruction}" not in template:
            raise ValueError("--prompt_template must hold {instruction}.")
        self.progress, self.template = progress, template
        self.max_new_tokens, self.batch_size = max_new_tokens, batch_size
        self.tokenizer, self.model = load_tokenizer(name), load_model(name, dtype, load_in_4bit=load_in_4bit)
        if not getattr(self.model, "is_quantized", False):
            self.model = fold_adapter(self.model)  # faster, and rounded just as `srt merge` will round it
        self.context = context_length(self.model) or 1 << 30
        saved = sorted(path.stat().st_mtime_ns for path in Path(name).glob("*.safetensors"))  # it may be retrained
        self.identity = [name, saved, dtype, max_new_tokens, *(["nf4"] if load_in_4bit else [])]
        self.store = Store(progress, "generate")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type | None, *_: object) -> None:
        self.store.close()
        if failure is None:
            self.progress.unlink()

    def answer(self, prompts: Sequence[Prompt]) -> list[str]:
        inputs = [self._ids(prompt) for prompt in prompts]
        for place, ids in enumerate(inputs):
            if not 0 < len(ids) < self.context:
                raise ValueError(f"Row {place} has {len(ids):,} tokens, and the model reads 1 to {self.context - 1:,}.")
        keys = [digest([self.identity, ids]) for ids in inputs]
        missing = {key: ids for key, ids in zip(keys, inputs, strict=True) if self.store.reply(key) is None}
        waiting = sorted(missing, key=lambda key: -len(missing[key]))  # like lengths share a batch
        with tqdm(total=len(waiting), desc="Answering", unit=" rows") as progress:
            while waiting:
                room = self._room(missing[waiting[0]])
                batch = [key for key in waiting[: self.batch_size] if self._room(missing[key]) == room]
                generations = generate(self.model, self.tokenizer, [missing[key] for key in batch], room)
                for key, generation in zip(batch, generations, strict=True):
                    self.store.save_reply(key, Reply(generation.text.strip(), tokens=generation.tokens))
                del waiting[: len(batch)]
                progress.update(len(batch))
        return [(self.store.reply(key) or Reply()).text for key in keys]

    def _room(self, ids: Sequence[int]) -> int:
        return min(self.max_new_tokens, self.context - len(ids))

    def _ids(self, prompt: Prompt) -> list[int]:
        if self.template and not isinstance(prompt, str):
            prompt = "".join(
                self.template.replace("{instruction}", turn["content"])
                if turn["role"] == "user"
                else turn["content"] + "\n\n"
                for turn in prompt
            )
        if isinstance(prompt, str):
            return self.tokenizer(prompt, verbose=False)["input_ids"]
        template = None if self.tokenizer.chat_template else plain_template(self.tokenizer)
        chat: list[Any] = prompt  # transformers declares less than it takes
        text = self.tokenizer.apply_chat_template(
            chat, chat_template=template, add_generation_prompt=True, tokenize=False
        )
        return self.tokenizer.encode(str(text), add_special_tokens=False, verbose=False)
