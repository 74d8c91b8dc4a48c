"""Curation's numbers, sent wherever the trainer sends its own."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

from transformers import PrinterCallback, ProgressCallback
from transformers.integrations import WandbCallback

from srt.console import say
from srt.options import CurationOptions
from srt.patching import replaced
from srt.reporting.metrics import SECTIONS, Interval
from srt.reporting.records import StepRecord


class Monitor:
    """It runs on the main rank only."""

    def __init__(self, trainer: Any, options: CurationOptions, wandb_id: str | None) -> None:
        self.trainer, self.options, self.wandb_id = trainer, options, wandb_id
        self.interval = Interval(options.log_samples)
        self._uses_wandb = any(isinstance(each, WandbCallback) for each in trainer.callback_handler.callbacks)
        self._wandb: Any = None
        self._has_failed = False

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(replaced(self.trainer, log=partial(self._log, self.trainer.log)))
            if self.wandb_id and self._uses_wandb and "WANDB_RUN_ID" not in os.environ:
                stack.enter_context(patch.dict(os.environ, WANDB_RUN_ID=self.wandb_id, WANDB_RESUME="allow"))
            for callback in self.trainer.callback_handler.callbacks:
                # The console would be flooded, and W&B would file everything under `train`.
                if isinstance(callback, PrinterCallback | ProgressCallback | WandbCallback):
                    stack.enter_context(replaced(callback, on_log=partial(_without_ours, callback.on_log)))
                if isinstance(callback, WandbCallback):
                    events = ("on_train_begin", "on_log", "on_save", "on_train_end")
                    guarded = {event: partial(self._guarded, getattr(callback, event)) for event in events}
                    stack.enter_context(replaced(callback, **guarded))
            yield

    def add(self, record: StepRecord) -> None:
        self.interval.add(record)
        if self._uses_wandb:
            self._guarded(self._send, record)

    def _send(self, record: StepRecord) -> None:
        import wandb

        from srt.reporting.wandb_run import WandbReporter

        if self._wandb is None and wandb.run is not None:
            self._wandb, self.wandb_id = WandbReporter(wandb.run, self.options.log_samples), wandb.run.id
            wandb.run.config.update(vars(self.options), allow_val_change=True)
        if self._wandb:
            self._wandb.add(record)

    def _log(self, log: Callable[..., None], logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        is_last = "train_runtime" in logs
        if "loss" in logs or is_last:
            scalars = self.interval.scalars()
            if self._wandb:
                self._guarded(self._wandb.log, self.trainer.state.global_step, scalars, self.interval, is_last)
            self.interval.reset()
            logs = logs | scalars
        log(logs, *args, **kwargs)

    def _guarded(self, action: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return action(*args, **kwargs)
        except Exception as error:
            if not self._has_failed:
                say(f"Weights & Biases failed, and training goes on: {type(error).__name__}: {error}")
            self._has_failed = True
            return None


def _without_ours(on_log: Callable[..., Any], *args: Any, logs: dict[str, Any], **kwargs: Any) -> Any:
    return on_log(*args, logs={key: value for key, value in logs.items() if not key.startswith(SECTIONS)}, **kwargs)
