"""What curation can't be combined with."""

from collections.abc import Mapping

from datasets import Dataset, IterableDataset
from trl import SFTConfig, SFTTrainer

from srt.data.files import preview
from srt.data.forms import columns_of, required_column
from srt.data.tables import Rows
from srt.options import CurationOptions
from srt.upstream import BuiltTrainer


def check_arguments(args: SFTConfig) -> None:
    parallelism = getattr(args, "parallelism_config", None)
    refusals = {
        "`truncation_mode='keep_end'` cuts off the instruction, which scoring needs. Use 'keep_start'.": (
            args.truncation_mode == "keep_end"
        ),
        "`auto_find_batch_size` would change the windows part-way. Set `per_device_train_batch_size` yourself.": (
            args.auto_find_batch_size
        ),
        "Tensor, context and sequence parallelism aren't supported. Use DDP, FSDP2 or DeepSpeed ZeRO.": any(
            (getattr(parallelism, size, None) or 1) > 1 for size in ("tp_size", "cp_size", "sp_size")
        ),
    }
    _refuse(refusals)


def check_trainer(trainer: BuiltTrainer) -> None:
    check_arguments(trainer.args)
    adapter = getattr(trainer.model, "active_peft_config", None)
    refusals = {
        "Prompt and prefix tuning aren't supported. Use LoRA.": getattr(adapter, "is_prompt_learning", False),
        "Tensor parallelism isn't supported. Use DDP, FSDP2 or DeepSpeed ZeRO.": trainer.get_tp_size() > 1,
        "Curation draws the batches itself, so it can't use your `get_train_dataloader` or `get_batch_samples`. "
        "Override `_get_train_sampler`, or pass a `data_collator`.": any(
            not is_stock(trainer, name) for name in ("get_train_dataloader", "get_batch_samples")
        ),
    }
    _refuse(refusals)


def check_rows(prepared: object) -> None:
    if not (isinstance(prepared, Dataset | IterableDataset) and any("input_ids" in row for row in preview(prepared))):
        raise ValueError(
            "Scoring needs the ids that training sees. Make `train_dataset` a Dataset with `input_ids`, or drop "
            "`skip_prepare_dataset`."
        )


def is_stock(trainer: BuiltTrainer, method: str) -> bool:
    """Whether the script has left a method as TRL has it."""
    own = (each for each in type(trainer).__mro__ if each not in SFTTrainer.__mro__ and not _is_ours(each))
    return method not in vars(trainer) and not any(method in vars(each) for each in own)


def _is_ours(trainer_class: type) -> bool:
    return trainer_class.__module__.startswith("srt.")


def with_actual_columns(options: CurationOptions, dataset: Rows) -> CurationOptions:
    """The options, with each column's name spelled as the data spells it."""
    columns = columns_of(preview(dataset))
    named = {name: getattr(options, name) for name in ("select_within", "protect_column")}
    return CurationOptions.read_from(
        options, **{option: required_column(columns, name, option) for option, name in named.items() if name}
    )


def _refuse(refusals: Mapping[str, object]) -> None:
    for message, applies in refusals.items():
        if applies:
            raise ValueError(message)
