"""What the recipes share. A recipe is a set of defaults, which `--config FILE.yaml` and flags override."""

import os
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from trl import ModelConfig, ScriptArguments, SFTTrainer, TrlParser, get_peft_config, get_quantization_config

from srt.config import SRTConfig
from srt.console import say
from srt.data.files import load_data, preview
from srt.data.forms import Pair, detect_form
from srt.extras import require
from srt.options import option
from srt.trainer import SRTTrainer

# The paper's batch, epochs, length and warm-up, as 4-bit LoRA on one 24 GB GPU.
QLORA = {
    "load_in_4bit": True,
    "bnb_4bit_quant_type": "nf4",
    "use_peft": True,
    "lora_target_modules": ["all-linear"],
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 32,
    "num_train_epochs": 3,
    "max_length": 2048,
    "learning_rate": 2e-4,
    "lr_scheduler_type": "cosine",
    "warmup_steps": 0.03,
    "logging_steps": 1,
    "save_steps": 50,
    "save_total_limit": 2,
    "report_to": "wandb",
    "keep_ratio": 0.5,
    "reflect_on": ["misaligned", "outranked", "too_easy"],
}


@dataclass
class RecipeArguments(ScriptArguments):
    baseline: bool = option(False, "Train on every row with no curation, for comparison.")


def run(**defaults: Any) -> None:
    parser = TrlParser((RecipeArguments, SRTConfig, ModelConfig))
    parser.set_defaults(**QLORA | _hardware_defaults() | defaults)
    try:
        script, args, model = parser.parse_args_and_config()
        if args.device.type == "cpu" and model.model_name_or_path == defaults["model_name_or_path"]:
            raise ValueError(
                f"{model.model_name_or_path} needs a GPU, and there is none. Run `make demo`, or pass a small model: "
                "--model_name_or_path HuggingFaceTB/SmolLM2-135M"
            )
        trainer = _trainer(script, args, model)
    except (ValueError, FileNotFoundError, ConnectionError, ModuleNotFoundError) as error:
        sys.exit(f"[srt] {error}")

    train = partial(SFTTrainer.train, trainer) if script.baseline else trainer.train
    resume = args.resume_from_checkpoint
    train(resume_from_checkpoint=True if str(resume).lower() == "true" else resume)
    trainer.save_model()
    say(f"The model is in {args.output_dir}.")
    trainer.end()


def _hardware_defaults() -> dict[str, Any]:
    on_cpu = not torch.accelerator.is_available()
    half = not on_cpu or torch.ops.mkldnn._is_mkldnn_bf16_supported()  # emulated bf16 is many times slower than fp32
    if on_cpu:  # `accelerate launch` leaves each process one thread
        torch.set_num_threads(max(1, (torch._utils.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
    dtype = "bfloat16" if half else "float32"
    return {"use_cpu": on_cpu, "bf16": half, "dtype": dtype, "activation_checkpointing": not on_cpu}


def _trainer(script: RecipeArguments, args: SRTConfig, model: ModelConfig) -> SRTTrainer:
    if model.load_in_4bit and (model.load_in_8bit or not model.use_peft):
        raise ValueError("For 8-bit weights or full fine-tuning, also pass `--load_in_4bit false`.")
    if model.load_in_4bit or model.load_in_8bit:
        require("bitsandbytes", "A quantized model")
    if script.baseline:
        args.teacher_model = args.teacher_base_url = None
    if "wandb" in args.report_to:
        _log_offline_without_a_login(Path(args.output_dir))
    args.model_init_kwargs = {
        "revision": model.model_revision,
        "attn_implementation": model.attn_implementation,
        "dtype": model.dtype,
    } | (args.model_init_kwargs or {})
    return SRTTrainer(
        model.model_name_or_path,
        args,
        train_dataset=_data(script, args, script.dataset_train_split),
        eval_dataset=None if args.eval_strategy == "no" else _data(script, args, script.dataset_test_split),
        quantization_config=get_quantization_config(model),
        peft_config=get_peft_config(model),
    )


def _data(script: RecipeArguments, args: SRTConfig, split: str) -> Any:
    if split != script.dataset_train_split and Path(script.dataset_name).is_file():
        raise ValueError(f"{script.dataset_name} is one file, with no {split!r} split to evaluate on.")
    data = load_data(script.dataset_name, args, split, name=script.dataset_config, streaming=script.dataset_streaming)
    rows = preview(data)
    form = detect_form(rows, args)
    # Alpaca's `text` repeats its other columns, and training on it would put the loss on the prompt too.
    repeats = (
        "text" in rows[0] and type(form) is Pair and "text" not in vars(form).values() and not args.response_marker
    )
    return data.remove_columns("text") if repeats else data


def _log_offline_without_a_login(output_dir: Path) -> None:
    require("wandb", "Logging to Weights & Biases (or pass `--report_to none`)")
    import wandb

    output_dir.mkdir(parents=True, exist_ok=True)
    folder = os.environ.setdefault("WANDB_DIR", str(output_dir))
    os.environ.setdefault("WANDB_PROJECT", "srt")
    if wandb.setup().settings.mode == "online" and not wandb.login(prompt=False, verify=False):
        wandb.setup(wandb.Settings(mode="offline"))
        say(f"No W&B login, so the run is logged offline. To upload it: wandb sync {folder}/wandb/offline-*")
