"""Batched greedy generation that stops computing each row once it has ended.

transformers' continuous batching does that too, but reseeds torch's global generator from its thread, which would
change the student's dropout, and sizes its cache from the memory that the student has yet to use.
"""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from transformers import Cache, PreTrainedTokenizerBase

from srt.data.sample import Tokens
from srt.models import Generation, Model


def generate_shrinking(
    model: Model,
    tokenizer: PreTrainedTokenizerBase,
    prompts: Sequence[Sequence[int]],
    limits: Sequence[int],
    give_up: Callable[[Tokens], bool],
) -> list[Generation]:
    """Continue each prompt by up to its limit. `give_up` sees each one's new tokens."""
    configured = model.generation_config.eos_token_id
    ends = {tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])} - {None}
    rows = [torch.tensor(prompt) for prompt in prompts]
    ids, mask = (
        torch.nn.utils.rnn.pad_sequence(each, batch_first=True, padding_side="left").to(model.device)
        for each in (rows, [torch.ones_like(row) for row in rows])
    )
    start, running = ids.shape[1], list(range(len(prompts)))
    cached: dict[str, Cache] = {}
    ended: dict[int, Generation] = {}

    def any_has_ended(so_far: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        for place, new in zip(running, so_far[:, start:].tolist(), strict=True):
            finished = new[-1] in ends
            if finished or len(new) >= limits[place] or give_up(tuple(new)):
                said = new[:-1] if finished else new
                ended[place] = Generation(str(tokenizer.decode(said, skip_special_tokens=True)), len(said), finished)
        return torch.full((len(running),), not ended.keys().isdisjoint(running), device=so_far.device)

    while True:
        output = cast(Any, model).generate(  # `generate` comes from a mixin that `Model` doesn't declare
            input_ids=ids,
            attention_mask=mask,
            max_new_tokens=max(limits) - (ids.shape[1] - start),
            do_sample=False,
            use_cache=True,
            eos_token_id=sorted(ends),
            pad_token_id=min(ends),
            stopping_criteria=[any_has_ended],
            return_dict_in_generate=True,
            synced_gpus=False,  # under ZeRO-3 the default would wait for the other ranks
            **cached,
        )
        staying = [row for row, place in enumerate(running) if place not in ended]
        if not staying:
            return [ended[place] for place in range(len(prompts))]
        running, ids = [running[row] for row in staying], output.sequences[staying]
        mask = torch.nn.functional.pad(mask[staying], (0, ids.shape[1] - mask.shape[1]), value=1)
        # The cache goes back in under the name that it came out with, which differs between releases.
        cached = {name: value for name, value in output.items() if isinstance(value, Cache)}
        for cache in cached.values():
            cache.reorder_cache(cast(torch.LongTensor, torch.tensor(staying, device=ids.device)))
