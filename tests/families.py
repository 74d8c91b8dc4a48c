"""Tiny random models of the families that people train, each with its real chat template."""

from pathlib import Path
from typing import NamedTuple

import torch
import transformers
import trl
from helpers import tokenizer
from transformers import AutoConfig

TEXT = {"vocab_size": 576, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 2048}
TEXT |= {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None, "initializer_range": 0.2}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 28, "patch_size": 14}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 2}
HYBRID |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "head_dim": 32}
HYBRID |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}


class Family(NamedTuple):
    architecture: str
    config: dict
    template: str
    special_tokens: list[str]  # the first closes the assistant's turn


CHATML = ["<|im_end|>", "<think>", "</think>"]
FAMILIES = {
    "llama3": Family("LlamaForCausalLM", TEXT, "llama3_2", ["<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"]),
    "qwen2.5": Family("Qwen2ForCausalLM", TEXT, "qwen2_5", CHATML),
    "qwen3": Family("Qwen3ForCausalLM", TEXT, "qwen3", CHATML),
    "qwen3.5": Family(
        "Qwen3_5ForConditionalGeneration",
        {"text_config": TEXT | HYBRID, "vision_config": QWEN_VISION},
        "qwen3_5_nothink",
        CHATML,
    ),
    "gemma3": Family(
        "Gemma3ForConditionalGeneration",
        {"text_config": TEXT | {"sliding_window": 8}, "vision_config": VISION, "mm_tokens_per_image": 4},
        "gemma3",
        ["<end_of_turn>", "<start_of_turn>"],
    ),
    "mistral3": Family(
        "Mistral3ForConditionalGeneration",
        {"text_config": TEXT | {"model_type": "mistral"}, "vision_config": VISION | {"model_type": "pixtral"}},
        "mistral_medium_3_5",
        ["</s>", "[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"],
    ),
    "gpt-oss": Family(
        "GptOssForCausalLM",
        TEXT | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 8},
        "gptoss",
        ["<|return|>", "<|start|>", "<|end|>", "<|message|>", "<|channel|>"],
    ),
    "qwen3-moe": Family(
        "Qwen3MoeForCausalLM",
        TEXT | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
        "qwen3",
        CHATML,
    ),
}


def template_path(name):
    return Path(trl.__file__).parent / "chat_templates" / f"{FAMILIES[name].template}.jinja"


def save_family(name, folder):
    """A base model, which like Qwen2.5's doesn't yet stop where its template ends a turn."""
    family = FAMILIES[name]
    architecture = getattr(transformers, family.architecture)
    torch.manual_seed(0)
    architecture(AutoConfig.for_model(architecture.config_class.model_type, **family.config)).save_pretrained(folder)
    words = tokenizer(bos=False, chat_template=template_path(name).read_text())
    words.add_special_tokens({"bos_token": "<s>", "extra_special_tokens": family.special_tokens})
    words.save_pretrained(folder)
    return str(folder)
