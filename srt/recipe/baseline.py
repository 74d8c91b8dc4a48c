"""`--compare_baseline`: the same run without curation, and how the two compare."""

import shutil
from dataclasses import replace
from pathlib import Path

from accelerate.utils import parse_flag_from_env
from trl import ModelConfig

from srt.config import SRTConfig
from srt.data.files import whole_dataset
from srt.distributed import Ranks
from srt.evaluation.comparison import Comparison, Examiner
from srt.options import ColumnOptions
from srt.recipe.data import Splits
from srt.recipe.settings import RecipeArguments, Settings, logs_to_wandb, uncurated
from srt.reporting.folder import COMPARISON, RunFolder


def check_comparable(script: RecipeArguments, args: SRTConfig) -> None:
    if script.baseline:
        raise ValueError("--compare_baseline trains the baseline itself. Drop --baseline.")
    if (
        args.fsdp
        or args.deepspeed
        or any(map(parse_flag_from_env, ("ACCELERATE_USE_FSDP", "ACCELERATE_USE_DEEPSPEED")))
    ):
        raise ValueError(
            "--compare_baseline can't start a second run under FSDP or DeepSpeed. Train with --eval_size, then again "
            "with --baseline and the same --max_steps, and use `srt compare`."
        )


class Baseline:
    """It trains inside the curated run's folder, and reports through that run's trackers."""

    def __init__(self, curated: SRTConfig, steps: int) -> None:
        self.curated, self.curated_folder = curated, str(curated.output_dir)
        self.logs, self.folder = RunFolder.of(self.curated_folder), Path(self.curated_folder, "baseline")
        own: Settings = {"max_steps": steps, "output_dir": str(self.folder), "report_to": [], "push_to_hub": False}
        self.args = replace(curated, **uncurated() | own)

    def begin(self) -> bool:
        """Whether to resume: only a baseline that was begun for this very run can be."""
        return Ranks(self.args.process_index, self.args.world_size).from_main(self._claim_folder)

    def _claim_folder(self) -> bool:
        path, claim = self.folder / "baseline_of.txt", f"{self.logs.description()['run']} {self.args.max_steps}\n"
        if path.exists() and path.read_text() == claim:
            return any(self.folder.glob("checkpoint-*"))
        if path.exists():  # its checkpoints are ours, and would be mistaken for the new baseline's
            for checkpoint in self.folder.glob("checkpoint-*"):
                shutil.rmtree(checkpoint)
        self.folder.mkdir(exist_ok=True)
        path.write_text(claim)
        return False

    def compare(self, model: ModelConfig, data: Splits) -> None:
        rows, columns = whole_dataset(data.evaluation), ColumnOptions.read_from(self.args)
        examiner = Examiner(rows, columns, model.dtype or "auto", model.load_in_4bit, self.args.max_length)
        comparison = examiner.compare(self.curated_folder, str(self.folder))
        comparison.save(self.logs.path / COMPARISON)
        comparison.show()
        if logs_to_wandb(self.curated):
            _log_to_wandb(comparison)


def _log_to_wandb(comparison: Comparison) -> None:
    import wandb

    if wandb.run is None:
        return
    logs: dict[str, object] = {"comparison/table": wandb.Table(*comparison.table())}
    for measure, each in comparison.overall.items():
        figures = {"curated": each.a, "baseline": each.b, "difference": each.difference}
        figures |= {"low": each.low, "high": each.high}
        logs |= {f"comparison/{measure.name.lower()}_{name}": value for name, value in figures.items()}
    wandb.run.log(logs)
    wandb.run.summary["comparison/verdict"] = comparison.verdict
