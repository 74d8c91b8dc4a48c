"""What a run keeps count of, writes down and reports. Only the main rank's is used."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from srt.console import warn
from srt.curation.health import Health, NothingToLearnError, explain
from srt.curation.queue import RewriteQueue
from srt.options import CurationOptions, Mode, Reason
from srt.reporting.folder import Lineage, RunFolder
from srt.reporting.records import StepRecord
from srt.selection.selector import Selector
from srt.selection.tally import Tally
from srt.training import checkpoints
from srt.training.announce import announce_result
from srt.training.monitor import Monitor
from srt.training.pool import Pool
from srt.upstream import BuiltTrainer


class Journal:
    def __init__(self, trainer: BuiltTrainer, options: CurationOptions, selector: Selector) -> None:
        self.options, self.selector = options, selector
        self.folder = RunFolder.of(str(trainer.args.output_dir))
        self.monitor, self.health = Monitor(trainer, options), Health(options)
        self.queue: RewriteQueue | None = None
        self.totals: Counter[str] = Counter()
        self.times_drawn = Tally()

    def open(
        self, description: dict[str, Any], pool: Pool, checkpoint: Path | None, saved: dict[str, Any], is_restart: bool
    ) -> None:
        """Take over the run's folder, with the logs as they were at the checkpoint."""
        earlier = self.folder.description()
        if checkpoint:
            self.totals, self.times_drawn = Counter(saved["totals"]), Tally(saved["times_drawn"])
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
        self.folder.describe(description | pool.record(self.folder.path))

    def add(self, record: StepRecord) -> None:
        first_seen = []
        for decision in record.decisions:
            sample = decision.sample
            if not (sample.is_rewrite or self.times_drawn[sample.index]):
                first_seen.append(sample)
                self.totals.update(rows=1, repeats=decision.duplicate_of is not None)
                self.times_drawn.add(sample.index)
            self.totals.update([decision.reason, "drawn"])
            self.totals.update(kept=decision.is_kept, rewrites_trained=decision.is_kept and sample.is_rewrite)
            if decision.reason == Reason.MISALIGNED:
                self.totals[f"cause/{decision.cause}"] += 1
        if self.queue:
            record = replace(record, teacher=self._teacher_reading(), rewrites=self.queue.take_outcomes())
        filled = self.selector.cost(each for each in record.decisions if each.is_kept or each.reason == Reason.SUSPECT)
        record = replace(record, alerts=self.health.check(record, filled))
        for _, text in record.alerts:
            warn(text)
        record.write_to(self.folder, first_seen)
        self.monitor.add(record)
        self.health.stop_if_starved()

    def state_dict(self) -> dict[str, Any]:
        return self.lineage.entries() | {
            "wandb_id": self.monitor.wandb_id,
            "totals": dict(self.totals),
            "times_drawn": self.times_drawn.saved(),
            "health": self.health.state_dict(),
            "log_sizes": self.folder.sync(),
        }

    def close(self, wait: float) -> None:
        if self.queue:
            self.queue.close(wait)
            self.folder.append("rewrites", self.queue.take_outcomes(), strict=False)
            self.folder.describe(self.folder.description() | {"teacher": self._teacher_reading()})

    def conclude(self) -> None:
        announce_result(self.options, self.totals, self._teacher_reading(), self.folder.path)
        if self.totals["drawn"] and not self.totals["kept"] and self.options.curation_mode != Mode.OBSERVE:
            raise NothingToLearnError(
                f"Every row was rejected, so the model has learned nothing. {explain(self.totals)}"
            )

    def _teacher_reading(self) -> dict[str, float]:
        return self.queue.reading() | {"trained_on": self.totals["rewrites_trained"]} if self.queue else {}

    def _rewind(self, checkpoint: Path, saved: dict[str, Any]) -> None:
        step, home = saved["step"], RunFolder.of(checkpoint.parent)
        latest = checkpoints.latest_of_run(self.folder.path.parent)
        abandons_steps = latest is not None and checkpoints.step_of(latest) > step
        if not self.folder.rewind(Lineage.of(saved), step, saved["log_sizes"], home, keep_copy=abandons_steps):
            self.times_drawn = Tally()  # so that each row's text is logged again
            self.totals["rows"] = self.totals["repeats"] = 0
            warn(
                f"The logs of steps 1 to {step} aren't in {home.path}, so the report will lack them, `srt export` will "
                "refuse, and any teacher's replies are bought again. To keep them, stop now, copy the run's "
                "`curation` folder there, and resume."
            )
