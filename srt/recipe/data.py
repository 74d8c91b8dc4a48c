"""A recipe's rows, for training and for evaluation."""

from dataclasses import dataclass
from pathlib import Path

from datasets import Dataset
from transformers import IntervalStrategy

from srt.config import SRTConfig
from srt.console import say
from srt.data.files import load_data, write_rows
from srt.data.forms import Pair, detect_form
from srt.data.tables import Rows, preview
from srt.evaluation.held_out import hold_out
from srt.recipe.settings import RecipeArguments
from srt.reporting.folder import RunFolder

# What `--compare_baseline` holds out when it is given nothing to evaluate on.
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 500


@dataclass(frozen=True)
class Splits:
    train: Rows
    evaluation: Rows | None = None
    is_held_out: bool = False

    def save_held_out(self, output_dir: Path) -> None:
        """For `srt compare`. They go with the logs, which are never pushed to the Hub."""
        if self.evaluation is not None and self.is_held_out:
            write_rows(list(self.evaluation), RunFolder.of(output_dir).path / "held_out.jsonl")


def load_splits(script: RecipeArguments, args: SRTConfig) -> Splits:
    if script.eval_file and script.eval_size is not None:
        raise ValueError("Pass --eval_file or --eval_size, not both.")
    hub_options = {"name": script.dataset_config, "streaming": script.dataset_streaming}
    train = _load(script.dataset_name, args, script.dataset_train_split, **hub_options)
    if script.eval_file:
        return Splits(train, _load(script.eval_file, args, script.dataset_test_split))
    if script.eval_size is not None or script.compare_baseline:
        return _held_out(train, script.eval_size, args)
    if args.eval_strategy == IntervalStrategy.NO:
        return Splits(train)
    if Path(script.dataset_name).is_file():
        raise ValueError(
            f"{script.dataset_name} is one file, with no {script.dataset_test_split!r} split to evaluate on. "
            "Hold out part of it with --eval_size 0.05, or pass --eval_file."
        )
    return Splits(train, _load(script.dataset_name, args, script.dataset_test_split, **hub_options))


def _held_out(rows: Rows, size: float | None, args: SRTConfig) -> Splits:
    if not isinstance(rows, Dataset):
        raise ValueError("Rows can't be held out of a stream. Pass --eval_file.")
    if size is None:
        size = max(1, min(_MOST_HELD_OUT, round(_HELD_OUT_SHARE * len(rows))))
    if not 0 < size < len(rows):
        raise ValueError(f"--eval_size must be a share, such as 0.05, or a count below {len(rows):,}, not {size:g}.")
    train, evaluation = hold_out(rows, size, args)
    say(f"{len(evaluation):,} rows are held out for evaluation. In the logs, `index` counts the other {len(train):,}.")
    return Splits(train, evaluation, is_held_out=True)


def _load(source: str, args: SRTConfig, split: str, **hub_options: str | bool | None) -> Rows:
    data = load_data(source, args, split, **hub_options)
    rows = preview(data)
    form = detect_form(rows, args)
    # Alpaca's `text` repeats its other columns, and training on it would put the loss on the prompt too.
    repeats = (
        "text" in rows[0] and type(form) is Pair and "text" not in vars(form).values() and not args.response_marker
    )
    return data.remove_columns("text") if repeats else data
