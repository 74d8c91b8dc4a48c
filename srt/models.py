"""Loading a model, borrowing one that is in training, and batched generation."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import PeftConfig, PeftModel
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import find_adapter_config_file


def load_model(name: str, dtype: str = "auto") -> Any:
    """A model or a LoRA adapter, from a folder or the Hub, on the best device."""
    is_adapter = _is_adapter(name)
    base = PeftConfig.from_pretrained(name).base_model_name_or_path if is_adapter else name
    model = AutoModelForCausalLM.from_pretrained(base, dtype=dtype)
    if is_adapter:
        model = PeftModel.from_pretrained(model, name)
    return model.to(torch.accelerator.current_accelerator(check_available=True) or "cpu").eval()


def load_tokenizer(name: str, **kwargs: Any) -> Any:
    if _is_adapter(name) and Path(name).is_dir() and not Path(name, "tokenizer_config.json").exists():
        name = PeftConfig.from_pretrained(name).base_model_name_or_path
    return AutoTokenizer.from_pretrained(name, **kwargs)


def _is_adapter(name: str) -> bool:
    return find_adapter_config_file(name) is not None


def causal_lm(model: Any) -> Any:
    """The transformers model inside any adapter."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def context_length(model: Any) -> int | None:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


def is_sharded(model: torch.nn.Module) -> bool:
    """Whether a forward pass needs every rank: FSDP, or DeepSpeed ZeRO-3."""
    return any(isinstance(module, FSDPModule | FullyShardedDataParallel) for module in model.modules()) or any(
        hasattr(parameter, "ds_id") for parameter in model.parameters()
    )


def keep_4bit_trainable(model: torch.nn.Module) -> None:
    """On some CPUs, one eval-mode pass makes bitsandbytes repack its weights into a form with no backward."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            vars(module)["support_avx512bf16_for_cpu"] = False


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Eval mode, after which each module gets back its own mode."""
    training = [vars(module) for module in model.modules() if module.training]
    for attributes in training:
        attributes["training"] = False
    try:
        yield
    finally:
        for attributes in training:
            attributes["training"] = True


class Generation(NamedTuple):
    text: str
    tokens: int
    finished: bool


def generate(
    model: Any,
    tokenizer: Any,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    give_up: Callable[[tuple[int, ...]], bool] = lambda _: False,
) -> list[Generation]:
    """Continue a batch of prompts greedily, which draws no random numbers. `give_up` sees each one's new tokens."""
    configured = model.generation_config.eos_token_id
    ends = {tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])} - {None}
    rows = [torch.tensor(prompt) for prompt in prompts]
    ids, mask = (
        torch.nn.utils.rnn.pad_sequence(each, batch_first=True, padding_side="left").to(model.device)
        for each in (rows, [torch.ones_like(row) for row in rows])
    )

    def given_up(so_far: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return torch.tensor([give_up(tuple(row)) for row in so_far[:, ids.shape[1] :].tolist()], device=ids.device)

    with evaluating(model):
        outputs = model.generate(
            input_ids=ids,
            attention_mask=mask,
            max_new_tokens=max_new_tokens,
            do_sample=False,
            use_cache=True,
            eos_token_id=sorted(ends),
            pad_token_id=min(ends),
            stopping_criteria=[given_up],
        )
    generations = []
    for output in outputs[:, ids.shape[1] :].tolist():
        new = tuple(takewhile(lambda token: token not in ends, output))
        text = tokenizer.decode(new, skip_special_tokens=True)
        generations.append(Generation(text, len(new), finished=len(new) < len(output) and not give_up(new)))
    return generations
