"""What a run keeps count of, writes down and reports. Only the main rank's is used."""

import math
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from srt.console import warn
from srt.curation.health import Health, NothingToLearnError, explain
from srt.curation.queue import RewriteQueue
from srt.options import CurationOptions, Mode, Reason
from srt.reporting.census import Census
from srt.reporting.folder import Lineage, RunFolder
from srt.reporting.records import StepRecord
from srt.selection.selector import Selector
from srt.training import checkpoints
from srt.training.announce import announce_result
from srt.training.monitor import Monitor
from srt.training.pool import Pool
from srt.upstream import BuiltTrainer


class Journal:
    def __init__(self, trainer: BuiltTrainer, options: CurationOptions, selector: Selector, pool: Pool) -> None:
        self.trainer, self.options, self.selector, self.pool = trainer, options, selector, pool
        self.folder = RunFolder.of(str(trainer.args.output_dir))
        self.monitor, self.health = Monitor(trainer, options), Health(options)
        self.queue: RewriteQueue | None = None
        self.census = Census()
        self.totals: Counter[str] = Counter()  # of decisions, by reason. They outlive the logs

    def open(
        self, description: dict[str, Any], checkpoint: Path | None, saved: dict[str, Any], is_restart: bool
    ) -> None:
        """Take over the run's folder, with the logs as they were at the checkpoint."""
        earlier = self.folder.description()
        if checkpoint:
            self.totals = Counter(saved["totals"])
            self.health.load_state_dict(saved["health"])
            self.monitor.wandb_id = saved["wandb_id"]
            self._rewind(checkpoint, saved)
            self.lineage = Lineage.of(saved).resumed(saved["step"])
        else:
            self.folder.archive()
            is_same_run = is_restart and earlier.get("identity") == description["identity"]
            self.lineage = Lineage.of(earlier).resumed(0) if is_same_run else Lineage.new()
        description |= self.lineage.entries()
        self.folder.describe(description)  # at once, so that a kill from here on leaves no doubt whose folder it is
        self.folder.describe(description | self.pool.record(self.folder.path))
        for decision in self.folder.read("decisions"):
            self.census.add(decision)

    def add(self, record: StepRecord) -> None:
        lines, first_seen = record.lines(self.pool.encoder), []
        for decision, line in zip(record.decisions, lines, strict=True):
            if not (decision.sample.is_rewrite or decision.sample.index in self.census):
                first_seen.append(decision.sample)
            self.census.add(line)
            self.totals.update({decision.reason: 1, "drawn": 1, "kept": int(decision.is_kept)})
        if self.queue:
            record = replace(record, teacher=self.teacher_reading(), rewrites=self.queue.take_outcomes())
        filled = self.selector.cost(each for each in record.decisions if each.is_kept or each.reason == Reason.SUSPECT)
        record = replace(record, alerts=self.health.check(record, filled))
        for _, text in record.alerts:
            warn(text)
        record.write_to(self.folder, lines, first_seen)
        self.monitor.add(record)
        self.health.stop_if_starved()

    def note_evaluations(self) -> None:
        """The trainer's own history goes back with each resume, so it is copied whole."""
        losses = [
            [entry["step"], name, value]
            for entry in self.trainer.state.log_history
            for name, value in entry.items()
            if name.startswith("eval_") and name.endswith("_loss") and math.isfinite(value)
        ]
        if losses:
            self.folder.describe(self.folder.description() | {"evaluations": losses})

    def state_dict(self) -> dict[str, Any]:
        return self.lineage.entries() | {
            "wandb_id": self.monitor.wandb_id,
            "totals": dict(self.totals),
            "health": self.health.state_dict(),
            "log_sizes": self.folder.sync(),
        }

    def close(self, wait: float) -> None:
        if self.queue:
            self.queue.close(wait)
            self.folder.append("rewrites", self.queue.take_outcomes(), strict=False)
            self.folder.describe(self.folder.description() | {"teacher": self.teacher_reading()})

    def conclude(self) -> None:
        self.note_evaluations()
        announce_result(self.options, self.census.counts, self.teacher_reading(), self.folder.path)
        if self.totals["drawn"] and not self.totals["kept"] and self.options.curation_mode != Mode.OBSERVE:
            raise NothingToLearnError(
                f"Every row was rejected, so the model has learned nothing. {explain(self.totals)}"
            )

    def teacher_reading(self) -> dict[str, float]:
        return self.queue.reading() | {"trained_on": self.census.counts.rewritten} if self.queue else {}

    def _rewind(self, checkpoint: Path, saved: dict[str, Any]) -> None:
        step, home = saved["step"], RunFolder.of(checkpoint.parent)
        latest = checkpoints.latest_of_run(self.folder.path.parent)
        abandons_steps = latest is not None and checkpoints.step_of(latest) > step
        if not self.folder.rewind(Lineage.of(saved), step, saved["log_sizes"], home, keep_copy=abandons_steps):
            warn(
                f"The logs of steps 1 to {step} aren't in {home.path}, so the report will lack them, `srt export` will "
                "refuse, and any teacher's replies are bought again. To keep them, stop now, copy the run's "
                "`curation` folder there, and resume."
            )
