"""A recipe's settings: the fixed defaults, and those that follow from the flags and the machine."""

import math
from argparse import SUPPRESS, Namespace
from dataclasses import asdict, dataclass, fields
from typing import Any

from datasets import Dataset
from trl import ModelConfig, ScriptArguments, TrlParser

from srt.config import SRTConfig
from srt.console import say
from srt.data.tables import Rows
from srt.options import ColumnOptions, CurationOptions, option
from srt.options.curation import Mode
from srt.recipe import hardware
from srt.recipe.hardware import Precision

Settings = dict[str, Any]

# The paper's batch, epochs, length and warm-up, as 4-bit LoRA on one 24 GB GPU.
GLOBAL_BATCH = 128
QLORA = {
    "load_in_4bit": True,
    "bnb_4bit_quant_type": "nf4",
    "use_peft": True,
    "lora_target_modules": ["all-linear"],
    "per_device_train_batch_size": 4,
    "per_device_eval_batch_size": 4,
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
    "drop_duplicates": True,
    "reflect_on": ["misaligned", "outranked", "too_easy"],
}

# The paper's small-data result is three epochs on about 1,000 accepted rewrites.
CALLS_PER_REWRITE = 2.5  # two a row, allowing for one row in five to be turned down
TEACHER = {"rewrite_share": 1.0, "teacher_max_calls": round(1000 * CALLS_PER_REWRITE)}

# transformers 5.23 renamed it, and ignores the old name where the new one is set.
_CHECKPOINTING = [
    name for name in ("activation_checkpointing", "gradient_checkpointing") if name in SRTConfig.__dataclass_fields__
]


@dataclass
class RecipeArguments(ScriptArguments):
    dataset_name: str = option("", "The rows to train on: a file, a saved data set or a Hub id.")
    baseline: bool = option(False, "Train on every row with no curation, for comparison.")
    compare_baseline: bool = option(False, "Then train with no curation for as many steps, and compare the two.")
    eval_file: str | None = option(None, "Rows to evaluate on: a file, a saved data set or a Hub id.")
    eval_size: float | None = option(None, "Hold out this share of the rows for evaluation, or from 1 this many.")
    rewrite_epochs: float | None = option(
        None,
        "End after this many passes over the rewrites that the budget buys. With a teacher it is 3, unless "
        "--max_steps or --num_train_epochs is given.",
    )


def parse(defaults: Settings) -> tuple[RecipeArguments, SRTConfig, ModelConfig]:
    script, args, model = _Parser(QLORA | defaults).parse_args_and_config()
    return script, args, model


class _Parser(TrlParser):
    """Fills in what neither a flag nor the config file has set, once it is known what they have."""

    def __init__(self, defaults: Settings) -> None:
        groups: list[Any] = [RecipeArguments, SRTConfig, ModelConfig]
        super().__init__(groups)
        names = [field.name for each in groups for field in fields(each) if field.init]
        self.defaults = {name: self.get_default(name) for name in names} | defaults
        self.recipe = defaults
        self.set_defaults_with_config(**dict.fromkeys(names, SUPPRESS))

    def parse_known_args(self, *args: Any, **kwargs: Any) -> tuple[Any, list[str]]:
        flags, unknown = super().parse_known_args(*args, **kwargs)
        return Namespace(**self.defaults | complete(vars(flags), self.recipe)), unknown

    def format_help(self) -> str:
        self.set_defaults(**self.defaults)
        return super().format_help()


def complete(given: Settings, recipe: Settings) -> Settings:
    """The recipe's defaults, under those that follow from what was given, under what was given."""
    chosen = recipe | given
    settings = recipe | _device(chosen) | _batch(given, chosen) | _teacher(given, chosen) | _evaluation(chosen) | given
    return settings | uncurated() if chosen.get("baseline") else settings


def logs_to_wandb(args: SRTConfig) -> bool:
    return "wandb" in (args.report_to or ())


def uncurated() -> Settings:
    """The options that train on every row as it is."""
    options = asdict(CurationOptions(curation_mode=Mode.OFF.value))
    return {name: value for name, value in options.items() if name not in ColumnOptions.__dataclass_fields__}


def _device(chosen: Settings) -> Settings:
    on_cpu = chosen.get("use_cpu") or not hardware.has_accelerator()
    precision = _precision(chosen, on_cpu)
    # fp16 can't update weights that are kept in fp16.
    weights = Precision.FP32 if precision is Precision.FP16 and not chosen.get("use_peft") else precision
    device = {"use_cpu": on_cpu, "bf16": precision is Precision.BF16, "fp16": precision is Precision.FP16}
    device["dtype"] = weights.value
    if not any(name in chosen for name in _CHECKPOINTING):
        device[_CHECKPOINTING[0]] = not on_cpu
    return {name: value for name, value in device.items() if name not in chosen}


def _precision(chosen: Settings, on_cpu: bool) -> Precision:
    asked = {Precision.BF16: chosen.get("bf16"), Precision.FP16: chosen.get("fp16")}
    for precision, is_wanted in asked.items():
        if is_wanted:
            return precision
    fastest = hardware.fastest_precision(on_cpu)
    return Precision.FP32 if asked.get(fastest) is False else fastest


def _batch(given: Settings, chosen: Settings) -> Settings:
    """The largest batch per device that, with accumulation, comes within 2% of the global one."""
    if "gradient_accumulation_steps" in chosen:
        return {}
    processes, largest = hardware.processes(), chosen["per_device_train_batch_size"]
    sizes = [largest] if "per_device_train_batch_size" in given else range(largest, 0, -1)
    size, steps = min(
        ((size, max(1, round(GLOBAL_BATCH / (size * processes)))) for size in sizes),
        key=lambda each: max(0.02, abs(math.prod(each) * processes / GLOBAL_BATCH - 1)),
    )
    if (total := size * steps * processes) != GLOBAL_BATCH:
        say(f"The global batch is {total}: the nearest to {GLOBAL_BATCH} at {processes} x {size} rows a pass.")
    return {"per_device_train_batch_size": size, "gradient_accumulation_steps": steps}


def _teacher(given: Settings, chosen: Settings) -> Settings:
    is_asked = chosen.get("teacher_model") and chosen.get("curation_mode") not in (Mode.OBSERVE, Mode.OFF)
    if not is_asked or chosen.get("rewrite_share") == 0:
        return {}
    has_length = "max_steps" in given or "num_train_epochs" in given
    return TEACHER | ({} if has_length else {"rewrite_epochs": chosen["num_train_epochs"]})


def _evaluation(chosen: Settings) -> Settings:
    has_rows = any(chosen.get(name) for name in ("eval_file", "eval_size", "compare_baseline"))
    every = chosen["save_steps"] if chosen.get("load_best_model_at_end") else 0.1  # of the run
    return {"eval_strategy": "steps", "eval_steps": every} if has_rows else {}


def fit_to_teacher_budget(script: RecipeArguments, args: SRTConfig, rows: Rows) -> None:
    """Whole epochs of a large data set would go over the same few rewrites a hundred times."""
    if not (script.rewrite_epochs and args.rewrite_share):
        return
    rewrites = min(args.teacher_max_calls / CALLS_PER_REWRITE, len(rows) if isinstance(rows, Dataset) else math.inf)
    per_step = (
        args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size * args.rewrite_share
    )
    args.max_steps = max(1, math.ceil(script.rewrite_epochs * rewrites / per_step))
    say(
        f"Training for {args.max_steps:,} steps: {script.rewrite_epochs:g} passes over about {rewrites:,.0f} rewrites. "
        "Change that with --teacher_max_calls, --rewrite_epochs or --max_steps."
    )
