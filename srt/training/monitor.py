"""Curation's numbers, sent wherever the trainer sends its own."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from statistics import fmean
from typing import TYPE_CHECKING

from accelerate.utils import patch_environment
from transformers import PrinterCallback, ProgressCallback
from transformers.integrations import WandbCallback

from srt.console import warn
from srt.options import CurationOptions
from srt.patching import replaced
from srt.reporting.metrics import Interval
from srt.reporting.records import StepRecord
from srt.upstream import BuiltTrainer

if TYPE_CHECKING:
    from srt.reporting.wandb_run import WandbReporter

_RECENT_ROWS = 256  # that the progress bar's keep rate covers


class Monitor:
    """Only the main rank's is given records."""

    def __init__(self, trainer: BuiltTrainer, options: CurationOptions) -> None:
        self.trainer, self.options = trainer, options
        self.wandb_id: str | None = None
        self.interval = Interval(options.log_samples)
        self._trackers = [each for each in trainer.callback_handler.callbacks if isinstance(each, WandbCallback)]
        self._wandb: WandbReporter | None = None
        self._has_failed = False
        self._recent: deque[bool] = deque(maxlen=_RECENT_ROWS)

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Inside, a resumed run keeps its W&B id, and no failure of W&B stops training."""
        with ExitStack() as stack:
            if self.wandb_id and self._trackers and "WANDB_RUN_ID" not in os.environ:
                stack.enter_context(patch_environment(WANDB_RUN_ID=self.wandb_id, WANDB_RESUME="allow"))
            for tracker in self._trackers:
                events = ("on_train_begin", "on_log", "on_save", "on_train_end")
                guarded = {event: partial(self._guarded, getattr(tracker, event)) for event in events}
                stack.enter_context(replaced(tracker, **guarded))
            yield

    def add(self, record: StepRecord) -> None:
        self.interval.add(record)
        if self._trackers:
            self._guarded(self._send, record)
        self._recent += (each.is_kept for each in record.decisions)
        for callback in self.trainer.callback_handler.callbacks:
            if isinstance(callback, ProgressCallback) and callback.training_bar is not None and self._recent:
                callback.training_bar.set_postfix_str(f"keep rate {fmean(self._recent):.0%}", refresh=False)

    def headline(self) -> dict[str, float]:
        """What joins the loss in the trainer's own log line."""
        return {"kept": self.interval.keep_rate} if self.interval.last else {}

    def log(self, is_last: bool) -> None:
        trainer, scalars = self.trainer, self.interval.scalars()
        if self._wandb:
            self._guarded(self._wandb.log, trainer.state.global_step, scalars, self.interval, is_last)
        self.interval.reset()
        if not scalars:
            return
        trainer.state.log_history[-1].update(scalars)
        for callback in trainer.callback_handler.callbacks:
            # The console would be flooded, and W&B would file everything under `train`.
            if not isinstance(callback, PrinterCallback | ProgressCallback | WandbCallback):
                callback.on_log(trainer.args, trainer.state, trainer.control, model=trainer.model, logs=dict(scalars))

    def _send(self, record: StepRecord) -> None:
        import wandb

        from srt.reporting.wandb_run import WandbReporter

        if self._wandb is None and wandb.run is not None:
            self._wandb, self.wandb_id = WandbReporter(wandb.run, self.options.log_samples), wandb.run.id
            wandb.run.config.update(vars(self.options), allow_val_change=True)
        if self._wandb:
            self._wandb.add(record)

    def _guarded(self, action: Callable[..., object], *args: object, **kwargs: object) -> object:
        try:
            return action(*args, **kwargs)
        except Exception as error:
            if not self._has_failed:
                warn(f"Weights & Biases failed, and training goes on: {type(error).__name__}: {error}")
            self._has_failed = True
            return None
