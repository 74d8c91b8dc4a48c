"""Loading a model, borrowing one that is in training, and batched generation."""

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, cast

import torch
import transformers
from jinja2 import TemplateError
from peft import PeftConfig, PeftModel, get_peft_model, load_peft_weights
from peft.tuners.tuners_utils import BaseTunerLayer
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoProcessor,
    AutoTokenizer,
    BitsAndBytesConfig,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    ProcessorMixin,
)
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME, find_adapter_config_file
from trl.trainer.utils import create_model_from_path

from srt.devices import cpu_has_bf16
from srt.extras import require
from srt.upstream import is_partitioned

Model: TypeAlias = PreTrainedModel | PeftModel


def load_model(
    name: str,
    dtype: str = "auto",
    *,
    device: str | torch.device | None = None,
    load_in_4bit: bool = False,
    dequantize: bool = False,
) -> Model:
    """A model or a LoRA adapter, from a folder or the Hub, in eval mode.

    `device` defaults to the best one. `dequantize` unpacks weights that were published quantized, to be saved again.
    """
    device = torch.device(device or torch.accelerator.current_accelerator(check_available=True) or "cpu")
    if dtype == "auto" and device.type == "cpu" and not (dequantize or cpu_has_bf16()):
        dtype = "float32"
    settings: dict[str, Any] = {"dtype": dtype, "device_map": {"": device}}
    adapter = adapter_config(name)
    base, revision = (str(adapter.base_model_name_or_path), adapter.revision) if adapter else (name, None)
    config = AutoConfig.from_pretrained(base, revision=revision)
    if load_in_4bit:
        settings["quantization_config"] = _nf4(config.dtype if dtype == "auto" else dtype)
    for architecture in _architectures(config):
        if adapter or dequantize:  # as TRL loads a model to train it, which unpacks FP8 and MXFP4
            model = create_model_from_path(base, architecture, revision=revision, **settings)
        else:
            model = architecture.from_pretrained(base, revision=revision, **settings)
        if dequantize and getattr(model, "is_quantized", False):
            model = model.dequantize()
        if adapter is None:
            return model.eval()
        if (adapted := _adapted(model, copy.deepcopy(adapter), name)) is not None:
            return adapted.eval()
        del model  # to make room for the next
    raise ValueError(
        f"The adapter {name} doesn't match the layers of {base}, so it would have no effect on them. "
        "Check `base_model_name_or_path` in its adapter_config.json."
    )


def adapter_config(name: str) -> PeftConfig | None:
    if find_adapter_config_file(name):
        return PeftConfig.from_pretrained(name)
    if not Path(name, CONFIG_NAME).exists() and (checkpoints := list(Path(name).glob("checkpoint-*"))):
        latest = max(checkpoints, key=lambda path: path.stat().st_mtime)
        raise FileNotFoundError(f"{name} holds no final model. Finish the run, or name a checkpoint, such as {latest}.")
    return None


def _nf4(compute_dtype: str | torch.dtype | None) -> BitsAndBytesConfig:
    require("bitsandbytes", "A 4-bit model")
    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=compute_dtype)


def _architectures(config: PreTrainedConfig) -> list[Any]:
    """The classes that may have been trained: the checkpoint's own, as TRL loads it, then its language model alone."""
    own = getattr(transformers, (config.architectures or [""])[0], None)
    if own is None or not own.can_generate():
        return [AutoModelForCausalLM]
    return list(dict.fromkeys([own, MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), own)]))


def _adapted(base: PreTrainedModel, config: PeftConfig, name: str) -> PeftModel | None:
    """None unless the adapter's weights and the layers match one for one. PEFT itself would only warn."""
    _make_room_for_added_tokens(base, name)
    config.inference_mode = True
    try:
        model = get_peft_model(base, config)
    except ValueError:  # none of its target modules is there
        return None
    with warnings.catch_warnings(action="ignore"):
        outcome = model.load_adapter(name, model.active_adapter, torch_device=str(base.device))
    if outcome.missing_keys or outcome.unexpected_keys:
        return None
    with suppress(OSError):  # the adapter came without stop tokens
        base.generation_config.eos_token_id = GenerationConfig.from_pretrained(name).eos_token_id
    return model


def _make_room_for_added_tokens(base: PreTrainedModel, adapter: str) -> None:
    """An adapter that was trained with a larger vocabulary holds the whole embedding."""
    embedding = base.get_input_embeddings()
    path = next(path for path, module in base.named_modules() if module is embedding)
    for key, weight in load_peft_weights(adapter, device="cpu").items():
        if f".{path}." in key and key.endswith(".weight") and len(weight) != embedding.num_embeddings:
            base.resize_token_embeddings(len(weight), mean_resizing=False)
            return


def load_tokenizer(name: str, **kwargs: Any) -> PreTrainedTokenizerBase:
    """A model's tokenizer. An adapter that was saved without one gets its base model's."""
    adapter = adapter_config(name)
    if adapter and Path(name).is_dir() and not Path(name, "tokenizer_config.json").exists():
        name = str(adapter.base_model_name_or_path)
    tokenizer = AutoTokenizer.from_pretrained(name, **kwargs)
    if tokenizer.chat_template is None:  # a multimodal model may keep its template with its processor alone
        with suppress(OSError):
            tokenizer.chat_template = ProcessorMixin.get_processor_dict(name, **kwargs)[0].get("chat_template")
    return tokenizer


