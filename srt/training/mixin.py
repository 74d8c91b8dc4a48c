"""The overrides that make a trainer curate. `SRTTrainer` inherits them, and `SRTCallback` mixes them in."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader
from transformers.trainer_utils import TrainOutput

from srt.models import has_unused_parameters, keep_4bit_trainable, save_stop_tokens
from srt.training.card import add_to_card
from srt.training.hub import keeping_samples_private
from srt.training.refusals import check_rows, check_trainer
from srt.training.run import TrainingRun
from srt.training.setup import Setup, formatting_of
from srt.upstream import Batch, TrainerHooks


class CurationMixin(TrainerHooks):
    """Outside a curated run, each override does what the trainer would have done."""

    curation_run: TrainingRun | None = None
    _last_curation: str | None = None  # what the model card says of the last run

    def curation_setup(self) -> Setup | None:
        """What the next `train()` is to do, or None to train without curation."""
        raise NotImplementedError

    def join(self, setup: Setup, prepared_by_us: bool) -> None:
        """Called once the trainer is built."""
        check_trainer(self)
        self.train_dataset = setup.data.adopt(self.train_dataset, formatting_of(self), prepared_by_us)
        check_rows(self.train_dataset)
        keep_4bit_trainable(self.model)
        if self.args.ddp_find_unused_parameters is None and has_unused_parameters(self.model):
            self.args.ddp_find_unused_parameters = True

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> TrainOutput:
        setup = self.curation_setup()
        self._last_curation = None
        if setup is None:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        check_trainer(self)
        check_rows(self.train_dataset)
        self.curation_run = TrainingRun(self, setup)
        try:
            with self.curation_run.running(resume_from_checkpoint) as checkpoint:
                return super().train(checkpoint, *args, **kwargs)
        finally:
            self._last_curation, self.curation_run = self.curation_run.model_card(), None

    def get_train_dataloader(self) -> DataLoader:
        run = self.curation_run
        return run.windows.placeholder_loader() if run and not run.observes else super().get_train_dataloader()

    def get_batch_samples(
        self, epoch_iterator: Iterator, num_batches: int, device: torch.device
    ) -> tuple[list, torch.Tensor | int | None]:
        run = self.curation_run
        if run and self.state.global_step >= self.state.max_steps:  # resumed from the last checkpoint
            self.control.should_training_stop = True
            return [], None
        if run and not run.observes:
            training_pass = run.begin_step(num_batches)
            return training_pass.batches, training_pass.token_count(device)
        batches, tokens = super().get_batch_samples(epoch_iterator, num_batches, device)
        if run and batches:
            run.begin_step(0)
        return batches, tokens

    def training_step(
        self, model: torch.nn.Module, inputs: Batch, num_items_in_batch: torch.Tensor | int | None = None
    ) -> torch.Tensor:
        stock, run = super().training_step, self.curation_run
        if run is None or run.observes:
            return stock(model, inputs, num_items_in_batch)
        return run.logged_loss(
            run.training_pass.train_on(inputs, lambda batch: stock(model, batch, num_items_in_batch))
        )

    def is_skipping_step(self) -> bool:
        run = self.curation_run
        return bool(run and not run.observes and run.training_pass.is_empty)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        monitor = self.curation_run and self.curation_run.journal.monitor
        if monitor and "loss" in logs:
            logs.update(monitor.headline())
        super().log(logs, start_time)
        if monitor and ("loss" in logs or "train_runtime" in logs):
            monitor.log(is_last="train_runtime" in logs)

    def saving_checkpoint(self, folder: Path) -> AbstractContextManager[object]:
        return self.curation_run.saving(folder) if self.curation_run else nullcontext()

    def after_saving_on_this_rank(self) -> None:
        if self.curation_run:
            self.curation_run.ranks.gather(None)

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        if self.args.should_save:  # first, since saving may go on to upload the folder
            folder = Path(output_dir or str(self.args.output_dir))
            folder.mkdir(parents=True, exist_ok=True)
            save_stop_tokens(self.model, formatting_of(self).tokenizer, folder)
            self._add_to_card(folder)
        super().save_model(output_dir, *args, **kwargs)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        super().create_model_card(*args, **kwargs)
        self._add_to_card(Path(str(self.args.output_dir)))

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        with self.uploading():
            return super().push_to_hub(*args, **kwargs)

    def uploading(self) -> AbstractContextManager[object]:
        return keeping_samples_private()

    def _add_to_card(self, folder: Path) -> None:
        if section := self.curation_run.model_card() if self.curation_run else self._last_curation:
            add_to_card(folder, section)
