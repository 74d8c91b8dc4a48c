"""Every private name of another library that we rely on, each with the reason that no public one will do."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from datasets import Dataset, IterableDataset
from huggingface_hub import HfApi
from torch.utils.data import Sampler
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

from srt.patching import replaced

Rows: TypeAlias = Dataset | IterableDataset

if TYPE_CHECKING:
    from peft import PeftModel
    from trl import SFTConfig, SFTTrainer

    class BuiltTrainer(SFTTrainer):
        """An `SFTTrainer` after its constructor, which narrows the types that `Trainer` declares."""

        args: SFTConfig
        model: PreTrainedModel | PeftModel
        processing_class: PreTrainedTokenizerBase | ProcessorMixin
        train_dataset: Rows

else:  # a mixin goes in front of whichever subclass the user has
    BuiltTrainer = object

Batch = dict[str, Any]
FormattingFunction = Callable[[dict[str, Any]], str]

_TRAINER_METHODS = (
    "train",
    "get_train_dataloader",
    "get_batch_samples",
    "training_step",
    "compute_loss",
    "_prepare_dataset",
    "_prepare_inputs",
    "_get_train_sampler",
    "_get_collator_with_removed_columns",
    "_clip_grad_norm",
    "_get_grad_norm",
    "_save_checkpoint",
    "_get_output_dir",
    "_save_rng_state",
    "_push_from_checkpoint",
)


def incompatibility(what: str) -> RuntimeError:
    installed = ", ".join(f"{name} {version(name)}" for name in ("transformers", "trl"))
    return RuntimeError(
        f"srt can't curate with {installed}: {what}. Upgrade srt, or install the versions in its constraints.txt."
    )


def require_hooks(trainer_class: type) -> None:
    """An override of a method that has gone would never be called, and training would go on uncurated."""
    if missing := [name for name in _TRAINER_METHODS if not hasattr(trainer_class, name)]:
        raise incompatibility(f"the trainer has no `{missing[0]}`")
    if not hasattr(import_module("transformers.trainer"), "hf_api"):
        raise incompatibility("the trainer no longer uploads through `hf_api`")


class TrainerHooks(BuiltTrainer):
    """The trainer's private methods, under names of our own that a subclass can override."""

    def prepare_rows(
        self,
        rows: Rows,
        processor: PreTrainedTokenizerBase | ProcessorMixin,
        function: FormattingFunction | None,
        packing: bool,
        by_trl: Callable[[Rows, FormattingFunction | None], Rows],
    ) -> Rows:
        return by_trl(rows, function)

    def saving_checkpoint(self, folder: Path) -> AbstractContextManager[object]:
        return nullcontext()

    def after_saving_on_this_rank(self) -> None:
        """The last moment before the main rank marks a checkpoint as whole."""

    def uploading(self) -> AbstractContextManager[object]:
        return nullcontext()

    def is_skipping_step(self) -> bool:
        return False

    # TRL tokenizes in its constructor, and has no public way to do that differently.
    def _prepare_dataset(
        self,
        dataset: Rows,
        processing_class: PreTrainedTokenizerBase | ProcessorMixin,
        args: "SFTConfig",
        packing: bool,
        formatting_func: FormattingFunction | None,
        dataset_name: str,
    ) -> Rows:
        stock = super()._prepare_dataset

        def by_trl(rows: Rows, function: FormattingFunction | None) -> Rows:
            return stock(rows, processing_class, args, packing, function, dataset_name)

        return self.prepare_rows(dataset, processing_class, formatting_func, packing, by_trl)

    # `on_save` comes after rotation and the upload, too late for state that must be in the checkpoint.
    def _save_checkpoint(self, model: torch.nn.Module, trial: Any) -> None:
        with self.saving_checkpoint(Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")):
            super()._save_checkpoint(model, trial)

    # The random state is each rank's last file, and nothing waits for the ranks after it.
    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        self.after_saving_on_this_rank()

    # It uploads `output_dir` without going through `push_to_hub`.
    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        with self.uploading():
            super()._push_from_checkpoint(checkpoint_folder)

    # Both unscale fp16 gradients, after which the scaler insists on an optimizer step.
    def _clip_grad_norm(self, model: torch.nn.Module) -> torch.Tensor | float:
        return 0.0 if self.is_skipping_step() else super()._clip_grad_norm(model)

    def _get_grad_norm(self, model: torch.nn.Module, grad_norm: float | None = None) -> torch.Tensor | float:
        return 0.0 if self.is_skipping_step() else super()._get_grad_norm(model, grad_norm=grad_norm)


# A script that overrides this may depend on how a batch is laid out.
INPUT_PREPARATION = "_prepare_inputs"


def train_sampler(trainer: BuiltTrainer) -> Sampler | None:
    """Scripts override this to set the order of rows, and the prepared loader hides it."""
    return trainer._get_train_sampler(trainer.train_dataset)


def without_unused_columns(trainer: BuiltTrainer, collator: Callable[..., Batch]) -> Callable[..., Batch]:
    """The collator as the trainer's own loader would call it."""
    return trainer._get_collator_with_removed_columns(collator, "training")


def formatting_function(trainer: BuiltTrainer) -> FormattingFunction | None:
    """A built trainer keeps it nowhere else."""
    return trainer._formatting_func


@contextmanager
def uploading_through(wrap: Callable[[HfApi], object]) -> Iterator[None]:
    """The trainer has no setting that excludes files from an upload."""
    module = import_module("transformers.trainer")
    make_api = module.hf_api
    with replaced(module, hf_api=lambda: wrap(make_api())):
        yield


def attending_with(config: PreTrainedConfig, implementation: str) -> AbstractContextManager[None]:
    """`set_attn_implementation` walks the whole model, and there is no public way to read the setting to restore."""
    return replaced(config, _attn_implementation_internal=implementation)


def passes_sliding_window(model: PreTrainedModel) -> bool:
    """Only models that support FlashAttention tell their attention function about a sliding window."""
    return model._supports_flash_attn


def is_partitioned(parameter: torch.nn.Parameter) -> bool:
    """ZeRO-3 marks its parameters, and asking DeepSpeed would mean importing it."""
    return hasattr(parameter, "ds_id")
