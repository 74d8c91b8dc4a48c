"""What a run says when it starts and when it ends."""

import math
from collections.abc import Sequence
from pathlib import Path

from trl import SFTConfig

from srt.console import say
from srt.options import CurationOptions, Mode
from srt.reporting.census import Counts
from srt.reporting.summary import describe_stock_text, summary
from srt.selection.repeats import StockText
from srt.training.windows import Windows


def announce_plan(options: CurationOptions, windows: Windows, args: SFTConfig) -> None:
    shown = {name: getattr(options, name) for name in ("curation_mode", "selection_policy", "keep_ratio")}
    say("Curation options: " + ", ".join(f"{name}={value!r}" for name, value in (shown | options.changed()).items()))
    if options.curation_mode == Mode.REWEIGHT and options.keep_ratio != 1:
        say("`reweight` has a place for every row, so `keep_ratio` doesn't apply.")
    steps = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * windows.steps_per_epoch)
    unit = "tokens" if args.packing and windows.pool.is_stream else "rows"
    if windows.pool.is_stream:
        seen = round(steps * windows.size)
        plain_steps = math.ceil(steps / options.share_kept)
    else:
        epochs, rest = divmod(steps, windows.steps_per_epoch)
        rows = len(windows.pool.indices)
        seen = epochs * rows + round(rest * windows.size * rows / windows.epoch_cost)
        plain_steps = epochs * windows.plain_steps_per_epoch + math.ceil(rest / options.share_kept)
    if options.curation_mode == Mode.OBSERVE:
        say(f"This run will score {seen:,} {unit} and train on them all, in a plain run's {steps:,} steps.")
    else:
        say(
            f"This run will see {seen:,} {unit} and train on up to {math.ceil(seen * options.share_kept):,}, in "
            f"{steps:,} steps. A plain run over as many takes {plain_steps:,}."
        )


def announce_stock_texts(texts: Sequence[StockText]) -> None:
    for each in texts:
        say(describe_stock_text(each))


def announce_result(options: CurationOptions, counts: Counts, teacher: dict[str, float], folder: Path) -> None:
    for sentence in summary(Mode(options.curation_mode), counts, teacher):
        say(sentence)
    say(f"Every decision is in {folder / 'decisions.jsonl'}. To read them: srt report {folder.parent}")
