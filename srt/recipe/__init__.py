"""What the recipes share. A recipe is a set of defaults, which `--config FILE.yaml` and flags override."""

import os
import sys
from pathlib import Path
from typing import Any

from trl import ModelConfig, get_peft_config, get_quantization_config

from srt.config import SRTConfig
from srt.console import say
from srt.extras import require
from srt.recipe import hardware
from srt.recipe.baseline import Baseline, check_comparable
from srt.recipe.data import Splits, load_splits
from srt.recipe.settings import fit_to_teacher_budget, logs_to_wandb, parse
from srt.trainer import SRTTrainer


def run(**defaults: Any) -> None:
    hardware.use_every_core()
    try:
        script, args, model = parse(defaults)
        output_dir = Path(str(args.output_dir))
        _check_model(model, args, defaults["model_name_or_path"])
        if script.compare_baseline:
            check_comparable(script, args)
        data = load_splits(script, args)
        fit_to_teacher_budget(script, args, data.train)
        if logs_to_wandb(args):
            _log_offline_without_a_login(output_dir)
        trainer = _trainer(args, model, data)
    except (ValueError, FileNotFoundError, ConnectionError, ModuleNotFoundError) as error:
        sys.exit(f"[srt] {error}")

    if trainer.is_world_process_zero():
        data.save_held_out(output_dir)
    resume = args.resume_from_checkpoint
    _train(trainer, True if str(resume).lower() == "true" else resume)
    accelerator, steps = trainer.accelerator, trainer.state.global_step
    was_preempted = args.enable_jit_checkpoint and steps < trainer.state.max_steps
    if was_preempted or not script.compare_baseline:
        accelerator.end_training()
        return

    del trainer
    accelerator.free_memory()
    baseline = Baseline(args, steps)
    trainer = _trainer(baseline.args, model, data)
    _train(trainer, baseline.begin())
    accelerator = trainer.accelerator
    del trainer
    accelerator.free_memory()
    accelerator.end_training()  # or the other ranks would time out while the main one compares
    if accelerator.is_main_process:
        baseline.compare(model, data)


def _check_model(model: ModelConfig, args: SRTConfig, default: str) -> None:
    if args.device.type == "cpu" and model.model_name_or_path == default:
        raise ValueError(
            f"{default} needs a GPU, and there is none. Run `make demo`, or pass a small model: "
            "--model_name_or_path HuggingFaceTB/SmolLM2-135M"
        )
    if model.load_in_4bit and (model.load_in_8bit or not model.use_peft):
        raise ValueError("For 8-bit weights or full fine-tuning, also pass `--load_in_4bit false`.")
    if model.load_in_4bit or model.load_in_8bit:
        require("bitsandbytes", "A quantized model")


def _trainer(args: SRTConfig, model: ModelConfig, data: Splits) -> SRTTrainer:
    loading = {"revision": model.model_revision, "attn_implementation": model.attn_implementation, "dtype": model.dtype}
    args.model_init_kwargs = loading | (args.model_init_kwargs if isinstance(args.model_init_kwargs, dict) else {})
    trainer = SRTTrainer(
        str(model.model_name_or_path),
        args,
        train_dataset=data.train,
        eval_dataset=data.evaluation,
        quantization_config=get_quantization_config(model),
        peft_config=get_peft_config(model),
    )
    if args.fp16 and trainer.model is not None:
        hardware.train_in_float32(trainer.model)
    return trainer


def _train(trainer: SRTTrainer, resume: str | bool | None) -> None:
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model()
    trainer.save_state()  # it has the evaluation losses
    say(f"The model is in {trainer.args.output_dir}.")


def _log_offline_without_a_login(output_dir: Path) -> None:
    require("wandb", "Logging to Weights & Biases (or pass `--report_to none`)")
    import wandb

    output_dir.mkdir(parents=True, exist_ok=True)
    folder = os.environ.setdefault("WANDB_DIR", str(output_dir))
    os.environ.setdefault("WANDB_PROJECT", "srt")
    if wandb.setup().settings.mode == "online" and not wandb.login(prompt=False, verify=False):
        wandb.setup(wandb.Settings(mode="offline"))
        say(f"No W&B login, so the run is logged offline. To upload it: wandb sync {folder}/wandb/offline-*")