def load_processor(name: str, **kwargs: Any) -> PreTrainedTokenizerBase | ProcessorMixin:
    """What to train with. A multimodal model gets its processor, so that what is saved can still read images."""
    tokenizer = load_tokenizer(name, **kwargs)
    try:
        processor = AutoProcessor.from_pretrained(name, **kwargs)
    except (ImportError, OSError, ValueError):  # text needs neither the processor's files nor torchvision
        return tokenizer
    if not isinstance(processor, ProcessorMixin):
        return tokenizer
    processor.tokenizer.chat_template = processor.chat_template = tokenizer.chat_template
    return processor


def stop_tokens(model: Model, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Every token that ends an answer: the model's own, the tokenizer's, and the one that closes a turn."""
    configured = model.generation_config.eos_token_id
    own = configured if isinstance(configured, list) else [configured]
    ends = dict.fromkeys([*own, tokenizer.eos_token_id, _end_of_turn(tokenizer)])
    return [token for token in ends if token is not None]


def _end_of_turn(tokenizer: PreTrainedTokenizerBase) -> int | None:
    answer = "The last word"
    try:
        chat = [{"role": "user", "content": "Speak"}, {"role": "assistant", "content": answer}]
        _, found, ending = str(tokenizer.apply_chat_template(chat, tokenize=False)).rpartition(answer)
    except (TemplateError, ValueError):  # there is no template, or it wants more than a plain exchange
        return None
    ids = tokenizer.encode(ending.strip(), add_special_tokens=False)
    return ids[0] if found and ids and ids[0] in tokenizer.added_tokens_decoder else None


def save_stop_tokens(model: Model, tokenizer: PreTrainedTokenizerBase, folder: str | Path) -> None:
    """PEFT saves no generation config, so an adapter would talk past the end of its turn."""
    config = copy.deepcopy(model.generation_config)
    config.eos_token_id = stop_tokens(model, tokenizer)
    # `save_pretrained` refuses sampling settings that many published models have.
    config.to_json_file(Path(folder, GENERATION_CONFIG_NAME))


def has_unused_parameters(model: Model) -> bool:
    """Whether text leaves trainable parameters without a gradient, as it does those of a vision tower."""
    whole = causal_lm(model)
    if whole.config.get_text_config() is whole.config:
        return False
    used = {each for part in (whole.get_decoder(), whole.get_output_embeddings()) for each in part.parameters()}
    return any(each.requires_grad and each not in used for each in whole.parameters())


def causal_lm(model: Model) -> PreTrainedModel:
    """The transformers model inside any adapter."""
    return cast(PreTrainedModel, model.get_base_model()) if isinstance(model, PeftModel) else model


def fold_adapter(model: Model) -> PreTrainedModel:
    """The plain model, with any adapter added into its weights."""
    if not isinstance(model, PeftModel):
        return model
    head = model.get_output_embeddings()
    if any(isinstance(each, BaseTunerLayer) for each in (model.get_input_embeddings(), head)):
        # The two may share their weights, and each must get only its own change.
        layer = head.get_base_layer() if isinstance(head, BaseTunerLayer) else head
        layer.weight = torch.nn.Parameter(layer.get_parameter("weight").clone(), requires_grad=False)
    return model.merge_and_unload(safe_merge=True)


def context_length(model: Model) -> int | None:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


def is_sharded(model: torch.nn.Module) -> bool:
    """Whether a forward pass needs every rank: FSDP, or DeepSpeed ZeRO-3."""
    return any(isinstance(module, FSDPModule | FullyShardedDataParallel) for module in model.modules()) or any(
        is_partitioned(parameter) for parameter in model.parameters()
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
    model: Model,
    tokenizer: PreTrainedTokenizerBase,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    give_up: Callable[[tuple[int, ...]], bool] = lambda _: False,
) -> list[Generation]:
    """Continue a batch of prompts greedily, which draws no random numbers. `give_up` sees each one's new tokens."""
    ends = stop_tokens(model, tokenizer)
    rows = [torch.tensor(prompt) for prompt in prompts]
    ids, mask = (
        torch.nn.utils.rnn.pad_sequence(each, batch_first=True, padding_side="left").to(model.device)
        for each in (rows, [torch.ones_like(row) for row in rows])
    )

    def given_up(so_far: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        return torch.tensor([give_up(tuple(row)) for row in so_far[:, ids.shape[1] :].tolist()], device=ids.device)

    with evaluating(model):
        outputs = cast(Any, model).generate(  # PreTrainedModel doesn't declare it
            input_ids=ids,
            attention_mask=mask,
            max_new_tokens=max_new_tokens,
            do_sample=False,
            use_cache=True,
            eos_token_id=ends,
            pad_token_id=min(ends),
            stopping_criteria=[given_up],
        )
    generations = []
    for output in outputs[:, ids.shape[1] :].tolist():
        new = tuple(takewhile(lambda token: token not in ends, output))
        text = str(tokenizer.decode(list(new), skip_special_tokens=True))
        generations.append(Generation(text, len(new), finished=len(new) < len(output) and not give_up(new)))
    return generations
