"""What curation can't be combined with."""

from typing import Any

from datasets import Dataset, IterableDataset
from trl import SFTTrainer

from srt.data.files import preview
from srt.data.forms import columns_of, required_column
from srt.options import CurationOptions


def check_arguments(args: Any) -> None:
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


def check_trainer(trainer: Any) -> None:
    check_arguments(trainer.args)
    adapter = getattr(trainer.model, "active_peft_config", None)
    dataset = trainer.train_dataset
    refusals = {
        "Only text can be scored. Remove the images, or use SFTTrainer.": trainer._is_vision_dataset,
        "Prompt and prefix tuning aren't supported. Use LoRA.": getattr(adapter, "is_prompt_learning", False),
        "Tensor parallelism isn't supported. Use DDP, FSDP2 or DeepSpeed ZeRO.": trainer.get_tp_size() > 1,
        "Curation draws the batches itself, so it can't use your `get_train_dataloader` or `get_batch_samples`. "
        "Override `_get_train_sampler`, or pass a `data_collator`.": any(
            getattr(type(trainer), name) is not getattr(SFTTrainer, name) or name in vars(trainer)
            for name in ("get_train_dataloader", "get_batch_samples")
        ),
        "Scoring needs the ids that training sees. Make `train_dataset` a Dataset with `input_ids`, or drop "
        "`skip_prepare_dataset`.": not (
            isinstance(dataset, Dataset | IterableDataset) and any("input_ids" in row for row in preview(dataset))
        ),
    }
    _refuse(refusals)


def with_actual_columns(options: CurationOptions, dataset: Any) -> CurationOptions:
    """The options, with each column's name spelled as the data spells it."""
    columns = columns_of(preview(dataset))
    named = {name: getattr(options, name) for name in ("select_within", "protect_column")}
    return CurationOptions.read_from(
        options, **{option: required_column(columns, name, option) for option, name in named.items() if name}
    )


def _refuse(refusals: dict[str, Any]) -> None:
    for message, applies in refusals.items():
        if applies:
            raise ValueError(message)
